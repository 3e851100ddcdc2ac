"""What a check-up finds: collecting it, and showing it as text, HTML or JSON. The result holds no tensor."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from html import escape
from typing import Literal

from ...checkpoints.checkpoint import Matrix, Piece
from ...checkpoints.config import TensorError
from ...checkpoints.declarations import Contradiction
from ...display import Table, counted
from ...errors import LabkitError, printable

_JSON_FORMAT = 1

Severity = Literal["error", "warning", "note"]  # an error would break a run

_GRAVITY = ("error", "warning", "note")
_CODES = ("weight", "weight_packed", "qweight", "blocks")

_SHOWN_OF_A_KIND = 3  # a wrong config is found in every matrix, and must not bury the one NaN
_LABEL_WIDTH = 15


@dataclass(frozen=True)
class Finding:
    severity: Severity
    kind: str
    tensor: str  # the full key on disk, or the one that a missing tensor should have. Empty for a whole file
    shard: str  # empty if no file should hold it more than another
    position: tuple[int, ...]  # of the first bad element in that tensor. Empty if it is the tensor as a whole
    message: str
    layer: int | None = None
    expert: int | None = None  # None outside the routed experts


@dataclass(frozen=True)
class ExpertFigures:
    """One routed expert. A figure is None where the checkpoint does not have it, or it could not be read."""

    layer: int
    expert: int
    largest_weight: float | None  # the largest that its scales allow; for integers, half their range
    gate_up_ratio: float | None  # up's global or per-tensor scale over gate's
    input_scale: float | None  # the largest of its three
    distance: float | None  # relative L2 from the original, of the furthest of its three matrices


@dataclass(frozen=True, repr=False)
class Checkup:
    source: str
    original: str | None
    layers: tuple[int, ...]  # the MoE layers that were checked
    detected: dict[str, str]  # in words: the model, and the format of each of its parts
    findings: tuple[Finding, ...]  # the gravest first
    not_read: tuple[str, ...]
    not_ruled_out: tuple[str, ...]
    experts: tuple[ExpertFigures, ...]
    not_checked: tuple[str, ...] = ()  # what is in a format that labkit does not know, and may well be healthy

    @property
    def broken(self) -> bool:
        """Something was found that would break a run."""
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def ok(self) -> bool:
        """All that was asked for was checked, and none of it would break a run."""
        return not self.broken and not self.not_checked

    def __bool__(self) -> bool:
        return self.ok

    def check(self) -> None:
        """Raise LabkitError with the findings, unless the checkpoint is `ok`."""
        if not self:
            raise LabkitError(repr(self))

    def to_json(self) -> str:
        """What `labkit inspect --json` prints."""
        return json.dumps({"format": _JSON_FORMAT, "ok": self.ok, **asdict(self)}, indent=1, allow_nan=False)

    def __repr__(self) -> str:
        lines = [_title(self), *(f"{name:<{_LABEL_WIDTH}}{fact}" for name, fact in self.detected.items())]
        for severity, kind, place, message in _rows(self):
            lines += ["", f"{severity}: {kind}", f"  {place}", f"  {message}"] if kind else [f"  {message}"]
        lines += ["", *(f"{name:<{_LABEL_WIDTH}}{caveat}" for name, caveat in _caveats(self)), "", _verdict(self)]
        # A key or a config may hold escape sequences, which a terminal would obey.
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        found = Table(("severity", "kind", "where", "what"), list(_rows(self)))
        facts = Table((), [*self.detected.items(), *_caveats(self)])
        tables = "".join(table._repr_html_() for table in (found, facts) if table.rows)
        return f"<p><b>{escape(_title(self))}.</b> {_verdict(self)}</p>{tables}"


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

    def contradicted(self, contradiction: Contradiction) -> None:
        matrix, suffix, message, position, kind = contradiction
        if piece := matrix.any_of(suffix):
            self.add(kind, piece.entry.key, f"{message}.", position=position, expert=matrix.expert)
        else:
            self.missing(matrix, suffix, message)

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


def _title(checkup: Checkup) -> str:
    return f"Check-up of {checkup.source}" + (f" against {checkup.original}" if checkup.original else "")


def _verdict(checkup: Checkup) -> str:
    counts = Counter(finding.severity for finding in checkup.findings)
    found = ", ".join(counted(count, severity) for severity, count in counts.items()) or "no findings"
    if checkup.broken:
        return f"This would break a run: {found}."
    if checkup.not_checked:
        return f"Part of it was not checked, as labkit does not know its format. The rest has {found}."
    return f"Nothing found that would break a run: {found}."


def _rows(checkup: Checkup) -> Iterator[tuple[str, str, str, str]]:
    kinds: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in checkup.findings:
        kinds[finding.severity, finding.kind].append(finding)
    for (severity, kind), findings in kinds.items():
        for finding in findings[:_SHOWN_OF_A_KIND]:
            yield severity, kind, place_of(finding), finding.message
        if rest := findings[_SHOWN_OF_A_KIND:]:
            yield "", "", "", f"... and {len(rest):,} more {kind}: .findings and --json have them all."


def place_of(finding: Finding) -> str:
    tensor = f"{finding.tensor}{list(finding.position) or ''}"
    return " in ".join(filter(None, (tensor, finding.shard)))


def _caveats(checkup: Checkup) -> list[tuple[str, str]]:
    unchecked = list(checkup.not_checked[:_SHOWN_OF_A_KIND])
    if rest := checkup.not_checked[_SHOWN_OF_A_KIND:]:
        unchecked.append(f"... and {len(rest):,} more: .not_checked and --json have them all")
    lists = {"not checked": unchecked, "not read": checkup.not_read, "not ruled out": checkup.not_ruled_out}
    return [(name, each) for name, caveats in lists.items() for each in caveats]
