"""The inputs that a kernel is put through. Each stands for a way in which MoE kernels break."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..formats.act_quant import ActQuant
from ..formats.checks import FLOATS
from ..layer import MoELayer
from ..reference import activate, down_inputs, routed_product

LONG_BATCH = "a long batch"

_TOKENS = 64
_RAGGED_TOKENS = 67  # a prime, just past a tile
_CROWD = 131  # more than any one tile of an expert's rows holds
_DECISIVE = 1e4  # added to a logit, to force or forbid an expert
_MASSIVE_CHANNELS = 4
_MASSIVE_LENGTH = 8  # times that of the other tokens, as the first token of a text has
_FEW_TOKENS = 7  # for the paths that kernels keep for decoding
_LONG_TOKENS = 1031  # a prime, past the sizes at which kernels change their tiles or cut a batch into chunks
_SMALL = 2**-5
_CLAMPED_TOKENS = 128
_CLAMP_REACH = (1.0, 2.0)  # the RMS of gate or up, in limits. Much more leaves only signs, which rounding flips
_VALUES_SEARCHED = 2**21  # at a limit of 10, the clamp's order tips a few codes in 100,000
_MOST_TOKENS_SEARCHED = 2**14
_TOKENS_ON_EDGE = 16  # with as many controls a quarter of the case, which leaves the median row alone
_TIPPED = 2e-3  # of an expert's activation: enough to show in the output's bits
_LARGE_RMS = (256.0, 24.0)  # of gate and up. The first overflows float16 in their product; both overflow exp(gate)
_WEIGHT_OCTAVES = (-6.0, 1.0)
_HEADROOM = 4  # below the dtype's largest value, for a kernel's partial sums
_LARGEST_VALUE = 1e12  # whose square float32 can still add up
_DECODED_TOKENS = 3  # the fewest that have a stride, a padded token and a whole one
_FIRST_PART = 23  # tokens, of a batch that is split
_ROUTING = ("topk_weights", "topk_ids")
_BY_TOKEN = ("x", *_ROUTING)


class Case(NamedTuple):
    name: str
    x: Tensor  # [T, H]
    weights: Tensor  # float32 [T, k]
    ids: Tensor  # int64 [T, k], as the layer numbers its experts


def hard_cases(layer: MoELayer, dtype: torch.dtype) -> list[Case]:
    """Seeded. The routing is drawn, not taken from the router, so that each case is what its name says."""
    held = torch.tensor(layer._origin.held or range(layer.num_experts))
    count, hidden = len(held), layer.hidden_size
    top_k = min(layer.top_k, count)
    seeded = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu")

    def case(name: str, x: Tensor, preference: Tensor | float = 0.0) -> Case:
        places = (normal(len(x), count) + preference).topk(top_k).indices
        weights = (normal(len(x), top_k) / 2).softmax(1) * layer.spec.scaling
        return Case(name, x.to(layer.device, dtype), weights.to(layer.device), held[places].to(layer.device))

    place = torch.arange(count)
    cases = [case("typical", normal(_TOKENS, hidden)), case("one token", normal(1, hidden))]
    if count > top_k:
        empty = torch.tensor([count // 2, 0, count - 1][: count - top_k])
        cases.append(case("an empty expert", normal(_TOKENS // 2, hidden), -_DECISIVE * torch.isin(place, empty)))
    cases.append(case("all on one expert", normal(_CROWD, hidden), _DECISIVE * (place >= count - top_k)))
    cases.append(case("ragged sizes", normal(_RAGGED_TOKENS, hidden), -3.0 * place / count))

    outliers = normal(_TOKENS, hidden)
    outliers[0, :_MASSIVE_CHANNELS] = _MASSIVE_LENGTH * math.sqrt(hidden / _MASSIVE_CHANNELS)
    outliers[1] = 0  # its dynamic scale is 0 / 0 unless the kernel floors it
    outliers[2:4] *= _MASSIVE_LENGTH
    cases.append(case("outliers", outliers))
    cases.append(case("a few tokens", normal(_FEW_TOKENS, hidden)))

    turn = torch.arange(max(2 * count // top_k + 1, _FEW_TOKENS + 1))[:, None] * top_k
    cases.append(case("every expert", normal(len(turn), hidden), _DECISIVE * ((place - turn) % count < top_k)))
    cases.append(case(LONG_BATCH, normal(_LONG_TOKENS, hidden)))

    uneven = case("uneven weights", normal(_TOKENS, hidden))
    sums = torch.logspace(*_WEIGHT_OCTAVES, _TOKENS, base=2, dtype=torch.float32, device=layer.device)
    cases.append(uneven._replace(weights=uneven.weights * sums[:, None]))

    experts = layer._experts()
    roundings = [each.act_quant for each in experts.projections]
    # Right quantizers differ in the floor of their scales, and float16 has no digits left down there.
    if dtype != torch.float16 and all(each.format == "none" for each in roundings):
        cases.append(case("small tokens", _SMALL * normal(_TOKENS, hidden)))
    if experts.spec.limit != math.inf:
        searched = 0 if experts.down.act_quant.format == "none" else _VALUES_SEARCHED // (top_k * experts.up.rows)
        drawn = normal(max(_CLAMPED_TOKENS, min(searched, _MOST_TOKENS_SEARCHED)), hidden)
        cases += _at_the_clamp(layer, case("at the clamp", drawn))
    elif all(each.static_scale is None for each in roundings):  # which would only clip them
        cases += _large(layer, case("large tokens", normal(_TOKENS, hidden)))
    return cases


def _at_the_clamp(layer: MoELayer, case: Case) -> list[Case]:
    """Each token is scaled until the limit cuts a good share of its gate; every fourth, of its up."""
    gate, up = _rms_of_gate_and_up(layer, case)
    token = torch.arange(len(gate), device=gate.device)
    reach = torch.linspace(*_CLAMP_REACH, _CLAMPED_TOKENS, dtype=torch.float32, device=gate.device)
    factors = layer.spec.limit * reach[token % len(reach)] / up.where(token % 4 == 0, gate)
    return [_with_codes_on_edge(layer, each) for each in _scaled(layer, case, factors)]


def _with_codes_on_edge(layer: MoELayer, drawn: Case) -> Case:
    """Quantizing the activation hides the clamp's order, except in a token for which that tips a code.

    Some of those are picked from all that were drawn. So are controls, whose codes tip if the values that the clamp
    leaves alone are off by as little: a kernel with an approximate SiLU must not look like one that clamps too late.
    """
    if len(drawn.x) == _CLAMPED_TOKENS:
        return drawn
    experts, ids, x = layer._experts(), layer._held_ids(drawn.ids), layer._expert_inputs(drawn.x)
    activation = experts.spec
    gate, up = (routed_product(x, each, ids).flatten(0, 1) for each in (experts.gate or experts.up, experts.up))
    hidden, cut = activate(gate if experts.gate else None, up, activation), gate > activation.limit
    sharpness = activation.swiglu_alpha if activation.act_fn == "gpt-oss" else 1.0
    gap = math.exp(-sharpness * activation.limit)  # between the limit and its SiLU, as a share
    right = experts.down.act_quant.apply(hidden)
    picked = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    for nudge, count in (
        ((-gap if activation.clamp == "after" else gap) * cut, _TOKENS_ON_EDGE),
        (gap * ~cut, _TOKENS_ON_EDGE // 2),
        (-gap * ~cut, _TOKENS_ON_EDGE // 2),
    ):
        moved = (experts.down.act_quant.apply(hidden * (1 + nudge)) - right).norm(dim=1)
        tipped = (moved > _TIPPED * right.norm(dim=1)).view(ids.shape).any(1) & ~picked
        picked |= tipped & (tipped.cumsum(0) <= count)
    kept = picked.argsort(descending=True, stable=True)[:_CLAMPED_TOKENS]
    return Case(drawn.name, drawn.x[kept], drawn.weights[kept], drawn.ids[kept])


def _large(layer: MoELayer, case: Case) -> list[Case]:
    """As large as the dtype allows, to show a clamp that the layer does not have, and what overflows."""
    gate, up = _rms_of_gate_and_up(layer, case)
    return next(filter(None, (_scaled(layer, case, rms / (gate * up).sqrt()) for rms in _LARGE_RMS)), [])


def _rms_of_gate_and_up(layer: MoELayer, case: Case) -> tuple[Tensor, Tensor]:
    """Each [T], of the part that grows with the token."""
    experts, ids = layer._experts(), layer._held_ids(case.ids)
    linear = (replace(each, bias=None, act_quant=ActQuant()) for each in (experts.gate or experts.up, experts.up))
    gate, up = (routed_product(layer._expert_inputs(case.x), each, ids).square().mean((1, 2)).sqrt() for each in linear)
    return gate, up


def _scaled(layer: MoELayer, case: Case, factors: Tensor) -> list[Case]:
    """No case if a right kernel that keeps its intermediates in the dtype could overflow on it."""
    x = (case.x * factors[:, None]).to(case.x.dtype)
    most = min(torch.finfo(x.dtype).max / _HEADROOM, _LARGEST_VALUE)
    if not x.abs().max() <= most:
        return []
    output = layer.reference.routed(x, case.weights, case.ids)
    values = [output, *down_inputs(layer._expert_inputs(x), layer._experts(), layer._held_ids(case.ids))]
    return [case._replace(x=x)] if all(each.abs().max() <= most for each in values) else []


# What any right kernel obeys. Each invariant makes one case's call in another way, and must give that case's result.


Kernel = Callable[..., Tensor]


class Arguments(NamedTuple):
    x: Tensor
    w1: Any
    w2: Any
    topk_weights: Tensor
    topk_ids: Tensor

    def with_rows(self, change: Callable[[Tensor], Tensor], names: Collection[str] = _BY_TOKEN) -> "Arguments":
        """Quantized weights have no layout to change."""
        given = {name: getattr(self, name) for name in names}
        return self._replace(**{name: change(each) for name, each in given.items() if isinstance(each, Tensor)})


class Invariant(NamedTuple):
    call: Callable[[Kernel, Arguments], Tensor]
    may_refuse: bool = False  # by raising: only a wrong result that comes silently is a fault
    watched: Collection[str] = _BY_TOKEN  # which it must leave unwritten. The weights are too large to copy each time


def invariant_cases(typical: Case) -> list[Case]:
    """Slots of -1 are scattered, and fill one token. Other weights show a result that is kept by x or by the ids."""
    token, slot = (torch.arange(size, device=typical.ids.device) for size in typical.ids.shape)
    absent = ((token[:, None] + slot) % 5 == 0) | (token == 1)[:, None]
    padded = typical._replace(ids=typical.ids.masked_fill(absent, -1))

    def decoding(case: Case) -> Case:
        return Case(case.name, *(rows[:_DECODED_TOKENS] for rows in (case.x, case.weights, case.ids)))

    others = {
        "ids of -1": padded,
        "ids of -1, a few tokens": decoding(padded),
        "strided, a few tokens": decoding(typical),
        AFTER_ANOTHER: typical._replace(weights=typical.weights.flip(0)),
    }
    return [others.get(name, typical)._replace(name=name) for name in INVARIANTS]


def changing_inputs(x: Tensor, weights: Tensor, ids: Tensor, calls: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For so many calls, with the same load on each expert. The tokens are windows of one tensor, to save memory."""
    seeded = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (len(x) + calls, x.shape[1]), generator=seeded, device="cpu").to(x) * 2 - 1
    tokens = x[torch.arange(len(signs), device=x.device) % len(x)] * signs
    return [(tokens[call : call + len(x)], weights.roll(-call, 0), ids.roll(-call, 0)) for call in range(calls)]


