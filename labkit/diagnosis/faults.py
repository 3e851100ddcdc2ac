"""The mistakes that can be made inside an expert. A new one is a small function and an entry in MISTAKES."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats.encoding import Encoding
from ..formats.integer import Integer, join_fields
from ..formats.mxfp4 import Mxfp4
from ..formats.nvfp4 import Nvfp4, under_one_global_scale
from ..formats.plain import Plain
from ..spec import GPT_OSS_ALPHA
from .replay import Expert, Linear, Matrix, Misreading, Mistake

Change = Callable[[Linear], Linear | None]

_STEPS_TO_A_FIXED_POINT = 16


def _swap_gate_and_up(expert: Expert) -> Expert:
    return expert._replace(gate=expert.up, up=expert.gate)


def _swap_all_but_biases(expert: Expert) -> Expert | None:
    gate, up = expert.gate, expert.up
    if not isinstance(gate.bias, Tensor):
        return None
    return expert._replace(gate=gate._replace(matrix=up.matrix), up=up._replace(matrix=gate.matrix))


def _swap_all_but_global_scales(expert: Expert) -> Expert | None:
    return _under_global_scales(lambda gate, up: (up, gate), _swap_gate_and_up(expert))


def _under_global_scales(choose: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], expert: Expert) -> Expert | None:
    gate, up = expert.gate.matrix.global_scale, expert.up.matrix.global_scale
    if gate is None or up is None or torch.equal(gate, up):
        return None
    for_gate, for_up = choose(gate, up)
    return expert._replace(
        gate=expert.gate._replace(factor=_ratio(for_gate, gate)), up=expert.up._replace(factor=_ratio(for_up, up))
    )


def _one_global_scale(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Expert], Expert | None]:
    return partial(_under_global_scales, lambda gate, up: (choose(gate, up), choose(gate, up)))


def _merge_global_scales(expert: Expert) -> Expert | None:
    gate, up = expert.gate.matrix.stored, expert.up.matrix.stored
    if not (isinstance(gate, Nvfp4) and isinstance(up, Nvfp4)) or torch.equal(gate.global_scale, up.global_scale):
        return None
    for_gate, for_up = map(Matrix, under_one_global_scale(gate, up))
    return expert._replace(gate=expert.gate._replace(matrix=for_gate), up=expert.up._replace(matrix=for_up))


def _global_scale_to_the(power: int, linear: Linear) -> Linear | None:
    scale = linear.matrix.global_scale
    return None if scale is None else linear._replace(factor=_ratio(scale**power, scale))


def _ratio(used: Tensor, right: Tensor) -> Tensor:
    return (used / right).where(right != 0, 1.0)


def _without_clamp(expert: Expert) -> Expert | None:
    if expert.spec.limit == math.inf:
        return None
    return expert._replace(spec=replace(expert.spec, swiglu_limit=None))


def _clamp_only_gate(expert: Expert) -> Expert | None:
    bounded = expert.gate._replace(bounds=(-math.inf, expert.spec.limit))
    return _without_clamp(expert._replace(gate=bounded))


def _clamp_only_up(expert: Expert) -> Expert | None:
    limit = expert.spec.limit
    return _without_clamp(expert._replace(up=expert.up._replace(bounds=(-limit, limit))))


def _clamp_after(expert: Expert) -> Expert | None:
    limit, kind = expert.spec.limit, expert.spec.clamp if expert.spec.act_fn == "swiglu" else expert.spec.act_fn
    if limit == math.inf or kind == "after":
        return None
    if kind == "before":
        return expert._replace(spec=replace(expert.spec, clamp="after"))
    # gpt-oss's activation has no such order, but clamping the gate where it reaches the limit comes to the same.
    reach = limit
    for _ in range(_STEPS_TO_A_FIXED_POINT):
        reach = limit * (1 + math.exp(-GPT_OSS_ALPHA * reach))
    return _clamp_only_up(expert._replace(gate=expert.gate._replace(bounds=(-math.inf, reach))))


def _clamp_before(expert: Expert) -> Expert | None:
    if (expert.spec.act_fn, expert.spec.clamp) != ("swiglu", "after") or expert.spec.limit == math.inf:
        return None
    return expert._replace(spec=replace(expert.spec, clamp="before"))


def _clamp_gate_from_below(expert: Expert) -> Expert | None:
    limit = expert.spec.limit
    return None if limit == math.inf else expert._replace(gate=expert.gate._replace(bounds=(-limit, math.inf)))


def _clamp_up_only_from_above(expert: Expert) -> Expert | None:
    return _clamp_only_gate(expert._replace(up=expert.up._replace(bounds=(-math.inf, expert.spec.limit))))


def _swap_nibbles(matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    if not (isinstance(stored, Nvfp4 | Mxfp4) or (isinstance(stored, Integer) and stored.bits == 4)):
        return None
    return replace(stored, codes=_swapped(stored.codes))


def _swap_nibbles_of_zeros_too(matrix: Matrix) -> Encoding | None:
    stored = _swap_nibbles(matrix)
    if not isinstance(stored, Integer) or stored.zeros is None:
        return None
    return replace(stored, zeros=_swapped(stored.zeros))


def _swap_nibbles_with_their_groups(matrix: Matrix) -> Encoding | None:
    stored = _swap_nibbles(matrix)
    if not isinstance(stored, Integer) or stored.g_idx is None:
        return None
    return replace(stored, g_idx=stored.g_idx.unflatten(1, (-1, 2)).flip(2).flatten(1))


def _swap_nibbles_as_awq_packs_them(zeros_too: bool, matrix: Matrix) -> Encoding | None:
    """AWQ packs along N, and a byte holds the rows n and n + 2."""
    stored = matrix.stored
    if not isinstance(stored, Integer) or stored.bits != 4 or stored.zeros is None or stored.shape[1] % 8:
        return None
    partner = torch.arange(stored.shape[1], device=stored.device) ^ 2
    zeros = join_fields(stored.zero_points()[:, partner].mT, 4).mT if zeros_too else stored.zeros
    return replace(stored, codes=stored.codes[:, partner], zeros=zeros)


def _swapped(words: Tensor) -> Tensor:
    pairs = words.flatten().contiguous().view(torch.uint8)
    return (pairs << 4 | pairs >> 4).view(words.dtype).view(words.shape)


def _shift_zero_points(shift: int, matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    if not isinstance(stored, Integer):
        return None
    in_order = torch.arange(stored.shape[2], device=stored.device) // stored.group_size
    groups = in_order if stored.g_idx is None else stored.g_idx[0].long()
    return Plain(matrix.values - shift * stored.scales.float()[:, :, groups])


def _ignore_g_idx(matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    return replace(stored, g_idx=None) if isinstance(stored, Integer) and stored.g_idx is not None else None


def _sort_only_the_weights(matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    if not isinstance(stored, Integer) or stored.g_idx is None:
        return None
    return Plain(matrix.values[None, :, stored.g_idx[0].argsort(stable=True)])


def _reading(how: Misreading) -> Change:
    def change(linear: Linear) -> Linear | None:
        matrix = linear.matrix.misread(how)
        return None if matrix is None else linear._replace(matrix=matrix)

    return change


_SCOPES = {
    "gate, up and down": ("gate", "up", "down"),
    "gate and up": ("gate", "up"),
    "down": ("down",),
    "gate": ("gate",),
    "up": ("up",),
}


def _in_any_matrices(fault: str, words: str, change: Change, typical: bool = True) -> Iterator[Mistake]:
    def make(roles: tuple[str, ...], expert: Expert) -> Expert | None:
        changed: dict[str, Any] = {role: change(getattr(expert, role)) for role in roles}
        return None if any(each is None for each in changed.values()) else expert._replace(**changed)

    for scope, roles in _SCOPES.items():
        yield Mistake(fault, f"{words} in {scope}", partial(make, roles), typical and len(roles) == 3)


CLAMP_MISTAKES = (
    Mistake("no-clamp", "swiglu_limit is not applied", _without_clamp),
    Mistake("no-clamp", "swiglu_limit is applied to gate, but not to up", _clamp_only_gate),
    Mistake("no-clamp", "swiglu_limit is applied to up, but not to gate", _clamp_only_up),
    Mistake("clamp-after-silu", "the gate is clamped after SiLU, not before", _clamp_after),
    Mistake("wrong-clamp", "the gate is clamped before SiLU, not after", _clamp_before),
    Mistake("wrong-clamp", "the gate is clamped from below too", _clamp_gate_from_below, typical=False),
    Mistake("wrong-clamp", "up is clamped only from above", _clamp_up_only_from_above, typical=False),
)

MISTAKES = (
    Mistake("gate-up-swapped", "gate and up have changed places", _swap_gate_and_up),
    Mistake(
        "gate-up-swapped", "gate and up have changed places, but not their biases", _swap_all_but_biases, typical=False
    ),
    Mistake(
        "gate-up-swapped",
        "gate and up have changed places, but not their global scales",
        _swap_all_but_global_scales,
        typical=False,
    ),
    Mistake("one-global-scale", "gate's global scale is used for up too", _one_global_scale(lambda gate, _: gate)),
    Mistake("one-global-scale", "up's global scale is used for gate too", _one_global_scale(lambda _, up: up)),
    Mistake("one-global-scale", "gate and up both get the larger global scale", _one_global_scale(torch.maximum)),
    Mistake(
        "one-global-scale",
        "gate and up both get the larger global scale, and the other's block scales are rounded again",
        _merge_global_scales,
        typical=False,
    ),
    *CLAMP_MISTAKES,
    *_in_any_matrices("nibbles-swapped", "each byte's two codes are read in the wrong order", _reading(_swap_nibbles)),
    *_in_any_matrices(
        "nibbles-swapped",
        "codes and zero points are swapped in pairs",
        _reading(_swap_nibbles_of_zeros_too),
        typical=False,
    ),
    *_in_any_matrices(
        "nibbles-swapped", "columns are swapped in pairs", _reading(_swap_nibbles_with_their_groups), typical=False
    ),
    *_in_any_matrices(
        "nibbles-swapped",
        "the two codes of each byte as AWQ packs them are swapped",
        _reading(partial(_swap_nibbles_as_awq_packs_them, False)),
        typical=False,
    ),
    *_in_any_matrices(
        "nibbles-swapped",
        "codes and zero points as AWQ packs them are swapped in pairs",
        _reading(partial(_swap_nibbles_as_awq_packs_them, True)),
        typical=False,
    ),
    *_in_any_matrices("zero-point-off-by-one", "zero points are 1 too high", _reading(partial(_shift_zero_points, 1))),
    *_in_any_matrices("zero-point-off-by-one", "zero points are 1 too low", _reading(partial(_shift_zero_points, -1))),
    *_in_any_matrices("g-idx-ignored", "column k takes group k // group_size, not g_idx[k],", _reading(_ignore_g_idx)),
    *_in_any_matrices(
        "g-idx-ignored", "g_idx sorts the weights but not the inputs", _reading(_sort_only_the_weights), typical=False
    ),
    # Each expert has its own global scale, so these are not one factor on the output.
    *_in_any_matrices("gain", "the global scale is dropped", partial(_global_scale_to_the, 0), typical=False),
    *_in_any_matrices("gain", "the global scale is inverted", partial(_global_scale_to_the, -1), typical=False),
)
