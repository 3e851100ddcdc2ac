"""The mistakes that can be made inside an expert. A new one is a small function and an entry in MISTAKES.

Those of routing, biases and the sum over the experts are in suspects.py.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ..formats.encoding import Encoding
from ..formats.fp8 import Fp8
from ..formats.integer import Integer, join_fields
from ..formats.mx import Mxfp4
from ..formats.nvfp4 import Nvfp4, under_one_global_scale
from ..formats.plain import Plain
from ..spec import GPT_OSS_ALPHA, ROLES
from .judge import Expert, Linear, Matrix, Misreading, Mistake

Change = Callable[[Linear], Linear | None]

_STEPS_TO_A_FIXED_POINT = 16


def _gated(make: Callable[..., Expert | None]) -> Callable[..., Expert | None]:
    """For a mistake that needs a gate, which it gets as its second argument."""
    return lambda expert, **options: None if expert.gate is None else make(expert, expert.gate, **options)


@_gated
def _swap_gate_and_up(expert: Expert, gate: Linear) -> Expert:
    return expert._replace(gate=expert.up, up=gate)


@_gated
def _swap_all_but_biases(expert: Expert, gate: Linear) -> Expert | None:
    if gate.bias is None:
        return None
    return expert._replace(gate=gate._replace(matrix=expert.up.matrix), up=expert.up._replace(matrix=gate.matrix))


@_gated
def _swap_all_but_global_scales(expert: Expert, _: Linear) -> Expert | None:
    return _under_global_scales(_swap_gate_and_up(expert), choose=lambda gate, up: (up, gate))


@_gated
def _under_global_scales(
    expert: Expert, gate: Linear, choose: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Expert | None:
    of_gate, of_up = gate.matrix.global_scale, expert.up.matrix.global_scale
    if of_gate is None or of_up is None or torch.equal(of_gate, of_up):
        return None
    for_gate, for_up = map(_ratio, choose(of_gate, of_up), (of_gate, of_up))
    return expert._replace(gate=gate._replace(factor=for_gate), up=expert.up._replace(factor=for_up))


def _one_global_scale(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Expert], Expert | None]:
    return partial(_under_global_scales, choose=lambda gate, up: (choose(gate, up), choose(gate, up)))


@_gated
def _merge_global_scales(expert: Expert, gate: Linear) -> Expert | None:
    first, second = gate.matrix.stored, expert.up.matrix.stored
    if not (isinstance(first, Nvfp4) and isinstance(second, Nvfp4)):
        return None
    for_gate, for_up = map(Matrix, under_one_global_scale(first, second))
    return expert._replace(gate=gate._replace(matrix=for_gate), up=expert.up._replace(matrix=for_up))


def _global_scale_to_the(power: int, linear: Linear) -> Linear | None:
    scale = linear.matrix.global_scale
    return None if scale is None else linear._replace(factor=_ratio(scale**power, scale))


def _ratio(used: Tensor, right: Tensor) -> Tensor:
    return (used / right).where(right != 0, 1.0)


def _without_clamp(expert: Expert) -> Expert | None:
    if expert.spec.limit == math.inf:
        return None
    return expert._replace(spec=replace(expert.spec, swiglu_limit=None))


@_gated
def _clamp_only_gate(expert: Expert, gate: Linear) -> Expert | None:
    bounded = gate._replace(bounds=(-math.inf, expert.spec.limit))
    return _without_clamp(expert._replace(gate=bounded))


@_gated
def _clamp_only_up(expert: Expert, _: Linear) -> Expert | None:
    limit = expert.spec.limit
    return _without_clamp(expert._replace(up=expert.up._replace(bounds=(-limit, limit))))


@_gated
def _clamp_after(expert: Expert, gate: Linear) -> Expert | None:
    limit, kind = expert.spec.limit, "gpt-oss" if expert.spec.act_fn == "gpt-oss" else expert.spec.clamp
    if limit == math.inf or kind == "after":
        return None
    if kind == "before":
        return expert._replace(spec=replace(expert.spec, clamp="after"))
    # gpt-oss's activation has no such order, but clamping the gate where it reaches the limit comes to the same.
    reach = limit
    for _ in range(_STEPS_TO_A_FIXED_POINT):
        reach = limit * (1 + math.exp(-expert.spec.swiglu_alpha * reach))
    return _clamp_only_up(expert._replace(gate=gate._replace(bounds=(-math.inf, reach))))


def _clamp_before(expert: Expert) -> Expert | None:
    if expert.spec.act_fn == "gpt-oss" or expert.spec.clamp != "after" or expert.spec.limit == math.inf:
        return None
    return expert._replace(spec=replace(expert.spec, clamp="before"))


@_gated
def _clamp_gate_from_below(expert: Expert, gate: Linear) -> Expert | None:
    limit = expert.spec.limit
    return None if limit == math.inf else expert._replace(gate=gate._replace(bounds=(-limit, math.inf)))


def _clamp_up_only_from_above(expert: Expert) -> Expert | None:
    return _clamp_only_gate(expert._replace(up=expert.up._replace(bounds=(-math.inf, expert.spec.limit))))


@_gated
def _add_gate_to_up(expert: Expert, gate: Linear) -> Expert:
    up = expert.up
    bias = up.bias if gate.bias is None or up.bias is None else gate.bias + up.bias
    return expert._replace(up=_plain(up, gate.matrix.values + up.matrix.values, bias))


def _input_scale_of(source: str, roles: Sequence[str], expert: Expert) -> Expert | None:
    if expert.up.act_quant.static_scale == expert.down.act_quant.static_scale:
        return None
    return _changed(lambda linear: linear._replace(act_quant=getattr(expert, source).act_quant), roles, expert)


def _swap_nibbles(matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    if not (isinstance(stored, Nvfp4 | Mxfp4) or (isinstance(stored, Integer) and stored.bits == 4)):
        return None
    return replace(stored, codes=with_nibbles_swapped(stored.codes))


def _swap_nibbles_of_zeros_too(matrix: Matrix) -> Encoding | None:
    stored = _swap_nibbles(matrix)
    if not isinstance(stored, Integer) or stored.zeros is None:
        return None
    return replace(stored, zeros=with_nibbles_swapped(stored.zeros))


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


def with_nibbles_swapped(words: Tensor) -> Tensor:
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


def _ignore_zero_points(matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    return replace(stored, zeros=None) if isinstance(stored, Integer) and stored.zeros is not None else None


def _with_scales(move: Callable[[Tensor], Tensor | None]) -> Misreading:
    """`move` takes the indices [N', K'] of any format's block scales, and gives those that are read in their place."""

    def misread(matrix: Matrix) -> Encoding | None:
        scales = matrix.stored.tensors().get("scales")
        if scales is None:
            return None
        places = torch.arange(scales.numel(), device=scales.device).view(scales.shape[1:])
        if (moved := move(places)) is None or torch.equal(moved := moved.reshape(places.shape), places):
            return None
        return _with_parts(matrix.stored, scales=scales.float().flatten()[moved[None]].to(scales.dtype))

    return misread


