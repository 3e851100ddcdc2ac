"""Collecting findings, each with its place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...checkpoints.matrices import Matrix, Piece
from ...checkpoints.refusals import TensorError
from ...errors import LabkitError
from .results import Finding, Severity

_GRAVITY = ("error", "warning", "note")
_CODES = ("weight", "weight_packed", "qweight", "blocks")


class InBrokenShard(LabkitError):
    """The shard has its finding, so its tensors need none."""


class Findings:
    def __init__(self) -> None:
        self.layer: int | None = None  # the one in hand
        self.shard_of: Mapping[str, str] = {}
        self.not_checked: list[str] = []
        self._found: dict[tuple[object, ...], Finding] = {}

    def add(
        self,
        kind: str,
        key: str,
        message: str,
        severity: Severity = "error",
        *,
        shard: str = "",
        position: Sequence[int] = (),
        expert: int | None = None,
    ) -> None:
        """A fused tensor is met once for each matrix in it, and the same finding is kept only once."""
        shard = self.shard_of.get(key, shard)
        finding = Finding(severity, kind, key, shard, tuple(position), message, self.layer, expert)
        # Two checks may each see that a tensor is missing, and give different reasons.
        self._found.setdefault((kind, key, shard, finding.position, "" if key else message), finding)

    def about(self, matrix: Matrix, piece: Piece, kind: str, message: str, severity: Severity = "error") -> None:
        """About a matrix's whole share of a tensor."""
        position = () if piece.expert is None else (piece.expert,)
        self.add(kind, piece.entry.key, message, severity, position=position, expert=matrix.expert)

    def missing(self, matrix: Matrix, suffix: str, reason: str) -> None:
        beside = codes_of(matrix)
        # In a fused tensor's key, the suffix may follow an underscore.
        joint = "_" if beside.entry.key.startswith(f"{matrix.module}_") or beside.entry.key == matrix.module else "."
        key = f"{matrix.module}{joint}{suffix.removeprefix('weight_') if joint == '_' else suffix}"
        expert = matrix.expert if beside.expert is None else None
        self.add(_missing_kind(key), key, f"It is missing, though {reason}.", shard=beside.entry.shard, expert=expert)

    def refused(self, error: LabkitError, kind: str, key: str, *, shard: str = "", expert: int | None = None) -> None:
        """The loader's refusal as a finding. `kind` and `key` stand in where it gives none."""
        if isinstance(error, TensorError):
            kind, key = error.kind or kind, error.key or key
        if not isinstance(error, InBrokenShard):
            kind = _missing_kind(key) if kind == "missing-tensor" else kind
            self.add(kind, key, f"{error}.", shard=self.shard_of.get(key, shard), expert=expert)

    @contextmanager
    def catching(self, kind: str, key: str, *, shard: str = "", expert: int | None = None) -> Iterator[None]:
        try:
            yield
        except LabkitError as error:
            self.refused(error, kind, key, shard=shard, expert=expert)

    def gravest_first(self) -> tuple[Finding, ...]:
        return tuple(sorted(self._found.values(), key=lambda finding: _GRAVITY.index(finding.severity)))


def codes_of(matrix: Matrix) -> Piece:
    """The tensor that stands for the matrix."""
    return matrix.any_of(*_CODES) or next(iter(matrix.pieces.values()))


def _missing_kind(key: str) -> str:
    suffix = key.rpartition(".")[2]
    if "scale" not in suffix:
        return "missing-tensor"
    return "missing-input-scale" if suffix.startswith(("input", "activation")) else "missing-scale"
