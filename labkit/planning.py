"""plan_formats: one format for each MoE layer within a budget of bits, as a recipe for llm-compressor to carry out."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
import yaml  # type: ignore[import-untyped]
from torch import Tensor

from .analysis import bits_per_weight, compare
from .checkpoints.blocks import Block
from .checkpoints.config import printable_errors
from .checkpoints.loading import Device, Location
from .display import Table, spans
from .errors import LabkitError, printable
from .formats import quantize
from .formats.checks import as_python, choose, is_number
from .integrations.capture import fisher_gradients
from .releases import MOST_TOKENS, Inputs, Model, Progress

JSON_FORMAT = 1
DEFAULT_FORMATS = ("int4", "nvfp4", "fp8-block", "bf16")

_PROBES = 8  # of the Fisher information; each costs a backward pass
_BIT_STEPS = 64  # sizes count in 64ths of a bit, so that NVFP4's one global scale does not put it over 4.5

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP4 = {"num_bits": 4, "type": "float", "symmetric": True}
_INTEGER = {"type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_PER_TOKEN = {"strategy": "token", "dynamic": True}

# What `quantize` and activations="auto" do, in compressed-tensors' words. None of them needs calibration data.
_SCHEMES: dict[str, dict[str, dict[str, Any]]] = {
    "int4": {"weights": {"num_bits": 4, **_INTEGER}},
    "int8": {"weights": {"num_bits": 8, **_INTEGER}},
    "mxfp4": {"weights": {**_FP4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}},
    "nvfp4": {"weights": {**_FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}},
    "fp8-block": {
        "weights": {**_FP8, "strategy": "block", "block_structure": [128, 128]},
        "input_activations": {**_FP8, "strategy": "group", "group_size": 128, "dynamic": True},
    },
    "fp8-channel": {"weights": {**_FP8, "strategy": "channel"}, "input_activations": {**_FP8, **_PER_TOKEN}},
    "fp8-tensor": {"weights": {**_FP8, "strategy": "tensor"}, "input_activations": {**_FP8, **_PER_TOKEN}},
    "bf16": {},  # left as it is
}


@printable_errors()
def plan_formats(
    model: Location,
    bits: float,
    *,
    formats: Iterable[str] | None = None,
    inputs: Location | None = None,
    most_tokens: int = MOST_TOKENS,
    device: Device = "auto",
    progress: Progress = lambda line: None,
) -> "Plan":
    """The format for each layer's routed experts that does least harm at a mean of `bits` per weight, scales included.

    Harm is the model's KL divergence, estimated to second order from each layer's own error in each format.
    The other arguments are those of `compare_releases`.
    """
    if not is_number(budget := as_python(bits)) or not 0 < budget < math.inf:
        raise LabkitError(f"bits is {bits!r}: expected a positive number of bits per weight, such as 4.8")
    base = Model(model, device)
    sizes = _sizes(base.block(None), formats)
    smallest = min(sizes, key=sizes.__getitem__)
    if sizes[smallest] > budget:
        layers = tuple(PlannedLayer(index, smallest, sizes[smallest]) for index in base.layers)
        return Plan(base.label, budget, sizes[smallest], layers, "Nothing was measured.")

    tokens = Inputs(base, inputs, base.layers, most_tokens, progress)
    measured, obstacle = _measure_layers(base, tokens, list(sizes), progress)
    if is_kl := all(each.divergences for each in measured):
        costs = [each.divergences for each in measured]
        cost = "a second-order estimate of the KL divergence that a layer's error adds, in nats per token"
    else:
        costs = [each.squared_errors for each in measured]
        against = "the last residual stream" if tokens.captured else "the block's output"
        cost = f"a token's mean squared error relative to {against}, not KL divergence, since {obstacle}"
    chosen = _cheapest_within(costs, sizes, budget)
    layers = tuple(
        PlannedLayer(index, name, sizes[name], each.median_rows[name], each.median_rows, its_costs)
        for index, name, each, its_costs in zip(base.layers, chosen, measured, costs, strict=True)
    )
    basis = f"{base.basis(base.layers, tokens)} Cost: {cost}."
    if base.checkpoint.quantization.method:
        basis += " The model comes quantized: errors are against its stored values, and the recipe needs its original."
    return Plan(base.label, budget, sum(sizes[name] for name in chosen) / len(chosen), layers, basis, is_kl)


@dataclass(frozen=True)
class PlannedLayer:
    layer: int
    format: str
    bits_per_weight: float
    median_row: float | None = None  # the median per-token relative L2 error of the block's output, in that format
    median_rows: dict[str, float] = field(default_factory=dict)  # in each format
    costs: dict[str, float] = field(default_factory=dict)  # in each format: the plan has the least sum of these


@dataclass(frozen=True, repr=False)
class Plan:
    model: str
    budget: float
    bits_per_weight: float
    layers: tuple[PlannedLayer, ...]  # all in the smallest format, if the budget cannot be met
    basis: str
    costs_are_kl: bool = False  # in nats per token. Otherwise they are squared relative errors

    def __bool__(self) -> bool:
        """The budget is met."""
        return round(self.bits_per_weight, 9) <= self.budget

    @property
    def layers_by_format(self) -> dict[str, list[int]]:
        """The largest format first."""
        ordered = sorted(self.layers, key=lambda each: -each.bits_per_weight)
        return {name: [each.layer for each in ordered if each.format == name] for name in (e.format for e in ordered)}

    @property
    def verdict(self) -> str:
        if not self:
            smallest = f"{self.layers[0].format}, the smallest of the formats, takes {self.bits_per_weight:.4g}"
            return f"{self.budget:g} bits per weight cannot be met: {smallest}."
        parts = [f"{name} for layer{'s' * (len(at) > 1)} {spans(at)}" for name, at in self.layers_by_format.items()]
        return f"Within {self.budget:g} bits per weight, use {'; '.join(parts)}. That takes {self.bits_per_weight:.4g}."

    @property
    def table(self) -> Table:
        cost, lossy = "KL" if self.costs_are_kl else "cost", [name for name in self.layers[0].costs if _SCHEMES[name]]
        header = ["layer", "format", "median error", *(f"{cost} in {name}" for name in lossy)]
        rows = [
            [str(each.layer), each.format, f"{each.median_row or 0:.2%}", *(f"{each.costs[at]:.1e}" for at in lossy)]
            for each in self.layers
        ]
        return Table(header, rows, self.basis)

    def recipe(self) -> str:
        """YAML for llm-compressor's `oneshot`, which first makes a Linear of each expert's matrices."""
        if not self:
            raise LabkitError(f"there is no recipe: {self.verdict}")
        groups = {
            name: {"targets": [_target(layers)], **_SCHEMES[name]}
            for name, layers in self.layers_by_format.items()
            if _SCHEMES[name]
        }
        modifiers = {"QuantizationModifier": {"config_groups": groups}} if groups else {}
        return f"# {self.verdict}\n" + yaml.safe_dump({"quant_stage": {"quant_modifiers": modifiers}}, sort_keys=False)

    def to_json(self) -> str:
        """What `labkit plan --json` prints."""
        return json.dumps({"format": JSON_FORMAT, "ok": bool(self), **asdict(self)}, indent=1, allow_nan=False)

    def __repr__(self) -> str:
        return f"{self.table}\n\n{self.verdict}" if self else self.verdict

    def _repr_html_(self) -> str:
        return Table([], [[self.verdict]])._repr_html_() + (self.table._repr_html_() if self else "")


def _target(layers: Sequence[int]) -> str:
    """The matrices of those layers' routed experts, as llm-compressor names them in memory and on disk."""
    return rf"re:.*layers\.({'|'.join(map(str, layers))})\.(.*\.)?experts\.\d+\.(gate_proj|up_proj|down_proj|w[123])$"


