"""`checkup`: what is wrong with a checkpoint's files, found by walking its layers one matrix at a time.

headers finds each layer's matrices, whatever is broken. values checks their numbers, alone and against the rest of the
layer, and originals against the unquantized model. findings says what was found.
"""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

import torch
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from ...checkpoints.blocks import Block, Blocks, family_of, find_blocks
from ...checkpoints.checkpoint import INDEX, Checkpoint, Source, prefetch
from ...checkpoints.config import CONFIG, UnknownFormat, printable_errors
from ...checkpoints.loading import Location, locate
from ...checkpoints.samples import Sample
from ...checkpoints.schemes import Detected
from ...display import counted, spans
from ...errors import LabkitError
from ...spec import ROLES
from .findings import Checkup, ExpertFigures, Findings, codes_of
from .headers import (
    Slot,
    TolerantBlock,
    TolerantCheckpoint,
    check_block,
    check_declarations,
    check_dense_layers,
    check_for_input_scale,
    read_declarations,
    take_inventory,
)
from .originals import compare_with_original
from .values import ELEMENTS, Figures, Reader, ValueChecks, check_integers, check_neighbours

_CPU = torch.device("cpu")
_QUIET_SECONDS = 1.0  # a check-up that is over by then shows no bar
_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.([0-9]{1,6})\.")
_WITHOUT_AN_ORIGINAL = (
    "swapped nibbles, swizzled scales, swapped gate and up, or any other wrong values in a well-formed file. "
    "Give the original to check for these"
)
_WITH_AN_ORIGINAL = (
    "damage too small to move a whole row or column, and wrong biases or input scales of a plausible size"
)

Item = TypeVar("Item")

_SPAN = re.compile(r"([0-9]{1,6})(?:\s*(?:\.\.|-)\s*([0-9]{1,6}))?")


@printable_errors()
def checkup(
    source: Location, original: Location | None = None, layers: Iterable[int] | int | str | None = None
) -> Checkup:
    """Say what a checkpoint holds and what is wrong with it, reading one matrix at a time on the CPU.

    Given the unquantized `original`, each matrix is compared with it too. `layers` is a number, several, or text such
    as "0..3". Each of the result's `.findings` has a `.severity`, `.kind`, `.tensor`, `.shard`, `.position` and
    `.message`, and `.ok` says that none would break a run and that no part is `.not_checked`.
    """
    asked = read_layers(layers)
    located = locate(source, _CPU)
    compared = None if original is None else Checkpoint(locate(original, _CPU))
    findings = Findings()
    if located.first_of(CONFIG):
        with findings.catching("broken-file", "", shard=CONFIG):
            located.read_config(CONFIG)
    if broken := findings.gravest_first():
        return Checkup(located.label, None, (), {}, broken, (f"everything, since {CONFIG} is broken",), (), ())
    with closing(Reader(located)) as reader:
        try:
            return _Survey(located, compared, reader, findings).run(asked)
        except UnknownFormat as error:
            raise UnknownFormat(f"{located.location} was not checked: {error}") from None


