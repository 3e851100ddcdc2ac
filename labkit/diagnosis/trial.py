"""What is being judged: a layer, its tokens and someone's output for them, and the routings that rounding allows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import Router, as_rows, read_ids, read_weights
from ..errors import LabkitError
from ..formats.act_quant import ActQuant
from ..formats.checks import dtype_name, read_floats, require_shape
from ..layer import MoELayer, Routing
from ..reference import add_rms_norm, adjusted, choose_experts, ranking, router_logits
from .results import named

_COARSEST_FIRST = (torch.bfloat16, torch.float16, torch.float32)
_FEWEST_VALUES_TO_TELL_A_DTYPE = 16
_OTHER_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True, eq=False)
class Trial:
    layer: MoELayer
    x: Tensor  # [T, H]
    output: Tensor  # float32 [T, H]
    input_ids: Tensor | None
    routing: Routing | None  # None: the layer's router decides
    numbers: Tensor  # [T]: each token's place among the caller's, of which the non-finite ones are left out
    dtype: torch.dtype  # what the output was computed in
    notes: tuple[str, ...]
    left_out: tuple[int, ...]  # the caller's numbers of the non-finite tokens
    unrouted: tuple[int, ...]  # those of them whose x is finite, so that the caller's router is at fault
    has_router: bool = True  # False for a kernel that is handed its routing
    noise: Tensor | None = None  # [T]: the L2 of an error that is known to come from how the output was obtained
    # What the replays round on top of what each of them does.
    operands: torch.dtype = torch.float32  # of each GEMM, once they are dequantized
    first_outputs: torch.dtype = torch.float32  # gate and up, even where SiLU and their product stay in float32

    @property
    def rounds_activations(self) -> bool:
        return any(rounding.format != "none" for rounding in roundings_of(self.layer))

    def numbered(self, chosen: Tensor) -> tuple[int, ...]:
        """The caller's numbers of the tokens in a mask."""
        return tuple(self.numbers[chosen].tolist())

    def on_tokens(self, places: Tensor) -> "Trial":
        """A few tokens reach few experts, so an explanation that fails on them is ruled out quickly."""
        routing = None if self.routing is None else (self.routing[0][places], self.routing[1][places])
        input_ids = None if self.input_ids is None else self.input_ids[places]
        x, output, numbers = self.x[places], self.output[places], self.numbers[places]
        noise = None if self.noise is None else self.noise[places]
        return replace(self, x=x, output=output, input_ids=input_ids, routing=routing, numbers=numbers, noise=noise)


def roundings_of(layer: MoELayer) -> list[ActQuant]:
    """Of the input of each GEMM, the shared expert's included."""
    parts = [part._experts() for part in (layer, layer.shared_expert) if part is not None]
    return [projection.act_quant for part in parts for projection in part.projections]


def read_layer(layer: object) -> MoELayer:
    if not isinstance(layer, MoELayer):
        raise LabkitError(f"layer is a {type(layer).__name__}: expected an MoELayer, such as load_moe gives")
    if layer.shared_expert is not None and layer.shared_expert.shared_expert is not None:
        raise LabkitError("layer's shared expert has a shared expert of its own: expected at most one")
    alone = layer._is_only_its_shared_expert and "final_norm" not in layer.extras
    return layer.shared_expert if layer.shared_expert and alone else layer


