"""Intermediate tensors against the reference's, in the order in which they are computed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...analysis.comparison import compare
from ...analysis.limits import limits_for
from ...errors import LabkitError
from ...formats.checks import choose, read_floats
from ...reference._experts import activate, routed_product
from ...reference._routing import router_logits
from .judging import Judge, share_used
from .trial import Trial

_FOR_EACH_SLOT = ("gate_out", "up_out", "activation", "down_out")
STAGES = ("router_logits", *_FOR_EACH_SLOT, "shared_out")
_AFTER_A_QUANTIZER = ("down_out", "shared_out")


def read_stages(stages: object, trial: Trial, tokens: int) -> dict[str, Tensor]:
    """Each as [T, N] or [T, k, N]. `tokens` counts all of the caller's."""
    if not isinstance(stages, Mapping):
        raise LabkitError(f"stages is a {type(stages).__name__}: expected a mapping from {', '.join(STAGES)}")
    layer = trial.layer
    widths = {"router_logits": layer.num_experts, "down_out": layer.hidden_size, "shared_out": layer.hidden_size}
    read = {}
    for typed, value in stages.items():
        name = choose("stage", typed, STAGES)
        tensor = read_floats(f"stage {name}", value)
        shape = [tokens, widths.get(name, layer.gate.shape[1])]
        if name in _FOR_EACH_SLOT:
            if trial.routing is None:
                raise LabkitError(f"stage {name} is in the order of topk_ids: give the routing too")
            shape.insert(1, trial.routing[1].shape[1])
        if name == "shared_out" and layer.shared_expert is None:
            raise LabkitError("stage shared_out was given, but the layer has no shared expert")
        if tensor.shape[-1:] != (shape[-1],) or tensor.numel() != torch.Size(shape).numel():
            raise LabkitError(f"stage {name} has shape {list(tensor.shape)}: expected {shape}")
        read[name] = tensor.to(layer.device).reshape(shape)[trial.numbers]
    return read


def first_bad_stage(judge: Judge, stages: Mapping[str, Tensor]) -> tuple[str, float] | None:
    """Its name and its relative L2."""
    trial = judge.trial
    held = trial.layer._held_ids(judge.routings.ids[: len(trial.x)])
    for name, wants in _references(judge, held):
        if name not in stages:
            continue
        got = stages[name]
        if name in _FOR_EACH_SLOT:  # a slot that names no expert may hold anything
            got, wants = got[held >= 0], [want[held >= 0] for want in wants]
        limits = limits_for(trial.dtype if got.dtype == torch.float32 else got.dtype, backend="torch")
        if name in _AFTER_A_QUANTIZER and judge.limits.whole > limits.whole:
            limits = replace(judge.limits, median_row=None)
        comparisons = [compare(got, want) for want in wants]
        if got.numel() and all(share_used(each, limits) > 1 for each in comparisons):
            return name, comparisons[0].rel_l2
    return None


def _references(judge: Judge, held: Tensor) -> Iterator[tuple[str, list[Tensor]]]:
    """Each stage with its honest forms. It is lazy, so nothing after a bad stage is computed."""
    trial, experts = judge.trial, judge.routed.experts
    logits = router_logits(trial.x, trial.layer.router.detach())
    bias = trial.layer._traits.routing.logit_bias
    yield "router_logits", [logits] if bias is None else [logits + bias, logits]
    gate = routed_product(trial.x, experts.gate, held)
    yield "gate_out", [gate]
    up = routed_product(trial.x, experts.up, held)
    yield "up_out", [up]
    hidden = [activate(gate, up, experts.activation, dtype) for dtype in judge.intermediates]
    yield "activation", hidden
    downs = [routed_product(each.flatten(0, 1), experts.down, held.reshape(-1, 1)) for each in hidden]
    downs = [each.view(*held.shape, -1) for each in downs]
    weights = judge.routings.weights[: len(held), :, None]
    yield "down_out", [*downs, *(each * weights for each in downs)]  # many kernels apply the weight in this GEMM
    if judge.shared is not None:
        yield "shared_out", list(judge.shared.right[:, : len(held)])
