"""The mistakes that can be made inside an expert. A new one is a small function and an entry in MISTAKES."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Experts, Projection
from ..formats.act_quant import ActQuant
from ..formats.encoding import Encoding
from ..formats.fp8 import Fp8
from ..formats.integer import Integer, join_fields
from ..formats.mxfp4 import Mxfp4
from ..formats.nvfp4 import Nvfp4, under_one_global_scale
from ..formats.plain import Plain
from ..layer import MoELayer
from ..reference import activate, product
from ..spec import GPT_OSS_ALPHA, MoESpec

# MERGED One expert, taken apart so that a mistake can be made in it. Its variants share whatever they leave alone.


Misreading = Callable[["Matrix"], Encoding | None]  # None where the format does not allow it


class Matrix:
    """A stack of one matrix, as a checkpoint stores it. It is dequantized once, and so is each misreading."""

    def __init__(self, stored: Encoding) -> None:
        self.stored = stored
        self._misread: dict[Misreading, Matrix | None] = {}

    @cached_property
    def values(self) -> Tensor:
        return self.stored.dequantize()[0]

    @property
    def global_scale(self) -> Tensor | None:
        """The one scale over all its blocks, as [1]; or [N] where each row has its own."""
        if isinstance(self.stored, Nvfp4):
            return self.stored.global_scale.flatten()
        if isinstance(self.stored, Fp8) and self.stored.name == "fp8-tensor":
            return self.stored.scales.flatten()
        return None

    def misread(self, how: Misreading) -> "Matrix | None":
        if how not in self._misread:
            stored = how(self)
            self._misread[how] = None if stored is None else Matrix(stored)
        return self._misread[how]


class Linear(NamedTuple):
    """tokens @ matrix.T * factor + bias, kept within the bounds if it has any"""

    matrix: Matrix
    factor: Tensor | float
    bias: Tensor | float
    bounds: tuple[float, float] | tuple[()] = ()


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    spec: MoESpec


def take_expert(experts: Experts, place: int) -> Expert:
    """A layer's gate and up are stacks of their own, so each projection is a whole matrix."""

    def linear(projection: Projection) -> Linear:
        stored = projection.stack.select(slice(place, place + 1)).unpacked()
        return Linear(Matrix(stored), 1.0, 0.0 if projection.bias is None else projection.bias[place].float())

    return Expert(linear(experts.gate), linear(experts.up), linear(experts.down), experts.spec)


# MERGED The mistakes that can be made inside an expert. A new one is a small function and an entry in MISTAKES.


Change = Callable[[Linear], Linear | None]

_STEPS_TO_A_FIXED_POINT = 16


class Mistake(NamedTuple):
    fault: str
    words: str
    make: Callable[[Expert], Expert | None]  # None where this expert does not allow it
    typical: bool = True  # the form in which it is planted, to prove that a pass means something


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


# MERGED The reference, run one expert at a time with many mistakes at once.
#
# A replay is [S, R, H]: for each of S dtypes of the intermediates, a row for each of the R honest routings.


class Use(NamedTuple):
    """Where one expert is named, and what it rightly gives."""

    place: int  # in the layer's matrices
    tokens: Tensor  # [n], each once
    rows: Tensor  # [pairs]
    slots: Tensor  # [pairs]
    positions: Tensor  # [pairs]: in `tokens`
    result: Tensor  # [S, n, H], unweighted


class Arithmetic(NamedTuple):
    intermediates: Sequence[torch.dtype]  # each gives a replay of its own
    operands: torch.dtype
    first_outputs: torch.dtype


