"""MoEConfig holds every choice of speed. `select_config` makes them by short rules, and nothing is autotuned.

Hopper's rules were fitted to 23 layers' shapes on an H100 or an H200, and config_time.py in tests/benchmarks tries them
on others. Other cards get one modest tile, which has been compiled but not timed. This file needs no GPU and no Triton.

A pair is one token's choice of one expert. A tile is block_m pairs by block_n rows of weights, and a step is block_k
columns of it. Where scales are left for the dots, a run is the columns of a step that have one scale.
"""

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from math import ceil, gcd
from typing import Any, Literal, NamedTuple

from ..arguments import UnknownKeyword
from ..display import Table
from ..errors import LabkitError
from ..formats.checks import as_python, choose, is_integer, read_flag

HOPPER = 90
FIRST_WITH_FP8 = 89  # compute capability 8.9
FP8_GROUP = 128  # the columns that share a scale
DECODE_SIDE, PREFILL_SIDE = 64, FP8_GROUP  # a side's rows. The prefill GEMM quantizes a side's outputs as one group
STORE_BYTES = 8192  # of shared memory, through which a warpgroup's results leave
FP4_WIDTHS = (16, 32, 64, 128)  # of the tiles that go to FP4 tensor cores
GEMMS = ("decode", "prefill", "generic", "torch")

_ASKED_FOR = "it was asked for"
_ENOUGH_PROGRAMS = 400  # three for each of Hopper's SMs, so that one dequantizes while the others wait
_LONG_ROWS = 2048
_THIN = 512  # the columns of a thin expert's down
# Up to so many pairs for each expert, the decode GEMM holds most experts in one tile.
_NARROW_PAIRS = 24
_NARROW_16_BIT_PAIRS = 56
_REREAD_BYTES = 10**7  # of weights, which take as long as the launches that sort
_RESERVED_BYTES = 1024  # of shared memory, for each program
_BARRIER_BYTES = 8
_SCALE_BYTES = 4  # of a token, in each step
_LARGEST_OUTPUT_BYTES = 4  # float32
_MOST_PARTIAL_SUMS = 2**20  # of a split K, all of which are written and read again
_HALF_OF_L2_BYTES = 25 * 2**20


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    shared_memory: int  # the bytes that one program may use
    sms: int = 132
    interpreted: bool = False


class Kind(IntEnum):
    """What a GEMM's loop does. Later kinds can take wider tiles."""

    FLOAT32 = 0  # three dots of TF32 terms on Hopper, and no tensor cores elsewhere
    SCALED = 1  # weights are converted in registers, and each run's dot has a factor and so an accumulator of its own
    FP8 = 2  # each run's dot has a factor, but the operands go to it as they were loaded
    DIRECT = 3  # 16-bit weights go to the dot as they were loaded, or to one for each term of the tokens
    DEQUANT_APART = 4  # weights are dequantized in registers, and the two matrices each need a dot
    DEQUANT = 5  # weights are dequantized or split into terms in registers, and both matrices can share a dot
    FP4 = 6  # Blackwell's tensor cores take both operands' codes and block scales as they were loaded

    @property
    def scales_steps(self) -> bool:
        return self in (Kind.SCALED, Kind.FP8)

    @property
    def dequantizes(self) -> bool:
        return self in (Kind.SCALED, Kind.DEQUANT)


class GemmShape(NamedTuple):
    """What the choice of tiles needs to know of one GEMM: one or two matrices [n, k] for each expert."""

    kind: Kind
    matrices: int
    n: int
    k: int
    k_divides: int  # a step may not straddle two scales, or pass the end of packed weights; 0 for no such limit
    shallowest: int  # the fewest columns that a step can take
    weight_bytes: float  # of one weight of each matrix
    token_bytes: float  # of one value of each token operand
    output_bytes: int
    widens_tokens: bool  # then they go through registers, and back through shared memory
    input_as_it_is: bool  # no launch quantizes it or reorders its columns
    input_in_fp8_groups: bool  # dynamic and whole ones of FP8_GROUP, which a GEMM can make itself
    input_in_fp8: bool  # in such groups or by the token, under any rule for scales
    act_order: bool
    not_sm90: str  # why the GEMMs in sm90/ do not take these operands, if they do not

    @property
    def run(self) -> int:
        return gcd(self.k_divides, FP8_GROUP) if self.kind.scales_steps else FP8_GROUP


class Problem(NamedTuple):
    """A call, apart from its number of tokens."""

    gemms: tuple[GemmShape, ...]  # gate and up, then down; or a lone matmul
    experts: int  # that are held
    choosable: int  # more than that in a shard
    top_k: int
    ranks_logits: bool = False  # the experts are still to be chosen, and are those of the largest logits
    dense: bool = False  # one matrix, and no routing

    @property
    def act_order(self) -> bool:
        return any(shape.act_order for shape in self.gemms)