def _average_scales(axis: int, matrix: Matrix) -> Encoding | None:
    scales = matrix.stored.tensors().get("scales")
    if scales is None or scales.shape[axis] == 1:
        return None
    mean = scales.float().mean(axis, keepdim=True).expand_as(scales)
    return _with_parts(matrix.stored, scales=mean if scales.is_floating_point() else mean.round().to(scales.dtype))


def _with_parts(stored: Encoding, **parts: Any) -> Encoding:
    return replace(stored, **parts)


def _swizzled(places: Tensor) -> Tensor | None:
    """Blackwell's tensor cores take scales in tiles of 128 rows by 4, which hold rows 32 apart side by side."""
    rows, columns = places.shape
    return None if rows % 128 or columns % 4 else places.view(rows // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)


def _unswizzled(places: Tensor) -> Tensor | None:
    return None if (swizzled := _swizzled(places)) is None else swizzled.flatten().argsort()


def _scales_of_expert(which: Callable[[int], int], name: str, matrix: Matrix) -> Encoding | None:
    if name not in matrix.stored.tensors() or matrix.home is None:
        return None
    stack, place = matrix.home
    at = which(place) % stack.shape[0]
    return _with_parts(matrix.stored, **{name: stack.select(slice(at, at + 1)).unpacked().tensors()[name]})


def _scales_to_the(power: int, matrix: Matrix) -> Encoding | None:
    stored = matrix.stored
    if not isinstance(stored, Fp8 | Integer) or (isinstance(stored, Fp8) and stored.name == "fp8-tensor"):
        return None
    return _with_parts(stored, scales=stored.scales.float() ** power)


@_gated
def _trade_scales(expert: Expert, gate: Linear, *, sources: tuple[int, int]) -> Expert | None:
    first, second = (each.matrix.stored for each in (gate, expert.up))
    scales = [each.tensors().get("scales") for each in (first, second)]
    if type(first) is not type(second) or scales[0] is None or scales[1] is None or scales[0].shape != scales[1].shape:
        return None
    for_gate, for_up = (
        Matrix(_with_parts(each, scales=scales[at])) for each, at in zip((first, second), sources, strict=True)
    )
    return expert._replace(gate=gate._replace(matrix=for_gate), up=expert.up._replace(matrix=for_up))


@_gated
def _interleave(expert: Expert, gate: Linear, *, stored_so: bool) -> Expert:
    """Rows that alternate between gate and up are taken for two halves, or the other way round."""

    def misread(first: Tensor, second: Tensor) -> Sequence[Tensor]:
        if stored_so:
            return torch.stack([first, second], 1).flatten(0, 1).chunk(2)
        return torch.cat([first, second]).unflatten(0, (-1, 2)).unbind(1)

    up = expert.up
    values = misread(gate.matrix.values, up.matrix.values)
    biases = (None, None) if gate.bias is None or up.bias is None else misread(gate.bias, up.bias)
    gate, up = (_plain(up, each, bias) for each, bias in zip(values, biases, strict=True))
    return expert._replace(gate=gate, up=up)


def _one_ranks_share(rank: int, ranks: int, expert: Expert) -> Expert | None:
    """Tensor parallelism cuts I, and only the first rank adds down's bias."""
    width, rest = divmod(expert.down.matrix.stored.shape[2], ranks)
    if rest:
        return None
    values = expert.down.matrix.values
    kept = torch.arange(values.shape[1], device=values.device) // width == rank
    return expert._replace(down=_plain(expert.down, values * kept, None if rank else expert.down.bias))


def partial_sum(rank: int, ranks: int) -> Mistake:
    words = f"only part {rank + 1} of {ranks} of the intermediate channels is summed"
    words += f", as on rank {rank} before a tensor-parallel reduction"
    return Mistake("partial-sum", words, "combine", partial(_one_ranks_share, rank, ranks))


def _plain(linear: Linear, values: Tensor, bias: Tensor | None) -> Linear:
    return Linear(Matrix(Plain(values[None])), linear.act_quant, bias)


def _activated_by(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Expert], Expert | None]:
    return _gated(lambda expert, _: expert._replace(function=function))


