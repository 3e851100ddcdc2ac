"""compare_releases: quantized releases of a model against their original, as functions, one MoE layer at a time.

Distance between weights ranks releases wrongly: GPTQ moves the weights further than rounding does, in order to move the
outputs less. So each block runs on the original's activations, taken through the release's own norm.
"""

import json
import math
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .analysis import compare, limits_of, share_used
from .bench.timing import time
from .checkpoints import load_moe
from .checkpoints.blocks import Block, detect_router, find_blocks
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.config import UnusableRounding, printable_errors
from .checkpoints.hub import Hub
from .checkpoints.loading import Device, Location, locate, read_path
from .checkpoints.samples import Sample
from .checkpoints.schemes import INPUT_SCALES, Detected, detect
from .diagnosis.checkup import checkup, choose_layers, read_layers
from .diagnosis.checkup.originals import MISTAKES, Rescaling, inner_factors, read_norm, read_rescaling
from .display import Table, counted, spans
from .errors import LabkitError, printable
from .formats import QuantizedTensor, quantize
from .formats.checks import is_integer
from .formats.tensor import as_quantized, pick_device
from .integrations.capture import Captured, capture_layers, last_residual, read_captured
from .integrations.pretrained import has_tokenizer, read_text
from .layer import MoELayer, activation_format
from .views import lines

JSON_FORMAT = 1
MOST_TOKENS = 512
TIMED_TOKENS = 16

Progress = Callable[[str], object]

# A release is broken past twice the error of round-to-nearest in its own format, plus what 16-bit storage may add.
_TIMES_EXPECTED = 2
_STORAGE_ERROR = 0.02
_MOST_EXCESS = 0.35  # or twice a large error would admit an output of zeros
_REROUTED = 0.5  # of the tokens, beyond those that round-to-nearest reroutes
_FEWEST_TOKENS_OF_AN_EXPERT = 8
_WORTH_A_CHECKUP = 0.5  # of a limit, which round-to-nearest itself stays under
_NOT_THE_WEIGHTS = (*INPUT_SCALES, "input_zero_point", "bias", "weight_shape")

_TEXT = """\
The committee met on Tuesday to decide whether the old bridge should be repaired or replaced. Engineers had found \
cracks in two of its five arches, and the estimate for mending them came to 3.4 million, against 11 million for a new \
crossing. "We can patch it for twenty years," one of them said, "but our grandchildren will hold this same meeting."

Question: Why does ice float on water?
Answer: When water freezes, hydrogen bonds hold its molecules in an open lattice, so the solid is about nine percent \
less dense than the liquid. Lakes therefore freeze from the top down, and fish survive the winter underneath.

def merge_intervals(intervals):
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged

A train leaves at 9:15 and covers 210 km at 84 km/h. The trip takes 210 / 84 = 2.5 hours, so it arrives at 11:45.

Der Markt öffnet um sieben Uhr, und wer früh kommt, bekommt das beste Brot. El museo cierra los lunes, pero el jardín \
está abierto todo el año. 明天早上我们坐火车去看海。

{"order": 1042, "items": [{"name": "lamp", "price": 39.9}], "paid": true}

Dear Ms. Okafor, thank you for your patience. Your replacement was sent this morning and should reach you by Friday. \
If it does not, please reply to this message and we will refund you in full.
"""