def _sizes(block: Block, formats: Iterable[str] | None) -> dict[str, float]:
    """Each format's bits per weight. A default format that does not fit the matrices is left out."""
    typed = DEFAULT_FORMATS if formats is None else [formats] if isinstance(formats, str) else formats
    names = [choose("format", name, _SCHEMES) for each in typed for name in str(each).replace(",", " ").split()]
    if not names:
        raise LabkitError(f"formats is empty: expected some of {', '.join(_SCHEMES)}")
    matrices = [torch.zeros(block.shape(role, block.width), dtype=torch.bfloat16) for role in block.roles]
    sizes = {}
    for name in names:
        group = max((each.get("group_size", 1) for each in _SCHEMES[name].values()), default=1)
        if not any(matrix.shape[1] % group for matrix in matrices):
            bits = bits_per_weight([quantize(each[None], name) for each in matrices])
            sizes[name] = round(bits * _BIT_STEPS) / _BIT_STEPS
        elif formats is not None:
            widths = " and ".join(dict.fromkeys(str(matrix.shape[1]) for matrix in matrices))
            raise LabkitError(
                f"llm-compressor's {name} needs rows that are a multiple of {group}, and these are {widths}"
            )
    return sizes


class _Measured(NamedTuple):
    """One layer, by format."""

    median_rows: dict[str, float]
    squared_errors: dict[str, float]
    divergences: dict[str, float]  # empty without gradients