def _reading(how: Misreading) -> Change:
    def change(linear: Linear) -> Linear | None:
        matrix = linear.matrix.misread(how)
        return None if matrix is None else linear._replace(matrix=matrix)

    return change


def _changed(change: Change, roles: Sequence[str], expert: Expert) -> Expert | None:
    changed: dict[str, Any] = {role: change(linear) for role in roles if (linear := getattr(expert, role))}
    return None if not changed or None in changed.values() else expert._replace(**changed)


def _in_any_matrices(fault: str, words: str, change: Change, typical: bool = False) -> Iterator[Mistake]:
    for scope, roles in _SCOPES.items():
        step = "down" if scope == "down" else "gate-up"
        yield Mistake(fault, f"{words} in {scope}", step, partial(_changed, change, roles), typical and roles == ROLES)


def _misread(fault: str, typical: int, forms: Mapping[str, Misreading]) -> Iterator[Mistake]:
    """The first `typical` forms are the usual ones."""
    for number, (words, how) in enumerate(forms.items()):
        yield from _in_any_matrices(fault, words, _reading(how), number < typical)


def _made(fault: str, step: str, typical: int, forms: Mapping[str, Callable[[Expert], Expert | None]]) -> list[Mistake]:
    return [Mistake(fault, words, step, make, number < typical) for number, (words, make) in enumerate(forms.items())]