def read_trial(layer: object, x: object, output: object, input_ids: object, routing: object) -> Trial:
    """Tensors are moved to the layer's device, since saved ones come back on the CPU."""
    layer = read_layer(layer)
    x = layer._read_tokens(read_floats("x", x).to(layer.device))
    output = read_floats("output", output).to(layer.device)
    rows = as_rows(x)
    if output.shape[-1:] != x.shape[-1:] or output.numel() != x.numel():
        require_shape("output", output, x.shape)
    if len(rows) == 0:
        raise LabkitError(f"no data: x has shape {list(x.shape)}, so there is nothing to judge")
    given = None if routing is None else read_routing(routing, x, layer)
    token_ids = None
    if given is None or input_ids is not None:
        token_ids = layer._router().read_input_ids(_as_engines_keep(input_ids, x, 0), x, check_values=True)

    kept = rows.isfinite().all(1)
    unrouted: tuple[int, ...] = ()
    if given is not None:
        routed = given[0].isfinite().all(1)
        unrouted = tuple((kept & ~routed).nonzero().flatten().tolist())
        kept &= routed
        given = given[0][kept], given[1][kept]
    if not kept.any():
        raise LabkitError("no data: every token has a NaN or an infinity in x or in its routing weights")
    notes = []
    left_out = () if kept.all() else tuple((~kept).nonzero().flatten().tolist())
    if left_out:
        notes.append(f"Left out, for a non-finite input: {named('token', left_out)}.")
    rows, output = rows[kept], as_rows(output)[kept]
    dtype = _working_dtype(rows, output)
    if dtype not in (rows.dtype, output.dtype):
        notes.append(f"x and the output hold only {dtype_name(dtype)} values, so they are judged as that.")
    elif dtype != rows.dtype:
        notes.append(f"The output is in {dtype_name(dtype)}, so it is held to that dtype's limits, not to those of x.")
    token_ids = None if token_ids is None else token_ids[kept]
    numbers = kept.nonzero().flatten()
    return Trial(layer, rows, output.float(), token_ids, given, numbers, dtype, tuple(notes), left_out, unrouted)


def read_routing(routing: object, x: Tensor, layer: MoELayer) -> Routing:
    if not isinstance(routing, tuple | list) or len(routing) != 2:
        raise LabkitError(f"routing is a {type(routing).__name__}: expected the pair (topk_weights, topk_ids)")
    weights, ids = (_as_engines_keep(each, x, 1) for each in routing)
    ids = read_ids(ids, x, len(layer.router), check_values=True)
    return as_rows(read_weights(weights, ids, x)).float(), as_rows(ids).long()


def _as_engines_keep(value: object, x: Tensor, own_axes: int) -> object:
    """An engine has integer types of its own, and may flatten the tokens of x alone. The caller checks the result."""
    if not isinstance(value, Tensor):
        return value
    tensor = (value.long() if value.dtype in _OTHER_INTEGERS else value).to(x.device)
    leading = tensor.shape[: tensor.ndim - own_axes]
    if x.ndim == 2 and len(leading) > 1 and leading.numel() == len(x):
        return tensor.flatten(0, len(leading) - 1)
    return tensor


def _working_dtype(x: Tensor, output: Tensor) -> torch.dtype:
    """The coarser of the two. People often widen both before saving them, which the values still show."""
    telling = int(output.count_nonzero()) >= _FEWEST_VALUES_TO_TELL_A_DTYPE

    def holds(dtype: torch.dtype) -> bool:
        return all(torch.equal(each.to(dtype).float(), each.float()) for each in (x, output))

    return next(dtype for dtype in _COARSEST_FIRST if dtype in (x.dtype, output.dtype) or (telling and holds(dtype)))


# An output says nothing of its routing, and a near tie that falls the other way changes a whole row. So each token gets
# one row for each routing that rounding allows, and is later held to the nearest.


_NUDGES = 48  # a given pair trades places in one of four, so it is missed once in a million
_TIE = 2e-6
_LOGITS_AT_ONCE = 2**22
_SMALLEST_NUDGE = 1e-5  # the order of a float32 sum moves a logit by this share


class Routings(NamedTuple):
    """R rows, of which the first T are the reference's own, or the caller's."""

    token: Tensor  # [R]
    ids: Tensor  # [R, k]
    weights: Tensor  # [R, k]
    unnormalized: Tensor | None  # [R, k]: the weights without renormalization, if the layer has any
    flipped: Tensor  # [R]: other experts than in the token's first row
    narrow: Tensor  # [R]: weights from logits in 16 bits
    tied: Tensor  # [T]: the last expert chosen and the first one left out rank the same


def correct_routings(trial: Trial) -> Routings:
    rule = replace(trial.layer._router(), logit_bias=None)
    versions = list(_logit_versions(trial))
    token = torch.arange(len(trial.x), device=trial.x.device)
    if trial.routing is None:
        ids = choose_experts(versions[0], rule, trial.input_ids)[1]
        others = _other_choices(versions, ids, rule, trial.dtype)
        token, ids = torch.cat([token, others[:, 0]]), torch.cat([ids, others[:, 1:]])
        weights = torch.cat([_weights_of(ids, logits[token], rule) for logits in versions])
    else:
        ids = trial.routing[1]
        weights = trial.routing[0].repeat(len(versions), 1)
    unnormalized = None
    if rule.spec.renormalize and trial.has_router:
        plain = replace(rule, spec=replace(rule.spec, renormalize=False))
        unnormalized = torch.cat([_weights_of(ids, logits[token], plain) for logits in versions])
    row = torch.arange(len(weights), device=token.device)
    return Routings(
        token=token.repeat(len(versions)),
        ids=ids.repeat(len(versions), 1),
        weights=weights,
        unnormalized=unnormalized,
        flipped=row % len(token) >= len(trial.x),
        narrow=row >= len(token),
        tied=_tied(versions[0], rule),
    )


