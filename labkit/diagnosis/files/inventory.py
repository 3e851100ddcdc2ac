"""A layer's matrices by their headers: which can be read, and what the others lack."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...checkpoints.blocks import ROLES, Block
from ...checkpoints.families import Habits
from ...checkpoints.matrices import Matrix
from ...checkpoints.quantization import kind_of
from ...checkpoints.refusals import TensorError, UnknownFormat
from ...checkpoints.routers import HASH_TABLE, SELECTION_BIAS, read_rule
from ...checkpoints.schemes import INPUT_SCALES, Detected, detect
from ...errors import LabkitError
from .findings import Findings, InBrokenShard, codes_of

_MOST_EXPERTS_PER_KEY = 4096  # fused tensors hold many experts; past this the config's count is absurd
_OPTIONAL = ("g_idx", "weight_g_idx", "weight_zero_point", "bias", *INPUT_SCALES)  # the loader runs without them
_SIZED_BY_RULES = ("fp8", "int")  # the config gives their blocks and bits

_Layouts = dict[tuple[object, ...], Detected]


class Slot(NamedTuple):
    part: str  # router, experts, shared expert or shared gate
    expert: int | None = None
    role: str = ""


def matrix_at(block: Block, slot: Slot) -> Matrix:
    if slot.expert is not None:
        return block.expert(slot.expert, slot.role)
    if slot.part == "shared expert":
        return block.shared(slot.role)
    matrix = block.router() if slot.part == "router" else block.shared_gate()
    weight = {suffix: piece for suffix, piece in matrix.pieces.items() if suffix not in (SELECTION_BIAS, HASH_TABLE)}
    if not weight:
        raise TensorError(f"{matrix.module}.weight is missing", f"{matrix.module}.weight", "missing-tensor")
    return replace(matrix, pieces=weight)


def take_inventory(block: Block, findings: Findings) -> dict[Slot, Detected]:
    """The matrices that can be read. Each of the others gets a finding."""
    readable: dict[Slot, Detected] = {}
    refused: list[tuple[Slot, Matrix | None, LabkitError]] = []
    known: _Layouts = {}
    for slot in _slots(block):
        matrix = None
        try:
            matrix = matrix_at(block, slot)
            readable[slot] = _detect_once(matrix, known)
        except LabkitError as error:
            refused.append((slot, matrix, error))
    # One matrix of each layout. These tell what a missing tensor would have been called.
    examples = list({(each.scheme.codes, *each.matrix.pieces): each for each in readable.values()}.values())
    familiar = {(slot.part, slot.role) for slot in readable}
    unchecked: dict[str, str] = {}
    for slot, matrix, refusal in refused:
        # One matrix that is unlike its readable siblings is damage: an engine stacks them.
        reason = _why_unknown(matrix, refusal, alone=(slot.part, slot.role) not in familiar) if matrix else ""
        if reason:
            unchecked.setdefault(slot.part, reason)
        elif matrix is None:
            _explain_absence(block, slot, refusal, examples, findings)
        else:
            _explain(matrix, refusal, examples, findings)
    findings.not_checked += [f"the {part} of layer {block.layer}: {reason}" for part, reason in unchecked.items()]
    for role in ROLES:
        _compare_tensors(
            [each for slot, each in readable.items() if slot.part == "experts" and slot.role == role], findings
        )
    habits = block.family.habits(block.checkpoint.config).changed(block.checkpoint.additions.section("routed"))
    for slot, each in readable.items() if habits.gpt_oss_activation else ():
        if slot.part == "experts" and "bias" not in each.matrix.pieces:
            findings.missing(each.matrix, "bias", "gpt-oss's experts need one")
    _check_routing(block, habits, findings)
    return readable


def _why_unknown(matrix: Matrix, refusal: LabkitError, *, alone: bool) -> str:
    """Empty if the matrix is damaged, and not merely in a format that labkit does not know."""
    if not alone or isinstance(refusal, InBrokenShard):
        return ""
    with suppress(LabkitError):  # a side file that is broken has its own finding
        if format := matrix.checkpoint.quantization.unread_format(matrix.module):
            return f"the config gives {matrix.module} the format {format}, which labkit does not read"
    return str(refusal) if isinstance(refusal, UnknownFormat) else ""


def _detect_once(matrix: Matrix, known: _Layouts) -> Detected:
    """Matrices with the same headers have the same form, unless the config's rules can tell them apart."""
    pieces = [(suffix, piece.entry.dtype, piece.shape) for suffix, piece in matrix.pieces.items()]
    layout = (matrix.rows, matrix.columns, *pieces)
    if like := known.get(layout):
        return Detected(matrix, like.scheme, like.form)
    detected = detect(matrix)
    kind = kind_of(detected.form.format)
    if kind not in _SIZED_BY_RULES or len(matrix.checkpoint.quantization.rules_for(matrix.module, kind)) < 2:
        known[layout] = detected
    return detected


