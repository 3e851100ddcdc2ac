"""What `check_kernel` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...errors import LabkitError
from ...records import METHODS, Timing
from ..display import Card, either, percent
from ..faults.diagnosis import Diagnosis


@dataclass(frozen=True, eq=False)
class CaseResult:
    status: str  # "right", "wrong", "raised", "crashed" or "timed-out"; of a file also "doubtful"
    tokens: int
    diagnosis: Diagnosis | None = None  # None where there was no output
    problem: str = ""  # why there was none

    def __bool__(self) -> bool:
        return self.status == "right"


@dataclass(frozen=True, eq=False, repr=False)
class KernelCheck:
    cases: Mapping[str, CaseResult]
    diagnosis: Diagnosis | None  # of the most telling case; None if no case gave an output
    timing: Timing | None = None  # only if every case is right
    our_timing: Timing | None = None
    replay: Path | None = None  # only if one is not
    _subject: str = ""
    _diagnosed: str = ""  # the case that `diagnosis` is of
    _latency: str = ""  # why there is no timing; or else on how many tokens
    _unsaved: str = ""  # why a failure has no replay
    _file: str = ""  # what was read, if a file stood in for the kernel
    _setting: str = ""
    _interpreted: bool = False

    @property
    def passed(self) -> bool:
        return all(self.cases.values())

    @property
    def weak(self) -> bool:
        """It passed, but some fault would have passed every case too."""
        return self.passed and self.diagnosis is not None and self.diagnosis.weak

    def __bool__(self) -> bool:
        return self.passed

    def check(self) -> None:
        """Raise LabkitError with the verdict, unless it passed."""
        if not self:
            raise LabkitError(repr(self))

    @property
    def fault(self) -> str | None:
        """None if no output is wrong or missing; a name; or "unknown", which is also what a crash is."""
        if self.diagnosis is not None and self.diagnosis.fault is not None:
            return self.diagnosis.fault
        return "unknown" if any(case.diagnosis is None for case in self.cases.values()) else None

    @property
    def speedup(self) -> float | None:
        """labkit's time over this kernel's. A wrong kernel has none."""
        if self.timing and self.our_timing and self.timing.method == self.our_timing.method and self.timing.median_us:
            return self.our_timing.median_us / self.timing.median_us
        return None

    @property
    def summary(self) -> str:
        """Markdown to paste into a bug report. It names the replay file, but not the folders above it."""
        return f"```text\n{self._card(self.replay.name if self.replay else '').text()}\n```"

    def __repr__(self) -> str:
        return self._card(str(self.replay or "")).text()

    def _repr_html_(self) -> str:
        return self._card(str(self.replay or "")).html()

    def _card(self, replay: str) -> Card:
        if self._file and self.diagnosis is not None:
            card = self.diagnosis._card()
            about = [*card.facts, ("file", self._file), ("on", self._setting)]
            return Card(f"{self._subject}: {card.headline}", card.mood, about)
        failed = sum(case.status != "right" for case in self.cases.values())
        headline = f"{self._subject} fails {failed} of {len(self.cases)} cases." if failed else self._describe_pass()
        facts = self._describe_problems()
        if self.diagnosis is not None and (self.diagnosis.fault or not failed):
            if self.diagnosis.fault:
                headline += f" {self.diagnosis._headline}"
            facts += [
                ("details of", f'the case "{self._diagnosed}"'),
                *self.diagnosis._card().facts,
            ]
        facts += [("latency", self._describe_latency()), ("replay", replay or self._unsaved), ("on", self._setting)]
        grid = [("case", "tokens", "result", "median row", "worst row")]
        grid += [_row(name, case) for name, case in self.cases.items()]
        return Card(headline, "bad" if failed else "doubtful" if self.weak else "good", facts, grid)

    def _describe_pass(self) -> str:
        words = f"{self._subject} is right in every case"
        if self._interpreted:
            words += " in Triton's interpreter, which cannot show a race or a GPU's rounding"
        if self.diagnosis is not None and self.weak:
            words += f", but the pass is weak: no case can show {either(self.diagnosis.missed)}"
        return f"{words}."

    def _describe_problems(self) -> list[tuple[str, str]]:
        """Each once, with the cases that have it."""
        having: dict[tuple[str, str], list[str]] = {}
        for name, case in self.cases.items():
            if case.problem:
                having.setdefault((case.status, case.problem), []).append(name)
        return [
            (status, f"{'every case' if len(names) == len(self.cases) else ', '.join(names)}: {problem}")
            for (status, problem), names in having.items()
        ]

    def _describe_latency(self) -> str:
        if self.timing is None or self.our_timing is None:
            return self._latency
        if self.speedup is None:
            return f"{self.timing}; labkit {self.our_timing}. {self._latency}"
        times = f"{self.timing.median_us:,.1f} µs against labkit's {self.our_timing.median_us:,.1f} µs"
        return f"{times}: {self.speedup:.2f} times its speed ({METHODS[self.timing.method]}). {self._latency}"


def _row(name: str, case: CaseResult) -> tuple[str, str, str, str, str]:
    if case.diagnosis is None:
        return name, f"{case.tokens:,}", case.status, "", ""
    error, fault = case.diagnosis.error, case.diagnosis.fault
    result = f"wrong: {fault}" if fault else "right"
    return name, f"{case.tokens:,}", result, percent(error.median_row), percent(error.row_errors.max().item())
