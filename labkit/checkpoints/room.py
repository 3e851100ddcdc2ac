"""Refusing a layer that will not fit, before anything is allocated."""

from pathlib import Path

import psutil
import torch

from ..errors import LabkitError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_room(what: str, nbytes: int, experts: int, device: torch.device) -> None:
    free = free_bytes(device)
    if free is None or nbytes <= free:
        return
    fitting = experts * free // nbytes
    way_out = f"Load a shard of it, such as experts=range({fitting})" if fitting else "Use a device with more memory"
    raise LabkitError(
        f"{what} needs {nbytes / 2**30:,.2f} GiB and {device} has {free / 2**30:,.2f} GiB free. {way_out}"
    )


def free_bytes(device: torch.device) -> int | None:
    """None for a device that does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    available: int = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdigit() else available