@dataclass(frozen=True)
class Tile:
    """One GEMM's own choices."""

    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 2
    splits: int = 1  # decode: the programs that share K. A launch then adds their sums, so a token's last bits change
    blocks: int = 1  # decode: the blocks of rows that a program takes one after another
    quantizes: bool = False  # decode: a program that has one pair quantizes that token to FP8, and no launch does
    interleaves: bool = False  # generic: gate and up go through one dot, so that a warpgroup can take 32 rows of each
    gathers: bool = False  # prefill: the tokens are first copied into sorted order, from which TMA can fetch them
    evicts_weights: bool = False  # decode and prefill: weights that are read once leave L2 first

    def __post_init__(self) -> None:
        _read_fields(self)

    def replace(self, **changes: Any) -> "Tile":
        for name in changes.keys() - vars(self).keys():
            raise UnknownKeyword.of("Tile.replace", name, vars(self))
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, repr=False)
class MoEConfig:
    """How a call is run. Get one from `layer.config(tokens)`, change it with `replace`, and pass it as `config=`."""

    gemm: str  # "decode" and "prefill" are tuned for Hopper; "generic" takes any card, size and format; or "torch"
    block_m: int = 1
    widths: tuple[int, ...] = ()  # for an expert's last tile: ascending, each one power of two or the sum of two
    gate_up: Tile | None = None
    down: Tile | None = None
    sorts: bool = False  # the pairs are grouped by expert. Otherwise each is a tile of its own
    fuses_topk: bool = False  # decode: the GEMMs and the combine rank the logits, and no launch routes
    fuses_act_quant: bool = False  # prefill: gate and up quantize down's input to FP8
    overlaps: bool = False  # down starts on the lower experts while gate and up end
    slices: int = 1  # decode: of H. Down and the combine take one after another, so that its results stay in L2
    batch_invariant: bool = False  # no K is split, the router's included: a token gets the same bits in any batch
    reason: str = dataclasses.field(default="", compare=False)  # why it is not tuned

    def __post_init__(self) -> None:
        _read_fields(self)
        vars(self)["gemm"] = choose("gemm", self.gemm, GEMMS)

    @property
    def tuned(self) -> bool:
        """Whether it takes the path that is tuned for the card. If not, `reason` says why."""
        return self.gemm in ("decode", "prefill")

    @property
    def tiles(self) -> list[Tile]:
        return [tile for tile in (self.gate_up, self.down) if tile is not None]

    def replace(self, **changes: Any) -> "MoEConfig":
        """A field of `Tile`, such as `block_k`, is set in both GEMMs, and `splits` in gate_up.

        A new `block_m` is also the only width.
        """
        of_tiles = {name: changes.pop(name) for name in Tile.__dataclass_fields__ if name in changes}
        for name in changes.keys() - vars(self).keys():
            raise UnknownKeyword.of("MoEConfig.replace", name, [*vars(self), *Tile.__dataclass_fields__])
        if self.gemm == "torch" and (of_tiles or changes.keys() - {"reason"}):
            raise LabkitError(f"the PyTorch fallback has no tiles to change. It was chosen because {self.reason}")
        if "block_m" in changes:
            changes.setdefault("widths", (changes["block_m"],))
        if changes.get("batch_invariant"):
            of_tiles.setdefault("splits", 1)
        if "gemm" in changes:
            changes.setdefault("reason", _ASKED_FOR if changes["gemm"] in ("generic", "torch") else "")
        config = dataclasses.replace(self, **changes)
        tiles: dict[str, Any] = {name: getattr(config, name) for name in ("gate_up", "down")}
        of_each = {"gate_up": of_tiles, "down": {name: value for name, value in of_tiles.items() if name != "splits"}}
        changed = {name: tile.replace(**of_each[name]) for name, tile in tiles.items() if tile and of_each[name]}
        return dataclasses.replace(config, **changed) if changed else config

    def _table(self) -> Table:
        path = "tuned for Hopper" if self.tuned else f"not tuned, because {self.reason}"
        if self.gemm == "torch":
            return Table((), [("gemm", f"torch: {path}")])
        rows = [("gemm", f"{self.gemm}: {path}"), ("pairs", f"block_m {self.block_m}, widths {self.widths}")]
        rows += [(name, _summary(tile)) for name, tile in zip(("gate_up", "down"), self.tiles, strict=False)]
        launches = _flags(self) + [f"slices {self.slices}"] * (self.slices > 1)
        return Table((), [*rows, ("launches", ", ".join(launches) or "nothing sorted or fused")])

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


# What `config=` takes. With the word, each call selects its own config, which is batch-invariant.
Configuring = MoEConfig | Literal["batch-invariant"] | None


def is_batch_invariant(config: Configuring) -> bool:
    return config.batch_invariant if isinstance(config, MoEConfig) else config is not None


def _read_fields(record: Tile | MoEConfig) -> None:
    def count(name: str, value: object) -> int:
        if not is_integer(number := as_python(value)) or number < 1:
            raise LabkitError(f"{name} is {value!r}: expected a positive integer")
        return int(number)

    for name, field in record.__dataclass_fields__.items():
        value = getattr(record, name)
        if type(value) is field.type and (field.type is not int or value > 0):
            continue  # as in a selected config. Reading each field again was a sixth of a call's time on the host
        if field.type in (int, bool):
            vars(record)[name] = count(name, value) if field.type is int else read_flag(name, value)
        elif name == "widths":
            vars(record)[name] = tuple(
                count(name, each) for each in (value if isinstance(value, tuple | list) else [value])
            )
        elif name in ("gate_up", "down") and not isinstance(value, Tile | None):
            raise LabkitError(f"{name} is {value!r}: expected a tile, as in config.{name}.replace(block_k=128)")