class _Survey:
    def __init__(self, source: Source, original: Checkpoint | None, reader: Reader, findings: Findings) -> None:
        self._checkpoint = TolerantCheckpoint(source, findings)
        family_of(self._checkpoint)  # an unknown one is refused before any shard is a finding
        findings.shard_of = self._checkpoint.shard_of
        self._blocks = find_blocks(self._checkpoint)
        self._original = original
        self._original_blocks: Blocks = find_blocks(original) if original else {}
        self._reader = reader
        self._findings = findings
        self._values = ValueChecks(reader, findings)
        self._declarations = read_declarations(self._checkpoint, findings)
        self._formats: dict[str, dict[str, None]] = defaultdict(dict)  # for each part, in the order met
        self._experts: list[ExpertFigures] = []
        self._unread_matrices = 0

    def run(self, asked: set[int] | None) -> Checkup:
        checkpoint = self._checkpoint
        if not self._blocks and not checkpoint.broken:
            Block(checkpoint, None, self._blocks)  # raises, in the loader's words
        layers = choose_layers(asked, self._blocks, checkpoint.source.location) if self._blocks else []
        for layer in _with_progress(layers, "MoE layers"):
            self._findings.layer = layer
            block = TolerantBlock(checkpoint, layer, self._blocks, self._findings)
            if not block.is_unknown:
                self._check_layer(block)
        in_blocks = {key for _, keys in self._blocks.values() for key in keys}
        others = [key for key in checkpoint.shard_of if key not in in_blocks]
        if asked is None:
            self._check_others(others)
        self._check_index(None if asked is None else layers)
        result = Checkup(
            source=checkpoint.source.label,
            original=self._original.source.label if self._original else None,
            layers=tuple(layers),
            detected=self._detected(layers),
            findings=self._findings.gravest_first(),
            not_read=tuple(self._not_read(layers, len(others), whole=asked is None)),
            not_ruled_out=(_WITH_AN_ORIGINAL if self._original else _WITHOUT_AN_ORIGINAL,),
            experts=tuple(self._experts),
            not_checked=tuple(self._findings.not_checked),
        )
        if result.not_checked and not result.broken and "experts" not in self._formats:
            raise UnknownFormat(result.not_checked[0])
        return result

    def _check_index(self, layers: Sequence[int] | None) -> None:
        checkpoint, findings = self._checkpoint, self._findings
        findings.layer = None
        if checkpoint.weight_files != [INDEX]:
            if not checkpoint.source.chosen_shard and checkpoint.source.is_at_hand(INDEX) and self._has_other_index():
                read = checkpoint.weight_files[0]
                message = (
                    f"transformers and labkit read {read}, but an engine that follows the index reads other files."
                )
                findings.add("stale-index", "", message, "warning", shard=INDEX)
        elif layers is None:
            for shard in sorted(set(checkpoint.shard_of.values())):
                for stray in checkpoint.unindexed(shard):
                    # A tensor that is only unlisted, and in no MoE block, is read the same by all that read it.
                    in_block = stray.key.startswith(tuple(f"{prefix}." for prefix, _ in self._blocks.values()))
                    grave = in_block or stray.key in checkpoint.shard_of
                    findings.add(stray.kind, stray.key, f"{stray}.", "error" if grave else "warning", shard=shard)
        else:
            for layer in layers:
                findings.layer = layer
                with findings.catching("stale-index", "", shard=INDEX):
                    checkpoint.require_indexed(*self._blocks[layer])

    def _has_other_index(self) -> bool:
        source = self._checkpoint.source
        with suppress(LabkitError):
            shards = source.read_config(INDEX).section("weight_map").values.values()
            return any(shard not in self._checkpoint.weight_files for shard in shards)
        return bool(source.first_of(INDEX))

    def _check_layer(self, block: Block) -> None:
        matrices = take_inventory(block, self._findings)
        with self._findings.catching("config-mismatch", "", shard=CONFIG):
            check_block(block, matrices, self._findings)
        original = Block(self._original, block.layer, self._original_blocks) if self._original else None
        prefetch(piece for each in matrices.values() for piece in each.matrix.pieces.values())
        figures = {}
        for slot, detected in matrices.items():
            self._formats[slot.part][str(detected)] = None
            check_declarations(slot, detected, self._declarations, self._findings)
            if slot.role:  # a router's input is never quantized
                check_for_input_scale(detected, self._declarations, self._findings)
            try:
                figures[slot] = self._values.of_matrix(detected)
                if detected.form.format.startswith("int"):
                    check_integers(detected, self._declarations, self._reader, self._findings)
            except LabkitError as error:
                self._findings.refused(error, "broken-file", codes_of(detected.matrix).entry.key)
                continue
            if original:
                figures[slot].distance = compare_with_original(detected, slot, original, self._findings)
        downs = [(each.matrix, each.form) for slot, each in matrices.items() if slot in figures and slot.role == "down"]
        for declaration in self._declarations:
            for contradiction in declaration.about_gptq_version(downs):
                self._findings.contradicted(contradiction)
        check_neighbours(matrices, figures, self._findings)
        self._check_extras(block, matrices)
        self._experts += [_summarize(block.layer, expert, figures) for expert in block.stored_experts]
        self._unread_matrices += len(block.roles) * len(block.stored_experts) - sum(
            s.expert is not None for s in figures
        )

    def _check_extras(self, block: Block, matrices: Mapping[Slot, Detected]) -> None:
        """Norms, projections and whatever else the block has beside its matrices and its routing."""
        seen = {piece.entry.key for each in matrices.values() for piece in each.matrix.pieces.values()}
        with suppress(LabkitError):
            seen |= {piece.entry.key for piece in block.router().pieces.values()}
        finite = [self._is_finite(key) for key in block.keys if key not in seen]
        if all(finite):  # or the loader would refuse the same value in other words
            for part, held in (("", block.stored_experts), ("shared.", [0]))[: 1 + block.needs_shared_expert]:
                with self._findings.catching("config-mismatch", "", shard=CONFIG):
                    block.extras(part, held)

    def _is_finite(self, key: str) -> bool:
        """labkit does not know what attention or an embedding should hold, but NaN is wrong anywhere."""
        with self._findings.catching("broken-file", key):
            entry = self._checkpoint.entry(key)
            return entry.dtype not in ELEMENTS or not math.isnan(
                self._values.largest(entry, range(math.prod(entry.shape)))
            )
        return False

    def _check_others(self, keys: Sequence[str]) -> None:
        checkpoint, findings = self._checkpoint, self._findings
        present = set(self._blocks)
        for key in _with_progress(keys, "other tensors"):
            match = _LAYER.search(key)
            findings.layer = int(match[1]) if match else None
            present.update([int(match[1])] if match else [])
            self._is_finite(key)
        with findings.catching("config-mismatch", "", shard=CONFIG):
            check_dense_layers(checkpoint.config, keys, findings)
        findings.layer = None
        stated = checkpoint.config.integer("num_hidden_layers", len(present), least=0)
        if stated > len(present) and not checkpoint.broken and not checkpoint.additions.values:  # save_moe writes one
            message = f"It has num_hidden_layers {stated}, but the files hold only the layers {spans(present)}."
            findings.add("config-mismatch", "", message, "warning", shard=CONFIG)

    def _detected(self, layers: Sequence[int]) -> dict[str, str]:
        checkpoint = self._checkpoint
        files = counted(len(set(checkpoint.shard_of.values())), "file")
        experts = counted(len({each.expert for each in self._experts}), "expert")
        size = ", synthetic, at its CPU size" if isinstance(checkpoint.source, Sample) else ""
        return {
            "model": f"{checkpoint.config.word('model_type')}{size}: {len(checkpoint.shard_of):,} tensors in {files}",
            "checked": f"MoE layers {spans(layers)}, with {experts} each",
            "config says": "; ".join(dict.fromkeys(each.summary for each in self._declarations)) or "mixed formats",
            **{part: "; ".join(formats) for part, formats in self._formats.items()},
        }

    def _not_read(self, layers: Sequence[int], others: int, *, whole: bool) -> Iterator[str]:
        if left_out := self._blocks.keys() - set(layers):
            yield f"MoE layers {spans(left_out)}, which were not asked for"
        if self._checkpoint.broken:
            yield f"everything in {', '.join(sorted(self._checkpoint.broken))}"
        if self._unread_matrices:
            yield f"the values in {self._unread_matrices:,} of the experts' matrices, for the reasons above"
        if others:
            but = ", except to look for NaN and infinity" if whole else ""
            yield f"{counted(others, 'tensor')} outside the MoE blocks{but}"
        packed = any(name.startswith(("int", "nvfp4", "mxfp4")) for part in self._formats.values() for name in part)
        if packed and not self._original:
            yield "integer and FP4 codes, in which any bits are valid, except to see that they are not all zero"


