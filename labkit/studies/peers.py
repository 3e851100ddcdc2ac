"""transformers' own MoE block, as a second opinion on the reference and as a peer to time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..analysis.comparison import compare
from ..bench.floor import layer_work
from ..bench.sweeps import Case, run_sweep
from ..checkpoints.room import free_bytes
from ..errors import LabkitError
from ..integrations.transformers_block import IMPLEMENTATIONS, transformers_block
from ..layer import MoELayer
from ..records import Sweep
from .lab import Lab
from .latency import layer_cases

# The block routes on 16-bit logits, which sends a few tokens elsewhere and blurs every routing weight. So it cannot
# be held to a kernel's limits: this bound on the median row only shows that it computes the same layer.
_MEDIAN_ROW_OF_A_PEER = 5e-2


def float32_output(lab: Lab, layer: MoELayer) -> Tensor:
    """With the activations unrounded. Raises if transformers is missing, or has no block for this layer."""
    _require_room(layer, torch.float32)
    return transformers_block(layer.replace(activations="none"), "eager", torch.float32)(lab.x)


def time_beside_transformers(
    lab: Lab, layers: Mapping[str, MoELayer], tokens: Sequence[int]
) -> tuple[Sweep, list[str]]:
    """The sweep, and the reason for each block that is missing from it."""
    cases = [case for name, layer in layers.items() for case in layer_cases(lab, f"labkit {name}", layer, tokens)]
    obstacles = []
    unrounded = next(iter(layers.values())).replace(activations="none")
    for implementation in IMPLEMENTATIONS:
        try:
            cases += _block_cases(lab, unrounded, implementation, tokens)
        except LabkitError as obstacle:
            obstacles.append(str(obstacle))
    sweep = run_sweep("Latency beside transformers' 16-bit block", lab.basis, cases, lab.device, graph=False)
    return sweep, list(dict.fromkeys(obstacles))


def _block_cases(lab: Lab, layer: MoELayer, implementation: str, tokens: Sequence[int]) -> Iterator[Case]:
    _require_room(layer, lab.x.dtype)
    block = transformers_block(layer, implementation, lab.x.dtype)
    # Only the shapes and dtypes matter to the floor, so these take no memory.
    stand_ins = {role: lab.x.new_zeros(()).expand(getattr(layer, role).shape) for role in ("gate", "up", "down")}
    sixteen_bits = layer.replace(**stand_ins)
    for count in tokens:
        x, _ = lab.batch(count)
        try:
            got = block(x)
        except RuntimeError as error:  # grouped_mm exists on some devices only
            raise LabkitError(f"its {implementation} block does not run on {lab.device}: {error}") from None
        found = compare(got, layer.reference(x))
        used = torch.inf if found.nonfinite else found.median_row / _MEDIAN_ROW_OF_A_PEER
        work = layer_work(sixteen_bits, x, layer.reference.route(x)[1])
        yield Case(f"transformers {implementation}", count, partial(block, x), used, work)


def _require_room(layer: MoELayer, dtype: torch.dtype) -> None:
    needed = 3 * layer.gate.shape.numel() * dtype.itemsize
    free = free_bytes(layer.device)
    if free is not None and needed > free / 2:
        raise LabkitError(f"its block needs {needed / 2**30:.1f} GiB for decoded weights, over half the free memory")
