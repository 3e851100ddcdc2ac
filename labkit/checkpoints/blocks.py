"""A layer's MoE block: finding it among the keys, sorting its tensors into matrices, and reading its router."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..arguments import Router
from ..display import spans
from ..errors import LabkitError
from ..formats.checks import is_integer, require_all, require_finite
from ..spec import ROLES, MoESpec
from .checkpoint import FLOAT_DTYPES, Checkpoint, Matrix, Piece
from .config import CONFIG, TensorError, UnknownFormat
from .families import REFUSED, find_family, is_hash_layer
from .family_options import PROJ_NAMES, TOP_K_FIELDS, W_NAMES, Family, with_additions
from .schemes import Detected, detect, read_values

ROUTER = "router"
SHARED_GATE = "shared_expert_gate"
SELECTION_BIAS = "e_score_correction_bias"
HASH_TABLE = "tid2eid"

_LAYER_KEY = re.compile(r"(?P<root>(?:.*\.)?(?:layers|blocks)\.(?P<layer>[0-9]{1,6}))\.(?P<name>\w+)\.(?P<rest>.+)")
_OTHER_TOWER = re.compile(r"(^|\.)(mtp|visual|vision|audio|talker)[^.]*\.")
_MOST_LISTED = 12  # kinds of tensor, in the refusal of an unknown family
_USUAL_BLOCK_NAMES = ("mlp", "block_sparse_moe", "ffn", "feed_forward", "moe", "mixer")

# Every spelling of each tensor, from the block down. A module beside the block is spelt from the decoder layer down.
_ROLE_OF = {name: role for names in (PROJ_NAMES, W_NAMES) for role, name in names.items()}
_SHARED_ROLE_OF = _ROLE_OF | {
    "linear_gate": "gate",
    "gate_up_proj": "gate_up",
    "input_linear": "gate_up",
    "output_linear": "down",
    "shared_w13_weight": "gate_up",
    "shared_w2_weight": "down",
}
_STACKS = {
    "gate_up": "experts.gate_up_proj input_linear experts.fc1 experts.w13_weight",
    "gate": "gate_proj experts.mlp.w1",
    "up": "experts.up_proj up_proj experts.mlp.v1",
    "down": "experts.down_proj output_linear experts.fc2 experts.w2_weight down_proj experts.mlp.w2",
}
_STACK_ROLE_OF = {name: role for role, names in _STACKS.items() for name in names.split()}
_STACK_SUFFIXES = {None: "weight", "scale_inv": "weight_scale_inv"}
_IN_OUT = (".gate_kernel", ".shared_up_proj", ".shared_down_proj", ".experts.mlp.w2")  # stored as [K, N]
_BY_OUTPUT_LAST = ("qweight", "qzeros", "scales")  # GPTQ's and AWQ's tensors have N on their last axis
_FIELDS_IN_A_WORD = 8  # at most


def _one_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names))


_EXPERT = re.compile(rf"(?P<module>experts\.(?P<expert>[0-9]{{1,6}})\.(?P<role>{_one_of(_ROLE_OF)}))\.(?P<suffix>\w+)")
_SHARED = re.compile(
    rf"(?P<module>(?:(?:shared_experts?|shared_mlp|share_expert|mlp)\.|shared_)(?P<role>{_one_of(_SHARED_ROLE_OF)}))"
    r"(?:\.(?P<suffix>\w+))?"
)
_STACK = re.compile(rf"(?P<module>{_one_of(_STACK_ROLE_OF)})(?:[._](?P<suffix>\w+))?")
_ROUTER = re.compile(
    r"(?P<module>gate_kernel|gate(?:\.(?:wg|linear))?|router(?:\.(?:layer|gate|proj|classifier))?)(?:\.(?P<suffix>\w+))?"
)
_SELECTION_BIAS = re.compile(
    r"(?:(?:gate|router|moe\.router|experts|(?:gate\.)?moe_statics)\.)?(?:e_score_correction_bias|expert_bias|router_bias)"
)
_SHARED_GATE = re.compile(r"(?P<module>shared_expert_gate)\.(?P<suffix>\w+)")

# What a matrix is for: ("router", ""), (3, "up"), ("shared", "up"), ("fused", "gate_up"), ("extra", "latent_up").
Place = tuple[int | str, str]
Blocks = dict[int, tuple[str, list[str]]]  # for each MoE layer, its block's prefix and keys


class Block:
    """Sorting goes by the keys alone. Headers are read for the matrices that are asked for."""

    def __init__(self, checkpoint: Checkpoint, layer: int | None, blocks: Blocks | None = None) -> None:
        self.checkpoint = checkpoint
        self.family = family_of(checkpoint)
        self._blocks = find_blocks(checkpoint) if blocks is None else blocks
        self.moe_layers = sorted(self._blocks)
        self.layer = self._choose(layer)
        self.prefix, self.keys = self._blocks[self.layer]
        self.config = self.family.at(checkpoint.config, self.layer)
        self.is_saved = bool(checkpoint.additions.values)  # by save_moe, which writes any layer under its family's name
        self.num_experts = self.family.num_experts(self.config)
        self.hidden_size = self.config.integer("hidden_size")
        self.latent_size = self.family.latent_size(self.config) or self.hidden_size
        self._sinks = self.family.sinks(self.config)
        self._extra_of = {stored: name for name, names in self.family.extras.items() for stored in names.split()}
        self._modules: dict[Place, str] = {}
        self._keys_at: dict[Place, dict[str, str]] = defaultdict(dict)
        self._keys_of_expert_module: dict[str, dict[str, str]] = {}  # so that a matrix's name is parsed only once
        for key in self.keys:
            self._sort(key)

    @cached_property
    def spec(self) -> MoESpec:
        usual = self.family.spec(self.checkpoint.config, self.layer)
        return with_additions(usual, self.checkpoint.additions.section("routed"))

    @cached_property
    def shared_spec(self) -> MoESpec:
        if not self.is_saved:
            return self.family.specs(self.checkpoint.config, self.layer)[1]
        usual = self.family.shared_spec(self.spec, self.has_shared_gate)
        return with_additions(usual, self.checkpoint.additions.section("shared"))

    @property
    def roles(self) -> tuple[str, ...]:
        return self.spec.roles

    @cached_property
    def width(self) -> int:
        """I. transformers' default for it says nothing about this file, so without the field the tensors decide."""
        if self.config.has(self.family.width_field) or (0, "up") not in self._modules:
            return self.config.integer(self.family.width_field)
        return self._rows_at((0, "up"))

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
        return not self._sinks and any(("shared", role) in self._modules for role in ROLES)

    @property
    def needs_shared_expert(self) -> bool:
        """Also if only the config says so, since leaving it out quietly would give plausible wrong numbers."""
        return bool(self.family.shared_width(self.config, 1)) or self.has_shared_expert or self.has_shared_gate

    @property
    def has_norm_after_sum(self) -> bool:
        return any(("extra", name) in self._modules for name in ("output_norm", "final_norm"))

    @property
    def has_shared_gate(self) -> bool:
        return (SHARED_GATE, "") in self._modules

    def require_declared(self) -> None:
        """Engines build the model that the config describes, and drop the tensors that it has no place for."""
        config, field = self.config, self.family.shared_field
        if reason := self.family.why_dense(config, self.layer):
            message = f"layer {self.layer} of {self.checkpoint.source.location} has experts, but the config"
            raise TensorError(f"{message} makes it dense: it has {reason}", self.keys[0], "config-mismatch")
        if self.is_saved:
            return
        denied = field in config.values and not config.integer(field, 0, least=0) if field else not self._sinks
        for part, role in self._modules:
            if part == "shared" and role != "down" and denied:
                cause = f"the config has {field} {config.values[field]}" if field else "this family has none"
                fault = f"is a shared expert's, but {cause}"
            elif part == SHARED_GATE and not self.family.gated_shared_expert:
                fault = "gates the shared expert, which this family does not do"
            elif part == "extra" and role not in self.family.extras_in(config):
                fault = "has no place in the config's model"
            elif role in ("gate", "gate_up") and not self.spec.gated:
                fault = "is a gate, which this family lacks"
            else:
                continue
            key = next(iter(self._keys_at[part, role].values()))
            raise TensorError(f"{self._named(key)} {fault}", key, "config-mismatch")

    def require_shared_width_declared(self) -> None:
        if not (stated := self.family.shared_width(self.config, self.width)):
            return
        field = self.family.shared_field
        count = self.config.integer(field)
        unit = stated // count
        first = self.shared(self.shared_spec.roles[0])
        # save_moe rounds up a width that the family's field cannot express.
        held = math.ceil(first.rows / unit) * unit if self.is_saved else first.rows
        if held != stated:
            piece = first.any_of("weight", "weight_packed", "qweight") or first["scales"]
            message = f"{piece} makes the shared expert {first.rows:,} wide, but the config has {field} {count}"
            message += "" if unit == 1 else f", which makes it {stated:,}"
            raise TensorError(message, piece.entry.key, "config-mismatch")

    def require_built(self) -> None:
        """Past the last layer lies the rest of a model that was cut short, or a multi-token prediction layer."""
        if self.layer >= (count := self._layer_count()):
            raise LabkitError(f"{CONFIG} has num_hidden_layers {count}, so engines build no layer {self.layer}")

    def require_biases_declared(self, matrices: Iterable[Matrix]) -> None:
        """Zeros do no harm, and old GPTQ writers give them to every matrix."""
        if self.family.biases or self.is_saved:
            return
        for matrix in matrices:
            declared = self.family.shared_bias_field and ".share" in matrix.module
            if declared and self.config.flag(self.family.shared_bias_field, False):
                continue
            if (bias := matrix.any_of("bias")) and bias.expect(FLOAT_DTYPES).read().any():
                message = f"{bias} is a bias, which this family does not have: engines run without it"
                raise TensorError(message, bias.entry.key, "config-mismatch")

    def router(self) -> Matrix:
        rows = self.num_experts + self.spec.zero_experts
        router = self._matrix((ROUTER, ""), self.family.router, rows, self.hidden_size)
        # A plain `bias` steers only the choice in DeepSeek-V4, but is added to the logits in gpt-oss.
        if self.is_saved or not self.family.selection_bias or SELECTION_BIAS in router.pieces:
            return router
        pieces = {SELECTION_BIAS if suffix == "bias" else suffix: piece for suffix, piece in router.pieces.items()}
        return replace(router, pieces=pieces)

    def shared_gate(self) -> Matrix:
        return self._matrix((SHARED_GATE, ""), SHARED_GATE, 1, self.hidden_size)

    def shared(self, role: str) -> Matrix:
        fused = ("shared", "gate_up") in self._modules
        width = self._rows_at(("shared", "gate_up" if fused else self.shared_spec.roles[0])) // (1 + fused)
        shape = (self.hidden_size, width) if role == "down" else (width, self.hidden_size)
        if not fused or role == "down":
            return self._matrix(("shared", role), self._shared_name(role), *shape)
        return self._half(self._alone(("shared", "gate_up"), ("shared", role), shape), role)

    def expert(self, expert: int, role: str) -> Matrix:
        shape = self.shape(role, self.width)
        routed = self.num_experts - self._sinks
        if expert >= routed:
            return replace(self._cut_from_stack("shared", self._sinks, expert - routed, role, shape), expert=expert)
        if any(("fused", each) in self._modules for each in _STACKS):
            return self._cut_from_stack("fused", routed, expert, role, shape)
        return self._matrix((expert, role), f"experts.{expert}.{self._spelling[role]}", *shape, expert)

    def extras(self, part: str, held: Sequence[int] = ()) -> dict[str, Tensor]:
        """The norms and projections of the routed experts (""), or of the shared one ("shared.")."""
        present = [name for kind, name in self._modules if kind == "extra"]
        names = present if self.is_saved else self.family.extras_in(self.config)
        own = [name for name in names if name.startswith("shared.") == bool(part)]
        return {name.removeprefix(part): self._read_extra(name, held) for name in own}

    def _read_extra(self, name: str, held: Sequence[int]) -> Tensor:
        hidden, latent = self.hidden_size, self.hidden_size if name.startswith("shared.") else self.latent_size
        shape = (hidden, latent) if name == "latent_up" else (latent, hidden)
        matrix = self._matrix(("extra", name), self.family.extras[name].split()[0], *shape)
        if name in ("latent_down", "latent_up"):
            self.require_biases_declared([matrix])
            return read_values(detect(matrix))
        piece, *others = matrix.pieces.values()
        if others:
            raise LabkitError(f"{piece} and {others[0]} are both of {name}, which has one tensor")
        kind = name.removeprefix("shared.")
        experts = self.stored_experts if kind == name else [0]
        shapes = {
            "router_norm": [[hidden]],
            "final_norm": [[hidden]],
            "expert_scale": [[self.router().rows if kind == name else 1], [1]],
            "expert_norm": [[len(experts), latent], [latent]],
        }.get(kind, [[latent]])
        values = piece.expect(FLOAT_DTYPES, *shapes).read_checked(require_finite)
        if self.family.norm_offset:
            values = values.float() + self.family.norm_offset
        if kind == "expert_scale":
            return values.expand(shapes[0])
        if kind in ("expert_norm", "down_bias"):
            place_of = {expert: place for place, expert in enumerate(experts)}
            return values.expand(len(experts), latent)[[place_of[expert] for expert in held]]
        return values

    def _shared_name(self, role: str) -> str:
        return f"{self.family.shared_name}.{self._spelling.get(role, role)}"

    @cached_property
    def _spelling(self) -> dict[str, str]:
        """So that a missing matrix is called what it would have been."""
        return W_NAMES if any(module.endswith((".w1", ".w2")) for module in self._modules.values()) else PROJ_NAMES

    def shape(self, role: str, width: int) -> tuple[int, int]:
        return (self.latent_size, width) if role == "down" else (width, self.latent_size)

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
        elif index < self._layer_count() and any(f"layers.{index}." in key for key in self.checkpoint.shard_of):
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
        inside = self.prefix if key.startswith(f"{self.prefix}.") else self.prefix.rpartition(".")[0]
        if self.family.image_experts and key.startswith(f"{inside}.text_moe."):
            inside += ".text_moe"
        rest = key[len(inside) + 1 :]
        if self.family.image_experts and self._is_for_images(rest):
            return
        if _SELECTION_BIAS.fullmatch(rest):
            if (first := self._keys_at[ROUTER, ""].setdefault(SELECTION_BIAS, key)) != key:
                raise LabkitError(f"{self._named(key)} and {first} are the same bias under two names")
            return
        place, name, suffix = self._parse(key, rest)
        module = f"{inside}.{name}"
        if self._modules.setdefault(place, module) != module:
            raise LabkitError(f"{self._named(key)} and {self._modules[place]} are the same matrix under two names")
        self._keys_at[place][suffix] = key
        if isinstance(place[0], int):
            self._keys_of_expert_module[module] = self._keys_at[place]

    def _parse(self, key: str, rest: str) -> tuple[Place, str, str]:
        """The tensor's place, its module from the block down, and what follows the module."""
        for name, suffix in ((rest, "weight"), rest.rpartition(".")[::2]):
            if name in self._extra_of:
                return ("extra", self._extra_of[name]), name, suffix
        place: Place
        if match := _EXPERT.fullmatch(rest):
            place = int(match["expert"]), _ROLE_OF[match["role"]]
            if int(match["expert"]) >= self.num_experts:
                message = f"{self._named(key)} is past the {self.num_experts} experts that the config gives"
                raise TensorError(message, key, "config-mismatch")
        elif match := _SHARED.fullmatch(rest):
            place = "shared", _SHARED_ROLE_OF[match["role"]]
        elif match := _STACK.fullmatch(rest):
            suffix = _STACK_SUFFIXES.get(match["suffix"], match["suffix"])
            return ("fused", _STACK_ROLE_OF[match["module"]]), match["module"], suffix
        elif match := _ROUTER.fullmatch(rest):
            place = ROUTER, ""
        elif match := _SHARED_GATE.fullmatch(rest):
            place = SHARED_GATE, ""
        else:
            raise LabkitError(f"labkit does not know what {self._named(key)} is for, and will not run without it")
        return place, match["module"], match["suffix"] or "weight"

    def _is_for_images(self, rest: str) -> bool:
        expert = _EXPERT.fullmatch(rest)
        in_second_set = expert is not None and int(expert["expert"]) // self.num_experts == 1
        return in_second_set or rest == "gate.weight_1" or rest.startswith("vision_moe.")

    def _named(self, key: str) -> str:
        return f"{key} in {self.checkpoint.shard_of[key]}"

    def _matrix(self, place: Place, usual_name: str, rows: int, columns: int, expert: int | None = None) -> Matrix:
        if place not in self._modules:
            module = f"{self.prefix}.{usual_name}"
            message = f"{self.checkpoint.source.location} has no tensor of {module}"
            raise TensorError(message, module if place[0] == "fused" else f"{module}.weight", "missing-tensor")
        module = self._modules[place]
        pieces = {suffix: self._piece(key) for suffix, key in self._keys_at[place].items()}
        in_out = self.family.image_experts and module == f"{self.prefix}.gate"
        if (in_out or module.endswith(_IN_OUT)) and "weight" in pieces:
            pieces["weight"] = replace(pieces["weight"], transposed=True)
        return Matrix(self.checkpoint, module, pieces, rows, columns, expert)

    def _alone(self, place: Place, instead_of: Place, shape: tuple[int, int], usual_name: str = "") -> Matrix:
        """The tensors at `place`, which hold what would otherwise be stored at `instead_of`."""
        matrix = self._matrix(place, usual_name, *shape)
        if instead_of in self._modules:
            raise LabkitError(f"{matrix.module} and {self._modules[instead_of]} are the same matrix under two names")
        return matrix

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
        """The N of gate or up, which no format packs in all of its tensors."""
        matrix = self._matrix(place, self._shared_name(place[1]), 0, 0)
        codes = matrix.any_of("weight", "weight_packed")
        piece = codes or matrix.any_of("scales")
        if piece is None:
            key = f"{matrix.module}.weight"
            raise TensorError(f"{self.checkpoint.source.location} has no tensor {key}", key, "missing-tensor")
        if len(piece.shape) != 2 or 0 in piece.shape:
            raise piece.wrong_shape("a matrix")
        return piece.shape[0 if codes else 1]

    def _cut_from_stack(self, part: str, count: int, index: int, role: str, shape: tuple[int, int]) -> Matrix:
        """One matrix from tensors that hold `count` experts."""
        halved = role != "down" and self.spec.gated and (part, role) not in self._modules
        stored = "gate_up" if halved else role
        stack = self._alone((part, stored), (index if part == "fused" else "", role), shape, f"experts.{stored}_proj")
        pieces = {}
        for suffix, whole in stack.pieces.items():
            entry = whole.entry
            if ".experts.mlp." in stack.module and len(entry.shape) == 2 and entry.shape[0] % count == 0:
                entry = entry._replace(shape=(count, entry.shape[0] // count, entry.shape[1]))  # DBRX has [E * I, H]
            if entry.shape and entry.shape[0] != count:
                raise whole.wrong_shape(f"the config's {count} experts along the first axis")
            transposed = len(entry.shape) == 3 and (whole.transposed or self._is_transposed)
            pieces[suffix] = replace(whole, entry=entry, expert=index if entry.shape else None, transposed=transposed)
        matrix = replace(stack, pieces=pieces, expert=index)
        return self._half(matrix, role) if halved else matrix

    def _half(self, both: Matrix, role: str) -> Matrix:
        """Gate or up, from tensors that hold the two. `both` has the sizes of one already."""
        second, alternating = int(role == "up"), self.family.alternating or "w13_weight" in both.module
        if (zeros := both.any_of("qzeros", "weight_zero_point")) and (alternating or both.rows % _FIELDS_IN_A_WORD):
            raise zeros.wrong_shape("words that gate and up do not share")

        def half(suffix: str, piece: Piece) -> Piece:
            rows = piece.shape[0] if piece.shape else 1
            if suffix in _BY_OUTPUT_LAST and "qweight" in both.pieces and len(piece.shape) == 2:
                *lead, rows, columns = piece.entry.shape
                if columns % 2:
                    raise piece.wrong_shape("as many columns for gate as for up")
                entry = piece.entry._replace(shape=(*lead, 2 * rows, columns // 2))  # each row becomes two
                return replace(piece, entry=entry, rows=slice(second, None, 2))
            if rows == 1 or suffix.endswith("g_idx"):
                return piece  # one for both
            if rows % 2:
                raise piece.wrong_shape("as many rows for gate as for up")
            if not alternating:
                return replace(piece, rows=slice(second * rows // 2, (second + 1) * rows // 2))
            if rows != 2 * both.rows:
                raise piece.wrong_shape(f"{2 * both.rows} rows, since those of gate and up alternate")
            return replace(piece, rows=slice(second, None, 2))

        pieces = {suffix: half(suffix, piece) for suffix, piece in both.pieces.items() if suffix != "weight_shape"}
        return replace(both, pieces=pieces)

    @cached_property
    def _is_transposed(self) -> bool:
        """Whether N is the last axis. K, packed or not, may equal N in gate_up or in down, but never in both."""
        keys = [self._keys_at["fused", role].get("weight") for role in ("gate_up", "down")]
        last = [key and self._piece(key).shape[2:] for key in keys]
        return self.family.transposed or last == [(2 * self.width,), (self.latent_size,)]


def find_blocks(checkpoint: Checkpoint) -> Blocks:
    """Where the decoder layer holds the experts itself, it is the block."""
    config, family = checkpoint.config, family_of(checkpoint)
    beside = {*family.beside, *(name.partition(".")[0] for names in family.extras.values() for name in names.split())}
    # DeepSeek-V3 and GLM number their multi-token prediction layers on from the model's own.
    predicts = config.integer("num_nextn_predict_layers", 0, least=0)
    end = config.integer("num_hidden_layers", None) if predicts else None
    keys_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    found: dict[int, tuple[str, str]] = {}
    known, its_keys = "", []  # the last experts met, which spares most keys the patterns: a block's keys come together
    for key in checkpoint.shard_of:
        if known and key.startswith(known):
            its_keys.append(key)
            continue
        match = _LAYER_KEY.fullmatch(key)
        if match is None or _OTHER_TOWER.search(match["root"]) or (end and int(match["layer"]) >= end):
            continue
        module = root, name = match["root"], match["name"]
        keys_of[module].append(key)
        if name == "experts" or (name not in family.beside and _marks_a_block(name, match["rest"])):
            if (first := found.setdefault(int(match["layer"]), module)) != module:
                both = f"{'.'.join(first)} and {root}.{name}"
                raise LabkitError(f"{checkpoint.source.location} has two MoE blocks in one layer: {both}")
            known, its_keys = f"{root}.{name}." + "experts." * (name != "experts"), keys_of[module]
    return {
        layer: (
            f"{root}.{name}".removesuffix(".experts"),
            [key for each in (name, *sorted(beside - {name})) for key in keys_of[root, each]],
        )
        for layer, (root, name) in found.items()
    }


def _marks_a_block(name: str, rest: str) -> bool:
    if "attention" in name:
        return False  # JetMoE's has experts too
    if rest.startswith(("experts.", "text_moe.")) or (rest.startswith("input_linear.") and "shared" not in name):
        return True
    return name in _USUAL_BLOCK_NAMES and bool(_ROUTER.fullmatch(rest))


def family_of(checkpoint: Checkpoint) -> Family:
    """The refusal of an unknown family says what the files hold, and how to run that anyway."""
    try:
        return find_family(checkpoint.config)
    except UnknownFormat as error:
        if checkpoint.config.word("model_type") in REFUSED or not (found := _describe_unknown(checkpoint)):
            raise
        raise UnknownFormat(f"{error}. {found}") from None


def _describe_unknown(checkpoint: Checkpoint) -> str:
    try:
        matches = [match for key in checkpoint.shard_of if (match := _LAYER_KEY.fullmatch(key))]
        marks = [match for match in matches if "expert" in match[0] or _marks_a_block(match["name"], match["rest"])]
        if not marks:
            return "Its files have no tensor that looks like an expert's"
        first = min(marks, key=lambda match: int(match["layer"]))
        prefix = f"{first['root']}.{first['name']}."
        keys = [match[0] for match in matches if match[0].startswith(prefix)]
        names = [re.sub(r"(?<![^._])[0-9]+(?=\.)", "N", key.removeprefix(prefix)) for key in keys]
        examples, counts = dict(zip(names, keys, strict=True)), Counter(names)
        entries = {name: checkpoint.entry(examples[name]) for name in list(examples)[:_MOST_LISTED]}
    except LabkitError:
        return ""  # the family is the first thing to say
    listed = [
        f"{name} {entry.dtype} {list(entry.shape)}" + f" ({counts[name]} times)" * (counts[name] > 1)
        for name, entry in entries.items()
    ]
    stated = checkpoint.config.values.get(checkpoint.config.spelling(*TOP_K_FIELDS))
    top_k = stated if is_integer(stated) else "..."
    return (
        f"Under {prefix} it has {', '.join(listed)}{' and more' * (len(examples) > len(entries))}. "
        "To run those, read them with safetensors, stack the experts into gate and up [E, I, H] and down [E, H, I], "
        f"and call labkit.MoELayer(gate, up, down, router, top_k={top_k}, renormalize=...) "
        "with the options of the model's own code: help(labkit.MoESpec) lists them, and docs/support.md has an example"
    )


def detect_router(block: Block) -> Detected:
    """The router's matrix, which is read like any other once the routing tensors are set aside."""
    router = block.router()
    weight = {suffix: piece for suffix, piece in router.pieces.items() if suffix not in (SELECTION_BIAS, HASH_TABLE)}
    if not weight:
        raise _missing(router, "weight")
    return detect(replace(router, pieces=weight))


def read_rule(block: Block, spec: MoESpec) -> Router:
    router = block.router()
    steering, table, bias = (router.any_of(suffix) for suffix in (SELECTION_BIAS, HASH_TABLE, "bias"))
    hashed = is_hash_layer(block.config, block.layer)
    if not block.is_saved:  # else the tensors decide
        if hashed or (hashed is None and table):
            return Router(spec, hash_table=_read_table(router, spec.top_k))
        steers = block.family.has_selection_bias(block.config)
        if steers and not steering:
            raise _missing(router, SELECTION_BIAS, "bias")
        if block.family.biases and not bias:
            raise _missing(router, "bias")
        if unused := table or (None if steers else steering):
            raise LabkitError(f"{unused} has no place in the {spec.score} routing that the config describes")
        block.require_biases_declared([router])
    return Router(
        spec,
        logit_bias=bias.expect(FLOAT_DTYPES, [router.rows]).read_checked(require_finite).float() if bias else None,
        selection_bias=_read_selection_bias(block, steering, router.rows) if steering else None,
        hash_table=_read_table(router, spec.top_k) if table or hashed else None,
    )


def _read_selection_bias(block: Block, piece: Piece, rows: int) -> Tensor:
    """ERNIE has a row for text, and perhaps one for images."""
    sinks = block.family.sinks(block.config)
    shapes = [[rows - sinks], *([count, rows] for count in range(1, 2 + block.family.image_experts))]
    bias = piece.expect(FLOAT_DTYPES, *shapes).read_checked(require_finite).float()
    return with_sinks_first(bias.view(-1, rows - sinks)[0], sinks)


def with_sinks_first(selection_bias: Tensor, sinks: int) -> Tensor:
    """Experts that every token takes get a bias that no sigmoid makes up for."""
    return torch.cat([selection_bias, (selection_bias.max() + 2).expand(sinks)])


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
