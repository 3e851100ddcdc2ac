"""The outcome of each run and of all together, and results.json. docs/running.md defines that file's format."""

import math
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from nbformat import NotebookNode
from nbformat.v4 import new_notebook

from ..files import require_format
from .outputs import abridge, read_error, read_ledger, read_text, read_title, read_unjudged_cell
from .run_log import NO_METRIC, PACKAGES, Ledger, Metric, json_safe

# MERGED One run against its baseline: which differences are noise, and which are not.
# docs/regression.md states the rule.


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


# MERGED The outcome of each run and of all together, and results.json. docs/running.md defines that file's format.


# Raise this only when a key is removed or changes its meaning. Adding a key keeps the format.
FORMAT = 1

_LONGEST_ERROR = 2000  # characters. The executed notebook has all of them


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed-out"
    INCOMPLETE = "incomplete"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Ending:
    """A status and, unless it is a pass, its cause in one line."""

    status: Status
    message: str | None = None

    @property
    def gave_no_verdict(self) -> bool:
        return self.status in (Status.CRASHED, Status.TIMED_OUT, Status.INCOMPLETE)

    def to_json(self) -> dict[str, Any]:
        return {"status": self.status.value, "message": self.message}


def judge(notebook: NotebookNode) -> Ending:
    """The ending of a notebook whose kernel lived."""
    ledger = read_ledger(notebook)
    error = read_error(notebook)
    # What `finish()` raises repeats the ledger's own verdict.
    raised = abridge(error, _LONGEST_ERROR) if error and error not in (ledger.failure, NO_METRIC) else None
    if causes := list(filter(None, [raised, ledger.failure])):
        return Ending(Status.FAILED, "; ".join(causes))
    if not ledger.finished:
        return Ending(Status.INCOMPLETE, "the notebook ended without reaching labkit.finish()")
    if unjudged := read_unjudged_cell(notebook):
        return Ending(Status.INCOMPLETE, unjudged)
    if ledger.metrics:
        return Ending(Status.PASSED)
    return Ending(Status.SKIPPED, "; ".join(ledger.skipped)) if ledger.skipped else Ending(Status.INCOMPLETE, NO_METRIC)


def rerun_command(source: str, parameters: dict[str, Any]) -> str:
    settings = [word for name, value in parameters.items() for word in ("-p", name, str(value))]
    return shlex.join(["labkit", "run", source, *settings])


def _spell(options: dict[str, Any]) -> str:
    """As they end a command. A flag has the value True."""
    pairs = ([f"--{name}"] if value is True else [f"--{name}", str(value)] for name, value in options.items())
    return "".join(f" {shlex.join(pair)}" for pair in pairs)