@printable_errors()
def compare_releases(
    original: Location,
    releases: Iterable[Location],
    *,
    inputs: Location | None = None,
    layers: Iterable[int] | int | str | None = None,
    most_tokens: int = MOST_TOKENS,
    device: Device = "auto",
    progress: Progress = lambda line: None,
) -> "ReleaseComparison":
    """How far each release's MoE blocks are from the original's, and whether its format explains that.

    `inputs` is a text file for the original to read, or a safetensors file with `x`, the block's input in the original.
    Without it the original reads a built-in text if it can, and else the tokens are random. `layers` is a number,
    several, or text such as "0..3". `progress` is given a line now and then.
    """
    base = Model(original, device)
    sources = [releases] if isinstance(releases, str | Path) else list(releases)
    if not sources:
        raise LabkitError("there is no release to compare: expected at least one beside the original")
    models = [Model(source, device) for source in sources]
    chosen = _common_layers(base, models, layers)
    tokens = Inputs(base, inputs, chosen, most_tokens, progress)
    measured: list[list[_Measured]] = [[] for _ in models]
    original_times = []
    for count, index in enumerate(chosen, 1):
        layer = base.load(index)
        x, input_ids = tokens.of(index, layer)
        want = _run(layer, x, input_ids)
        tokens.require_usable(index, want.output)
        original_times.append(_time_us(layer, x, input_ids))
        for model, its_layers in zip(models, measured, strict=True):
            its_layers.append(_measure(model, base, index, layer, x, input_ids, want))
        errors = ", ".join(_percent(its_layers[-1].layer.median_row) for its_layers in measured)
        progress(f"layer {index} ({count} of {len(chosen)}): {errors}")
        del layer
    labels = [model.label for model in models]
    labels = [f"{label} ({at + 1})" if labels.count(label) > 1 else label for at, label in enumerate(labels)]
    results = tuple(_summarize(*each, base, progress) for each in zip(models, labels, measured, strict=True))
    scope = "Only the MoE blocks are compared, not attention."
    if tokens.captured and chosen == base.layers:
        errors_at_the_end = (_end_to_end(model, tokens.captured, progress) for model in models)
        results = tuple(replace(each, end_to_end=error) for each, error in zip(results, errors_at_the_end, strict=True))
        scope = "Only the end-to-end error includes attention, which transformers runs on dequantized weights."
    timed = f" Time: a layer on {TIMED_TOKENS} tokens, with labkit's kernels." if _mean(original_times) else ""
    weight_only = "".join(model.caveat for model in (base, *models))
    basis = f"{base.basis(chosen, tokens)}{timed}{weight_only} {scope}"
    return ReleaseComparison(base.label, tuple(chosen), base.device_name, _mean(original_times), results, basis)


@dataclass(frozen=True)
class ReleaseLayer:
    """One MoE layer of a release. The figures are None if it cannot be loaded, or gives NaN or infinity."""

    layer: int
    format: str = ""
    activations: str = "none"  # their format, as the files ask
    bits_per_weight: float | None = None  # of the routed experts, with their scales
    median_row: float | None = None  # the median per-token relative L2 error of the block's output
    rel_l2: float | None = None
    routing_agreement: float | None = None  # the share of tokens that go to the same experts
    expected_median_row: float | None = None  # of the original, rounded to nearest in the release's format
    time_us: float | None = None  # on a GPU
    problem: str = ""


@dataclass(frozen=True)
class Release:
    source: str  # its folder or hub id
    label: str  # its name alone, which is fit to share
    format: str
    activations: str
    bits_per_weight: float | None
    median_row: float | None  # over all the tokens of all the layers
    routing_agreement: float | None
    time_us: float | None  # the mean of its layers'
    rescaled: bool  # its norms differ from the original's, as after AWQ or SmoothQuant
    broken: bool
    problem: str
    layers: tuple[ReleaseLayer, ...]
    end_to_end: float | None = None  # the median token's error in the last residual stream, if it read the text itself