def _flags(record: Tile | MoEConfig) -> list[str]:
    return [name for name, value in vars(record).items() if value is True]


def _summary(tile: Tile) -> str:
    return ", ".join([*(f"{name} {value}" for name, value in vars(tile).items() if type(value) is int), *_flags(tile)])


# Selecting


class _Load(NamedTuple):
    """A problem, with its tokens and its card."""

    tokens: int
    pairs: int  # that the held experts can expect
    all_pairs: int  # for which there is scratch, in a shard too
    experts: int
    card: Card

    @property
    def pairs_per_expert(self) -> float:
        return self.pairs / self.experts


def select_config(
    problem: Problem, tokens: int, card: Card, gemm: str | None = None, *, batch_invariant: bool = False
) -> MoEConfig:
    """The GEMMs agree on `gemm` and block_m, so that they can share one permutation."""
    pairs = ceil(tokens * problem.top_k * (problem.experts / problem.choosable))
    load = _Load(tokens, pairs, tokens * problem.top_k, problem.experts, card)
    gemm, reason = (gemm, _ASKED_FOR if gemm == "generic" else "") if gemm else _choose_gemm(problem, load)
    choose_widths = {"decode": _decode_widths, "prefill": _prefill_widths, "generic": _generic_widths}[gemm]
    block_m, widths = choose_widths(_strictest_kind(problem, gemm), load)
    config = MoEConfig(
        gemm,
        block_m,
        widths,
        sorts=_sorting_pays(problem, load, gemm),
        batch_invariant=batch_invariant,
        reason=reason,
    )
    config = config.replace(
        fuses_topk=_can_fuse_topk(config, problem),
        fuses_act_quant=_can_fuse_act_quant(config, problem),
        slices=_slices(problem.gemms[-1], load) if _can_slice(config, problem) else 1,
    )
    tiles: dict[str, Tile] = {}
    for name, shape in zip(("gate_up", "down"), problem.gemms, strict=False):
        fuses = config.fuses_act_quant and name == "gate_up"
        if gemm == "decode":
            tile = _decode_tile(problem, config, load, tiles.get("gate_up"))
        else:
            tile = _prefill_tile(shape, config, load) if gemm == "prefill" else _generic_tile(shape, config, load)
        result_bytes = load.all_pairs * shape.n * (1 if fuses else shape.output_bytes)
        halves = config.slices + 0.5 if name == "down" and config.slices > 1 else 1  # as `_slices` rounds
        stay_in_l2 = result_bytes <= halves * _HALF_OF_L2_BYTES
        # Up to 5% off a layer. With more results than stay in L2 it cost 1%, and unsorted pairs gained nothing.
        evicts = config.tuned and config.sorts and _is_memory_bound(shape, load) and stay_in_l2
        has_sorted_input = problem.dense or name == "down"
        tiles[name] = tile.replace(evicts_weights=evicts, gathers=tile.gathers and not has_sorted_input)
    config = config.replace(**tiles)
    return config.replace(overlaps=_can_overlap(config, problem) and _overlap_pays(problem.gemms[0], config, load))


def _strictest_kind(problem: Problem, gemm: str) -> Kind:
    """The one whose widths suit all the GEMMs. FP8's prefill loop has just one."""
    kinds = [shape.kind for shape in problem.gemms]
    return Kind.FP8 if gemm == "prefill" and Kind.FP8 in kinds else min(kinds)


def _choose_gemm(problem: Problem, load: _Load) -> tuple[str, str]:
    """With the reason, if it is the generic one. Narrow tiles also serve many tokens if wide ones leave SMs idle."""
    shapes, sms = problem.gemms, load.card.sms
    if reason := _why_not_tuned(problem, load.tokens):
        return "generic", reason
    if all(_wide_tiles_pay(each, load) and 2 * _wide_jobs(each, load) > sms for each in shapes):
        return "prefill", ""
    if not all(_has_few_pairs(each, load) or 4 * _wide_jobs(each, load) <= sms for each in shapes):
        return "generic", "so many tokens are too many for the decode GEMM, and too few to fill the card in prefill"
    return "decode", ""


def _why_not_tuned(problem: Problem, tokens: int) -> str:
    for shape in problem.gemms:
        if shape.not_sm90:
            return shape.not_sm90
        if tokens * problem.top_k * shape.k >= 2**31:
            return "the offsets into so many tokens would not fit 32 bits"
    return ""


def _has_few_pairs(shape: GemmShape, load: _Load) -> bool:
    return load.pairs_per_expert <= (_NARROW_16_BIT_PAIRS if shape.kind == Kind.DIRECT else _NARROW_PAIRS)


