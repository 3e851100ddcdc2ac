"""Our kernels as the experts of a transformers model. Decoding is bound by the host, so a call does little here."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from ..kernels import pick_backend, should_check_ids
from ..kernels.custom_ops import entry_point, like_x
from ..specs.experts import Activation, Experts, describe_experts, read_tokens
from ..specs.routing import read_ids, read_weights
from .layouts import biases_of, current_layout, halves, matrices_of


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="labkit"` calls. Weights and settings are used as they are at each call."""
    layout = current_layout(module)
    return run(hidden_states, top_k_index, top_k_weights, *matrices_of(module), biases_of(module), "none", *layout)


def run(x: Tensor, *arguments: Any) -> Tensor:
    """x [T, H], ids and weights [T, k], and then the arguments of `describe`."""
    out = _run(x, *arguments)
    if not torch.is_grad_enabled():
        return out
    return _WithoutGradient.apply(out, x, *(each for each in arguments if isinstance(each, Tensor)))


def describe(
    w1: Any, w2: Any, biases: tuple[Tensor, ...], activations: str, interleaved: bool, kind: str, limit: float
) -> Experts:
    """`fused_experts` has neither biases nor gpt-oss's activation. w1 is gate_up, or a (gate, up) pair."""
    if interleaved and isinstance(w1, Tensor):
        w1 = halves(w1, interleaved)
    experts = describe_experts(w1, w2, swiglu_limit=None, clamp="before", activations=activations, input_scales=None)
    projections = [experts.gate, experts.up, experts.down]
    if biases:
        each_bias = (*halves(biases[0], interleaved), biases[1])
        projections = [replace(each, bias=bias.detach()) for each, bias in zip(projections, each_bias, strict=True)]
    gate, up, down = projections
    return Experts(gate, up, down, Activation(kind, limit))


@entry_point("transformers_experts", like_x)
def _run(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *description: Any) -> Tensor:
    experts = describe(*description)
    tokens = read_tokens(x, experts.gate)
    ids = read_ids(top_k_index, x, experts.gate.experts, check_values=False)
    weights = read_weights(top_k_weights, ids, x)
    # transformers gives another rank's expert an id past the last. The kernels on a GPU pass over those by themselves.
    if should_check_ids("auto", x.device, False):
        ids = ids.masked_fill(ids >= experts.gate.experts, -1)
    return pick_backend("auto", x.device).run_experts(tokens, experts, (weights, ids)).to(x.dtype)


@torch.library.custom_op("labkit::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    """An op, so that it raises when a backward pass runs, and not when `torch.compile` traces one."""
    raise LabkitError("labkit's experts are for inference only: train with another experts_implementation")


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


class _WithoutGradient(torch.autograd.Function):
    """A model is often called with gradients on and never asked for one. If it is, none is better than a wrong one."""

    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        context.shapes = [each.shape for each in inputs]
        context.mark_dirty(out)  # or it would come back as a view, which may not be added to in place
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_gradient(gradient)
        return None, *(refusal.expand(shape) for shape in context.shapes)