@dataclass(frozen=True)
class Run:
    notebook: str  # the source's stem
    output: str  # the executed copy's file name
    title: str
    parameters: dict[str, Any]
    own_ending: Ending  # before any baseline
    ledger: Ledger
    basis: str | None
    conclusion: str | None
    seconds: float
    command: str
    swept: tuple[str, ...] = ()
    comparison: Comparison | None = None
    options: dict[str, Any] = field(default_factory=dict)  # those that bear on the verdict, and so end `command`
    executed: NotebookNode = field(default_factory=new_notebook)  # has no cells if the copy is lost
    folder: Path = Path()  # where the pictures of its Markdown cells lie

    @classmethod
    def of(cls, executed: NotebookNode, source: str, ending: Ending) -> "Run":
        """From what papermill and the cells have left in the notebook."""
        papermill = executed.metadata.get("papermill", {})
        parameters = json_safe(papermill.get("parameters") or {})
        return cls(
            notebook=Path(source).stem,
            output=Path(source).name,
            title=read_title(executed) or Path(source).stem,
            parameters=parameters,
            own_ending=ending,
            ledger=read_ledger(executed),
            basis=read_text(executed, "basis"),
            conclusion=read_text(executed, "conclusion"),
            seconds=round(papermill.get("duration") or 0.0, 3),
            command=rerun_command(source, parameters),
            executed=executed,
        )

    @property
    def name(self) -> str:
        return Path(self.output).stem

    @property
    def status(self) -> Status:
        return self.ending.status

    @property
    def message(self) -> str | None:
        return self.ending.message

    @property
    def ending(self) -> Ending:
        if self.comparison is None or self.own_ending.status not in (Status.PASSED, Status.SKIPPED):
            return self.own_ending
        worse = self.comparison.named(Verdict.WORSE)
        causes = [
            f"{name} is {self.ledger.metrics[name].value_text}, worse than the baseline ({finding.detail})"
            for name, finding in worse.items()
        ]
        if missing := self.comparison.named(Verdict.MISSING):
            causes.append(f"the baseline has metrics that this run lacks: {', '.join(map(repr, missing))}")
        if not causes and self.ledger.metrics and not self.comparison.compared_any:
            reasons = dict.fromkeys(finding.detail for finding in self.comparison.findings.values())
            causes.append(abridge(f"nothing was compared with the baseline: {'; '.join(reasons)}", _LONGEST_ERROR))
        return Ending(Status.FAILED if worse else Status.INCOMPLETE, "; ".join(causes)) if causes else self.own_ending

    @property
    def is_unfounded_pass(self) -> bool:
        """A stored status stands, and older files give this one to a run with no metric, or with a NaN."""
        return self.status == Status.PASSED and (not self.ledger.metrics or self.ledger.failure is not None)

    def fails_on(self, metric: str) -> bool:
        """By its bound or by the baseline."""
        finding = self.comparison.findings.get(metric) if self.comparison else None
        if finding and finding.verdict == Verdict.WORSE:
            return True
        return metric in self.ledger.metrics and self.ledger.metrics[metric].failed

    @property
    def faulty_metrics(self) -> list[str]:
        """Those that it fails on, then those that only its baseline has."""
        missing = self.comparison.named(Verdict.MISSING) if self.comparison else {}
        return [*filter(self.fails_on, self.ledger.metrics), *missing]

    def on_machine(self, machine: dict[str, str]) -> "Run":
        """For a run that did not say where it ran: only `finish()` does."""
        return replace(self, ledger=replace(self.ledger, machine=self.ledger.machine or machine))

    def with_options(self, options: dict[str, Any]) -> "Run":
        """Each takes the place of an earlier one of its name."""
        merged = self.options | options
        return replace(self, options=merged, command=self.command.removesuffix(_spell(self.options)) + _spell(merged))

    def to_json(self) -> dict[str, Any]:
        ledger = self.ledger.to_json()
        data = {
            "notebook": self.notebook,
            "title": self.title,
            "parameters": self.parameters,
            "swept": list(self.swept),
            **self.ending.to_json(),
            "metrics": ledger["metrics"],
            "skipped": ledger["skipped"],
            "basis": self.basis,
            "conclusion": self.conclusion,
            "seconds": round(self.seconds, 3),
            "output": self.output,
            "machine": ledger["machine"],
            "seeds": ledger["seeds"],
            "command": self.command,
        }
        if self.options:
            data["options"] = self.options
        if self.comparison:
            data["baseline"] = {**self.comparison.to_json(), "without": self.own_ending.to_json()}
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Run":
        """The keys read with `get` came after the first release."""
        baseline = data.get("baseline")
        ending = baseline["without"] if baseline else data
        return cls(
            notebook=data["notebook"],
            output=Path(data["output"]).name,  # never a way out of the folder
            title=data["title"],
            parameters=dict(data["parameters"]),
            own_ending=Ending(Status(ending["status"]), ending["message"]),
            ledger=Ledger.from_json(data),
            basis=data["basis"],
            conclusion=data["conclusion"],
            seconds=float(data["seconds"]),
            command=data.get("command") or rerun_command(f"{data['notebook']}.ipynb", data["parameters"]),
            swept=tuple(data.get("swept", ())),
            comparison=Comparison.from_json(baseline) if baseline else None,
            options=dict(data.get("options", {})),
        )


