"""What is being judged: a layer, its tokens and someone's output for them, once they are known to fit together."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...errors import LabkitError
from ...formats.checks import dtype_name, read_floats, require_shape
from ...formats.rounding import Rounding
from ...layer import MoELayer, Routing
from ...layer.forward import as_rows
from ...specs.experts import read_tokens
from ...specs.routing import read_ids, read_weights
from ..display import named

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
        return replace(self, x=x, output=output, input_ids=input_ids, routing=routing, numbers=numbers)


def roundings_of(layer: MoELayer) -> list[Rounding]:
    """Of the input of each GEMM, the shared expert's included."""
    parts = [part._experts() for part in (layer, layer.shared_expert) if part is not None]
    return [projection.rounding for part in parts for projection in (part.gate, part.up, part.down)]


def read_layer(layer: object) -> MoELayer:
    if not isinstance(layer, MoELayer):
        raise LabkitError(f"layer is a {type(layer).__name__}: expected an MoELayer, such as load_moe gives")
    if layer.shared_expert is not None and layer.shared_expert.shared_expert is not None:
        raise LabkitError("layer's shared expert has a shared expert of its own: expected at most one")
    return layer.shared_expert if layer.shared_expert and layer._is_only_its_shared_expert else layer


def read_trial(layer: object, x: object, output: object, input_ids: object, routing: object) -> Trial:
    """Tensors are moved to the layer's device, since saved ones come back on the CPU."""
    layer = read_layer(layer)
    x = read_tokens(read_floats("x", x).to(layer.device), layer._experts().gate, any_leading=True)
    output = read_floats("output", output).to(layer.device)
    rows = as_rows(x)
    if output.shape[-1:] != x.shape[-1:] or output.numel() != x.numel():
        require_shape("output", output, x.shape)
    if len(rows) == 0:
        raise LabkitError(f"no data: x has shape {list(x.shape)}, so there is nothing to judge")
    given = None if routing is None else read_routing(routing, x, layer)
    token_ids = None
    if given is None or input_ids is not None:
        token_ids = layer._traits.routing.read_input_ids(_as_engines_keep(input_ids, x, 0), x, check_values=True)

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
    ids = read_ids(ids, x, layer.num_experts, check_values=True)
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
