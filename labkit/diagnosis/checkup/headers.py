"""A layer's matrices by their headers: which can be read, what the others lack, and whether the config agrees.

The loader's checkpoint and block are made to note what is broken, and go on.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ...checkpoints.blocks import HASH_TABLE, SELECTION_BIAS, Block, Blocks, read_rule
from ...checkpoints.checkpoint import INDEX, Checkpoint, Entry, Matrix, Piece, Source
from ...checkpoints.config import CONFIG, Config, TensorError, UnknownFormat
from ...checkpoints.declarations import Declaration, declarations_in
from ...checkpoints.families import find_family
from ...checkpoints.hub import Unreachable
from ...checkpoints.quantization import SIDE_FILES, ConfigGroup, Quantization, kind_of, read_quantization
from ...checkpoints.schemes import INPUT_SCALES, Detected, detect
from ...errors import LabkitError
from .findings import Findings, InBrokenShard, Severity, codes_of

_NEVER_IN_AWQ = (".g_idx", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_NIBBLES_IN_A_WORD = 8

_MOST_EXPERTS_PER_KEY = 4096  # fused tensors hold many experts; past this the config's count is absurd
_OPTIONAL = ("g_idx", "weight_g_idx", "weight_zero_point", "bias", *INPUT_SCALES)  # the loader runs without them
_SIZED_BY_CONFIG = ("fp8", "int")  # the config gives their blocks and bits

_Layouts = dict[tuple[object, ...], Detected]

_DENSE_MLP = re.compile(r"(?:model\.|language_model\.)*layers\.([0-9]{1,6})\.mlp\.down_proj\.q?weight(?:_packed)?")
_EXPRESSION_OR_WHOLE_NAME = re.compile(r"re:|[\w.]*\.[0-9]+\.[\w.]+$")

# vLLM builds these families' routers by the quantization config, like any linear layer.
_QUANTIZABLE_ROUTERS = ("qwen3_moe", "qwen3_vl_moe", "lfm2_moe", "ernie4_5_vl_moe")


class TolerantCheckpoint(Checkpoint):
    def __init__(self, source: Source, findings: Findings) -> None:
        self.broken: set[str] = set()  # files
        self._findings = findings
        super().__init__(source)

    @cached_property
    def quantization(self) -> Quantization:
        """A kind of AWQ that labkit does not read is a refusal, unless the tensors show that the config is wrong."""
        try:
            return super().quantization
        except LabkitError:
            settings = self.config.section("quantization_config")
            contradiction = self._against_awq(settings) if settings.word("quant_method", "") == "awq" else None
            if contradiction is None:
                raise
        key, message = contradiction
        self._findings.add("config-mismatch", key, message, shard=self.shard_of[key])
        return read_quantization(Config(CONFIG, {}), self.additions)

    def _against_awq(self, settings: Config) -> tuple[str, str] | None:
        keys = [key for key in self.shard_of if ".experts." in key]
        if foreign := next((key for key in keys if key.endswith(_NEVER_IN_AWQ)), None):
            return foreign, f"{CONFIG} declares awq, which has no such tensor."
        codes = next((key for key in keys if key.endswith(".qweight")), None)
        bits = settings.integer("bits", 4)
        if codes is None or bits == 4:
            return None
        words, scales = self.entry(codes), self.entry(f"{codes.removesuffix('qweight')}scales")
        holds_four_bits = [size * _NIBBLES_IN_A_WORD for size in words.shape[-1:]] == list(scales.shape[-1:])
        return (codes, f"It holds codes of 4 bits, but {CONFIG} gives {bits} bits.") if holds_four_bits else None

    def header(self, shard: str) -> dict[str, Entry]:
        try:
            return super().header(shard)
        except LabkitError as error:
            first = next((key for key, home in self._findings.shard_of.items() if home == shard), "")
            self._findings.refused(error, "broken-file", first, shard=shard)
            self.broken.add(shard)
            return self._headers.setdefault(shard, {})

    def entry(self, key: str) -> Entry:
        shard = self.shard_of[key]
        if entry := (self._headers.get(shard) or self.header(shard)).get(key):
            return entry
        if shard in self.broken:
            raise InBrokenShard(shard)
        return super().entry(key)

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """Unlike the loader's, also the keys outside the layers."""
        files = self.weight_files
        if files != [INDEX]:
            outside = {key: shard for shard in files for key in self.header(shard)} if len(files) == 1 else {}
            return outside | super().shard_of
        with self._findings.catching("broken-file", "", shard=INDEX):
            return super().shard_of
        self.broken.add(INDEX)
        return {}


