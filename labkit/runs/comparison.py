"""One run against its baseline: which differences are noise, and which are not. docs/regression.md states the rule."""

import math
import re
from collections import Counter
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from .ledger import Ledger, Metric, json_safe

_TOLERANCE = 0.05
_FLOAT32_ROUNDING = 1e-6  # a relative error this small moves with the order of a sum, and so with the machine

# A CUDA graph's time repeats to well under 1% within a run, yet differs by up to 5% between runs, and by up to 1.7 µs
# on the shortest calls. So the spread can only widen these floors. An eager call also waits for the host.
_TIME_TOLERANCE = 0.10
_EAGER_TOLERANCE = 0.50
_SHORTEST_DIFFERENCE_US = 2.5
_SPREADS = 3

_DURATION = r"[nuµμm]?s|([nuµμm]|nano|micro|milli)?sec(ond)?s?|min(ute)?s?|hours?"
_PER = r"(?: ?/ ?| per )"
_TIME_UNIT = re.compile(rf"(.*{_PER})?({_DURATION})({_PER}.*)?|.*flops|[gt]ops", re.IGNORECASE)


class Verdict(StrEnum):
    WORSE = "worse"
    MISSING = "missing"
    BETTER = "better"
    WITHIN_NOISE = "within noise"
    NOT_COMPARABLE = "not comparable"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str  # the change and the noise allowed, or why there is no verdict
    before: float = math.nan


@dataclass(frozen=True)
class Comparison:
    changes: tuple[str, ...]  # in the machine and the parameters
    findings: dict[str, Finding]

    def named(self, verdict: Verdict) -> dict[str, Finding]:
        return {name: finding for name, finding in self.findings.items() if finding.verdict == verdict}

    @property
    def compared_any(self) -> bool:
        return any(each.verdict not in (Verdict.MISSING, Verdict.NOT_COMPARABLE) for each in self.findings.values())

    @property
    def summary(self) -> str:
        return tally([self])

    def to_json(self) -> dict[str, Any]:
        return json_safe({"changes": self.changes, "metrics": {n: asdict(each) for n, each in self.findings.items()}})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Comparison":
        findings = {
            name: Finding(Verdict(each["verdict"]), each["detail"], float(each["before"]))
            for name, each in data["metrics"].items()
        }
        return cls(tuple(data["changes"]), findings)


def tally(comparisons: list[Comparison]) -> str:
    counts = Counter(finding.verdict for comparison in comparisons for finding in comparison.findings.values())
    words = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]) or "no metrics"
    return f"{words}, so nothing was compared" if set(counts) == {Verdict.NOT_COMPARABLE} else words


def compare_ledgers(now: Ledger, before: Ledger) -> dict[str, Finding]:
    findings = dict.fromkeys(now.metrics, Finding(Verdict.NOT_COMPARABLE, "not in the baseline"))
    for name, old in before.metrics.items():
        new = now.metrics.get(name)
        if new is None:
            findings[name] = Finding(Verdict.MISSING, f"was {old.value_text}", old.value)
        elif obstacle := _obstacle(new, old, _hardware(now), _hardware(before)):
            findings[name] = Finding(Verdict.NOT_COMPARABLE, obstacle)
        else:
            findings[name] = _weigh(new, old)
    return findings


def list_changes(now: dict[str, Any], before: dict[str, Any], absent: str) -> list[str]:
    names = [name for name in {**before, **now} if now.get(name, absent) != before.get(name, absent)]
    return [f"{name}: {before.get(name, absent)} → {now.get(name, absent)}" for name in names]


def _hardware(ledger: Ledger) -> str:
    return ledger.machine.get("card") or ledger.machine.get("cpu", "")


def _is_time(metric: Metric) -> bool:
    """Rates count too."""
    return bool(_TIME_UNIT.fullmatch((metric.unit or "").strip()))


def _obstacle(new: Metric, old: Metric, hardware: str, old_hardware: str) -> str | None:
    if new.unit != old.unit:
        return f"was {old.value_text}, in another unit"
    if new.tolerance == math.inf:
        return "its tolerance is infinite"
    if not _is_time(new):
        return None
    if not hardware or not old_hardware:
        return "timed on unknown hardware"
    if hardware != old_hardware:
        return f"the baseline was timed on {old_hardware}"
    if new.method != old.method:
        return "timed by another method"
    if new.method == "wall-clock" and new.tolerance is None:
        return "a CPU's times depend on what else it does"
    return None


def _weigh(new: Metric, old: Metric) -> Finding:
    was = f"was {old.value_text}"
    if not math.isfinite(old.value):
        return Finding(Verdict.NOT_COMPARABLE, was, old.value)
    if new.value == old.value:
        return Finding(Verdict.WITHIN_NOISE, "unchanged", old.value)
    if not math.isfinite(new.value):
        return Finding(Verdict.WORSE, was, old.value)

    change, noise = new.value - old.value, _noise(new, old)
    detail = f"{was}: {change / abs(old.value):+.1%}, noise {noise / abs(old.value):.1%}" if old.value else was
    if abs(change) <= noise or math.isclose(abs(change), noise):
        return Finding(Verdict.WITHIN_NOISE, detail, old.value)
    if new.direction is None and new.tolerance is None:
        return Finding(Verdict.NOT_COMPARABLE, f"{was}, and neither way is better", old.value)
    improved = new.direction == ("higher" if change > 0 else "lower")
    return Finding(Verdict.BETTER if improved else Verdict.WORSE, detail, old.value)


def _noise(new: Metric, old: Metric) -> float:
    spread = _SPREADS * max(new.spread or 0, old.spread or 0)
    if new.tolerance is not None:
        return max(new.tolerance * abs(old.value), spread)
    if not _is_time(new):
        return max(_TOLERANCE * abs(old.value), 0 if new.unit else _FLOAT32_ROUNDING)
    share = _EAGER_TOLERANCE if new.method == "eager" else _TIME_TOLERANCE
    return max(share * abs(old.value), spread, _SHORTEST_DIFFERENCE_US if new.method else 0)
