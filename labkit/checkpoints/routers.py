"""A block's router: its matrix, and the rule that turns its logits into experts."""

from dataclasses import replace

from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import require_all, require_finite
from ..specs.routing import RoutingRule
from .blocks import Block
from .families import Habits, is_hash_layer
from .matrices import FLOAT_DTYPES, Matrix
from .refusals import TensorError
from .schemes import Detected, detect

SELECTION_BIAS = "e_score_correction_bias"
HASH_TABLE = "tid2eid"


def detect_router(block: Block) -> Detected:
    """The router's matrix, which is read like any other once the routing tensors are set aside."""
    router = block.router()
    weight = {suffix: piece for suffix, piece in router.pieces.items() if suffix not in (SELECTION_BIAS, HASH_TABLE)}
    if not weight:
        raise _missing(router, "weight")
    return detect(replace(router, pieces=weight))


def plain_rule(habits: Habits) -> RoutingRule:
    return RoutingRule(
        habits.top_k,
        habits.renormalize,
        habits.score,
        float(habits.scaling),
        groups=habits.groups,
        kept_groups=habits.kept_groups,
    )


def read_rule(block: Block, habits: Habits) -> RoutingRule:
    router = block.router()
    rule = plain_rule(habits)
    hashed = is_hash_layer(block.checkpoint.config, block.layer)
    if hashed or (hashed is None and HASH_TABLE in router.pieces):
        return replace(rule, table=_read_table(router, habits.top_k))
    # A router's plain `bias` steers only the choice in DeepSeek-V4, but is added to the logits in gpt-oss.
    if block.family.selection_bias and habits.score != "softmax":
        return replace(rule, selection_bias=_read_bias(router, SELECTION_BIAS, "bias"))
    if unused := router.any_of(SELECTION_BIAS, HASH_TABLE):
        raise LabkitError(f"{unused} has no place in the {habits.score} routing that the config describes")
    if habits.gpt_oss_activation or "bias" in router.pieces:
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
