"""The run log: what a notebook has measured and skipped, and on which machine. It needs no torch."""

import math
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from operator import not_
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, Field, WrapValidator, computed_field

from ..display import Table

MIME_TYPE = "application/vnd.labkit.ledger.v1+json"  # of a run log among a cell's outputs
NO_METRIC = "no metric was recorded, so nothing was checked"
SELF_TEST = "labkit's self-test: "  # opens the cause of a failure that is not the model's
PACKAGES = ("labkit", "torch", "triton", "transformers")


def _keep_integer(stored: Any, as_float: Any) -> float:
    number = as_float(stored)  # reads "nan" and "inf", and refuses an integer that no float can hold
    return stored if type(stored) is int else number


Number = Annotated[float, WrapValidator(_keep_integer)]


class Stored(BaseModel, frozen=True):
    """A part of one of labkit's JSON files. Keys that a later release has added are ignored."""

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_json(self, **options: Any) -> dict[str, Any]:
        return json_safe(self.model_dump(**options))


class Metric(Stored, frozen=True):
    value: Number
    at_most: Number | None = None
    at_least: Number | None = None
    unit: str | None = None
    better: str | None = None
    tolerance: Number | None = None
    spread: Number | None = Field(default=None, exclude_if=lambda spread: spread is None)
    method: str | None = Field(default=None, exclude_if=not_)  # of a timing, as is the spread
    self_test: bool = Field(default=False, exclude_if=not_)  # it judges labkit, not the user's model

    @property
    def direction(self) -> str | None:
        """Which way is better. A single bound says so too."""
        by_bounds = {(True, False): "lower", (False, True): "higher"}
        return self.better or by_bounds.get((self.at_most is not None, self.at_least is not None))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool | None:
        """None when there is no bound to hold."""
        if self.at_most is None and self.at_least is None:
            return None
        lowest = -math.inf if self.at_least is None else self.at_least
        highest = math.inf if self.at_most is None else self.at_most
        return math.isfinite(self.value) and lowest <= self.value <= highest

    @property
    def failed(self) -> bool:
        return self.passed is False or not math.isfinite(self.value)

    @property
    def value_text(self) -> str:
        return f"{self._number_text(self.value)} {self.unit or ''}".rstrip()

    @property
    def bound_text(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return ", ".join(f"{word} {self._number_text(bound)}" for word, bound in bounds.items() if bound is not None)

    @property
    def expectation(self) -> str:
        """What a failed value should have been."""
        return self.bound_text or "a finite number"

    def fault(self, name: str, regression: str | None = None) -> str:
        """Why it fails: on its bound, or by this change since the baseline."""
        cause = f"worse than the baseline ({regression})" if regression else f"expected {self.expectation}"
        return f"{SELF_TEST * self.self_test}{name} is {self.value_text}, {cause}"

    def _number_text(self, number: float) -> str:
        # Rounding must not make a failure read "1, at most 1".
        bounds = [_short(bound) for bound in (self.at_least, self.at_most) if bound is not None]
        return repr(number) if self.failed and _short(self.value) in bounds else _short(number)


class Summary(Stored, frozen=True):
    """What `labkit.summarize` was given."""

    model: str | None = None
    layer: str | None = None
    device: str | None = None
    table: Table | None = None

    def __bool__(self) -> bool:
        return any(value is not None for _, value in self)


class Recorded(Stored, frozen=True):
    """What a run log and a run in results.json have in common."""

    metrics: dict[str, Metric] = {}
    skipped: tuple[str, ...] = ()
    summary: Summary = Field(default=Summary(), exclude_if=not_)
    machine: dict[str, str] = {}  # this and the seeds are noted by `finish()`
    seeds: dict[str, int] = {}

    @property
    def failure(self) -> str | None:
        """One line that names every metric that failed."""
        return "; ".join(metric.fault(name) for name, metric in self.metrics.items() if metric.failed) or None

    def bounds_held(self, self_test: bool = False) -> list[bool]:
        return [
            each.passed for each in self.metrics.values() if each.passed is not None and each.self_test == self_test
        ]

    @property
    def tally(self) -> str:
        verdicts, self_tests = self.bounds_held(), self.bounds_held(self_test=True)
        count = sum(not metric.self_test for metric in self.metrics.values())
        parts = [counted(count, "metric")]
        if verdicts:
            parts.append(f"{sum(verdicts)} of {counted(len(verdicts), 'bound')} held")
        elif count:
            parts.append("no bound")
        if self_tests:
            parts.append(f"{sum(self_tests)} of {counted(len(self_tests), 'self-test')} held")
        if self.skipped:
            parts.append(f"{counted(len(self.skipped), 'part')} skipped")
        return ", ".join(parts)


class RunLog(Recorded, frozen=True):
    finished: bool = False

    @property
    def is_verdict(self) -> bool:
        """It is from `finish()`, and so repeats what other cells recorded."""
        return self.finished or bool(self.machine)

    @classmethod
    def merge(cls, logs: Iterable["RunLog"]) -> "RunLog":
        """A name keeps its last value, unless an earlier one failed: a loop must not bury a failure."""
        metrics: dict[str, Metric] = {}
        skipped: list[str] = []
        facts: dict[str, Any] = {}
        finish = cls()
        for log in logs:
            for name, metric in log.metrics.items():
                if name not in metrics or not metrics[name].failed:
                    metrics[name] = metric
            skipped += log.skipped
            facts = {name: value for name, value in log.summary if value is not None} | facts
            finish = log if log.finished else finish
        return finish.replace(metrics=metrics, skipped=tuple(dict.fromkeys(skipped)), summary=Summary(**facts))


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, so they travel as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _short(number: float) -> str:
    if isinstance(number, int) or 1e4 <= abs(number) < 1e9:
        return f"{round(number):,}"
    return f"{number:.4g}"


def describe_machine() -> dict[str, str]:
    facts = {**_describe_gpus(), "cpu": _cpu(), "platform": platform.platform(), "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return facts


def visible_gpus() -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES would name it."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [card.number for card in _cards()]
    named = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return list(dict.fromkeys(name for name in named if name not in ("", "-1")))


def count_cards() -> int:
    """Visible or not."""
    return len(_cards())


class _Card(NamedTuple):
    number: str
    uuid: str
    name: str
    driver: str


def _describe_gpus() -> dict[str, str]:
    visible = tuple(visible_gpus())
    if not visible or not _cards():
        return {}
    # A slice of a card has a name of its own, which is in no card's row.
    cards = [card for card in _cards() if card.number in visible or card.uuid.startswith(visible)] or _cards()
    return {"card": " and ".join(sorted({card.name for card in cards})), "driver": cards[0].driver}


@cache
def _cards() -> list[_Card]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version", "--format=csv,noheader"]
    try:
        rows = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [_Card(*fields) for row in rows if len(fields := row.split(", ")) == len(_Card._fields)]


def _cpu() -> str:
    with suppress(OSError):  # `platform` knows only the architecture on Linux
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
