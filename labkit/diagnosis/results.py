"""What `diagnose` and `check_kernel` return, shown as text in a terminal and as HTML in a notebook."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from ..analysis import Comparison
from ..display import Table, listed, named
from ..errors import LabkitError, printable
from ..records import METHODS, Timing

_TEXT_WIDTH = 110
_COLOURS = {"good": "#0072b2", "doubtful": "#e69f00", "bad": "#d55e00"}  # the headline says the same in words


@dataclass(frozen=True)
class Card:
    headline: str
    mood: str  # a key of _COLOURS
    facts: Sequence[tuple[str, str]]  # a label and its sentences; those without any are left out
    grid: Sequence[Sequence[str]] = ()  # the first row is its header

    def text(self) -> str:
        lines = [textwrap.fill(self.headline, _TEXT_WIDTH, break_on_hyphens=False)]
        lines += [f"  {row}" for row in repr(Table((), self.grid)).splitlines()]
        width = max((len(label) for label, words in self.facts if words), default=0)
        for label, words in self.facts:
            lead = f"  {label:{width}}  "
            lines += textwrap.wrap(
                words,
                _TEXT_WIDTH,
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
                break_long_words=False,
                break_on_hyphens=False,
            )
        # A file's name or keys, or a kernel's message, may hold escape sequences, which a terminal would obey.
        return "\n".join(map(printable, "\n".join(lines).split("\n")))

    def html(self) -> str:
        facts = [fact for fact in self.facts if fact[1]]
        grid = Table(self.grid[0], self.grid[1:])._repr_html_() if self.grid else ""
        tables = grid + (Table((), facts)._repr_html_() if facts else "")
        style = f"border-left: 4px solid {_COLOURS[self.mood]}; padding-left: 10px; max-width: 760px"
        return f'<div style="{style}"><b>{escape(self.headline)}</b>{tables}</div>'


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if 1 <= share < 1e4 else f"{100 * share:.3g}%"


_PARTS = {"routed": "the routed experts", "shared": "the shared expert", "both": "the routed and the shared experts"}


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Tokens are numbered as the rows of x, with its leading dimensions flattened."""

    fault: str | None  # None if the output is right, "unknown", or a name
    error: Comparison  # the output against the nearest correct result
    residual: Comparison | None = None  # the output against the replay of the named fault
    step: str | None = None  # "routing", "gate-up", "activation", "down" or "combine"; None where nothing shows it
    part: str | None = None  # "routed", "shared" or "both"
    factor: float | None = None  # of a gain
    tokens: tuple[int, ...] = ()  # those that are wrong
    experts: tuple[int, ...] = ()  # those that are missing, or that the wrong tokens have in common
    channels: tuple[int, ...] = ()  # those that hold nearly all of the error
    stage: str | None = None  # the first bad one of `stages`, or "output" if only that is wrong
    flips: tuple[int, ...] = ()  # tokens that went to other experts over a near tie
    ties: tuple[int, ...] = ()  # the same over a tie, to float32's last bits
    caught: tuple[str, ...] = ()  # the faults that this input would have shown
    missed: tuple[str, ...] = ()  # those that this layer can have, and this input would not have shown
    cause: str = ""  # one sentence on what went wrong
    _rivals: tuple[str, ...] = ()  # other faults that would give the same output
    _doubt: str = ""  # about something that was given beside a right output
    _facts: Mapping[str, str] = field(default_factory=dict)
    _fits: Mapping[str, float] = field(default_factory=dict)  # each replay's share of the limit; "" is no fault
    _limit: float = 0.0  # of the whole output
    _left_out: tuple[int, ...] = ()  # tokens that have no row in `error`
    _routing_unchecked: bool = False  # a hash layer's, which was given without the token ids

    @property
    def weak(self) -> bool:
        """Right, on an input that some fault would have passed too."""
        return self.fault is None and bool(self.missed or self._routing_unchecked)

    def __bool__(self) -> bool:
        """Whether the verdict is "Right": not if it is wrong, nor if it is doubtful."""
        return self.fault is None and not self._doubt

    def check(self) -> None:
        """Raise LabkitError with the verdict, unless that is "Right"."""
        if not self:
            raise LabkitError(repr(self))

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()

    @property
    def _headline(self) -> str:
        if self.fault is None and self._doubt:
            return f"Doubtful: {self._doubt}."
        if self.fault is not None:
            return f"Wrong, {self.fault}: {self.cause}."
        right = f"Right, leaving out the non-finite {named('token', self._left_out)}" if self._left_out else "Right"
        unseen = [*self.missed, *["a wrong routing (it has no input_ids)"] * self._routing_unchecked]
        return f"{right}, but a weak pass: this input cannot show {listed(unseen, 'or')}." if self.weak else f"{right}."

    def _card(self) -> Card:
        facts = [("step", self.step or ""), ("in", _PARTS[self.part] if self.part else ""), *self._facts.items()]
        if self.fault is None:
            facts.append(("would catch", ", ".join(self.caught)))
        facts.append(("cannot show", ", ".join(self.missed)))
        mood = "bad" if self.fault else "doubtful" if self.weak or self._doubt else "good"
        return Card(self._headline, mood, facts)


