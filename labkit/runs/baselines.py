"""Baselines: the metrics that later runs are held to, and which differences are noise. See docs/regression.md."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ..errors import LabkitError
from ..files import as_model, make_folder, read_json, read_model, write_json
from .metrics import Metric, Stored
from .results import (
    LONGEST_MESSAGE,
    Comparison,
    Ending,
    Finding,
    Identity,
    Results,
    Run,
    Status,
    Verdict,
    abridge,
    as_sweeps,
)

_KIND = "labkit baseline"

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


class _Entry(Identity, frozen=True):
    machine: dict[str, str]
    metrics: dict[str, Metric]


class Baseline(Stored, frozen=True):
    kind: Literal["labkit baseline"]
    format: Literal[1]
    runs: list[_Entry]

    def compare(self, run: Run) -> Run:
        """Judges it afresh, whatever it was compared with before."""
        own = run.own_ending
        if own.gave_no_verdict:
            return run
        if entry := self._entry_for(run):
            changes = _changes(run.machine, entry.machine, "none")
            changes += _changes(run.parameters, entry.parameters, "its default")
            findings = _findings(run, entry)
        else:
            values = f" with this {' and '.join(self._identity(run))}" if self._entries_of(run.notebook) else ""
            changes = [f"the baseline has no run of {run.notebook}{values}"]
            findings = dict.fromkeys(run.metrics, Finding(verdict=Verdict.NOT_COMPARABLE, detail=changes[0]))
        comparison = Comparison(changes=tuple(changes), metrics=findings, without=own)
        return run.replace(baseline=comparison, **dict(_ending(run, comparison)))

    def put(self, run: Run) -> None:
        """It takes the place of the entry that it would be compared with."""
        new = _Entry(**dict(run.replace(swept=self._identity(run))))
        if old := self._entry_for(run):
            self.runs[self.runs.index(old)] = new
        else:
            self.runs.append(new)

    def _entry_for(self, run: Run) -> _Entry | None:
        names = self._identity(run)
        for entry in self._entries_of(run.notebook):
            if all(entry.parameters.get(name) == run.parameters.get(name) for name in names):
                return entry
        return None

    def _identity(self, run: Run) -> tuple[str, ...]:
        """Swept parameters tell runs apart. Any other may change, and is then listed as a change."""
        return tuple(sorted(set(run.swept).union(*(entry.swept for entry in self._entries_of(run.notebook)))))

    def _entries_of(self, notebook: str) -> list[_Entry]:
        return [entry for entry in self.runs if entry.notebook == notebook]


def read_baseline(path: Path, notebooks: Iterable[str]) -> Baseline:
    """From a baseline file or a results.json, which must know at least one of the notebooks."""
    if not path.exists():
        raise LabkitError(f"there is no baseline at {path}. `labkit run --update-baseline` makes one")
    document = read_json(path, _KIND)
    if isinstance(document, dict) and "started" in document:
        runs = as_sweeps(as_model(document, Results, path, _KIND).runs)
        baseline = _of([_Entry(**dict(run)) for run in runs if run.status == Status.PASSED])
    else:
        baseline = as_model(document, Baseline, path, _KIND)
    known = dict.fromkeys(entry.notebook for entry in baseline.runs)
    if known.keys().isdisjoint(notebooks):
        raise LabkitError(f"{path} has none of these notebooks. It has: {', '.join(known) or 'no run that passed'}")
    return baseline


def check_update(path: Path, sources: list[Path]) -> None:
    """Finds, before anything runs, what would stop `update_baseline` or make it lose a run."""
    named: dict[str, Path] = {}
    for source in sources:
        if (other := named.setdefault(source.stem, source)) != source:
            raise LabkitError(f"a baseline knows notebooks by name, so it cannot tell {other} from {source}")
    _stored(path)
    make_folder(path.resolve().parent)


def update_baseline(path: Path, runs: list[Run]) -> None:
    baseline = _stored(path)
    for run in runs:
        if run.status == Status.PASSED:
            baseline.put(run)
    # Without the empty fields, a change to the file is easy to review.
    write_json(path, baseline.to_json(exclude_none=True, exclude_computed_fields=True))


def _stored(path: Path) -> Baseline:
    """Any other file that lies there is refused, and so never overwritten."""
    return read_model(path, Baseline, _KIND) if path.exists() else _of([])


def _of(entries: list[_Entry]) -> Baseline:
    return Baseline(kind="labkit baseline", format=1, runs=entries)


def _ending(run: Run, comparison: Comparison) -> Ending:
    if comparison.without.status == Status.FAILED:
        return comparison.without
    worse = comparison.named(Verdict.WORSE)
    causes = [run.metrics[name].fault(name, finding.detail) for name, finding in worse.items()]
    if missing := comparison.named(Verdict.MISSING):
        causes.append(f"the baseline has metrics that this run lacks: {', '.join(map(repr, missing))}")
    if {finding.verdict for finding in comparison.metrics.values()} == {Verdict.NOT_COMPARABLE}:
        reasons = dict.fromkeys(finding.detail for finding in comparison.metrics.values())
        causes.append(abridge(f"nothing was compared with the baseline: {'; '.join(reasons)}", LONGEST_MESSAGE))
    if not causes:
        return comparison.without
    return Ending(status=Status.FAILED if worse else Status.INCOMPLETE, message="; ".join(causes))


def _changes(now: dict[str, Any], before: dict[str, Any], absent: str) -> list[str]:
    names = [name for name in {**before, **now} if now.get(name, absent) != before.get(name, absent)]
    return [f"{name}: {before.get(name, absent)} → {now.get(name, absent)}" for name in names]


def _findings(now: Run, before: _Entry) -> dict[str, Finding]:
    hardware = [each.machine.get("card") or each.machine.get("cpu", "") for each in (now, before)]
    findings = dict.fromkeys(now.metrics, Finding(verdict=Verdict.NOT_COMPARABLE, detail="not in the baseline"))
    for name, old in before.metrics.items():
        new = now.metrics.get(name)
        if new is None:
            findings[name] = Finding(verdict=Verdict.MISSING, detail=f"was {old.value_text}", before=old.value)
        elif obstacle := _obstacle(new, old, *hardware):
            findings[name] = Finding(verdict=Verdict.NOT_COMPARABLE, detail=obstacle)
        else:
            verdict, detail = _weigh(new, old)
            findings[name] = Finding(verdict=verdict, detail=detail, before=old.value)
    return findings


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


def _weigh(new: Metric, old: Metric) -> tuple[Verdict, str]:
    was = f"was {old.value_text}"
    if not math.isfinite(old.value):
        return Verdict.NOT_COMPARABLE, was
    if new.value == old.value:
        return Verdict.WITHIN_NOISE, "unchanged"
    if not math.isfinite(new.value):
        return Verdict.WORSE, was

    change, noise = new.value - old.value, allowed_noise(new, old)
    detail = f"{was}: {change / abs(old.value):+.1%}, noise {noise / abs(old.value):.1%}" if old.value else was
    if abs(change) <= noise or math.isclose(abs(change), noise):
        return Verdict.WITHIN_NOISE, detail
    if new.direction is None and new.tolerance is None:
        return Verdict.NOT_COMPARABLE, f"{was}, and neither way is better"
    improved = new.direction == ("higher" if change > 0 else "lower")
    return Verdict.BETTER if improved else Verdict.WORSE, detail


def allowed_noise(new: Metric, old: Metric) -> float:
    spread = _SPREADS * max(new.spread or 0, old.spread or 0)
    if new.tolerance is not None:
        return max(new.tolerance * abs(old.value), spread)
    if not _is_time(new):
        return max(_TOLERANCE * abs(old.value), 0 if new.unit else _FLOAT32_ROUNDING)
    share = _EAGER_TOLERANCE if new.method in ("eager", "wall-clock") else _TIME_TOLERANCE
    return max(share * abs(old.value), spread, _SHORTEST_DIFFERENCE_US if new.method else 0)