@dataclass(frozen=True, repr=False)
class ReleaseComparison:
    original: str
    layers: tuple[int, ...]
    device: str
    original_time_us: float | None
    releases: tuple[Release, ...]  # in the order given
    basis: str

    def __bool__(self) -> bool:
        """No release is broken."""
        return not any(release.broken for release in self.releases)

    @property
    def ranked(self) -> list[Release]:
        """The closest to the original first, end to end if that is known of all, and the broken ones last."""
        errors = [each.end_to_end if self._is_end_to_end else each.median_row for each in self.releases]
        order = sorted(
            zip(self.releases, errors, strict=True), key=lambda pair: (pair[0].broken, pair[1] is None, pair[1] or 0)
        )
        return [release for release, _ in order]

    @property
    def _is_end_to_end(self) -> bool:
        sound = [each.end_to_end for each in self.releases if not each.broken]
        return bool(sound) and None not in sound

    @property
    def verdict(self) -> str:
        """The answer on the first line, and then what is wrong with each broken release."""
        sound = [each for each in self.ranked if not each.broken]
        broken = [f"{each.label} is broken: {each.problem}" for each in self.releases if each.broken]
        if not sound:
            return "\n".join(map(printable, ["No release is fit to serve.", *broken]))

        def figures(release: Release) -> str:
            error = (
                f"{_percent(release.end_to_end)} error end to end"
                if self._is_end_to_end
                else f"{_percent(release.median_row)} median error"
            )
            return f"{error} at {release.bits_per_weight:.3g} bits per weight"

        best, smallest = sound[0], min(sound, key=lambda each: round(each.bits_per_weight or 0, 2))
        claim = "is the closest to the original" if len(sound) > 1 else "has the error that its format explains"
        answer = f"{best.label} {claim}: {figures(best)}"
        answer += "." if smallest is best else f"; {smallest.label} is the smallest: {figures(smallest)}."
        return "\n".join(map(printable, [answer, *broken]))

    @property
    def table(self) -> Table:
        columns: dict[str, Callable[[Release], str]] = {
            "release": lambda each: each.label + " (broken)" * each.broken,
            "format": lambda each: (
                each.format
                + f", {each.activations} activations" * (each.activations != "none")
                + ", rescaled" * each.rescaled
            ),
            "bits per weight": lambda each: _number(each.bits_per_weight, ".2f"),
            "median error": lambda each: _percent(each.median_row),
            "same routing": lambda each: _number(each.routing_agreement, ".1%"),
        }
        if any(each.end_to_end is not None for each in self.releases):
            columns["end to end"] = lambda each: _percent(each.end_to_end)
        if self.original_time_us:
            columns[f"µs (original {self.original_time_us:,.0f})"] = lambda each: _number(each.time_us, ",.0f")
        return Table(list(columns), [[cell(each) for cell in columns.values()] for each in self.ranked], self.basis)

    @property
    def table_by_layer(self) -> Table:
        rows = [
            [str(layers[0].layer), *(_percent(each.median_row) + " broken" * bool(each.problem) for each in layers)]
            for layers in zip(*(release.layers for release in self.releases), strict=True)
        ]
        return Table(["layer", *(release.label for release in self.releases)], rows)

    def to_json(self) -> str:
        """What `labkit compare --json` prints."""
        return json.dumps({"format": JSON_FORMAT, "ok": bool(self), **asdict(self)}, indent=1, allow_nan=False)

    def to_html(self) -> str:
        """The page that `labkit compare --out` writes."""
        return _page(self)

    def __repr__(self) -> str:
        return f"Median per-token relative error\n{self.table_by_layer}\n\n{self.table}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        return Table([], [[line] for line in self.verdict.splitlines()])._repr_html_() + self.table._repr_html_()


class Model:
    """A checkpoint whose layers are loaded one at a time."""

    def __init__(self, source: Location, device: Device) -> None:
        self.device = pick_device(device)
        self.device_name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        located = locate(source, self.device)
        self.files = located.pinned if isinstance(located, Hub) else source  # the same commit at each read
        self.label, self.location = located.label, located.location
        self.checkpoint = Checkpoint(located)
        self._blocks = find_blocks(self.checkpoint)
        self.layers = self.block(None).moe_layers
        self.caveat = ""

    def block(self, layer: int | None) -> Block:
        return Block(self.checkpoint, layer, self._blocks)

    def load(self, layer: int) -> MoELayer:
        try:
            return load_moe(self.files, layer, device=self.device)
        except UnusableRounding:
            self.caveat = f" {self.label} ran weight-only, since its activation quantization cannot be used."
            return load_moe(self.files, layer, device=self.device, activations="none")

    def basis(self, layers: Sequence[int], inputs: "Inputs") -> str:
        block = self.block(layers[0])
        name = "synthetic " * isinstance(self.checkpoint.source, Sample) + self.label
        sizes = f"E {block.num_experts}, H {block.hidden_size}, I {block.width}"
        weights = f"{name}, layer{'s' * (len(layers) > 1)} {spans(layers)} ({sizes})"
        execution = f"float32 reference, on the {self.device_name}"
        return f"Weights: {weights}. Inputs: {inputs.description}. Execution: {execution}."