def _laid_out(layout: Callable[[Tensor], Tensor], *names: str) -> Invariant:
    return Invariant(lambda kernel, arguments: kernel(*arguments.with_rows(layout, names)), may_refuse=True)


def _in_wider_rows(tensor: Tensor) -> Tensor:
    """Between the rows lie valid values, so that a kernel which ignores the stride is wrong and does not crash."""
    return torch.cat([tensor, tensor.flip(0)], -1)[..., : tensor.shape[-1]]


def _after_other_rows(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.flip(0), tensor])[len(tensor) :]


def _column_major(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def _reordered(kernel: Kernel, arguments: Arguments) -> Tensor:
    backwards = arguments.with_rows(lambda rows: rows.flip(0))
    return kernel(*backwards.with_rows(lambda slots: slots.roll(1, 1), _ROUTING)).flip(0)


def _in_two_parts(kernel: Kernel, arguments: Arguments) -> Tensor:
    parts = slice(_FIRST_PART), slice(_FIRST_PART, None)
    return torch.cat([kernel(*arguments.with_rows(itemgetter(part))).clone() for part in parts])


def _after_another_call(kernel: Kernel, arguments: Arguments) -> Tensor:
    """The same tensors hold new values, as an engine's static buffers do."""
    buffers = arguments.with_rows(lambda rows: rows.roll(1, 0))
    buffers.x.neg_()
    kernel(*buffers)
    for name in _BY_TOKEN:
        getattr(buffers, name).copy_(getattr(arguments, name))
    return kernel(*buffers)


class _EmptyIsNan(TorchFunctionMode):
    """Fresh memory is often zero, which hides a buffer that is read before it is written."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty) and result.dtype in FLOATS:
            result.fill_(torch.nan)
        return result


def _in_dirty_memory(kernel: Kernel, arguments: Arguments) -> Tensor:
    with _EmptyIsNan():
        return kernel(*arguments)


PLAIN_CALL = Invariant(lambda kernel, arguments: kernel(*arguments))
UNWRITTEN, AFTER_ANOTHER = "arguments left unwritten", "after another call"
INVARIANTS = {
    UNWRITTEN: PLAIN_CALL._replace(watched=Arguments._fields),
    "strided x": _laid_out(_in_wider_rows, "x"),
    "strided routing": _laid_out(_in_wider_rows, *_ROUTING),
    "strided weights": _laid_out(_in_wider_rows, "w1", "w2"),
    "strided, a few tokens": _laid_out(_in_wider_rows, *_BY_TOKEN),
    "column-major arguments": _laid_out(_column_major, *_BY_TOKEN),
    "offset arguments": _laid_out(_after_other_rows, *_BY_TOKEN),
    "int32 ids": _laid_out(Tensor.int, "topk_ids"),
    "ids of -1": Invariant(_in_dirty_memory, may_refuse=True),
    "ids of -1, a few tokens": Invariant(_in_dirty_memory, may_refuse=True),
    "another order": Invariant(_reordered),
    "a batch in two parts": Invariant(_in_two_parts),
    AFTER_ANOTHER: Invariant(_after_another_call),
    "uninitialized memory": Invariant(_in_dirty_memory),
}