def _slots(block: Block) -> Iterator[Slot]:
    config = block.checkpoint.config
    if block.num_experts > _MOST_EXPERTS_PER_KEY + len(block.keys):
        raise LabkitError(f"{config.where} gives {block.num_experts:,} experts: {block.prefix} cannot hold that many")
    yield Slot("router")
    yield from (Slot("experts", expert, role) for expert in block.stored_experts for role in ROLES)
    promised = block.family.shared_field and config.integer(block.family.shared_field, 0, least=0)
    if promised or block.has_shared_expert or block.has_shared_gate:
        yield from (Slot("shared expert", None, role) for role in ROLES)
        habits = block.family.shared_habits(block.family.habits(config), block.has_shared_gate)
        if block.has_shared_gate or habits.changed(block.checkpoint.additions.section("shared")).score != "softmax":
            yield Slot("shared gate")


def _explain_absence(
    block: Block, slot: Slot, error: LabkitError, examples: list[Detected], findings: Findings
) -> None:
    if isinstance(error, TensorError) and error.key not in findings.shard_of and slot.role and examples:
        error.key = re.sub(r"\.weight$", f".{examples[-1].scheme.codes}", error.key)  # as its siblings call it
    first = block.keys[0]
    findings.refused(error, "unknown-format", first, shard=findings.shard_of[first], expert=slot.expert)


def _explain(matrix: Matrix, error: LabkitError, examples: list[Detected], findings: Findings) -> None:
    for example in examples:
        lacking = _lacking(matrix, example)
        for suffix in lacking:
            findings.missing(matrix, suffix, f"{example} weights need it")
        if lacking:
            return
    codes = codes_of(matrix)
    expert = matrix.expert if codes.expert is None else None
    findings.refused(error, "unknown-format", codes.entry.key, shard=codes.entry.shard, expert=expert)


def _lacking(matrix: Matrix, example: Detected) -> list[str]:
    """What the matrix needs to be of the example's scheme, if that is all that tells them apart."""
    theirs = example.matrix.pieces
    for suffix, piece in matrix.pieces.items():
        if suffix not in theirs or theirs[suffix].entry.dtype != piece.entry.dtype:
            return []
    return [suffix for suffix in (example.scheme.codes, *example.scheme.others) if suffix not in matrix.pieces]


def _compare_tensors(siblings: list[Detected], findings: Findings) -> None:
    """A tensor that most experts have was lost from the others, even if the loader could do without it."""
    counts = Counter(suffix for each in siblings for suffix in each.matrix.pieces)
    for suffix in _OPTIONAL:
        if len(siblings) / 2 <= counts[suffix] < len(siblings):
            having = {each.form for each in siblings if suffix in each.matrix.pieces}
            for each in siblings:
                if suffix not in each.matrix.pieces and each.form in having:
                    findings.missing(each.matrix, suffix, "the other experts have one")


def _check_routing(block: Block, habits: Habits, findings: Findings) -> None:
    try:
        router = block.router()
    except LabkitError:
        return  # the inventory has said so
    extra = router.any_of(HASH_TABLE, SELECTION_BIAS, "bias") or codes_of(router)
    with findings.catching("bad-routing", extra.entry.key, shard=extra.entry.shard):
        rule = read_rule(block, habits)
        with findings.catching("config-mismatch", codes_of(router).entry.key):
            rule.check(block.num_experts)
