"""What is being judged, from arguments or a file: a layer, its tokens, an output, and the routings rounding allows."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..arguments import Router, as_rows, read_ids, read_weights
from ..checkpoints.config import printable_errors
from ..checkpoints.loading import Location, read_path
from ..display import named
from ..errors import LabkitError, printable
from ..files import write_bytes
from ..formats.act_quant import ActQuant
from ..formats.checks import choose, dtype_name, read_floats, require_shape
from ..layer import MoELayer, Routing
from ..reference import add_rms_norm, adjusted, choose_experts, ranking, router_logits
from .cases import Case

FOR_EACH_SLOT = ("gate_out", "up_out", "activation", "down_out")
STAGES = ("router_logits", *FOR_EACH_SLOT, "shared_out")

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


def read_stages(stages: object, trial: Trial, tokens: int) -> dict[str, Tensor]:
    """Each as [T, N] or [T, k, N]. `tokens` counts all of the caller's."""
    if not isinstance(stages, Mapping):
        raise LabkitError(f"stages is a {type(stages).__name__}: expected a mapping from {', '.join(STAGES)}")
    layer = trial.layer
    widths = {"router_logits": len(layer.router), "down_out": layer.down.shape[1], "shared_out": layer.hidden_size}
    read = {}
    for typed, value in stages.items():
        name = choose("stage", typed, STAGES)
        tensor = read_floats(f"stage {name}", value)
        shape = [tokens, widths.get(name, layer.up.shape[1])]
        if name in FOR_EACH_SLOT:
            if trial.routing is None:
                raise LabkitError(f"stage {name} is in the order of topk_ids: give the routing too")
            shape.insert(1, trial.routing[1].shape[1])
        if name == "shared_out" and layer.shared_expert is None:
            raise LabkitError("stage shared_out was given, but the layer has no shared expert")
        if name == "gate_out" and layer.gate is None:
            raise LabkitError("stage gate_out was given, but the layer's experts have no gate")
        if tensor.shape[-1:] != (shape[-1],) or tensor.numel() != torch.Size(shape).numel():
            raise LabkitError(f"stage {name} has shape {list(tensor.shape)}: expected {shape}")
        read[name] = tensor.to(layer.device).reshape(shape)[trial.numbers]
    return read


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


# Files of inputs and outputs: those saved from an engine, and the replay that a failed check leaves.


_HEADER = "labkit_replay"  # its value is JSON
_FORMAT = 1
_OTHER_NAMES = {"x": ("hidden_states", "input"), "output": ("y", "out")}
_NAMES = ("x", "output", "topk_weights", "topk_ids", "input_ids", *STAGES)
_MOST_LISTED = 8


class Saved(NamedTuple):
    path: Path
    tensors: Mapping[str, Tensor]
    routing: Routing | None
    is_replay: bool  # then the output is of the routed experts alone

    def get(self, name: str) -> Tensor | None:
        key = self._key_of(name)
        return None if key is None else self.tensors[key]

    def need(self, name: str) -> Tensor:
        if (tensor := self.get(name)) is None:
            names = " or ".join(_spellings(name))
            raise LabkitError(f"{self.path} has no tensor named {names}: it has {_listed(self.tensors) or 'none'}")
        return tensor

    def describe(self) -> str:
        """A tensor that is passed over, or taken for another, would otherwise look like a fault of the engine."""
        read = {key: name for name in _NAMES if (key := self._key_of(name))}
        words = f"Read: {', '.join(key if key == name else f'{key} as {name}' for key, name in read.items())}."
        unread = _listed(self.tensors.keys() - read.keys())
        return f"{words} Not read: {unread}." if unread else words

    def _key_of(self, name: str) -> str | None:
        return next((key for key in _spellings(name) if key in self.tensors), None)

    @property
    def stages(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in STAGES if name in self.tensors}


def _spellings(name: str) -> tuple[str, ...]:
    return name, *_OTHER_NAMES.get(name, ())


def _listed(keys: Collection[str]) -> str:
    rest = len(keys) - _MOST_LISTED
    return printable(", ".join(sorted(keys)[:_MOST_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")


@printable_errors()
def read_saved(name: str, location: Location, layer: MoELayer | None = None) -> Saved:
    path = read_path(name, location)
    if not path.is_file():
        raise LabkitError(f"{name}: there is no file {path}: expected a .safetensors file")
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_HEADER)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
    except (SafetensorError, OSError) as error:
        raise LabkitError(f"{name}: {path} cannot be read as safetensors: {error}") from None
    if header is not None and layer is not None:
        _check_header(path, header, layer)
    saved = Saved(path, tensors, None, header is not None)
    if "topk_weights" in tensors or "topk_ids" in tensors:
        return saved._replace(routing=(saved.need("topk_weights"), saved.need("topk_ids")))
    return saved


def write_replay(folder: Path, layer: MoELayer, case: Case, output: Tensor | None, verdict: str) -> Path:
    """It holds no weights. Its name comes from its contents, so it replaces nothing but its own twin."""
    tensors = {"x": case.x, "topk_weights": case.weights, "topk_ids": case.ids, "output": output}
    header = {"format": _FORMAT, "case": case.name, "verdict": verdict, "layer": _facts_of(layer)}
    kept = {name: tensor.cpu().contiguous() for name, tensor in tensors.items() if tensor is not None}
    data = save(kept, {_HEADER: json.dumps(header)})
    path = folder / f"replay-{hashlib.sha256(data).hexdigest()[:8]}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    write_bytes(path, data)
    return path


def _facts_of(layer: MoELayer) -> dict[str, Any]:
    return {
        "shape": list(layer.up.shape),
        "formats": layer._formats,
        "activations": layer._experts().up.act_quant.format,
        "swiglu_limit": layer.swiglu_limit,
        "clamp": layer.clamp,
        "index": layer._origin.layer_index,
    }


def _check_header(path: Path, text: str, layer: MoELayer) -> None:
    try:
        header = json.loads(text)
        if header["format"] != _FORMAT:
            raise LabkitError(f"{path} is a replay of format {header['format']!r}: upgrade labkit to read it")
        theirs = {name: header["layer"][name] for name in _facts_of(layer)}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LabkitError(f"{path} has a damaged replay header: {error!r}") from None
    for name, ours in _facts_of(layer).items():
        if theirs[name] != ours:
            raise LabkitError(f"{path} was made with a layer whose {name} is {theirs[name]!r}: this one has {ours!r}")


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
