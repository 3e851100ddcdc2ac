"""Checks of a layer as a notebook's metrics. One that cannot run here notes a skip, with the reason."""

import math
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

import torch
from torch import Tensor

from ..analysis import Comparison, Limits, compare, expert_size, limits_of
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import free_bytes, locate
from ..diagnosis.checkup import checkup
from ..diagnosis.checkup.findings import Checkup
from ..errors import LabkitError
from ..formats.checks import FLOATS, choose, dtype_name
from ..formats.tensor import as_quantized
from ..integrations.pretrained import import_transformers
from ..kernels import why_not_triton
from ..layer import MoELayer, Routing, activation_format
from ..records import Sweep
from ..runs.metrics import record, skip
from ..spec import MoESpec
from .lab import Lab, drawn_from, introduce

# A right kernel's error is rounding, which another CPU or tile draws anew. One row can set these figures.
_ROUNDING_NOISE = 0.1

# How much of a layer's work Triton's interpreter is given.
_TOKENS = 16  # the fewest whose median row is held to a limit
_MOST_EXPERTS = 3
_WEIGHTS = 2_000_000  # about a second and a half
_LARGEST_EXPERT = 20_000_000


def check_files(
    model: str, layer: int | None = None, original: str = "", *, whole_checkpoint: bool = False
) -> Checkup | None:
    """`labkit.checkup` of one layer, by default the first MoE layer, without loading it.

    If the files are too broken to say which layer that is, all are checked. A random layer has none, and gives None.
    """
    if drawn_from(model) is not None:
        skip("A random layer has no files to check.")
        return None
    cpu = torch.device("cpu")
    if layer is None:
        with suppress(LabkitError):
            layer = Block(Checkpoint(locate(model, cpu)), None).layer
    found = checkup(model, str(original or "").strip() or None, None if whole_checkpoint else layer)
    introduce(model, layer)
    return found


def record_error(name: str, comparison: Comparison, limits: Limits) -> None:
    """Record all that `comparison.check` would hold, each with its limit."""
    for criterion in comparison.criteria(limits):
        tolerance = _baseline_tolerance(criterion.name, limits)
        record(
            f"{name}, {criterion.name}", criterion.value, at_most=criterion.limit, better="lower", tolerance=tolerance
        )


def _baseline_tolerance(criterion: str, limits: Limits) -> float | None:
    if criterion == "median row":
        return None
    # With quantized activations, one flipped code multiplies a row's error. Only the median row says anything there.
    return _ROUNDING_NOISE if limits.median_row is None else math.inf


def record_times(name: str, sweep: Sweep) -> None:
    """Record that every output was right, and each series' time at the fewest and the most tokens."""
    worst = max(point.tolerance_used for point in sweep.points)
    record(f"{name}, share of the error limit that the worst timed call used", worst, at_most=1, tolerance=math.inf)
    for point in sweep.points:
        if point.timing and point.tokens in (sweep.tokens[0], sweep.tokens[-1]):
            record(f"{name}, {point.series}, T = {point.tokens}", point.timing)