_SCOPES = {"every matrix": ROLES, "gate and up": ("gate", "up"), **{role: (role,) for role in reversed(ROLES)}}
_NEARBY = (("next", 1), ("previous", -1))
_OTHER_EXPERTS: dict[str, Callable[[int], int]] = {
    "the next expert's {} read": lambda place: place + 1,
    "the previous expert's {} read": lambda place: place - 1,
    "the first expert's {} read for all": lambda _: 0,
}
_SCALE_MOVES: dict[str, Callable[[Tensor], Tensor | None]] = {
    **{f"those of the {which} block along K": partial(torch.roll, shifts=-by, dims=1) for which, by in _NEARBY},
    **{f"those of the {which} block along N": partial(torch.roll, shifts=-by, dims=0) for which, by in _NEARBY},
    "those of the first block along K": lambda places: places[:, :1].expand_as(places),
    "those of the first block along N": lambda places: places[:1].expand_as(places),
    "stored column-major and read row-major": lambda places: places.T,
    "stored row-major and read column-major": lambda places: places.view(places.shape[::-1]).T,
    "stored swizzled and read in plain order": _swizzled,
    "stored in plain order and read as swizzled": _unswizzled,
}
_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SiLU(gate) * up": lambda gate, up: silu(gate) * up,
    "GELU(gate) * up": lambda gate, up: gelu(gate) * up,
    "gate * sigmoid(1.702 gate) * up": lambda gate, up: gate * (GPT_OSS_ALPHA * gate).sigmoid() * up,
    "ReLU(gate) * up": lambda gate, up: gate.relu() * up,
    "ReLU(gate)^2 * up": lambda gate, up: gate.relu().square() * up,
    "sigmoid(gate) * up": lambda gate, up: gate.sigmoid() * up,
    "gate * up": lambda gate, up: gate * up,
    "SiLU(gate) alone": lambda gate, _: silu(gate),
    "SiLU(gate * up)": lambda gate, up: silu(gate * up),
}

CLAMP_MISTAKES = (
    *_made("no-clamp", "activation", 3, {
        "swiglu_limit is not applied": _without_clamp,
        "swiglu_limit is applied to gate, but not to up": _clamp_only_gate,
        "swiglu_limit is applied to up, but not to gate": _clamp_only_up,
    }),
    *_made("clamp-after-silu", "activation", 1, {"the gate is clamped after SiLU, not before": _clamp_after}),
    *_made("wrong-clamp", "activation", 1, {
        "the gate is clamped before SiLU, not after": _clamp_before,
        "the gate is clamped from below too": _clamp_gate_from_below,
        "up is clamped only from above": _clamp_up_only_from_above,
    }),
)  # fmt: skip

# No kernel does this. It is what scales from anywhere else in the matrix come to on average.
AVERAGED_SCALES = tuple(
    Mistake("", role, "", partial(_changed, _reading(partial(_average_scales, axis)), [role]))
    for role in ROLES
    for axis in (1, 2)
)

