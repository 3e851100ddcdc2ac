"""A call's arguments, checked and bound to their spec. The reference and every back end start from these records."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from .display import listed
from .errors import LabkitError
from .formats import QuantizedTensor, fp8, mx, nvfp4
from .formats.act_quant import PER_TOKEN, ActQuant
from .formats.checks import (
    FLOATS,
    as_python,
    choose,
    is_integer,
    read_floats,
    require_all,
    require_multiple,
    require_shape,
    require_tensor,
)
from .formats.encoding import Encoding
from .formats.plain import DTYPES
from .formats.tensor import as_quantized, view_parts
from .spec import CHOICES, MoESpec, Scale, read_scale

Weight = Tensor | QuantizedTensor
Routing = tuple[Tensor, Tensor]  # topk_weights, topk_ids
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INTEGERS = (torch.int32, torch.int64)
_MXFP4_ACTIVATION_GROUP = 128  # what DeepSeek-V4 pairs with its MXFP4 experts


@dataclass(frozen=True, eq=False)
class Projection:
    """One GEMM: round(x) @ W[first_row : first_row + rows].T + bias, for each expert's W."""

    stack: Encoding
    first_row: int
    rows: int
    act_quant: ActQuant
    bias: Tensor | None = None  # [E, rows]

    @property
    def experts(self) -> int:
        return self.stack.shape[0]

    @property
    def columns(self) -> int:
        return self.stack.shape[2]

    def matrix(self, expert: int) -> Tensor:
        """One expert's rows as float32."""
        whole = self.stack.select(slice(expert, expert + 1)).dequantize()[0]
        return whole[self.first_row : self.first_row + self.rows]


@dataclass(frozen=True, eq=False)
class Experts:
    gate: Projection | None  # None if the spec's activation has no gate
    up: Projection
    down: Projection
    spec: MoESpec
    norm: Tensor | None = None  # [E, H]: the gains of an RMS norm on each expert's output

    @property
    def first(self) -> tuple[Projection, ...]:
        """Those of the first GEMM."""
        return (self.up,) if self.gate is None else (self.gate, self.up)

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (*self.first, self.down)

    @property
    def works_on_pairs(self) -> bool:
        """Whether an expert's input or output is changed pair by pair, beyond the GEMMs and a weighted sum."""
        return self.spec.weight_on_input or self.norm is not None

    def plain(self) -> "Experts":
        """Without those changes."""
        return replace(self, spec=replace(self.spec, weight_on_input=False), norm=None)

    def input_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """For an input that labkit computes itself. If it is to be quantized, that is its only rounding."""
        return dtype if all(each.act_quant.format == "none" for each in self.first) else torch.float32


@dataclass(frozen=True, eq=False)
class Router:
    """A spec's routing, with the tensors that some families add to it."""

    spec: MoESpec
    logit_bias: Tensor | None = None  # float32 [E]: added to the logits
    selection_bias: Tensor | None = None  # float32 [E]: steers the choice, never the weights
    hash_table: Tensor | None = None  # int64 [vocabulary, k]: each token id's experts, in place of a choice by rank
    expert_scale: Tensor | None = None  # [E]: multiplies the weights, never the choice

    @property
    def ranks_logits(self) -> bool:
        """A plain softmax does too, since two logits that differ can round to the same score."""
        plain_softmax = self.spec.score == "softmax" and self.selection_bias is None and self.spec.groups == 1
        return plain_softmax or self.spec.rank_by == "logits" or self.spec.score == "sparsemixer"

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def check(self, experts: int) -> None:
        self.spec.check_routing(experts)
        vectors = {"bias": self.logit_bias, "selection bias": self.selection_bias, "expert_scale": self.expert_scale}
        for name, vector in vectors.items():
            if vector is not None:
                require_shape(f"the router's {name}", vector, (experts,))
        if self.spec.score == "sparsemixer" and (self.selection_bias is not None or self.hash_table is not None):
            raise LabkitError("sparsemixer routing takes neither a selection bias nor a hash table")
        if (table := self.hash_table) is not None:
            name = "the router's hash table"
            require_shape(name, table, (*table.shape[:1], self.spec.top_k))
            require_all(name, table, (table >= 0) & (table < experts), f"an expert below {experts}")

    def read_input_ids(self, input_ids: object, x: Tensor, *, check_values: bool) -> Tensor | None:
        """The token ids as [T], if this router routes by them. Those on the host are always checked."""
        ids = None if input_ids is None else require_tensor("input_ids", input_ids, _INTEGERS)
        if self.hash_table is None:
            return None
        if ids is None:
            raise LabkitError("this layer picks its experts by token id (a hash layer): pass input_ids")
        require_shape("input_ids", ids, x.shape[:-1], (x.shape[:-1].numel(),))
        on_host = ids.device.type == "cpu"
        if check_values or on_host:
            vocabulary = len(self.hash_table)
            require_all("input_ids", ids, (ids >= 0) & (ids < vocabulary), f"a token id below {vocabulary}")
        return ids.flatten().to(x.device, non_blocking=on_host)