class TolerantBlock(Block):
    def __init__(self, checkpoint: TolerantCheckpoint, layer: int, blocks: Blocks, findings: Findings) -> None:
        self._unsorted: list[tuple[str, LabkitError]] = []
        super().__init__(checkpoint, layer, blocks)
        strange = [key for key, error in self._unsorted if ".experts." in key and not isinstance(error, TensorError)]
        has_experts = any(isinstance(part, int) or part == "fused" for part, _ in self._modules)
        self.is_unknown = bool(strange) and not has_experts
        if self.is_unknown:
            findings.not_checked.append(f"layer {layer}: labkit does not know the layout of {strange[0]}")
        for key, error in () if self.is_unknown else self._unsorted:
            findings.refused(error, "unknown-tensor", key)

    def _sort(self, key: str) -> None:
        try:
            super()._sort(key)
        except LabkitError as error:
            self._unsorted.append((key, error))

    def _piece(self, key: str) -> Piece:
        """Without the loader's search for the layers that are intact."""
        return Piece(self.checkpoint.source, self.checkpoint.entry(key))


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
    examples = list({(each.form.format, *each.matrix.pieces): each for each in readable.values()}.values())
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
    for role in block.roles:
        siblings = [each for slot, each in readable.items() if slot.part == "experts" and slot.role == role]
        _compare_tensors(siblings, findings)
        for each in siblings if block.family.biases and not block.is_saved else ():
            if "bias" not in each.matrix.pieces:
                findings.missing(each.matrix, "bias", "this family's experts need one")
    _check_routing(block, findings)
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
    """Matrices with the same headers have the same form, unless the config's groups can tell them apart."""
    pieces = [(suffix, piece.entry.dtype, piece.shape) for suffix, piece in matrix.pieces.items()]
    layout = (matrix.rows, matrix.columns, *pieces)
    if like := known.get(layout):
        return Detected(matrix, like.scheme, like.form)
    detected = detect(matrix)
    kind = kind_of(detected.form.format)
    if kind not in _SIZED_BY_CONFIG or len(matrix.checkpoint.quantization.groups_for(matrix.module, kind)) < 2:
        known[layout] = detected
    return detected


def _slots(block: Block) -> Iterator[Slot]:
    config = block.checkpoint.config
    if block.num_experts > _MOST_EXPERTS_PER_KEY + len(block.keys):
        raise LabkitError(f"{config.where} gives {block.num_experts:,} experts: {block.prefix} cannot hold that many")
    yield Slot("router")
    yield from (Slot("experts", expert, role) for expert in block.stored_experts for role in block.roles)
    if block.needs_shared_expert:
        yield from (Slot("shared expert", None, role) for role in block.shared_spec.roles)
        if block.has_shared_gate or block.shared_spec.score != "softmax":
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


def _check_routing(block: Block, findings: Findings) -> None:
    try:
        router = block.router()
    except LabkitError:
        return  # the inventory has said so
    extra = router.any_of(HASH_TABLE, SELECTION_BIAS, "bias") or codes_of(router)
    with findings.catching("bad-routing", extra.entry.key, shard=extra.entry.shard):
        rule = read_rule(block, block.spec)
        with findings.catching("config-mismatch", codes_of(router).entry.key):
            rule.check(router.rows)


def check_block(block: Block, matrices: Mapping[Slot, Detected], findings: Findings) -> None:
    with findings.catching("config-mismatch", "", shard=CONFIG):
        block.require_declared()
    with findings.catching("config-mismatch", "", shard=CONFIG):
        block.require_biases_declared(each.matrix for slot, each in matrices.items() if slot.role)
    with findings.catching("config-mismatch", "", shard=CONFIG):
        if Slot("shared expert", None, "up") in matrices:
            block.require_shared_width_declared()
    try:
        block.require_built()
    except LabkitError as error:  # the rest of the model runs without it
        findings.add("config-mismatch", block.keys[0], f"{error}.", "warning")


def check_dense_layers(config: Config, keys: Iterable[str], findings: Findings) -> None:
    """`keys` are those outside the MoE blocks."""
    family = find_family(config)
    for match in filter(None, map(_DENSE_MLP.fullmatch, keys)):
        findings.layer = layer = int(match[1])
        if layer < config.integer("num_hidden_layers", layer + 1, least=0) and not family.why_dense(
            family.at(config, layer), layer
        ):
            findings.add("config-mismatch", match[0], f"Layer {layer} is dense, but the config gives it experts.")


