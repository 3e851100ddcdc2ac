"""What a check-up finds. Nothing here holds a tensor."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from ...errors import LabkitError
from . import wording

JSON_FORMAT = 1

Severity = Literal["error", "warning", "note"]  # an error would break a run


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
        return json.dumps({"format": JSON_FORMAT, "ok": self.ok, **asdict(self)}, indent=1, allow_nan=False)

    def __repr__(self) -> str:
        return wording.as_text(self)

    def _repr_html_(self) -> str:
        return wording.as_html(self)