class Logits(NamedTuple):
    """Tokens that are still to be routed."""

    values: Tensor  # [T, E]
    router: Router
    input_ids: Tensor | None = None  # [T], if the router routes by them

    def of_tokens(self, tokens: slice) -> "Logits":
        return Logits(self.values[tokens], self.router, None if self.input_ids is None else self.input_ids[tokens])


class SharedExpert(NamedTuple):
    """For the kernels, which run its GEMMs beside those of the routed experts and add its results in their combine."""

    experts: Experts
    router: Router
    gate: Tensor  # its router's matrix, [1, H]


def describe_experts(w1: object, w2: object, spec: MoESpec) -> Experts:
    first_scale, second_scale = spec.input_scales or (None, None)
    if spec.gated:
        gate, up = _describe_gate_and_up(w1, spec.activations, first_scale)
    else:
        gate, up = None, describe_projection("up", w1, spec.activations, first_scale)
    down = describe_projection("w2 (down)", w2, spec.activations, second_scale)
    expected = (up.experts, up.columns, up.rows)
    if down.stack.shape != expected:
        raise LabkitError(f"w2 (down) has shape {list(down.stack.shape)}: expected [E, H, I] = {list(expected)}")
    experts = Experts(gate, up, down, spec)
    devices = [each.stack.device for each in experts.projections]
    if len(set(devices)) > 1:
        raise LabkitError(f"{listed(spec.roles)} are on {listed(devices)}: expected one device")
    if spec.input_scales is not None and all(each.act_quant.format == "none" for each in experts.projections):
        raise LabkitError("input_scales were given but the activations are not rounded: set activations too")
    return experts


def _describe_gate_and_up(w1: object, activations: str, static_scale: Scale | None) -> tuple[Projection, Projection]:
    if isinstance(w1, tuple | list):
        if len(w1) != 2:
            raise LabkitError(f"w1 has {len(w1)} items: expected [E, 2I, H], or a (gate, up) pair")
        gate = describe_projection("gate", w1[0], activations, static_scale)
        up = describe_projection("up", w1[1], activations, static_scale)
        if gate.stack.shape != up.stack.shape:
            raise LabkitError(f"gate is {list(gate.stack.shape)} and up {list(up.stack.shape)}: expected one shape")
        return gate, up
    both = describe_projection("w1", w1, activations, static_scale)
    if both.rows % 2:
        raise LabkitError(f"w1 has shape {list(both.stack.shape)}: expected [E, 2I, H], gate rows first")
    half = both.rows // 2
    return replace(both, rows=half), replace(both, first_row=half, rows=half)


def describe_projection(name: str, weight: object, activations: str, static_scale: Scale | None = None) -> Projection:
    stack = as_quantized(name, weight)._encoding
    return Projection(stack, 0, stack.shape[1], choose_act_quant(stack, activations, static_scale))