def _wide_tiles_pay(shape: GemmShape, load: _Load) -> bool:
    """A large quantized expert is a long job, and gains by prefill sooner: up to 11% off a layer."""
    thickness = min(shape.n, shape.k)
    if shape.kind == Kind.DEQUANT and thickness > 2 * _THIN:
        return load.pairs_per_expert > 10
    if shape.kind in (Kind.DEQUANT, Kind.FP8) and thickness > _THIN:
        return load.pairs_per_expert > 16
    return not _has_few_pairs(shape, load)


def _sorting_pays(problem: Problem, load: _Load, gemm: str) -> bool:
    """Unsorted, an expert is read again for each token that chose it. Only the decode GEMM was timed for that."""
    if problem.dense or load.tokens == 1 or 8 * load.all_pairs <= problem.choosable:
        return False
    if gemm != "decode" or load.tokens > 6:  # from there on, sorted pairs also gain by overlap and the hints for L2
        return True
    chance = problem.top_k / problem.choosable
    repeats = problem.experts * (load.tokens * chance - 1 + max(0, 1 - chance) ** load.tokens)
    return repeats * sum(each.n * each.k * each.weight_bytes for each in problem.gemms) > _REREAD_BYTES


def _is_memory_bound(shape: GemmShape, load: _Load) -> bool:
    return load.pairs_per_expert <= (100 if shape.kind.dequantizes else 160)