def plain_logits(layer: MoELayer, x: Tensor, operands: torch.dtype = torch.float32) -> Tensor:
    """Before their bias, scale and cap."""
    normed = add_rms_norm(x, None, layer.extras.get("router_norm"), layer.spec.norm_eps)
    return router_logits(normed.to(operands), layer.router.detach().to(operands))


def _logit_versions(trial: Trial) -> Iterator[Tensor]:
    """The logits with their bias: in float32, then as routers that work in 16 bits have them."""
    router = trial.layer.router.detach()
    logits = plain_logits(trial.layer, trial.x)
    bias = trial.layer._router().logit_bias
    biased = logits if bias is None else logits + bias
    yield biased
    if not trial.has_router:
        return
    for dtype in (torch.bfloat16,) if trial.dtype == torch.bfloat16 else (torch.bfloat16, torch.float16):
        yield biased.to(dtype).float()
        if bias is not None:
            yield logits.to(dtype).float() + bias
    # The router's own weights, or what its norm gives, are narrowed with the model's.
    if trial.dtype != torch.float32 and (router.dtype != trial.dtype or "router_norm" in trial.layer.extras):
        yield (plain_logits(trial.layer, trial.x, trial.dtype) + (0 if bias is None else bias)).to(trial.dtype).float()


def _other_choices(versions: list[Tensor], ids: Tensor, rule: Router, dtype: torch.dtype) -> Tensor:
    """Rows of (token, its k experts). Nudging the logits finds them under any rule, groups of experts included."""
    if rule.hash_table is not None:
        return ids.new_empty(0, 1 + rule.spec.top_k)

    def in_order(chosen: Tensor) -> Tensor:
        return chosen if rule.spec.score == "sparsemixer" else chosen.sort().values  # its weights depend on the order

    own = in_order(ids)
    token = torch.arange(len(ids), device=ids.device)
    found = []
    for batch in chain([torch.stack(versions)], _nudged(versions[0], dtype)):
        chosen = in_order(choose_experts(batch.flatten(0, 1), rule)[1]).unflatten(0, batch.shape[:2])
        differs = (chosen != own).any(2)
        found.append(torch.cat([token.expand_as(differs)[differs][:, None], chosen[differs]], 1))
    choices = torch.cat(found)
    return choices.unique(dim=0) if len(choices) else choices


def _nudged(logits: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Batches [n, T, E] of the logits, each moved up or down by about one step of the dtype."""
    step = max(torch.finfo(dtype).eps, _SMALLEST_NUDGE) * (logits.abs() + 1)  # the 1 is for rounded scores
    seeded = torch.Generator(logits.device).manual_seed(0)
    at_once = max(1, _LOGITS_AT_ONCE // logits.numel())
    for start in range(0, _NUDGES, at_once):
        draw = logits.new_empty(min(at_once, _NUDGES - start), *logits.shape).uniform_(-0.5, 0.5, generator=seeded)
        yield logits + step * (draw + draw.sign() / 2)


def _weights_of(ids: Tensor, logits: Tensor, rule: Router) -> Tensor:
    """Fixed experts are a hash layer with a table row for each token."""
    return choose_experts(
        logits, replace(rule, hash_table=ids.clamp(min=0)), torch.arange(len(ids), device=ids.device)
    )[0]


def _tied(logits: Tensor, rule: Router) -> Tensor:
    if rule.hash_table is not None or rule.spec.top_k == logits.shape[1]:
        return torch.zeros(len(logits), dtype=torch.bool, device=logits.device)
    merits = ranking(adjusted(logits, rule), rule).topk(rule.spec.top_k + 1).values
    # Even two equal rows of a router can give logits that differ in their last bits.
    return merits[:, -2] - merits[:, -1] <= _TIE * merits[:, 0].abs().clamp(min=1)