@dataclass(frozen=True, eq=False)
class CaseResult:
    # "right", "wrong", "raised", "crashed" or "timed-out"; of an invariant also "refused", and of a file "doubtful"
    status: str
    tokens: int
    diagnosis: Diagnosis | None = None  # None where there was no output
    problem: str = ""  # why there was none

    def __bool__(self) -> bool:
        return self.status in ("right", "refused")


@dataclass(frozen=True, eq=False, repr=False)
class KernelCheck:
    cases: Mapping[str, CaseResult]
    diagnosis: Diagnosis | None  # of the most telling case; None if no case gave an output
    timing: Timing | None = None  # only if every case is right
    our_timing: Timing | None = None
    replay: Path | None = None  # only if one is not
    invariants: Mapping[str, CaseResult] = field(default_factory=dict)  # tried once every case is right
    _subject: str = ""
    _diagnosed: str = ""  # the case that `diagnosis` is of
    _latency: str = ""  # why there is no timing; or else on how many tokens
    _unsaved: str = ""  # why a failure has no replay
    _file: str = ""  # what was read, if a file stood in for the kernel
    _setting: str = ""
    _interpreted: bool = False

    @property
    def passed(self) -> bool:
        return all(self.cases.values()) and all(self.invariants.values())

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
        results = [*self.cases.values(), *self.invariants.values()]
        if any(each.status == "wrong" and each.diagnosis is None for each in results):
            return "overwrites-arguments"
        if self.diagnosis is not None and self.diagnosis.fault is not None:
            return self.diagnosis.fault
        return "unknown" if any(each.diagnosis is None and not each for each in results) else None

    @property
    def step(self) -> str | None:
        return None if self.diagnosis is None else self.diagnosis.step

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
        if broken := [name for name, result in self.invariants.items() if not result]:
            headline = headline if failed else f"{self._subject} is right in every case, but not under every invariant."
            headline += f" It fails: {', '.join(broken)}."
            failed += len(broken)
        facts = self._describe_problems()
        if held := [name for name, result in self.invariants.items() if result.status == "right"]:
            facts.append(("also right", ", ".join(held)))
        if self.diagnosis is not None and (self.diagnosis.fault or not failed):
            if self.diagnosis.fault:
                headline += f" {self.diagnosis._headline}"
            facts += [
                ("details of", f'the case "{self._diagnosed}"'),
                *self.diagnosis._card().facts,
            ]
        facts += [("latency", self._describe_latency()), ("replay", replay or self._unsaved), ("on", self._setting)]
        grid = [("case", "tokens", "result", "median row", "worst row")]
        grid += [_case_row(name, case) for name, case in self.cases.items()]
        grid += [_case_row(name, case) for name, case in self.invariants.items() if case.status != "right"]
        return Card(headline, "bad" if failed else "doubtful" if self.weak else "good", facts, grid)

    def _describe_pass(self) -> str:
        words = f"{self._subject} is right in every case"
        if self._interpreted:
            words += " in Triton's interpreter, which cannot show a race or a GPU's rounding"
        if self.diagnosis is not None and self.weak:
            words += f", but the pass is weak: no case can show {listed(self.diagnosis.missed, 'or')}"
        return f"{words}."

    def _describe_problems(self) -> list[tuple[str, str]]:
        """Each once, with the cases that have it."""
        having: dict[tuple[str, str], list[str]] = {}
        for name, case in (*self.cases.items(), *self.invariants.items()):
            if case.problem:
                having.setdefault((case.status, case.problem), []).append(name)
        return [
            (status, f"{'every case' if names == list(self.cases) else ', '.join(names)}: {problem}")
            for (status, problem), names in having.items()
        ]

    def _describe_latency(self) -> str:
        if self.timing is None or self.our_timing is None:
            return self._latency
        if self.speedup is None:
            return f"{self.timing}; labkit {self.our_timing}. {self._latency}"
        times = f"{self.timing.median_us:,.1f} µs against labkit's {self.our_timing.median_us:,.1f} µs"
        return f"{times}: {self.speedup:.2f} times its speed ({METHODS[self.timing.method]}). {self._latency}"


def _case_row(name: str, case: CaseResult) -> tuple[str, str, str, str, str]:
    if case.diagnosis is None:
        return name, f"{case.tokens:,}", case.status, "", ""
    error, fault = case.diagnosis.error, case.diagnosis.fault
    result = f"wrong: {fault}" if fault else "right"
    return name, f"{case.tokens:,}", result, percent(error.median_row), percent(error.row_errors.max().item())