class Inputs:
    """What each layer's block receives in the original."""

    def __init__(self, model: Model, file: Location | None, layers: Sequence[int], most: int, progress: Progress):
        if not is_integer(most) or most < 1:
            raise LabkitError(f"most_tokens is {most!r}: expected a positive integer")
        self._model, self._most = model, most
        self._x: dict[int, Tensor] = {}
        self._input_ids: Tensor | None = None
        self.captured: Captured | None = None  # if the model read a text
        self.description = f"{most:,} seeded random tokens, which can misrank calibrated releases and layers"
        if file:
            path = read_path("inputs", file)
            if not path.is_file():
                raise LabkitError(f"inputs: there is no file {path.absolute()}: expected a text or a .safetensors file")
            if path.suffix.lower() == ".safetensors":
                self._read_saved(path, layers)
            else:
                self._capture(read_text(path, most)[0], path.name, layers, progress)
        elif has_tokenizer(model.checkpoint.source):
            try:
                self._capture(_TEXT, "a built-in text", layers, progress)
            except LabkitError as error:
                self.description += f" (it could not read a text: {str(error).replace(model.location, model.label)})"

    def of(self, index: int, layer: MoELayer) -> tuple[Tensor, Tensor | None]:
        """x as float32, and input_ids."""
        x, input_ids = self._x.get(index), self._input_ids
        if x is None:
            seeded = torch.Generator().manual_seed(index)
            x = torch.randn(self._most, layer.hidden_size, generator=seeded)
            if norm := read_norm(self._model.block(index)):
                x = x * norm.gain + norm.bias
            if "hash_table" in layer.extras:
                input_ids = torch.randint(len(layer.extras["hash_table"]), (len(x),), generator=seeded)
        return x.to(layer.device, torch.float32), None if input_ids is None else input_ids.to(layer.device)

    def require_usable(self, index: int, output: Tensor) -> None:
        """Of the original's block. No error can be measured against these."""
        if not output.isfinite().all() or not output.any():
            fault = f"layer {index} of {self._model.location} gives zeros, NaN or infinity"
            raise LabkitError(f"{fault}, so nothing can be measured. Its inputs: {self.description}")

    def _capture(self, text: str, name: str, layers: Sequence[int], progress: Progress) -> None:
        def tell(index: int) -> None:
            progress(printable(f"{self._model.label} reads the text: layer {index} of 0..{layers[-1]}"))

        self.captured = capture_layers(self._model.files, text, layers, self._most, tell)
        tokens = self.captured.tokens
        self._x, self._input_ids = self.captured.x, tokens.ids
        first = "" if tokens.total == len(tokens.ids) else "the first "
        self.description = f"real activations, from {first}{counted(len(tokens.ids), 'token')} of {name}"

    def _read_saved(self, path: Path, layers: Sequence[int]) -> None:
        x, input_ids = read_captured(path, self._model.block(None).hidden_size)
        self._x = dict.fromkeys(layers, x[: self._most])
        self._input_ids = None if input_ids is None else input_ids[: self._most]
        count = "the first " * (len(x) > self._most) + counted(min(len(x), self._most), "token")
        self.description = f"{count} saved in {path.name}" + ", the same for every layer" * (len(layers) > 1)


