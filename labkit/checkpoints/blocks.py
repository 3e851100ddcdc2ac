"""A layer's MoE block: finding it among the keys, sorting its tensors into matrices, and reading its router."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from torch import Tensor

from ..arguments import Router
from ..errors import LabkitError
from ..formats.checks import is_integer, require_all, require_finite
from ..spec import MoESpec
from .checkpoint import FLOAT_DTYPES, Checkpoint, Matrix, Piece
from .config import CONFIG, TensorError
from .families import EXPERT_COUNT_FIELDS, PROJ_NAMES, W_NAMES, find_family, is_hash_layer
from .schemes import Detected, detect

ROLES = ("gate", "up", "down")
ROUTER = "router"
SHARED_GATE = "shared_expert_gate"
SELECTION_BIAS = "e_score_correction_bias"
HASH_TABLE = "tid2eid"

_BLOCK_KEY = re.compile(r"(?P<block>(?:.*\.)?layers\.(?P<layer>[0-9]{1,6})\.(?P<name>\w+))\.(?P<rest>.+)")
_OTHER_TOWER = re.compile(r"(^|\.)(mtp|visual|vision|audio)[^.]*\.")
_USUAL_BLOCK_NAMES = ("mlp", "block_sparse_moe", "ffn")

_ROLE_OF = {name: role for names in (PROJ_NAMES, W_NAMES) for role, name in names.items()}
_FUSED_ROLE_OF = {
    "experts.gate_up_proj": "gate_up",
    "experts.down_proj": "down",
    "input_linear": "gate_up",
    "output_linear": "down",
}
_FUSED_SUFFIXES = {None: "weight", "scale_inv": "weight_scale_inv"}
_SPELLINGS = "|".join(_ROLE_OF)

_EXPERT = re.compile(rf"(?P<module>experts\.(?P<expert>[0-9]{{1,6}})\.(?P<role>{_SPELLINGS}))\.(?P<suffix>\w+)")
_SHARED = re.compile(rf"(?P<module>shared_experts?\.(?P<role>{_SPELLINGS}))\.(?P<suffix>\w+)")
_FUSED = re.compile(rf"(?P<module>{'|'.join(map(re.escape, _FUSED_ROLE_OF))})(?:[._](?P<suffix>\w+))?")
_ROUTER = re.compile(r"(?P<module>gate|router|router\.layer)\.(?P<suffix>\w+)")
_SHARED_GATE = re.compile(r"(?P<module>shared_expert_gate)\.(?P<suffix>\w+)")

# What a matrix is for: ("router", ""), (3, "up"), ("shared", "up"), ("fused", "gate_up") and so on.
Place = tuple[int | str, str]
Blocks = dict[int, tuple[str, list[str]]]  # for each MoE layer, its block's prefix and keys


class Block:
    """Sorting goes by the keys alone. Headers are read for the matrices that are asked for."""

    def __init__(self, checkpoint: Checkpoint, layer: int | None, blocks: Blocks | None = None) -> None:
        self.checkpoint = checkpoint
        self.family = find_family(checkpoint.config)
        self._blocks = find_blocks(checkpoint) if blocks is None else blocks
        self.moe_layers = sorted(self._blocks)
        self.layer = self._choose(layer)
        self.prefix, self.keys = self._blocks[self.layer]
        config = checkpoint.config
        self.num_experts = config.integer(config.spelling(self.family.experts_field, *EXPERT_COUNT_FIELDS))
        self.hidden_size = config.integer("hidden_size")
        self._modules: dict[Place, str] = {}
        self._keys_at: dict[Place, dict[str, str]] = defaultdict(dict)
        self._keys_of_expert_module: dict[str, dict[str, str]] = {}  # so that a matrix's name is parsed only once
        for key in self.keys:
            self._sort(key)

    @cached_property
    def width(self) -> int:
        """I. transformers' default for it says nothing about this file, so without the field the tensors decide."""
        config = self.checkpoint.config
        if config.has(self.family.width_field) or (0, "gate") not in self._modules:
            return config.integer(self.family.width_field)
        return self._rows_at((0, "gate"))

    @property
    def stored_experts(self) -> Sequence[int]:
        """All of them, unless save_moe wrote a shard."""
        held = self.checkpoint.additions.integers("held", None)
        if held is None:
            return range(self.num_experts)
        if len(set(held)) < len(held) or any(expert >= self.num_experts for expert in held):
            raise self.checkpoint.additions.refusal("held", f"different experts below {self.num_experts}")
        return held

    @property
    def has_shared_expert(self) -> bool:
        return any(("shared", role) in self._modules for role in ROLES)

    @property
    def has_shared_gate(self) -> bool:
        return (SHARED_GATE, "") in self._modules

    def require_declared(self) -> None:
        """Engines build the model that the config describes, and drop the tensors that it has no place for."""
        config, field = self.checkpoint.config, self.family.shared_field
        if reason := self.family.why_dense(config, self.layer):
            message = f"layer {self.layer} of {self.checkpoint.source.location} has experts, but the config"
            raise TensorError(f"{message} makes it dense: it has {reason}", self.keys[0], "config-mismatch")
        if self.checkpoint.additions.values:
            return  # save_moe writes any layer under its family's name
        denied = field in config.values and not config.integer(field, 0, least=0) if field else True
        for part, role in self._modules:
            key = next(iter(self._keys_at[part, role].values()))
            if part == "shared" and role == "gate" and denied:
                cause = f"the config has {field} {config.values[field]}" if field else "this family has none"
                raise TensorError(f"{self._named(key)} is a shared expert's, but {cause}", key, "config-mismatch")
            if part == SHARED_GATE and not self.family.gated_shared_expert:
                message = f"{self._named(key)} gates the shared expert, which this family does not do"
                raise TensorError(message, key, "config-mismatch")

    def require_shared_width_declared(self) -> None:
        config, field = self.checkpoint.config, self.family.shared_field
        stated = config.integer(field, 0, least=0) if field else 0
        if not stated:
            return
        unit = 1 if self.family.gated_shared_expert else self.width  # DeepSeek counts it in routed experts
        gate = self.shared("gate")
        # save_moe rounds up a width that the family's field cannot express.
        held = math.ceil(gate.rows / unit) * unit if self.checkpoint.additions.values else gate.rows
        if held != stated * unit:
            piece = gate.any_of("weight", "weight_packed", "qweight") or gate["scales"]
            message = f"{piece} makes the shared expert {gate.rows:,} wide, but the config has {field} {stated}"
            message += "" if unit == 1 else f", which makes it {stated * unit:,}"
            raise TensorError(message, piece.entry.key, "config-mismatch")

    def require_built(self) -> None:
        """Past the last layer lies the rest of a model that was cut short, or a multi-token prediction layer."""
        if self.layer >= (count := self._layer_count()):
            raise LabkitError(f"{CONFIG} has num_hidden_layers {count}, so engines build no layer {self.layer}")

    def require_biases_declared(self, matrices: Iterable[Matrix]) -> None:
        """Zeros do no harm, and old GPTQ writers give them to every matrix."""
        if self.family.biases or self.checkpoint.additions.values:
            return
        for matrix in matrices:
            declared = self.family.shared_bias_field and ".shared_expert" in matrix.module
            if declared and self.checkpoint.config.flag(self.family.shared_bias_field, False):
                continue
            if (bias := matrix.any_of("bias")) and bias.expect(FLOAT_DTYPES).read().any():
                message = f"{bias} is a bias, which this family does not have: engines run without it"
                raise TensorError(message, bias.entry.key, "config-mismatch")

    def router(self) -> Matrix:
        return self._matrix((ROUTER, ""), self.family.router, self.num_experts, self.hidden_size)

    def shared_gate(self) -> Matrix:
        return self._matrix((SHARED_GATE, ""), SHARED_GATE, 1, self.hidden_size)

    def shared(self, role: str) -> Matrix:
        width = self._rows_at(("shared", "gate"))
        return self._matrix(
            ("shared", role), f"{self.family.shared_name}.{self._spelling[role]}", *self.shape(role, width)
        )

    def expert(self, expert: int, role: str) -> Matrix:
        shape = self.shape(role, self.width)
        if ("fused", "gate_up") in self._modules or ("fused", "down") in self._modules:
            return self._cut_from_fused(expert, role, shape)
        return self._matrix((expert, role), f"experts.{expert}.{self._spelling[role]}", *shape, expert)

    @cached_property
    def _spelling(self) -> dict[str, str]:
        """So that a missing matrix is called what it would have been."""
        return W_NAMES if any(module.endswith((".w1", ".w2")) for module in self._modules.values()) else PROJ_NAMES

    def shape(self, role: str, width: int) -> tuple[int, int]:
        return (self.hidden_size, width) if role == "down" else (width, self.hidden_size)

    def _choose(self, layer: object) -> int:
        location = self.checkpoint.source.location
        if not self.moe_layers:
            raise LabkitError(f"{location} has no MoE layer: expected keys such as model.layers.0.mlp.experts.*")
        if layer is None:
            return self.moe_layers[0]
        index = int(layer) if is_integer(layer) else None  # type: ignore[call-overload]
        if index is not None and index in self._blocks:
            return index
        if index is None:
            cause = f"layer is {layer!r}: expected an integer"
        elif any(f".layers.{index}." in f".{key}" for key in self.checkpoint.shard_of) and index < self._layer_count():
            cause = f"layer {index} of {location} is dense: it has no router and no experts"
        else:
            cause = f"{location} has no layer {index}"
        raise LabkitError(f"{cause}. Its MoE layers are {spans(self.moe_layers)}")

    def _layer_count(self) -> int:
        return self.checkpoint.config.integer("num_hidden_layers", self.moe_layers[-1] + 1)

    def _sort(self, key: str) -> None:
        module, _, suffix = key.rpartition(".")
        if module in self._keys_of_expert_module and suffix.isidentifier():
            self._keys_of_expert_module[module][suffix] = key
            return
        rest = key.removeprefix(f"{self.prefix}.")
        place: Place
        if match := _EXPERT.fullmatch(rest):
            place = int(match["expert"]), _ROLE_OF[match["role"]]
            if int(match["expert"]) >= self.num_experts:
                message = f"{self._named(key)} is past the {self.num_experts} experts that the config gives"
                raise TensorError(message, key, "config-mismatch")
        elif match := _SHARED.fullmatch(rest):
            place = "shared", _ROLE_OF[match["role"]]
        elif match := _FUSED.fullmatch(rest):
            place = "fused", _FUSED_ROLE_OF[match["module"]]
        elif match := _ROUTER.fullmatch(rest):
            place = ROUTER, ""
        elif match := _SHARED_GATE.fullmatch(rest):
            place = SHARED_GATE, ""
        else:
            raise LabkitError(f"labkit does not know what {self._named(key)} is for, and will not run without it")
        module = f"{self.prefix}.{match['module']}"
        if self._modules.setdefault(place, module) != module:
            raise LabkitError(f"{self._named(key)} and {self._modules[place]} are the same matrix under two names")
        suffix = _FUSED_SUFFIXES.get(match["suffix"], match["suffix"]) if place[0] == "fused" else match["suffix"]
        self._keys_at[place][suffix] = key
        if isinstance(place[0], int):
            self._keys_of_expert_module[module] = self._keys_at[place]

    def _named(self, key: str) -> str:
        return f"{key} in {self.checkpoint.shard_of[key]}"

    def _matrix(self, place: Place, usual_name: str, rows: int, columns: int, expert: int | None = None) -> Matrix:
        if place not in self._modules:
            module = f"{self.prefix}.{usual_name}"
            message = f"{self.checkpoint.source.location} has no tensor of {module}"
            raise TensorError(message, module if place[0] == "fused" else f"{module}.weight", "missing-tensor")
        pieces = {suffix: self._piece(key) for suffix, key in self._keys_at[place].items()}
        return Matrix(self.checkpoint, self._modules[place], pieces, rows, columns, expert)

    def _piece(self, key: str) -> Piece:
        try:
            return Piece(self.checkpoint.source, self.checkpoint.entry(key))
        except LabkitError as error:
            intact = [layer for layer, (_, keys) in self._blocks.items() if self._is_intact(keys)]
            raise LabkitError(f"{error}. Layers that would load: {spans(intact)}" if intact else str(error)) from None

    def _is_intact(self, keys: Sequence[str]) -> bool:
        if not all(self.checkpoint.source.is_at_hand(shard) for shard in {self.checkpoint.shard_of[k] for k in keys}):
            return False
        try:
            return all(map(self.checkpoint.entry, keys))
        except LabkitError:
            return False

    def _rows_at(self, place: Place) -> int:
        """A gate's N, which no format packs in all of its tensors."""
        matrix = self._matrix(place, f"{self.family.shared_name}.{self._spelling['gate']}", 0, 0)
        codes = matrix.any_of("weight", "weight_packed")
        piece = codes or matrix.any_of("scales")
        if piece is None:
            key = f"{matrix.module}.weight"
            raise TensorError(f"{self.checkpoint.source.location} has no tensor {key}", key, "missing-tensor")
        if len(piece.shape) != 2 or 0 in piece.shape:
            raise piece.wrong_shape("a matrix")
        return piece.shape[0 if codes else 1]

    def _cut_from_fused(self, expert: int, role: str, shape: tuple[int, int]) -> Matrix:
        fused_role = "down" if role == "down" else "gate_up"
        fused = self._matrix(("fused", fused_role), f"experts.{fused_role}_proj", *shape)
        if (expert, role) in self._modules:
            raise LabkitError(f"{fused.module} and {self._modules[expert, role]} are the same matrix under two names")
        pieces = {}
        for suffix, whole in fused.pieces.items():
            if whole.shape and whole.shape[0] != self.num_experts:
                raise whole.wrong_shape(f"the config's {self.num_experts} experts along the first axis")
            transposed = len(whole.shape) == 3 and self._is_transposed
            piece = replace(whole, expert=expert if whole.shape else None, transposed=transposed)
            pieces[suffix] = piece if role == "down" else self._half(piece, role)
        return replace(fused, pieces=pieces, expert=expert)

    def _half(self, piece: Piece, role: str) -> Piece:
        rows = piece.shape[0] if piece.shape else 1
        if rows == 1:
            return piece  # one scale for both
        if rows % 2:
            raise piece.wrong_shape("as many rows for gate as for up")
        second = int(role == "up")
        if self.family.alternating:
            return replace(piece, rows=slice(second, None, 2))
        return replace(piece, rows=slice(second * rows // 2, (second + 1) * rows // 2))

    @cached_property
    def _is_transposed(self) -> bool:
        """gate_up is square if H = 2I and down is if H = I, so the two together always tell."""
        keys = [self._keys_at["fused", role].get("weight") for role in ("gate_up", "down")]
        shapes = [key and self._piece(key).shape[1:] for key in keys]
        return shapes == [(self.hidden_size, 2 * self.width), (self.width, self.hidden_size)]


def find_blocks(checkpoint: Checkpoint) -> Blocks:
    config = checkpoint.config
    # DeepSeek-V3 and GLM number their multi-token prediction layers on from the model's own.
    predicts = config.integer("num_nextn_predict_layers", 0, least=0)
    end = config.integer("num_hidden_layers", None) if predicts else None
    keys_of: dict[str, list[str]] = defaultdict(list)
    prefix_of: dict[int, str] = {}
    known = None  # the last MoE block met, which spares most keys the patterns: a block's keys come together
    for key in checkpoint.shard_of:
        if known and key.startswith(f"{known}.experts."):
            keys_of[known].append(key)
            continue
        match = _BLOCK_KEY.fullmatch(key)
        if match is None or _OTHER_TOWER.search(match["block"]) or (end and int(match["layer"]) >= end):
            continue
        prefix, rest = match["block"], match["rest"]
        keys_of[prefix].append(key)
        has_experts = rest.startswith("experts.") or (rest.startswith("input_linear.") and "shared" not in prefix)
        if has_experts or (match["name"] in _USUAL_BLOCK_NAMES and _ROUTER.fullmatch(rest)):
            first = prefix_of.setdefault(int(match["layer"]), prefix)
            if first != prefix:
                raise LabkitError(f"{checkpoint.source.location} has two MoE blocks in one layer: {first} and {prefix}")
            known = prefix
    return {layer: (prefix, keys_of[prefix]) for layer, prefix in prefix_of.items()}


def spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as "0..2, 5"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"


def detect_router(block: Block) -> Detected:
    """The router's matrix, which is read like any other once the routing tensors are set aside."""
    router = block.router()
    weight = {suffix: piece for suffix, piece in router.pieces.items() if suffix not in (SELECTION_BIAS, HASH_TABLE)}
    if not weight:
        raise _missing(router, "weight")
    return detect(replace(router, pieces=weight))


def read_rule(block: Block, spec: MoESpec) -> Router:
    router = block.router()
    rule = Router(spec)
    hashed = is_hash_layer(block.checkpoint.config, block.layer)
    if hashed or (hashed is None and HASH_TABLE in router.pieces):
        return replace(rule, hash_table=_read_table(router, spec.top_k))
    # A router's plain `bias` steers only the choice in DeepSeek-V4, but is added to the logits in gpt-oss.
    if block.family.selection_bias and spec.score != "softmax":
        return replace(rule, selection_bias=_read_bias(router, SELECTION_BIAS, "bias"))
    if unused := router.any_of(SELECTION_BIAS, HASH_TABLE):
        raise LabkitError(f"{unused} has no place in the {spec.score} routing that the config describes")
    if spec.act_fn == "gpt-oss" or "bias" in router.pieces:
        block.require_biases_declared([router])
        return replace(rule, logit_bias=_read_bias(router, "bias"))
    return rule


def _read_bias(router: Matrix, *suffixes: str) -> Tensor:
    piece = router.any_of(*suffixes)
    if piece is None:
        raise _missing(router, *suffixes)
    return piece.expect(FLOAT_DTYPES, [router.rows]).read_checked(require_finite).float()


def _read_table(router: Matrix, top_k: int) -> Tensor:
    piece = router.any_of(HASH_TABLE)
    if piece is None:
        raise _missing(router, HASH_TABLE)
    table = piece.expect(["I64", "I32", "I16", "U8"], [*piece.shape[:1], top_k]).read().long()
    require_all(str(piece), table, (table >= 0) & (table < router.rows), f"an expert below {router.rows}")
    return table


def _missing(router: Matrix, *suffixes: str) -> LabkitError:
    message = f"{router.checkpoint.source.location} has no tensor {router.module}.{' or '.join(suffixes)}"
    return TensorError(message, f"{router.module}.{suffixes[0]}", "missing-tensor")