def as_sweeps(runs: list[Run]) -> list[Run]:
    """Runs of one notebook, as a sweep of whatever differs among them, however they were started.

    This is never stored, or a run's entry in a baseline would depend on what it was once merged with.
    """
    firsts: dict[str, dict[str, Any]] = {}
    differing: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        own, first = run.parameters, firsts.setdefault(run.notebook, run.parameters)
        differing[run.notebook] |= dict.fromkeys(name for name in first | own if first.get(name) != own.get(name))
    return [replace(run, swept=tuple(dict.fromkeys(run.swept) | differing[run.notebook])) for run in runs]


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    strict: bool
    started: datetime
    command: str

    def objection(self, run: Run) -> str | None:
        """Why this run counts against the verdict, if it does."""
        if run.status not in (Status.PASSED, Status.SKIPPED):
            return run.message or run.status
        if run.is_unfounded_pass:
            return f"stored as passed, but {run.ledger.failure or NO_METRIC}"
        if self.strict and run.ledger.skipped:
            return f"--strict allows no skip: {'; '.join(run.ledger.skipped)}"
        return None

    @property
    def passed(self) -> bool:
        any_passed = any(run.status == Status.PASSED for run in self.runs)
        return any_passed and all(self.objection(run) is None for run in self.runs)

    @property
    def summary(self) -> str:
        counts = Counter(run.status for run in self.runs)
        tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
        if self.passed or set(counts) - {Status.PASSED, Status.SKIPPED}:
            return tally
        if unfounded := sum(run.is_unfounded_pass for run in self.runs):
            return f"{tally}, but {unfounded} with no metric or with one that is not finite"
        return f"{tally}, but --strict allows no skip" if counts[Status.PASSED] else f"{tally}, so nothing was checked"

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    @property
    def comparisons(self) -> list[Comparison]:
        return [run.comparison for run in self.runs if run.comparison]

    @property
    def machine(self) -> dict[str, str]:
        """Where the runs differ, each of their values."""
        machines = [run.ledger.machine for run in self.runs]
        names = dict.fromkeys(name for machine in machines for name in machine)
        return {name: ", ".join({each[name]: None for each in machines if name in each}) for name in names}

    def to_json(self) -> dict[str, Any]:
        machine = self.machine
        return {
            "format": FORMAT,
            "passed": self.passed,
            "strict": self.strict,
            "started": self.started.isoformat(timespec="seconds"),
            "platform": machine.get("platform", ""),
            "versions": {name: machine[name] for name in ("python", *PACKAGES) if name in machine},
            "command": self.command,
            "runs": [run.to_json() for run in self.runs],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], path: Path) -> "Results":
        require_format(path, data, FORMAT)
        runs = [Run.from_json(run) for run in data["runs"]]
        if "command" not in data:  # the first release described one machine for all runs
            runs = [run.on_machine({"platform": data["platform"], **data["versions"]}) for run in runs]
        return cls(runs, data["strict"], datetime.fromisoformat(data["started"]), data.get("command", ""))


# MERGED junit.xml: one test case per run, for a CI system to show.


# XML 1.0 cannot hold these even when escaped, and an exception's text may have them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render_junit(results: Results) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="labkit", timestamp=f"{results.started:%Y-%m-%dT%H:%M:%S}")
    suite.extend([_test_case(run, results.objection(run)) for run in results.runs])
    suite.set("time", f"{results.seconds:.3f}")
    suite.set("tests", str(len(results.runs)))
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))

    indent(root)
    xml = _FORBIDDEN.sub("\ufffd", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'


def _test_case(run: Run, objection: str | None) -> Element:
    case = Element("testcase", classname="labkit", name=run.name, time=f"{run.seconds:.3f}")
    if objection is not None:
        tag = "error" if run.ending.gave_no_verdict else "failure"
        SubElement(case, tag, type=run.status, message=objection).text = objection
    elif run.status == Status.SKIPPED:
        SubElement(case, "skipped", message=run.message or "")

    lines = [f"parameter {name} = {value!r}" for name, value in run.parameters.items()]
    lines += [f"{name} = {metric.value_text}" for name, metric in run.ledger.metrics.items()]
    lines += [f"skipped: {reason}" for reason in run.ledger.skipped]
    if run.comparison:
        lines += [f"changed since the baseline: {change}" for change in run.comparison.changes]
        lines += [f"{name}: {each.verdict} ({each.detail})" for name, each in run.comparison.findings.items()]
    lines.append(f"to run it again: {run.command}")
    SubElement(case, "system-out").text = "\n".join(lines)
    return case