def _summarize(layer: int, expert: int, figures: Mapping[Slot, Figures]) -> ExpertFigures:
    gate, up, down = (figures.get(Slot("experts", expert, role)) or Figures() for role in ROLES)

    def largest(*values: float) -> float | None:
        return max(filter(math.isfinite, values), default=None)

    return ExpertFigures(
        layer,
        expert,
        largest_weight=largest(gate.largest_weight, up.largest_weight, down.largest_weight),
        gate_up_ratio=largest(up.matrix_scale / (gate.matrix_scale or math.nan)),
        input_scale=largest(gate.input_scale, up.input_scale, down.input_scale),
        distance=largest(gate.distance, up.distance, down.distance),
    )


def _with_progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    """On a terminal and in a notebook, but not in a log."""
    return tqdm(items, description, unit="", leave=False, disable=None, delay=_QUIET_SECONDS)


def read_layers(layers: Any) -> set[int] | None:
    """From a number, several, or text such as "0..3, 7", where a range includes both ends."""
    if layers is None:
        return None
    try:
        if isinstance(layers, str):
            asked = {layer for part in layers.split(",") for layer in _span(part)}
        else:
            asked = set(map(operator.index, layers if isinstance(layers, Iterable) else [layers]))
    except (TypeError, ValueError):
        asked = set()
    if not asked:
        raise LabkitError(f"layers is {layers!r}: expected layer numbers, such as 5 or 0..3 or 0,7")
    return asked


def choose_layers(asked: set[int] | None, moe_layers: Collection[int], location: str) -> list[int]:
    """Dense layers may lie inside a range, but no layer past the end may."""
    if asked is None:
        return sorted(moe_layers)
    chosen = sorted(asked.intersection(moe_layers))
    absent = [layer for layer in asked if not 0 <= layer <= max(moe_layers)] if chosen else asked
    if absent:
        raise LabkitError(f"{location} has no MoE layer {spans(absent)}. Its MoE layers are {spans(moe_layers)}")
    return chosen


def _span(text: str) -> range:
    match = _SPAN.fullmatch(text.strip())
    if match is None or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(text)
    return range(int(match[1]), int(match[2] or match[1]) + 1)
