"""Where runs go that happen at once. Any notebook may time something, so no two share a GPU."""

import os

from .machine import visible_gpus

Seat = dict[str, str]  # the environment variables that keep a run to its part of the machine


def find_seats(wanted: int) -> list[Seat]:
    """Fewer than wanted, if there are GPUs but not that many."""
    gpus = visible_gpus()
    count = min(wanted, len(gpus) or wanted)
    if count == 1:
        return [{}]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // count)))}
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]] or [threads] * count