def choose_act_quant(stack: Encoding, activations: str, static_scale: Scale | None = None) -> ActQuant:
    """How a matrix's input is quantized. Dynamic FP8 groups follow the weight's K-block."""
    activations = choose("activations", activations, CHOICES["activations"])
    if activations == "auto":
        activations = "fp8" if isinstance(stack, fp8.Fp8) else "none"
    if activations == "none":
        return ActQuant()
    if activations == "nvfp4":
        require_multiple("quantizing activations to nvfp4", stack.shape[2], nvfp4.BLOCK)
        return ActQuant("nvfp4", static_scale=static_scale)
    if activations == "int8":
        return ActQuant("int8", static_scale=static_scale)
    if activations in ("mxfp4", "mxfp8"):
        require_multiple(f"quantizing activations to {activations}", stack.shape[2], mx.BLOCK)
        if static_scale is not None:
            raise LabkitError(f'activations="{activations}" takes no input_scales: each block of 32 finds its own')
        return ActQuant(activations, mx.BLOCK, power_of_two=True)
    group_size = PER_TOKEN
    if isinstance(stack, fp8.Fp8) and stack.name == "fp8-block":
        group_size = stack.block[1]
    if isinstance(stack, mx.Mxfp4 | mx.PackedMxfp4):
        group_size = _MXFP4_ACTIVATION_GROUP
    return ActQuant("fp8", group_size, static_scale, power_of_two=activations == "fp8-ue8m0")


def plain_projection(matrix: Tensor) -> Projection:
    return describe_projection("the matrix", matrix, "none")


def read_tokens(x: object, first: Projection, *, any_leading: bool = False) -> Tensor:
    """x, once it is known to fit the projection that it enters."""
    tokens = read_floats("x", x)
    check_fit(tokens.shape, tokens.device, first, any_leading=any_leading)
    return tokens


def check_fit(shape: torch.Size, device: torch.device, first: Projection, *, any_leading: bool = False) -> None:
    if shape[-1:] != (first.columns,) or not (any_leading or len(shape) == 2):
        raise LabkitError(f"x has shape {list(shape)}: expected [T, {first.columns}] to match the weights")
    if device != first.stack.device:
        raise LabkitError(f"the weights are on {first.stack.device} and x on {device}: expected one device")


def describe_logits(router_logits: object, spec: MoESpec) -> Logits:
    logits = read_floats("router_logits", router_logits)
    if logits.ndim != 2:
        raise LabkitError(f"router_logits has shape {list(logits.shape)}: expected [T, E]")
    spec.check_routing(logits.shape[1])
    return Logits(logits, Router(spec))


def check_logits(logits: Tensor, x: Tensor, experts: int) -> None:
    require_shape("router_logits", logits, (len(x), experts))
    require_device("router_logits", logits.device, x)


def read_ids(topk_ids: object, x: Tensor, experts: int, *, check_values: bool) -> Tensor:
    """Checking the values waits for the device, so on a GPU the kernels' callers have to ask for it."""
    ids = require_tensor("topk_ids", topk_ids, _INTEGERS)
    leading = x.shape[:-1]
    if ids.ndim == 0 or ids.shape[-1] == 0 or ids.shape[:-1] not in (leading, (leading.numel(),)):
        expected = ", ".join([*map(str, leading), "k"])
        raise LabkitError(f"topk_ids has shape {list(ids.shape)}: expected [{expected}]")
    require_device("topk_ids", ids.device, x)
    if check_values:
        known = (ids >= -1) & (ids < experts)
        require_all("topk_ids", ids, known, f"an expert from 0 to {experts - 1}, or -1 for none")
    return ids


def read_weights(topk_weights: object, ids: Tensor, x: Tensor) -> Tensor:
    weights = read_floats("topk_weights", topk_weights)
    require_shape("topk_weights", weights, ids.shape)
    require_device("topk_weights", weights.device, x)
    return weights


class BadOutput(LabkitError):
    """A user's kernel returned what no reference can be compared with."""