class Runner:
    """Runs variants of one expert on its tokens. Each first GEMM is done once, however many variants have it."""

    def __init__(self, experts: Experts, tokens: Tensor, arithmetic: Arithmetic) -> None:
        self._experts = experts
        self._intermediates, self._operands, self._first_outputs = arithmetic
        self._rounded = cache(lambda act_quant: act_quant.apply(tokens))
        self._products: dict[tuple[Matrix, ActQuant], Tensor] = {}

    def gate_and_up(self, expert: Expert) -> tuple[Tensor, Tensor]:
        return self._first(expert.gate, self._experts.gate.act_quant), self._first(
            expert.up, self._experts.up.act_quant
        )

    def __call__(self, expert: Expert) -> Tensor:
        gate, up = self.gate_and_up(expert)
        hidden = torch.stack([activate(gate, up, expert.spec, dtype) for dtype in self._intermediates])
        return self.down(expert, hidden)

    def down(self, expert: Expert, hidden: Tensor) -> Tensor:
        """[S, n, I] to [S, n, H]."""
        result = self._product(self._experts.down.act_quant.apply(hidden.flatten(0, 1)), expert.down) + expert.down.bias
        return result.unflatten(0, hidden.shape[:2])

    def _first(self, linear: Linear, act_quant: ActQuant) -> Tensor:
        if self._operands != torch.float32:  # the factor is then rounded with the weights, so nothing can be shared
            result = self._product(self._rounded(act_quant), linear) + linear.bias
        else:
            key = linear.matrix, act_quant
            if key not in self._products:
                self._products[key] = product(self._rounded(act_quant), linear.matrix.values)
            result = self._products[key] * linear.factor + linear.bias
        result = result.to(self._first_outputs).float()
        return result.clamp(*linear.bounds) if linear.bounds else result

    def _product(self, tokens: Tensor, linear: Linear) -> Tensor:
        if self._operands == torch.float32:
            return product(tokens, linear.matrix.values) * linear.factor
        matrix = (linear.matrix.values.T * linear.factor).T
        return product(tokens.to(self._operands).float(), matrix.to(self._operands).float())


class Part:
    """The routed experts or the shared one. `token` [R] is each row's token, and `ids` and `weights` are [R, k]."""

    def __init__(
        self,
        layer: MoELayer,
        x: Tensor,
        token: Tensor,
        ids: Tensor,
        weights: Tensor,
        arithmetic: Arithmetic,
    ) -> None:
        self.experts = layer._experts()
        self.weights = weights
        self._x = x
        self.arithmetic = arithmetic
        self.uses: dict[int, Use] = {}  # by the expert's id
        clamped = torch.zeros(2, dtype=torch.int64, device=x.device)
        limit = self.experts.spec.limit
        named = ids[layer._held_ids(ids) >= 0].unique()
        for number, place in zip(named.tolist(), layer._held_ids(named).tolist(), strict=True):
            rows, slots = torch.where(ids == number)
            tokens, positions = token[rows].unique(return_inverse=True)
            expert = take_expert(self.experts, place)
            run = Runner(self.experts, x[tokens], arithmetic)
            self.uses[number] = Use(place, tokens, rows, slots, positions, run(expert))
            gate, up = run.gate_and_up(expert)
            clamped += torch.stack([(gate > limit).sum(), (up.abs() > limit).sum()])
        self.clamped_gates, self.clamped_ups = clamped.tolist()
        self.right = self.total(weights)

    def total(self, weights: Tensor, without: Collection[int] = ()) -> Tensor:
        styles = len(self.arithmetic.intermediates)
        out = self._x.new_zeros(styles, len(weights), self._x.shape[1], dtype=torch.float32)
        for number, use in self.uses.items():
            if number not in without:
                out.index_add_(1, use.rows, weighted(use, use.result, weights))
        return out

    def replay(self, mistakes: Sequence[Mistake]) -> dict[Mistake, Tensor]:
        """Those of the mistakes that some expert in use allows."""
        replays: dict[Mistake, Tensor] = {}
        for use in self.uses.values():
            expert = take_expert(self.experts, use.place)
            run = Runner(self.experts, self._x[use.tokens], self.arithmetic)
            for mistake in mistakes:
                if (mistaken := mistake.make(expert)) is None:
                    continue
                if mistake not in replays:
                    replays[mistake] = self.right.clone()
                replays[mistake].index_add_(1, use.rows, weighted(use, run(mistaken) - use.result, self.weights))
        return replays


def weighted(use: Use, result: Tensor, weights: Tensor) -> Tensor:
    """An expert's share of each row that names it, as [S, pairs, H]."""
    return result[:, use.positions] * weights[use.rows, use.slots, None]