MISTAKES = (
    *_made("gate-up-swapped", "gate-up", 1, {
        "gate and up have changed places": _swap_gate_and_up,
        "gate and up have changed places, but not their biases": _swap_all_but_biases,
        "gate and up have changed places, but not their global scales": _swap_all_but_global_scales,
    }),
    *_made("gate-up-interleaved", "gate-up", 0, {
        "alternating rows of gate and up are read as two halves": partial(_interleave, stored_so=True),
        "the halves of gate and up are read as alternating rows": partial(_interleave, stored_so=False),
    }),
    *_made("gate-up-mixed", "gate-up", 0, {
        "gate's rows are read for up too": _gated(lambda expert, gate: expert._replace(up=gate)),
        "up's rows are read for gate too": _gated(lambda expert, _: expert._replace(gate=expert.up)),
        "gate is added to up, as by an accumulator that is not cleared between them": _add_gate_to_up,
    }),
    *_made("one-global-scale", "gate-up", 3, {
        "gate's global scale is used for up too": _one_global_scale(lambda gate, _: gate),
        "up's global scale is used for gate too": _one_global_scale(lambda _, up: up),
        "gate and up both get the larger global scale": _one_global_scale(torch.maximum),
        "gate and up both get the larger global scale, and the other's block scales are rounded again":
            _merge_global_scales,
    }),
    *CLAMP_MISTAKES,
    *_made("wrong-activation", "activation", 0, {
        f"the activation is {name}": _activated_by(function) for name, function in _FUNCTIONS.items()
    }),
    *_misread("nibbles-swapped", 1, {
        "each byte's two codes are read in the wrong order": _swap_nibbles,
        "codes and zero points are swapped in pairs": _swap_nibbles_of_zeros_too,
        "columns are swapped in pairs": _swap_nibbles_with_their_groups,
        "the two codes of each byte as AWQ packs them are swapped": partial(_swap_nibbles_as_awq_packs_them, False),
        "codes and zero points as AWQ packs them are swapped in pairs": partial(_swap_nibbles_as_awq_packs_them, True),
    }),
    *_misread("zero-point-off-by-one", 2, {
        "zero points are 1 too high": partial(_shift_zero_points, 1),
        "zero points are 1 too low": partial(_shift_zero_points, -1),
    }),
    *_misread("zero-points-ignored", 0, {"asymmetric weights are read as symmetric": _ignore_zero_points}),
    *_misread("g-idx-ignored", 1, {
        "column k takes group k // group_size, not g_idx[k],": _ignore_g_idx,
        "g_idx sorts the weights but not the inputs": _sort_only_the_weights,
    }),
    # Each expert has its own global scale, so these are not one factor on the output.
    *_in_any_matrices("gain", "the global scale is dropped", partial(_global_scale_to_the, 0)),
    *_in_any_matrices("gain", "the global scale is inverted", partial(_global_scale_to_the, -1)),
    *_misread("wrong-scales", 0, {
        "the scales are dropped": partial(_scales_to_the, 0),
        "the scales are inverted": partial(_scales_to_the, -1),
    }),
    *_misread("misplaced-scales", 0, {
        f"the scales are {words}": _with_scales(move) for words, move in _SCALE_MOVES.items()
    }),
    *_misread("misplaced-scales", 0, {
        words.format(subject): partial(_scales_of_expert, which, name)
        for name, subject in (("scales", "scales are"), ("global_scale", "global scale is"))
        for words, which in _OTHER_EXPERTS.items()
    }),
    *_made("misplaced-scales", "gate-up", 0, {
        "gate and up have each other's scales": partial(_trade_scales, sources=(1, 0)),
        "gate's scales are read for up too": partial(_trade_scales, sources=(0, 0)),
        "up's scales are read for gate too": partial(_trade_scales, sources=(1, 1)),
        "down's input scale is used for the first GEMM too": partial(_input_scale_of, "down", ("gate", "up")),
    }),
    *_made("misplaced-scales", "down", 0, {
        "the first GEMM's input scale is used for down too": partial(_input_scale_of, "up", ("down",)),
    }),
    *(partial_sum(rank, ranks) for ranks in (2, 4, 8, 16) for rank in range(ranks)),
)  # fmt: skip