def _common_layers(base: Model, models: Sequence[Model], asked: Any) -> list[int]:
    """`save_moe` writes one layer, so that is all that is asked of its files. Any other release must have them all."""
    chosen = choose_layers(read_layers(asked), base.layers, base.location)
    for model in models:
        if asked is None and model.checkpoint.additions.values and set(model.layers) <= set(chosen):
            chosen = model.layers
    for model in models:
        if absent := set(chosen) - set(model.layers):
            raise LabkitError(f"{model.location} has no MoE layer {spans(absent)}: choose among {spans(model.layers)}")
        ours, theirs = (
            f"{len(block.stored_experts)} experts, H {block.hidden_size} and I {block.width}"
            for block in (model.block(chosen[0]), base.block(chosen[0]))
        )
        if ours != theirs:
            raise LabkitError(
                f"{model.location} has {ours}, but {base.location} has {theirs}: expected a release of it"
            )
    return chosen


class _Run(NamedTuple):
    output: Tensor
    logits: Tensor
    ids: Tensor  # [T, k], each token's in rising order


class _Measured(NamedTuple):
    layer: ReleaseLayer
    row_errors: Tensor | None = None
    limit_used: float = math.inf  # the largest share of any limit: above 1 it is broken
    rescaled: bool = False


def _run(layer: MoELayer, x: Tensor, input_ids: Tensor | None) -> _Run:
    ids = layer.reference.route(x, input_ids)[1].sort().values
    return _Run(layer.reference(x, input_ids), x @ layer.router.float().T, ids)


def _measure(
    model: Model, base: Model, index: int, original: MoELayer, x: Tensor, input_ids: Tensor | None, want: _Run
) -> _Measured:
    try:
        release, block = model.load(index), model.block(index)
        rescaling = Rescaling(*(each.to(x.device) for each in read_rescaling(block, base.block(index))))
    except LabkitError as refusal:
        if not checkup(model.files, layers=index).broken:
            raise  # nothing says that the release is at fault: its format may be unknown, or the network down
        return _Measured(ReleaseLayer(index, problem=str(refusal).replace(model.location, model.label)))
    matrices = _matrices(block)
    formats = "/".join(dict.fromkeys(each.form.format for role in matrices.values() for each in role))
    result = ReleaseLayer(index, formats, activation_format(release) or "none", _bits_per_weight(matrices))
    received = x * rescaling.scale + rescaling.shift
    if not received.isfinite().all() or not (got := _run(release, received, input_ids)).output.isfinite().all():
        return _Measured(replace(result, problem="its output has NaN or infinity"))

    # Where a projection or a norm comes first, the factors do not reach the experts.
    scale = x.new_ones(()) if original._wraps_experts else rescaling.scale.where(rescaling.scale != 0, 1.0)
    rounded = _rounded_like(release, original, matrices, scale, x * scale, input_ids)
    shared = original.shared_expert
    if release.shared_expert and original.shared_expert:
        forms = {role: [detect(block.shared(role))] for role in block.shared_spec.roles}
        shared = _rounded_like(release.shared_expert, original.shared_expert, forms, scale, x * scale, None)
    router = _in_format_of(rounded.router, [detect_router(block)])
    expected = _run(rounded.replace(router=router, shared_expert=shared), x * scale, input_ids)
    limit_used, problem = max(_criteria(got, expected, want))
    error = compare(got.output, want.output)
    result = replace(
        result,
        median_row=_finite(error.median_row),
        rel_l2=_finite(error.rel_l2),
        routing_agreement=_same_experts(got, want).float().mean().item(),
        expected_median_row=_finite(compare(expected.output, want.output).median_row),
        time_us=_time_us(release, received, input_ids),
        problem=problem if limit_used > 1 else "",
    )
    live = want.output.any(1).cpu()  # padding is rightly zero, and would flatter the median
    return _Measured(
        result, error.row_errors[live], limit_used, bool((rescaling.scale - 1).abs().max() > _STORAGE_ERROR)
    )


def _matrices(block: Block) -> dict[str, list[Detected]]:
    """The routed experts', by role."""
    return {role: [detect(block.expert(each, role)) for each in block.stored_experts] for role in block.roles}


def _bits_per_weight(matrices: dict[str, list[Detected]]) -> float:
    every = [each.matrix for role in matrices.values() for each in role]
    stored = sum(piece.nbytes for each in every for name, piece in each.pieces.items() if name not in _NOT_THE_WEIGHTS)
    return 8 * stored / sum(each.rows * each.columns for each in every)