def read_output(output: object, x: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise BadOutput(f"it returned {found}: expected a tensor of x's shape, {list(x.shape)}")
    if output.dtype not in (*FLOATS, torch.float64):
        raise BadOutput(f"it returned {output.dtype}: expected a float tensor")
    if output.is_meta or output.layout != torch.strided:
        raise BadOutput("it returned a meta or sparse tensor: expected a dense one that holds values")
    return output


def require_device(name: str, device: torch.device, x: Tensor) -> None:
    if device != x.device:
        raise LabkitError(f"{name} is on {device} and x on {x.device}: expected one device")


def held_ids(ids: Tensor, places: Tensor | None) -> Tensor:
    """Expert ids as places in a shard's matrices. `places` has each expert's, or -1 if it is not held, and then -1."""
    return ids if places is None else places[ids.clamp(-1, len(places) - 1)]


def describe_matmul(
    x: object, w: object, out_dtype: torch.dtype | None, activations: str
) -> tuple[Tensor | Encoding, Projection, torch.dtype]:
    """Tokens that come quantized are not rounded again, and give bfloat16 unless told otherwise.

    The dtype is the one to compute: float32 for a float64 x.
    """
    weight = as_quantized("w", w)
    if len(weight.shape) != 2:
        raise LabkitError(f"w has shape {list(weight.shape)}: expected one matrix [N, K]")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise LabkitError(f"out_dtype is {out_dtype!r}: expected torch.bfloat16, torch.float16 or torch.float32")
    projection = describe_projection("w", weight, activations)
    if isinstance(x, QuantizedTensor) and x.format in DTYPES:
        x = view_parts(x)["codes"]
    if isinstance(x, QuantizedTensor):
        check_fit(x.shape, x.device, projection)
        return x._encoding, replace(projection, act_quant=ActQuant()), matmul_dtype(x, out_dtype)
    tokens = read_tokens(x, projection)
    return tokens, projection, out_dtype or tokens.dtype


def matmul_dtype(x: Tensor | QuantizedTensor, out_dtype: torch.dtype | None) -> torch.dtype:
    """Of the result."""
    return out_dtype or (x.dtype if isinstance(x, Tensor) else DTYPES.get(x.format, torch.bfloat16))


def describe_quantizer(x: object, format: str, group_size: int | None, scale: object) -> tuple[Tensor, ActQuant]:
    tokens = read_floats("x", x)
    if tokens.ndim != 2 or tokens.shape[1] == 0:
        raise LabkitError(f"x has shape {list(tokens.shape)}: expected [T, K]")
    group_size = as_python(group_size)
    static_scale = None if scale is None else read_scale("scale", scale)
    if choose("activation format", format, ("fp8", "nvfp4")) == "nvfp4":
        if group_size is not None and not (is_integer(group_size) and group_size == nvfp4.BLOCK):
            raise LabkitError(f"group_size is {group_size!r}: nvfp4 always has groups of {nvfp4.BLOCK}")
        require_multiple("nvfp4", tokens.shape[1], nvfp4.BLOCK)
        return tokens, ActQuant("nvfp4", static_scale=static_scale)
    if group_size is None:
        if static_scale is None:
            amax = torch.linalg.vector_norm(tokens, torch.inf) if len(tokens) else tokens.new_zeros(())
            static_scale = fp8.scale_for(amax)
        return tokens, ActQuant("fp8", static_scale=static_scale)
    if not is_integer(group_size) or not (group_size > 0 or group_size == PER_TOKEN):
        raise LabkitError(
            f"group_size is {group_size!r}: expected a positive integer, -1 (per token) or None (per tensor)"
        )
    if static_scale is not None:
        raise LabkitError("a static scale is per tensor: give scale or group_size, not both")
    return tokens, ActQuant("fp8", group_size)


def wrap_tokens(tokens: Encoding) -> QuantizedTensor:
    """Quantized tokens as the caller sees them. They stay unpacked: only weights are read in the packed order."""
    return QuantizedTensor(tokens.name if isinstance(tokens, fp8.Fp8) else "nvfp4", tokens, False)


class UnknownKeyword(LabkitError, TypeError):
    """A misspelt option is bad input like any other. Also a TypeError, as Python itself would raise."""

    @classmethod
    def of(cls, owner: str, name: str, known: Collection[str]) -> "UnknownKeyword":
        public = [each for each in known if each != "self" and not each.startswith("_")]
        nearest = get_close_matches(name, public, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(public)}"
        return cls(f"{owner} has no argument {name!r}: {advice}")


def checks_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    known = inspect.signature(function).parameters
    owner = function.__qualname__.removesuffix(".__init__").removesuffix(".__call__")

    @wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for name in keywords:
            if name not in known:
                raise UnknownKeyword.of(owner, name, known)
        return function(*arguments, **keywords)

    return checked


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