def read_declarations(checkpoint: Checkpoint, findings: Findings) -> list[Declaration]:
    """The config's, and that of any side file: some engines read one, and some the other."""
    source, config = checkpoint.source, checkpoint.config
    files = {CONFIG: (config.section("quantization_config"), "")} if config.has("quantization_config") else {}
    for name, method in SIDE_FILES.items():
        # Offline, a cache seldom knows that there is none. Weights that need one are refused when they are read.
        with suppress(Unreachable):
            if (not files or source.is_at_hand(name)) and source.first_of(name):
                with findings.catching("broken-file", "", shard=name):
                    files[name] = source.read_config(name), method
    declarations = []
    for name, (settings, method) in (files or {CONFIG: (Config("", {}), "")}).items():
        with findings.catching("config-mismatch", "", shard=name):
            try:
                honoured = _as_engines_read(settings)
                quantization = read_quantization(honoured, Config("", {}), method, checkpoint.expert_dtype)
                declarations += declarations_in(name, quantization, config)
            except UnknownFormat as error:
                findings.not_checked.append(str(error))
    return declarations


def _as_engines_read(settings: Config) -> Config:
    """In compressed-tensors' list, a shell wildcard or the end of a name exempts nothing."""
    if settings.word("quant_method", "") != "compressed-tensors":
        return settings
    entries = [entry for entry in settings.strings("ignore") if _EXPRESSION_OR_WHOLE_NAME.match(entry)]
    return Config(settings.where, {**settings.values, "ignore": entries})


def check_declarations(slot: Slot, detected: Detected, declarations: list[Declaration], findings: Findings) -> None:
    matrix = detected.matrix
    for declaration in declarations:
        if says := declaration.about_format(matrix, detected.form, detected.scheme.writer):
            is_plain_router = not slot.role and kind_of(detected.form.format) == "plain"
            if severity := _of_an_unexempted_router(slot, matrix, declaration) if is_plain_router else "error":
                message = f"It is stored as {detected}, but {declaration.name} {says}."
                message += " An engine that quantizes every linear layer cannot load it." * is_plain_router
                if declaration.quantization.method == "compressed-tensors" and kind_of(detected.form.format) == "plain":
                    message += " Its ignore list takes whole names, or regular expressions after re:."
                findings.about(matrix, codes_of(matrix), "config-mismatch", message, severity)
                return


def _of_an_unexempted_router(slot: Slot, matrix: Matrix, declaration: Declaration) -> Severity | None:
    """Only a router that some engine takes for a linear layer has to be exempted."""
    checkpoint, quantization = matrix.checkpoint, declaration.quantization
    model_type = checkpoint.config.word("model_type").removesuffix("_text")
    # GPTQ's writers leave routers alone without a word, and engines know it.
    if quantization.method == "gptq" and not quantization.settings.has("modules_in_block_to_quantize"):
        return None
    if slot.part != "router":
        return "warning"
    if model_type in _QUANTIZABLE_ROUTERS:
        return "error"
    has_more = any(f"{matrix.module}.{suffix}" in checkpoint.shard_of for suffix in (SELECTION_BIAS, HASH_TABLE))
    return (
        None if has_more or model_type.startswith("deepseek") else "warning"
    )  # a module of its own, in DeepSeek's way


def check_for_input_scale(detected: Detected, declarations: list[Declaration], findings: Findings) -> None:
    """Whichever asks for one: what the loader goes by, or a file that only engines read."""
    matrix, kind = detected.matrix, kind_of(detected.form.format)
    if kind == "plain" or matrix.any_of(*INPUT_SCALES):
        return

    def likeliest(quantization: Quantization) -> ConfigGroup:
        return next(iter(quantization.groups_for(matrix.module, kind)), ConfigGroup(kind))

    groups = {"the config": likeliest(matrix.checkpoint.quantization)}
    # ModelOpt has no word for dynamic NVFP4, so there only save_moe's own notes can tell.
    if groups["the config"].activations != "nvfp4":
        groups |= {each.name: likeliest(each.quantization) for each in declarations}
    for name, group in groups.items():
        if group.static:
            suffix = "input_global_scale" if "weight_global_scale" in matrix.pieces else "input_scale"
            findings.missing(matrix, suffix, f"{name} asks for static {group.activations} activations")
            return