def _rounded_like(
    release: MoELayer,
    original: MoELayer,
    matrices: dict[str, list[Detected]],
    scale: Tensor,
    x: Tensor,
    input_ids: Tensor | None,
) -> MoELayer:
    """What the format explains: the original's routed experts, with the release's factors, rounded to nearest."""
    stacks = {role: as_quantized(role, getattr(original, role)) for role in matrices}
    values = {role: torch.empty(stack.shape, dtype=torch.bfloat16, device=x.device) for role, stack in stacks.items()}
    for expert in range(len(stacks["up"])):
        up = stacks["up"][expert].dequantize() / scale
        rows, columns = inner_factors(as_quantized("up", release.up)[expert].dequantize(), up, original.spec)
        values["up"][expert] = up * rows
        values["down"][expert] = stacks["down"][expert].dequantize() * columns
        if "gate" in values:
            values["gate"][expert] = stacks["gate"][expert].dequantize() / scale
    weights = {role: _in_format_of(values.pop(role), matrices[role]) for role in matrices}
    layer = original.replace(**weights, router=original.router / scale, shared_expert=None, activations="none")
    return layer.with_activations(release.activations, x if release.input_scales else None, input_ids)


def _in_format_of(values: Tensor, matrices: Sequence[Detected]) -> QuantizedTensor:
    """The coarsest one's, should they differ."""
    format, block = min(matrices, key=lambda each: each.nbytes).form
    options: dict[str, Any] = {}
    if block and format.startswith("int"):
        options["group_size"] = block[1]
    elif format == "fp8-block":
        options["block"] = block
    return quantize(values, format, **options)


def _criteria(got: _Run, expected: _Run, want: _Run) -> Iterator[tuple[float, str]]:
    """The share that is used of each limit, with what to say if it is over 1."""

    def held(what: str, error: float, explained: float) -> tuple[float, str]:
        used = error / min(_TIMES_EXPECTED * explained + _STORAGE_ERROR, explained + _MOST_EXCESS)
        words = f"{what} is {_percent(error)} off, where round-to-nearest in its format gives {_percent(explained)}"
        return math.inf if math.isnan(used) else used, words

    errors = [compare(each.output, want.output) for each in (got, expected)]
    yield held("the median token's output", *(each.median_row for each in errors))
    yield held("the router's output", *(compare(each.logits, want.logits).median_row for each in (got, expected)))
    same = [_same_experts(each, want) for each in (got, expected)]
    rerouted, explained = (1 - each.float().mean().item() for each in same)
    yield (rerouted - explained) / _REROUTED, f"{rerouted:.0%} of the tokens go to other experts"
    # One wrong expert in many leaves the median token alone.
    counted, rows = same[0] & same[1] & want.output.any(1), [each.row_errors for each in errors]
    for expert in want.ids.unique().tolist():
        tokens = (counted & (want.ids == expert).any(1)).cpu()
        if tokens.sum() >= _FEWEST_TOKENS_OF_AN_EXPERT:
            yield held(f"the output for expert {expert}'s tokens", *(each[tokens].median().item() for each in rows))


def _same_experts(run: _Run, want: _Run) -> Tensor:
    return (run.ids == want.ids).all(1) if run.ids.shape == want.ids.shape else torch.zeros_like(want.ids[:, 0]).bool()


def _time_us(layer: MoELayer, x: Tensor, input_ids: Tensor | None) -> float | None:
    """On a GPU, and only if the kernels give the reference's output."""
    if layer.device.type != "cuda":
        return None
    x, input_ids = x[-TIMED_TOKENS:].bfloat16(), None if input_ids is None else input_ids[-TIMED_TOKENS:]
    routing = layer.reference.route(x, input_ids)
    error = compare(layer.routed(x, *routing), layer.reference.routed(x, *routing))
    if not share_used(error, limits_of(layer, x.dtype)) <= 1:
        return None
    return time(lambda: layer(x, input_ids)).median_us


