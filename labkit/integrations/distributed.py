"""An expert-parallel layer on torch.distributed: every rank has all the tokens and some of the experts."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..arguments import checks_keywords
from ..checkpoints.loading import Device, Location, load_share, read_rounding
from ..display import spans
from ..errors import LabkitError
from ..formats.tensor import read_device
from ..layer import MoELayer

Result = TypeVar("Result")
Facts = Mapping[str, str]  # what must be the same on every rank, by name


@checks_keywords
def load_expert_parallel(
    source: Location,
    layer: int | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    device: Device = None,
    activations: str | None = None,
) -> "ExpertParallelLayer":
    """One MoE layer, with its experts shared out among the ranks of `group`. Every rank of it makes this call.

    The arguments are those of `load_moe`, but with NCCL `device` is by default the GPU of LOCAL_RANK.
    """
    ranks = _Ranks.of(group, device)

    def load() -> tuple[MoELayer, Facts]:
        shard = load_share(source, layer, ranks.rank, ranks.count, ranks.device, activations)
        facts = {"layer": str(shard._origin.layer_index), "activations": read_rounding(activations) or "the file's"}
        return shard, facts | {"the router": _fingerprint(shard.router)}

    return ExpertParallelLayer(ranks.together(load), ranks)


@dataclass(frozen=True, eq=False, repr=False)
class ExpertParallelLayer:
    """Call it on every rank with the same tokens, and every rank gets the whole layer's output."""

    shard: MoELayer  # this rank's experts and the whole router. The first rank's has the shared expert
    _ranks: "_Ranks"

    @property
    def experts(self) -> tuple[int, ...]:
        """Those that this rank holds."""
        held = self.shard._origin.held
        return tuple(range(self.shard.num_experts)) if held is None else held

    @property
    def hidden_size(self) -> int:
        return self.shard.hidden_size

    @property
    def device(self) -> torch.device:
        return self.shard.device

    @checks_keywords
    def __call__(self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto") -> Tensor:
        def run() -> tuple[Tensor, Facts]:
            part = self.shard(x, input_ids, backend).float()  # a sum in 16 bits would round once for each rank
            ids = _fingerprint(input_ids.long().reshape(-1, 1)) if isinstance(input_ids, Tensor) else repr(input_ids)
            return part, {"x": _fingerprint(x), "input_ids": ids}

        return self._ranks.sum(self._ranks.together(run)).to(x.dtype)

    def __repr__(self) -> str:
        place = f"rank {self._ranks.rank} of {self._ranks.count}"
        return f"ExpertParallelLayer({place}, with experts {spans(self.experts)}: {self.shard})"


@dataclass(frozen=True)
class _Ranks:
    group: "dist.ProcessGroup"
    device: torch.device
    rank: int
    count: int

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None", device: Device) -> "_Ranks":
        if not (dist.is_available() and dist.is_initialized()):
            advice = "start the script with torchrun, and call torch.distributed.init_process_group() first"
            raise LabkitError(f"there is no process group to share the experts among: {advice}")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise LabkitError(f"group is {group!r}: expected a process group that this rank belongs to")
        backends = dist.get_backend_config(group)  # such as cpu:gloo,cuda:nccl
        if device is None:
            device = _own_gpu() if "nccl" in backends else "cpu"
        target = read_device(device)
        if f"{target.type}:" not in backends:
            raise LabkitError(f"device is {target}, which the process group cannot reach: it has {backends}")
        return cls(group, target, group.rank(), group.size())

    def together(self, step: Callable[[], tuple[Result, Facts]]) -> Result:
        """Raises on every rank if the step fails on any, or if their facts differ. Else the others would wait."""
        # NCCL sends objects from the current GPU. An index of -1 leaves that alone.
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            try:
                result, facts = step()
            except Exception as error:
                self._gather((f"{type(error).__name__}: {error}", {}))
                raise
            reports = self._gather(("", facts))
        for rank, (failure, _) in enumerate(reports):
            if failure:
                raise LabkitError(f"rank {rank} failed, so rank {self.rank} stops too. {failure}")
        for rank, (_, theirs) in enumerate(reports):
            for name, first in reports[0][1].items():
                if theirs[name] != first:
                    difference = f"{name} is {first} on rank 0, but {theirs[name]} on rank {rank}"
                    raise LabkitError(f"{difference}: expected the same on every rank")
        return result

    def sum(self, part: Tensor) -> Tensor:
        with self._collective():
            dist.all_reduce(part, group=self.group)
        return part

    def _gather(self, report: tuple[str, Facts]) -> list[tuple[str, Facts]]:
        reports = [report] * self.count
        with self._collective():
            dist.all_gather_object(reports, report, group=self.group)
        return reports

    @contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            guess = "One may have died, or missed this call"
            raise LabkitError(f"rank {self.rank} cannot reach the other ranks. {guess}: {error}") from error


def _own_gpu() -> torch.device:
    """A scheduler may show each rank its own GPU alone, hence the remainder."""
    local_rank = dist.get_node_local_rank(fallback_rank=torch.cuda.current_device())
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _fingerprint(tensor: Tensor) -> str:
    """Only a sum for each row leaves the device. Integers add up the same in any order, and NaN equals NaN."""
    sums = tensor.detach().contiguous().view(torch.int16).sum(-1, dtype=torch.int32)
    return f"{list(tensor.shape)} {tensor.dtype} with checksum {zlib.crc32(sums.cpu().numpy().tobytes()):08x}"