def _measure_layers(
    model: Model, inputs: Inputs, formats: list[str], progress: Progress
) -> tuple[list[_Measured], str]:
    """In the order of the layers; and, if some have no gradients, why."""
    measured: dict[int, _Measured] = {}
    obstacle = "the model read no text"

    def tell(index: int) -> None:
        progress(printable(f"{model.label} predicts the text: layer {index}"))

    def with_gradients() -> Iterator[tuple[int, Tensor | None]]:
        nonlocal obstacle
        try:
            if inputs.captured:
                yield from fisher_gradients(model.files, inputs.captured.tokens.ids, _PROBES, tell)
        except LabkitError as error:
            obstacle = str(error).replace(model.location, model.label)
        yield from ((index, None) for index in model.layers if index not in measured)

    for index, gradients in with_gradients():
        measured[index] = _measure(model, index, inputs, formats, gradients)
        figures = ", ".join(f"{name} {error:.2%}" for name, error in measured[index].median_rows.items())
        progress(f"layer {index} ({len(measured)} of {len(model.layers)}): {figures}")
    return [measured[index] for index in model.layers], obstacle


def _measure(model: Model, index: int, inputs: Inputs, formats: list[str], gradients: Tensor | None) -> _Measured:
    layer = model.load(index).replace(activations="none")
    x, input_ids = inputs.of(index, layer)
    want = layer.reference(x, input_ids)
    inputs.require_usable(index, want)
    norms = (inputs.captured.last_residual[0].to(x) if inputs.captured else want).norm(dim=1)
    result = _Measured({}, {}, {})
    for name in formats:
        routed = layer.replace(shared_expert=None, activations="auto").quantize(name) if _SCHEMES[name] else layer
        got = routed.replace(shared_expert=layer.shared_expert).reference(x, input_ids) if _SCHEMES[name] else want
        result.median_rows[name] = compare(got, want).median_row
        result.squared_errors[name] = ((got - want).norm(dim=1) / norms)[norms > 0].square().mean().item()
        if gradients is not None:
            # Squared token by token, as if their errors were independent: the sum's square is far noisier.
            result.divergences[name] = (gradients.to(x) * (got - want)).sum(2).square().mean().item() / 2
    return result


def _cheapest_within(costs: Sequence[Mapping[str, float]], sizes: Mapping[str, float], budget: float) -> list[str]:
    """A multiple-choice knapsack, solved exactly: the best choice so far for each total size."""
    allowed = round(budget * len(costs), 9)
    best: dict[float, tuple[float, list[str]]] = {0.0: (0.0, [])}
    for layer in costs:
        options = sorted(
            (size + sizes[name], total + cost, [*names, name])
            for size, (total, names) in best.items()
            for name, cost in layer.items()
            if size + sizes[name] <= allowed
        )
        best, least = {}, math.inf
        for size, total, names in options:
            if total < least:  # or a smaller choice does no more harm
                best[size], least = (total, names), total
    return best[max(best)][1]