def _end_to_end(model: Model, original: Captured, progress: Progress) -> float | None:
    """The blocks alone can misrank releases that quantize attention too, since that may do most of the damage."""
    last = max(original.x)

    def tell(index: int) -> None:
        progress(printable(f"{model.label} reads the text: layer {index} of 0..{last}"))

    try:
        got = last_residual(model.files, original.tokens, last, "none" if model.caveat else None, tell)
    except LabkitError as error:
        progress(printable(f"{model.label} has no end-to-end error: {error}"))
        return None
    return _finite(compare(got, original.last_residual[0]).median_row)


def _summarize(model: Model, label: str, measured: Sequence[_Measured], base: Model, progress: Progress) -> Release:
    layers = [each.layer for each in measured]
    worst = max(measured, key=lambda each: each.limit_used)
    if worst.row_errors is not None and worst.limit_used > _WORTH_A_CHECKUP:
        # The weights tell why. A mistake that they prove counts, as in `inspect`, even if the limits allow it.
        progress(printable(f"{label}: checking the weights of layer {worst.layer.layer}"))
        errors = (
            each for each in checkup(model.files, base.files, worst.layer.layer).findings if each.severity == "error"
        )
        kinds = (*MISTAKES, "far-from-original") if worst.layer.problem else MISTAKES
        if causes := [each for each in errors if each.kind in kinds]:
            cause = f"{causes[0].kind} in {causes[0].tensor}. {causes[0].message}".removesuffix(".")
            problem = "; the check-up finds ".join(filter(None, (worst.layer.problem, cause)))
            layers[layers.index(worst.layer)] = replace(worst.layer, problem=problem.replace(model.location, label))
    broken = {each.layer: each.problem for each in layers if each.problem}
    notes = f" Other broken layers: {spans(broken.keys() - {worst.layer.layer})}." if len(broken) > 1 else ""
    if broken and (worst.layer.bits_per_weight or 0) > _bits_per_weight(_matrices(base.block(worst.layer.layer))) + 1:
        notes += f" It has more bits than {base.label}, which was given first and so taken for the original."
    rows = [each.row_errors for each in measured if each.row_errors is not None]
    return Release(
        source=model.location,
        label=label,
        format="/".join(dict.fromkeys(name for each in layers for name in each.format.split("/") if name)),
        activations="/".join(dict.fromkeys(each.activations for each in layers if each.activations != "none"))
        or "none",
        bits_per_weight=_mean([each.bits_per_weight for each in layers]),
        median_row=_finite(torch.cat(rows).quantile(0.5).item()) if len(rows) == len(layers) else None,
        routing_agreement=_mean([each.routing_agreement for each in layers]),
        time_us=_mean([each.time_us for each in layers]),
        rescaled=any(each.rescaled for each in measured),
        broken=bool(broken),
        problem=f"in layer {worst.layer.layer}, {broken[worst.layer.layer]}.{notes}" if broken else "",
        layers=tuple(layers),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _percent(value: float | None) -> str:
    return _number(value, ".2%" if value is not None and value < 0.1 else ".1%")


def _page(result: ReleaseComparison) -> str:
    errors = {each.label: [layer.median_row or float("nan") for layer in each.layers] for each in result.releases}
    title = "Error of each MoE block's output"
    plot = lines(errors, x=result.layers, title=title, xlabel="layer", ylabel="median token", percent=True, basis="")
    heading = escape(f"Releases of {result.original}")
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{heading}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 44rem; margin: 1.5rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.4rem }} h1, td {{ overflow-wrap: anywhere }} table {{ border-collapse: collapse; margin: 1rem 0 }}
th, td {{ padding: 0.2rem 0.9rem 0.2rem 0; border-bottom: 1px solid #ddd }} img {{ width: 100%; max-width: 560px }}
</style>
<h1>{heading}</h1>
{result._repr_html_()}
<img alt="{title}" src="data:image/png;base64,{b64encode(plot.png).decode()}">
{result.table_by_layer._repr_html_()}
</html>
"""
