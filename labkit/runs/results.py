"""The outcome of each run and of all together, and results.json. docs/running.md defines that file's format."""

import json
import platform
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from .ledger import Ledger, json_safe
from .outputs import read_error, read_ledger, read_text, read_title

# Raise this only when a key is removed or changes its meaning. Adding a key keeps the format.
FORMAT = 1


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


def judge(notebook: NotebookNode) -> Ending:
    """The ending of a notebook whose kernel lived."""
    ledger = read_ledger(notebook)
    # What `finish()` raises repeats the ledger's failure.
    causes = dict.fromkeys(filter(None, [read_error(notebook), ledger.failure]))
    if causes:
        return Ending(Status.FAILED, "; ".join(causes))
    if not ledger.finished:
        return Ending(Status.INCOMPLETE, "the notebook ended without reaching labkit.finish()")
    if ledger.skipped and not ledger.metrics:
        return Ending(Status.SKIPPED, "; ".join(ledger.skipped))
    return Ending(Status.PASSED)


@dataclass(frozen=True)
class Run:
    source: Path
    output: Path
    parameters: dict[str, Any]
    executed: NotebookNode
    status: Status
    message: str | None
    seconds: float

    @property
    def name(self) -> str:
        return self.output.stem

    @property
    def title(self) -> str:
        return read_title(self.executed) or self.source.stem

    @property
    def ledger(self) -> Ledger:
        return read_ledger(self.executed)

    @property
    def basis(self) -> str | None:
        return read_text(self.executed, "basis")

    @property
    def conclusion(self) -> str | None:
        return read_text(self.executed, "conclusion")

    def to_json(self) -> dict[str, Any]:
        ledger = self.ledger.to_json()
        return {
            "notebook": self.source.stem,
            "title": self.title,
            "parameters": json_safe(self.parameters),
            "status": self.status.value,
            "message": self.message,
            "metrics": ledger["metrics"],
            "skipped": ledger["skipped"],
            "basis": self.basis,
            "conclusion": self.conclusion,
            "seconds": round(self.seconds, 3),
            "output": self.output.name,
        }


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("labkit", "torch", "triton", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    strict: bool
    started: datetime
    versions: dict[str, str] = field(default_factory=installed_versions)
    platform: str = field(default_factory=platform.platform)

    def objection(self, run: Run) -> str | None:
        """Why this run counts against the verdict, if it does."""
        if run.status not in (Status.PASSED, Status.SKIPPED):
            return run.message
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
        return f"{tally}, but --strict allows no skip" if counts[Status.PASSED] else f"{tally}, so nothing was checked"

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    def write_json(self, path: Path) -> None:
        document = {
            "format": FORMAT,
            "passed": self.passed,
            "strict": self.strict,
            "started": self.started.isoformat(timespec="seconds"),
            "platform": self.platform,
            "versions": self.versions,
            "runs": [run.to_json() for run in self.runs],
        }
        path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