def _wide_jobs(shape: GemmShape, load: _Load) -> int:
    return max(load.experts, load.pairs // 128) * ceil(shape.n * shape.matrices / 256)


def _token_tiles(config: MoEConfig, load: _Load) -> int:
    return max(min(load.pairs, load.experts), load.pairs // config.block_m)


def _can_fuse_topk(config: MoEConfig, problem: Problem) -> bool:
    """The copies of act-order need each pair's expert."""
    return problem.ranks_logits and config.gemm == "decode" and not config.sorts and not problem.act_order


def _can_fuse_act_quant(config: MoEConfig, problem: Problem) -> bool:
    first, last = problem.gemms[0], problem.gemms[-1]
    are_fp8 = len(problem.gemms) == 2 and first.kind == last.kind == Kind.FP8
    return config.gemm == "prefill" and are_fp8 and last.input_in_fp8_groups


def _has_one_pair_each(config: MoEConfig, problem: Problem, tokens: int) -> bool:
    """Of a layer's decode programs."""
    is_alone = tokens == 1 if problem.dense else not config.sorts
    return len(problem.gemms) == 2 and config.gemm == "decode" and config.block_m == 8 and is_alone


def _can_quantize(tile: Tile, shape: GemmShape) -> bool:
    """A token's one scale needs all its columns."""
    return shape.input_in_fp8 and (tile.splits == 1 or shape.input_in_fp8_groups)


def _sum_quantizes(gate_up: Tile, down: GemmShape) -> bool:
    return gate_up.splits > 1 and down.kind == Kind.FP8 and down.input_in_fp8_groups


def quantizes_for_down(config: MoEConfig, problem: Problem) -> bool:
    """Whether down's input leaves gate and up in FP8: from the prefill GEMM, or from the sum of a split K."""
    gate_up, down = config.tiles
    return config.fuses_act_quant or (_sum_quantizes(gate_up, problem.gemms[1]) and not down.quantizes)


def adds_no_launch(config: MoEConfig, problem: Problem) -> bool:
    """Between the two GEMMs."""
    down_is_next = problem.gemms[-1].input_as_it_is or config.fuses_act_quant or config.tiles[-1].quantizes
    return down_is_next and config.tiles[0].splits == 1


def _can_overlap(config: MoEConfig, problem: Problem) -> bool:
    return len(problem.gemms) == 2 and config.tuned and config.sorts and adds_no_launch(config, problem)


def _overlap_pays(first: GemmShape, config: MoEConfig, load: _Load) -> bool:
    runs_in_waves = _token_tiles(config, load) * ceil(first.n / 64) > 4 * load.card.sms
    # Mixtral lost 2% at 4,096 tokens, probably since tiles that start apart no longer share their weights in L2.
    shares_long_rows = first.kind == Kind.DIRECT and first.n > 4096 and load.pairs_per_expert > 256
    return runs_in_waves and not shares_long_rows


def _can_slice(config: MoEConfig, problem: Problem) -> bool:
    return config.gemm == "decode" and not (len(problem.gemms) == 1 or problem.dense or problem.gemms[1].act_order)


def _slices(down: GemmShape, load: _Load) -> int:
    """Up to 3% off a layer of thin experts. Each costs about 5 µs, and twice that if weights are dequantized."""
    most = 2 if down.kind.dequantizes else 4
    return min(max(1, round(load.pairs * down.n * down.output_bytes / _HALF_OF_L2_BYTES)), most)


def slices_of(outputs: int, config: MoEConfig) -> list[slice]:
    """Each has whole programs of down."""
    program = config.tiles[1].block_n * config.tiles[1].blocks
    width = program * ceil(outputs / (program * config.slices))
    return [slice(first, min(first + width, outputs)) for first in range(0, outputs, width)]


def _stage_bytes(tile: Tile, shape: GemmShape, config: MoEConfig) -> float:
    token_bytes = 0 if tile.quantizes else shape.token_bytes
    operands = tile.block_k * (tile.block_n * shape.weight_bytes + config.widths[-1] * token_bytes)
    if config.gemm == "prefill" and shape.kind == Kind.SCALED:
        operands += _SCALE_BYTES * config.block_m
    return operands + (_BARRIER_BYTES if config.gemm == "decode" else 0)


def _most_stages(tile: Tile, shape: GemmShape, config: MoEConfig, shared_memory: int) -> int:
    if config.gemm == "decode":
        # Sums leave through shared memory too, and Triton lays only the widest tile's over the stages.
        reserved = _RESERVED_BYTES + tile.block_n * max(config.widths[:-1], default=0) * _LARGEST_OUTPUT_BYTES
        if tile.blocks > 1:  # and not even those, if the stages are still in use
            reserved += tile.block_n * shape.matrices * config.block_m * _LARGEST_OUTPUT_BYTES
        if tile.quantizes:  # the token's codes, padded, and its scales
            reserved += (1 << (_columns(tile, shape) - 1).bit_length()) * config.block_m + _RESERVED_BYTES
    elif config.gemm == "prefill":
        reserved = _RESERVED_BYTES + 2 * STORE_BYTES
    else:  # scales and barriers, and tokens on their way back from registers
        reserved = 4096 + (2 * shape.matrices * tile.block_k * config.widths[-1] if shape.widens_tokens else 0)
    return int((shared_memory - reserved) // _stage_bytes(tile, shape, config))


def _columns(tile: Tile, shape: GemmShape) -> int:
    """That each program multiplies."""
    return ceil(shape.k / (tile.block_k * tile.splits)) * tile.block_k


# The decode GEMM


def _decode_widths(kind: Kind, load: _Load) -> tuple[int, tuple[int, ...]]:
    """Wide enough that nearly every expert is one tile. Any wider, and tokens take the weights' room in the stages."""
    if load.tokens <= 8 or load.pairs_per_expert <= 2:
        return 8, (8,)
    # Past 5, uneven routing overflows 16 and costs up to 10%. Dequantization loses more by fewer stages.
    if load.tokens <= 16 or load.pairs_per_expert <= (8 if kind.dequantizes else 5):
        return 16, (16,)
    if kind == Kind.DIRECT and _NARROW_PAIRS < load.pairs_per_expert <= _NARROW_16_BIT_PAIRS:
        return 64, (32, 64)
    return 32, (16, 32)


def _decode_tile(problem: Problem, config: MoEConfig, load: _Load, gate_up: Tile | None) -> Tile:
    """The first GEMM's, or down's once `gate_up` is chosen.

    The programs that share an SM divide its memory into their stages. So a GEMM of few programs has many stages, and
    cannot crowd onto the SMs that are free first.
    """
    shape = problem.gemms[1 if gate_up else 0]
    token_tiles, sms = _token_tiles(config, load), load.card.sms
    block_n, blocks = _decode_rows(shape, token_tiles, sms)
    programs = token_tiles * ceil(shape.n / (block_n * blocks))
    residents = _residents(programs, shape.kind, load.card)

    # DRAM gives 3% less if a row is read 128 bytes at a time.
    block_k = 128 if shape.weight_bytes >= 2 * shape.matrices else 256
    if shape.matrices == 1 and config.block_m == 8 and residents <= 2 and shape.k > _THIN:
        block_k *= 2  # few others can fill the gap between its steps
    block_k = gcd(block_k, shape.k) if shape.k % 128 == 0 else min(block_k, 256 if shape.k > 1024 else 128)
    steps = ceil(shape.k / block_k)
    splits = 1 if gate_up or config.batch_invariant else _splits(shape, steps, programs, load)
    arrives_quantized = gate_up is not None and _sum_quantizes(gate_up, shape)
    may_quantize = _has_one_pair_each(config, problem, load.tokens) and not arrives_quantized
    tile = Tile(block_n, block_k, splits=splits, blocks=blocks if splits == 1 else 1)
    tile = tile.replace(quantizes=may_quantize and _can_quantize(tile, shape) and _columns(tile, shape) <= _LONG_ROWS)
    if splits > 1:
        return tile

    stages = min(_most_stages(tile, shape, config, load.card.shared_memory // residents), blocks * steps)
    if shape.matrices == 1 and shape.k <= _THIN:
        stages = min(stages, 3 if shape.kind == Kind.DIRECT else 2)  # more programs hide more of each one's start
    if shape.matrices == 1 and shape.kind.dequantizes and block_k == 128 and programs > 4 * sms:
        stages = 2  # likewise, up to 7% off
    if not gate_up and len(problem.gemms) == 2 and shape.kind != Kind.DIRECT:
        # Leaves room for down to start. 16-bit weights gain more by more stages.
        stages = min(stages, 2 if block_k == 512 else 3)
    return tile.replace(stages=max(2, stages))


def _decode_rows(shape: GemmShape, token_tiles: int, sms: int) -> tuple[int, int]:
    """block_n and blocks. A short row is over before its program has got going, so one takes more: up to 23% off."""
    wide_programs = token_tiles * ceil(shape.n / 128)
    if shape.matrices == 2:
        return 64, 1
    if shape.k > _THIN:
        return 128 if wide_programs > 2 * sms else 64, 1
    is_thinnest = shape.k <= _THIN // 2
    if wide_programs > 4 * sms:
        return 128, 4 if is_thinnest and shape.kind != Kind.DIRECT and wide_programs >= 24 * sms else 2
    if wide_programs > 2 * sms and is_thinnest:
        return 64, 2  # so that all can run at once
    return 128 if wide_programs > sms else 64, 1


def _splits(shape: GemmShape, steps: int, programs: int, load: _Load) -> int:
    """For long rows that are too few to fill the card. With rows of 2,048 the extra launch cost what it saved."""
    sms = load.card.sms
    if shape.k <= _LONG_ROWS or (shape.kind == Kind.DIRECT and programs > sms // 2):
        return 1
    room = (4 if shape.kind.dequantizes else 2) * sms  # for programs that all run at once
    most = 8 if 4 * programs <= sms else 4 if 4 * programs <= room else 2 if 2 * programs <= room else 1
    most = min(most, _MOST_PARTIAL_SUMS // (load.all_pairs * shape.matrices * shape.n))
    return min(range(1, max(most, 1) + 1), key=lambda splits: ceil(steps / splits))


def _residents(programs: int, kind: Kind, card: Card) -> int:
    """The programs that share an SM. Dequantization takes three to hide, or four if all can then run at once."""
    all_at_once = max(1, ceil(programs / card.sms))
    if not kind.dequantizes:
        return min(all_at_once, 2)
    return all_at_once if all_at_once <= 4 else 3


# The prefill GEMM


def _prefill_widths(kind: Kind, load: _Load) -> tuple[int, tuple[int, ...]]:
    """Each width is a loop of its own, which takes a second or more to compile."""
    if kind == Kind.FP8:
        return 128, (128,)
    if load.pairs_per_expert <= 56:
        return 64, (16, 32, 64) if kind.dequantizes else (32, 64)
    # A width of 160 that few experts reach costs 3%. SCALED has no registers for it, beside each run's own dots.
    if load.pairs_per_expert <= 100 or kind == Kind.SCALED:
        return 128, (64, 96, 128)
    if load.pairs_per_expert <= 150 or kind == Kind.DIRECT:  # then a width of 96 gains nothing
        return 128, (64, 128, 160)
    return 128, (64, 96, 128, 160)


def _prefill_tile(shape: GemmShape, config: MoEConfig, load: _Load) -> Tile:
    """A step is 128 bytes of each token, or twice that."""
    reads_long_runs = shape.kind == Kind.DIRECT and _is_memory_bound(shape, load)  # 6% off a layer that waits for DRAM
    has_short_steps = shape.kind == Kind.DEQUANT and config.widths[-1] <= 128  # whose fixed costs would set the pace
    takes_twice = (reads_long_runs or has_short_steps) and (shape.k % 128 == 0 or shape.k > 1024)
    tile = Tile(
        block_n=2 * PREFILL_SIDE // shape.matrices,
        block_k=128 if takes_twice or shape.kind.scales_steps else 64,
        gathers=config.sorts and not shape.act_order and _repays_a_gather(shape, load),
    )
    return tile.replace(stages=_most_stages(tile, shape, config, load.card.shared_memory))


def _repays_a_gather(shape: GemmShape, load: _Load) -> bool:
    """Up to 6% off a layer. FP8 gained nothing by it."""
    rows_that_each_token_meets = shape.n * shape.matrices
    return shape.kind != Kind.FP8 and not _is_memory_bound(shape, load) and rows_that_each_token_meets > 5000


# The generic GEMM


def _generic_widths(kind: Kind, load: _Load) -> tuple[int, tuple[int, ...]]:
    """Wide enough that a typical expert is one tile, and so is read and dequantized once."""
    if load.tokens <= 16:
        return 16, (16,)
    if load.pairs_per_expert <= 24 or (kind == Kind.FLOAT32 and load.card.capability != HOPPER):
        return 32, (16, 32)
    if kind == Kind.FP4:
        return 128, FP4_WIDTHS[2:]
    if kind <= Kind.SCALED or load.card.capability != HOPPER:
        return 64, (32, 64)
    if load.pairs_per_expert <= 56:
        return 64, (32, 64) if kind == Kind.DIRECT else (48, 64)
    if kind == Kind.FP8:
        return 64, (32, 64, 80)
    if load.pairs_per_expert <= 100 and kind != Kind.DIRECT:
        return 64, (64, 80, 96)
    if load.pairs_per_expert <= 192:
        return 128, (128, 144, 160)
    return (256, (64, 128, 256, 288)) if kind == Kind.DEQUANT else (128, (64, 128, 160))


def _generic_tile(shape: GemmShape, config: MoEConfig, load: _Load) -> Tile:
    if shape.kind == Kind.FLOAT32 and load.card.capability != HOPPER:
        tile = Tile(32, 64, warps=8, stages=2)
    elif shape.kind == Kind.FLOAT32:  # whose bits depend on block_k
        tile = Tile(64, 64, stages=3 if config.block_m == 16 else 2)
    elif shape.kind == Kind.FP4:
        rows = _fp4_rows(load.card)[0]
        tile = Tile(rows, 2 * rows, warps=8 if config.block_m > 32 else 4, stages=3)
    elif load.card.capability != HOPPER:
        tile = Tile(64, 128 if shape.kind == Kind.FP8 else 64, stages=3)
    elif config.block_m <= 32:
        tile = _narrow_tile(shape, config.block_m, load)
    else:
        tile = _wide_tile(shape, config.block_m)
    tile = tile.replace(block_k=gcd(tile.block_k, shape.k_divides))
    most = _most_stages(tile, shape, config, load.card.shared_memory)
    if shape.token_bytes > 4 and config.block_m > 32:  # room for a second program took 17% off float32 tokens
        most = min(most, max(2, _most_stages(tile, shape, config, load.card.shared_memory // 2)))
    return tile.replace(stages=max(1, min(tile.stages, most)))


def _fp4_rows(card: Card) -> list[int]:
    """Before sm_120 the block-scaled MMA has 128 rows, and its sums have a memory of their own."""
    return [128] if card.capability < 120 else [64, 128]


def _narrow_tile(shape: GemmShape, block_m: int, load: _Load) -> Tile:
    """Memory sets the pace: take deep steps, and make sure that there are programs enough to keep loads in flight."""
    block_n = 128 // shape.matrices
    dequantizes = shape.kind >= Kind.DEQUANT_APART
    if load.pairs <= 16 and shape.k_divides % 128:  # the steps cannot be deep, so more must be in flight
        interleaves = shape.kind == Kind.DEQUANT and shape.matrices == 2
        return Tile(32 if interleaves else 64, 64, stages=8, interleaves=interleaves)
    if load.pairs <= 16 and shape.kind == Kind.DEQUANT and shape.matrices == 2:
        return Tile(32, 256, stages=3, interleaves=True)
    if load.pairs <= 16 and shape.kind == Kind.FP8:  # whose steps cannot be deeper than a block
        return Tile(64, 128, stages=8 if shape.k > _LONG_ROWS else 4)
    if load.pairs <= 16:
        return Tile(64, 256 if dequantizes and shape.k > _LONG_ROWS else 128, stages=4)
    if dequantizes and min(load.pairs, load.experts) * ceil(shape.n / block_n) < _ENOUGH_PROGRAMS:
        return Tile(64, 128, stages=4)
    if shape.kind == Kind.DIRECT and block_m == 32:
        return Tile(block_n, 128, stages=5)
    return Tile(block_n, 128, stages=4 if shape.kind == Kind.FP8 else 3)


def wide_depth(weight_bytes: float) -> int:
    """Of a step of the generic GEMM's wide tiles. 64 float32 weights would leave room for too few stages."""
    return 32 if weight_bytes == 4 else 64


def _wide_tile(shape: GemmShape, block_m: int) -> Tile:
    """Tensor cores set the pace, and a tile is as large as the registers allow."""
    block_n = 128 // shape.matrices
    if shape.kind <= Kind.FP8:
        return Tile(block_n, 128, stages=4)
    block_k = wide_depth(shape.weight_bytes / shape.matrices)
    if shape.kind < Kind.DEQUANT and block_m == 128 and shape.n > block_n:
        return Tile(2 * block_n, block_k, warps=8, stages=4)
    if block_m == 256:  # two warpgroups share the tokens, and each dequantizes only 64 rows for them
        return Tile(block_n, block_k, warps=8, stages=4, interleaves=shape.matrices == 2)
    return Tile(block_n, block_k, stages=4)


# Checking a config that was forced


def check_config(config: MoEConfig, problem: Problem, tokens: int, card: Card) -> None:
    """Refuse what would not fit, or would be wrong."""
    if config.tuned and (reason := _why_not_tuned(problem, tokens)):
        raise _refusal(f"the {config.gemm} GEMM cannot run, since {reason}")
    if any(tile.splits > 1 for tile in config.tiles[0 if config.batch_invariant else 1 :]):
        raise _refusal("only gate_up can split K, and only without batch_invariant")
    if len(config.tiles) != len(problem.gemms):
        raise _refusal("it needs a tile for gate_up and one for down")
    _check_widths(config, _strictest_kind(problem, config.gemm))
    needs = {
        "fuses_topk": (_can_fuse_topk, "the decode GEMM, unsorted pairs, plain softmax routing, and no act-order"),
        "fuses_act_quant": (_can_fuse_act_quant, "FP8 in whole groups of 128, and the prefill GEMM"),
        "overlaps": (_can_overlap, "a tuned GEMM, sorted pairs, and no launch between the two GEMMs"),
    }
    for flag, (is_possible, need) in needs.items():
        if getattr(config, flag) and not is_possible(config, problem):
            raise _refusal(f"{flag} needs {need}. Set {flag}=False")
    if config.slices > 1 and not _can_slice(config, problem):
        raise _refusal("slices needs the decode GEMM, and no act-order. Set slices=1")
    for name, tile, shape in zip(("gate_up", "down"), config.tiles, problem.gemms, strict=False):
        if tile.quantizes and not (_has_one_pair_each(config, problem, tokens) and _can_quantize(tile, shape)):
            need = "FP8, unsorted pairs, a block_m of 8, and no splits unless the scales are in whole groups"
            raise _refusal(f"in {name}, quantizes needs {need}. Set quantizes=False")
        if problem_with_it := _why_not_tile(tile, shape, config, name == "gate_up", card):
            raise _refusal(f"in {name}, {problem_with_it}")


def _refusal(reason: str) -> LabkitError:
    return LabkitError(f"config is refused: {reason}")


def _check_widths(config: MoEConfig, kind: Kind) -> None:
    block_m, widths = config.block_m, config.widths
    allowed = {"decode": (8, 16, 32, 64), "prefill": (64, 128), "generic": (16, 32, 64, 128, 256)}[config.gemm]
    parts = [2**bit for bit in range(3 if config.gemm == "decode" else 4, block_m.bit_length())]
    choices = set(parts)
    if config.gemm == "prefill" and kind == Kind.FP8:
        allowed, choices = (128,), {128}
    elif kind == Kind.FP4:
        allowed, choices = FP4_WIDTHS, choices.intersection(FP4_WIDTHS)
    elif config.gemm != "decode":  # past 160, the prefill GEMM's sums would not fit the registers
        sums = {first + second for first in parts for second in parts if second < first}
        widest = block_m if kind == Kind.SCALED else 160
        choices |= {each for each in sums if config.gemm == "generic" or each <= widest}
    if block_m not in allowed:
        raise _refusal(f"block_m is {block_m}, and here the {config.gemm} GEMM takes {_either(allowed)}")
    if not widths or list(widths) != sorted(choices.intersection(widths)) or widths[-1] < block_m:
        raise _refusal(
            f"widths is {widths}: they must rise to block_m or beyond, and each be {_either(sorted(choices))}"
        )


def _why_not_tile(tile: Tile, shape: GemmShape, config: MoEConfig, is_first: bool, card: Card) -> str:
    gemm, scales_steps = config.gemm, shape.kind.scales_steps
    # The tuned GEMMs take a step in pieces that have one scale each.
    if gemm == "generic" and shape.k_divides % tile.block_k:
        harm = "would straddle a scale group or the weights' end, or add an operand's terms in another order"
        return f"block_k {tile.block_k} must divide {shape.k_divides}, or it {harm}"
    powers = [16, 32, 64, 128, 256, 512]
    if gemm == "decode":
        allowed = {"block_n": [64, 128][: 3 - shape.matrices], "block_k": [128, 256, 512], "warps": [4]}
    elif gemm == "prefill":
        allowed = {
            "block_n": [2 * PREFILL_SIDE // shape.matrices],
            "block_k": [128] if scales_steps else [64, 128],
            "warps": [4],
        }
    else:
        allowed = {
            "block_n": _fp4_rows(card) if shape.kind == Kind.FP4 else powers[:-1],
            "block_k": [each for each in powers if each >= shape.shallowest],
            "warps": [4, 8],
        }
    if gemm == "prefill" and scales_steps and tile.block_k > FP8_GROUP:
        return f"block_k {tile.block_k} would straddle a scale group: the prefill GEMM takes {FP8_GROUP} columns"
    for name, choices in allowed.items():
        if getattr(tile, name) not in choices:
            return f"{name} is {getattr(tile, name)}, and here the {gemm} GEMM takes {_either(choices)}"
    if gemm != "decode" and (tile.splits, tile.blocks) != (1, 1):
        return "only the decode GEMM takes splits and blocks"
    if tile.blocks > max(4, ceil(shape.n / tile.block_n)):
        return f"{tile.blocks} blocks of {tile.block_n} rows are more than N = {shape.n}"
    if tile.splits > min(32, ceil(shape.k / tile.block_k)):
        return f"{tile.splits} splits are more than 32, or than the steps of {tile.block_k} in K = {shape.k}"
    is_possible = {
        "interleaves": gemm == "generic" and shape.kind == Kind.DEQUANT and shape.matrices == 2,
        "gathers": gemm == "prefill" and is_first and config.sorts and not shape.act_order,
        "evicts_weights": config.tuned,
    }
    for flag, applies in is_possible.items():
        if getattr(tile, flag) and not applies:
            return f"{flag} does not apply to this {gemm} GEMM. Set {flag}=False"
    fewest, most = 2 if config.tuned else 1, _most_stages(tile, shape, config, card.shared_memory)
    if tile.stages > max(most, 1):
        each = f"{_stage_bytes(tile, shape, config) / 1024:.0f} KiB"
        return f"{tile.stages} stages of {each} do not fit the card's shared memory: {max(most, 0)} do"
    return f"the {gemm} GEMM needs {fewest} stages or more" if tile.stages < fewest else ""


def _either(numbers: Any) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else f"only {last}"
