"""The outcome of each run and of all together, and results.json. docs/running.md defines that file's format."""

import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_notebook

from .comparison import Comparison, Verdict
from .files import require_format
from .ledger import NO_METRIC, Ledger, json_safe
from .machine import PACKAGES
from .outputs import abridge, read_error, read_ledger, read_text, read_title, read_unjudged_cell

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