def check_in_interpreter(lab: Lab, name: str, layer: MoELayer, routing: Routing | None = None) -> None:
    """On a CPU, run the Triton kernels themselves on a slice of the work, and record their error.

    Where the kernels are the back end already, this does nothing.
    """
    if lab.backend == "triton":
        return
    if obstacle := why_not_triton(lab.device):
        return skip(f"The Triton kernels were not checked: {obstacle}.")
    if expert_size(layer) > _LARGEST_EXPERT:
        return skip("The Triton kernels were not checked: even one expert is too large for the interpreter.")
    weights, ids = routing or lab.routing
    # The busiest few experts, and the first tokens that use one of them.
    load = ids[layer._held_ids(ids) >= 0].bincount(minlength=layer.num_experts)
    count = max(1, min(_MOST_EXPERTS, _WEIGHTS // expert_size(layer), int(load.count_nonzero())))
    kept = torch.isin(ids, load.argsort(descending=True, stable=True)[:count])
    rows = kept.any(1).nonzero().flatten()[:_TOKENS]
    x, weights, ids = lab.x[rows], weights[rows], ids.where(kept, -1)[rows]
    part = f"{len(rows)} of {len(lab.x):,} tokens on {count} of {layer.num_experts} experts"
    print(f"{name}: the Triton kernels in the interpreter, on {part}.")
    error = compare(layer.routed(x, weights, ids, backend="triton"), layer.reference.routed(x, weights, ids))
    record_error(f"{name} in the interpreter", error, limits_of(layer, x.dtype, "triton"))


def transformers_output(lab: Lab, layer: MoELayer) -> Tensor | None:
    """What transformers' own float32 block makes of the lab's tokens, with this layer's weights, unrounded."""
    try:
        require_room(layer, torch.float32)
        return transformers_block(layer.replace(activations="none"), "eager", torch.float32)(lab.x)
    except LabkitError as reason:
        skip(f"No comparison with transformers: {reason}")
        return None


def require_room(layer: MoELayer, dtype: torch.dtype) -> None:
    needed = 3 * layer.up.shape.numel() * dtype.itemsize
    free = free_bytes(layer.device)
    if free is not None and needed > free / 2:
        raise LabkitError(f"its block needs {needed / 2**30:.1f} GiB for decoded weights, over half the free memory")


# transformers' own sparse MoE block holding a layer's weights, to compare against and to time.

IMPLEMENTATIONS = ("eager", "grouped_mm")

_IMMATERIAL = ("norm_eps", "expert_norm_eps", "renormalize_eps")  # without the norms; beside a softmax's sum
_GROUPED_ROW_BYTES = 16  # torch's grouped_mm needs rows that are a multiple of this


def transformers_block(
    layer: MoELayer, implementation: str = "eager", dtype: torch.dtype = torch.bfloat16
) -> Callable[[Tensor], Tensor]:
    """Mixtral's block for a Mixtral layer and otherwise Qwen3's, router included, as a function of x [T, H].

    It holds the dequantized weights as `dtype` on the layer's device. It routes in that dtype too, so in 16 bits
    a few tokens go to other experts than in the layer.
    """
    implementation = choose("implementation", implementation, IMPLEMENTATIONS)
    if dtype not in FLOATS:
        raise LabkitError(f"dtype is {dtype!r}: expected {' or '.join(map(dtype_name, FLOATS))}")
    _require_expressible(layer)
    width = layer.up.shape[1]
    if implementation == "grouped_mm" and any(
        n * dtype.itemsize % _GROUPED_ROW_BYTES for n in (layer.hidden_size, width)
    ):
        sizes = f"H {layer.hidden_size} and I {width}"
        raise LabkitError(
            f'grouped_mm needs rows of a multiple of {_GROUPED_ROW_BYTES} bytes, not {sizes}: use "eager"'
        )

    block = _empty_block(layer, implementation).to(dtype).to_empty(device=layer.device).requires_grad_(False).eval()
    experts = block.get_submodule("experts")
    gate_up = experts.get_parameter("gate_up_proj")
    targets = {"gate": gate_up[:, :width], "up": gate_up[:, width:], "down": experts.get_parameter("down_proj")}
    block.get_parameter("gate.weight").copy_(layer.router.detach())
    for role, target in targets.items():
        stack = as_quantized(role, getattr(layer, role))
        for expert in range(layer.num_experts):  # one at a time, since all in float32 may not fit
            target[expert] = stack[expert].dequantize()

    @torch.no_grad()
    def run(x: Tensor) -> Tensor:
        return block(x.to(dtype).reshape(1, -1, layer.hidden_size)).reshape(x.shape)

    return run


def _empty_block(layer: MoELayer, implementation: str) -> torch.nn.Module:
    transformers = import_transformers("transformers' block")
    width = layer.up.shape[1]
    common = {"hidden_size": layer.hidden_size, "num_experts_per_tok": layer.top_k}
    if layer._origin.model_type == "mixtral" and layer.renormalize:
        config = transformers.MixtralConfig(**common, intermediate_size=width, num_local_experts=layer.num_experts)
        make = import_module("transformers.models.mixtral.modeling_mixtral").MixtralSparseMoeBlock
    else:
        config = transformers.Qwen3MoeConfig(
            **common, moe_intermediate_size=width, num_experts=layer.num_experts, norm_topk_prob=layer.renormalize
        )
        make = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe").Qwen3MoeSparseMoeBlock
    config._experts_implementation = implementation
    with torch.device("meta"):
        return make(config)


def _require_expressible(layer: MoELayer) -> None:
    plain = MoESpec(layer.top_k, layer.renormalize, activations=layer.activations, input_scales=layer.input_scales)
    obstacles = {
        "a shared expert": layer.shared_expert is not None,
        "only some of its experts": layer._origin.held is not None,
        **{
            f"{name}={value!r}": value != getattr(plain, name)
            for name, value in vars(layer.spec).items()
            if name not in _IMMATERIAL
        },
        **dict.fromkeys(layer.extras, True),
        'quantized activations (with_activations("none") turns them off)': activation_format(layer) is not None,
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise LabkitError(f"transformers' Qwen3 and Mixtral blocks cannot express a layer with {', '.join(found)}")
