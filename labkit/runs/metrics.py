"""`record`, `skip`, `summarize` and `finish`: how a notebook states its verdict.

Each call leaves a run log in its cell's output, so an executed notebook holds all that a report needs.
"""

import ast
import math
import numbers
import os
import platform
import re
import subprocess
import symtable
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from html import escape
from importlib.metadata import PackageNotFoundError, version
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, SupportsFloat

from pydantic import BaseModel, Field, WrapValidator, computed_field

from ..display import Table, counted
from ..errors import LabkitError
from ..records import Timing

# These read well on JupyterLab's light and dark themes alike.
_COLOURS = {"✓": "#1f9d55", "✗": "#e5484d", "○": "#c28410", "•": "#8b949e"}

# A cell that only imports, shows values and calls these leaves what later cells computed as it was.
_INERT_CALLS = {"record", "record_error", "record_times", "skip", "summarize", "finish", "print", "display"}


# The run log: what a notebook has measured and skipped, and on which machine.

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


def _short(number: float) -> str:
    if isinstance(number, int) or 1e4 <= abs(number) < 1e9:
        return f"{round(number):,}"
    return f"{number:.4g}"


# What a notebook calls.


def record(
    name: str,
    value: SupportsFloat | Timing,
    *,
    at_most: SupportsFloat | None = None,
    at_least: SupportsFloat | None = None,
    unit: str | None = None,
    better: Literal["lower", "higher"] | None = None,
    tolerance: SupportsFloat | None = None,
) -> None:
    """Show a number and keep it for the report. A bound that fails raises at `finish()`, so the notebook goes on.

    Bounds include their ends. NaN or an infinity fails, with or without a bound.
    Against a baseline, `better` says which way is better, and `tolerance` what share of its value is noise.
    What `labkit.time` returns is kept in µs with its spread and its method, which make that comparison sounder.
    """
    if not isinstance(name, str) or not name.strip():
        raise LabkitError(f"record: name must be a non-empty string, got {name!r}")
    if unit is not None and not isinstance(unit, str):
        raise LabkitError(f"record({name!r}): unit must be a string, got {unit!r}")
    if better not in (None, "lower", "higher"):
        raise LabkitError(f"record({name!r}): better must be 'lower' or 'higher', got {better!r}")
    metric = Metric(
        value=_number(value.median_us if isinstance(value, Timing) else value, f"record({name!r}): value"),
        at_most=_limit(at_most, f"record({name!r}): at_most"),
        at_least=_limit(at_least, f"record({name!r}): at_least"),
        tolerance=_limit(tolerance, f"record({name!r}): tolerance"),
        unit=unit,
        better=better,
    )
    if isinstance(value, Timing):
        if unit not in (None, "µs", "μs", "us"):
            raise LabkitError(f"record({name!r}): a timing is kept in µs, so unit cannot be {unit!r}")
        metric = metric.replace(unit="µs", better=better or "lower", spread=value.spread_us, method=value.method)
    if metric.tolerance is not None and metric.tolerance < 0:
        raise LabkitError(f"record({name!r}): tolerance must not be negative, got {metric.tolerance}")

    log = RunLog(metrics={name: metric})
    session.keep(log)
    mark = "✗" if metric.failed else "✓" if metric.passed else "•"
    detail = metric.bound_text or (f"expected {metric.expectation}" if metric.failed else "")
    _show(log, mark, f"{name} = {metric.value_text}", detail)


def skip(reason: str) -> None:
    """Note a part of the notebook that cannot run here, and return."""
    if not isinstance(reason, str) or not reason.strip():
        raise LabkitError(f"skip: reason must be a non-empty string, got {reason!r}")
    log = RunLog(skipped=(reason,))
    session.keep(log)
    _show(log, "○", "Skipped", reason)


def summarize(
    *, model: str | None = None, layer: int | str | None = None, device: str | None = None, table: Table | None = None
) -> None:
    """Tell the report's first screen what was checked, and where. The first value given for each stands.

    `table` is the notebook's answer as `labkit.views.table` makes it, and is also shown here.
    """
    if table is not None and not isinstance(table, Table):
        raise LabkitError(f"summarize: table must come from labkit.views.table, got {type(table).__name__}")
    facts = {"model": model, "layer": layer, "device": device}
    log = RunLog(summary=Summary(table=table, **{name: str(each) for name, each in facts.items() if each is not None}))
    session.keep(log)
    if _kernel_shell():
        _display(log, {"text/html": table._repr_html_(), "text/plain": repr(table)} if table else {"text/plain": ""})
    elif table:
        print(table)


def finish() -> None:
    """The last cell. Raises unless the notebook passed or was skipped, so that plain papermill exits non-zero too.

    It has not passed if a metric failed, if it recorded nothing, if a cell raised and was not run again, or if a metric
    is left from an earlier pass.
    """
    recorded, doubts = session.conclude()
    # The whole log is shown again, because a cell may have cleared or captured its own output.
    log = recorded.replace(finished=not doubts, machine=describe_machine(), seeds=_seeds())

    if causes := [*filter(None, [log.failure]), *doubts]:
        _show(log, "✗", "Failed" if log.failure else "Not passed", "; ".join(doubts) or log.tally)
        raise LabkitError("; ".join(causes))
    if log.metrics:
        _show(log, "✓", "Passed", log.tally)
    elif log.skipped:
        _show(log, "○", "Skipped", log.tally)
    else:
        _show(log, "✗", "Not passed", NO_METRIC)
        raise LabkitError(NO_METRIC)


def _seeds() -> dict[str, int]:
    """The notebook's variables that are named as seeds, and what `torch.manual_seed` was given."""
    shell = _kernel_shell()
    variables = shell.user_ns.items() if shell else ()
    seeds = {name: value for name, value in variables if type(value) is int and re.search("seed$", name, re.IGNORECASE)}
    if "torch" in sys.modules and (seed := sys.modules["torch"].initial_seed()) < 2**32:  # unasked, it takes a long one
        seeds["torch.manual_seed"] = seed
    return seeds


def _number(value: Any, what: str) -> float:
    # NumPy's and torch's scalars are known by their methods, so that neither is imported.
    is_single_element = hasattr(value, "item") and math.prod(value.shape) == 1
    number = value.item() if is_single_element else value
    if isinstance(number, numbers.Integral):
        return int(number)
    if isinstance(number, numbers.Real):
        return float(number)
    found = f"shape {list(number.shape)}" if hasattr(number, "shape") else repr(number)
    raise LabkitError(f"{what} must be one real number, got {found}")


def _limit(value: Any, what: str) -> float | None:
    if value is None:
        return None
    number = _number(value, what)
    if math.isnan(number):
        raise LabkitError(f"{what} must not be NaN")
    return number


def _show(log: RunLog, mark: str, headline: str, detail: str) -> None:
    line = _line(mark, headline, detail)
    if _kernel_shell() is None:
        print(line["text/plain"])
        return
    shown = _display(log, line)
    if log.finished:
        outdated = _line("○", "Out of date", "other cells have run since: run this one again")
        session.on_change(lambda: shown.update(outdated, raw=True))


def _display(log: RunLog, bundle: dict[str, str]) -> Any:
    from IPython.display import display

    return display({MIME_TYPE: log.to_json(), **bundle}, raw=True, display_id=log.finished or None)


def _line(mark: str, headline: str, detail: str) -> dict[str, str]:
    text = f"{mark} {headline} ({detail})" if detail else f"{mark} {headline}"
    colour = _COLOURS[mark]
    html = (
        f'<div style="border-left: 3px solid {colour}; padding: 2px 10px; margin: 2px 0">'
        f'<span style="color: {colour}">{mark}</span> <b>{escape(headline)}</b>'
        f'<span style="opacity: 0.7; margin-left: 1em">{escape(detail)}</span></div>'
    )
    return {"text/html": html, "text/plain": text}


@dataclass
class _Cell:
    """What its last execution left."""

    log: RunLog = field(default_factory=RunLog)
    error: str | None = None
    binds: dict[str, bool] = field(default_factory=dict)  # its variables: True if assigned, False if only imported
    stale: bool = False  # a cell that ran before it has been run again, or it read a variable of a stale cell


class Session:
    """Which of a kernel's results still stand, where cells are run again, out of order, or after one has failed.

    A kernel never sees the notebook. It is told only the running cell's id and the ids of deleted cells, and only by an
    editor. So the order of a pass through the notebook is taken to be the order in which its cells were run.
    """

    def __init__(self) -> None:
        # In the order of their last execution. Under papermill and in a script, all code is the one cell None.
        self._cells: dict[str | None, _Cell] = {}
        self._unnamed: dict[str, str | None] = {}  # the code of cells that ran before `watch`, with their errors
        self._downstream: list[_Cell] = []  # of the running cell, when it last ran
        self._concluded = False  # the running cell has called `finish()`
        self._retractions: list[Callable[[], None]] = []

    def watch(self) -> None:
        """Inside a Jupyter kernel, follow its cells from now on."""
        if (shell := _kernel_shell()) is None:
            return
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        # Of the cells that ran before the import, IPython knows the last one's id, and the others' code alone.
        *earlier, importing = shell.history_manager.input_hist_raw
        errors = shell.history_manager.exceptions  # by execution count
        last = shell.last_execution_result
        is_named = last is not None and last.info.cell_id is not None
        if is_named and last.info.cell_id != _cell_id():
            self._cells[last.info.cell_id] = _Cell(error=_error_of(last), binds=_binds(last.info.raw_cell))
        for count, code in enumerate(earlier):
            self._forget_unnamed(code)
            if not (is_named and count == len(earlier) - 1):
                error = errors.get(count)
                self._unnamed[code] = error and _describe_error(count, error["ename"], error["evalue"])
        self._forget_unnamed(importing)

    def keep(self, log: RunLog) -> None:
        cell = self._running_cell()
        cell.log = RunLog.merge([cell.log, log])

    def conclude(self) -> tuple[RunLog, list[str]]:
        """All that was recorded, and why it cannot be trusted. A script then starts afresh."""
        self._concluded = True
        cells = list(self._cells.values())
        self._cells.pop(None, None)

        remedy = "run that cell again or delete it" if _cell_id() else "run the notebook again"
        doubts = [f"{cell.error} ({remedy})" for cell in cells if cell.error]
        doubts += [f"{error} (restart the kernel and run all cells)" for error in self._unnamed.values() if error]
        stale = RunLog.merge(cell.log for cell in cells if cell.stale)
        if names := [*stale.metrics, *stale.skipped]:
            doubts.append(f"left from an earlier pass: {', '.join(map(repr, names))} (run all cells again)")
        return RunLog.merge(cell.log for cell in cells), doubts

    def on_change(self, retract: Callable[[], None]) -> None:
        """Called once, when a later cell in an editor makes the present verdict out of date."""
        if _cell_id():
            self._retractions.append(retract)

    def _running_cell(self) -> _Cell:
        return self._cells.setdefault(_cell_id(), _Cell())

    def _forget_unnamed(self, source: str) -> bool:
        """Withdraws the earlier executions of what may be the same cell, and says whether there were any."""
        twins = [code for code in self._unnamed if _resembles(source, code)]
        for code in twins:
            del self._unnamed[code]
        return bool(twins)

    def _before_cell(self, info: Any) -> None:
        """Running a cell again, or deleting it, withdraws what it recorded and its error."""
        for deleted in _request().get("deletedCells", []):
            self._cells.pop(deleted, None)
        self._downstream, self._concluded = [], False
        if (running := _cell_id()) is None:
            return
        # A stale cell is the next one of a new pass, so the cells that ran since lie above it.
        if running in self._cells and not self._cells[running].stale:
            self._downstream = list(self._cells.values())[list(self._cells).index(running) + 1 :]
        elif running not in self._cells and self._forget_unnamed(info.raw_cell):
            self._downstream = list(self._cells.values())
        self._cells.pop(running, None)

        stale = {
            name: cell.stale and assigned for cell in self._cells.values() for name, assigned in cell.binds.items()
        }
        inputs = _reads(info.raw_cell) - _binds(info.raw_cell).keys()
        self._cells[running] = _Cell(stale=any(map(stale.get, inputs)))

    def _after_cell(self, result: Any) -> None:
        # The cell of `finish()` rests on all the others, wherever it stands, and its error is their verdict.
        if self._concluded or result is None or not result.info.raw_cell.strip():
            return
        cell = self._running_cell()
        cell.error, cell.binds = _error_of(result) or cell.error, _binds(result.info.raw_cell)
        outdated = [] if _is_inert(result.info.raw_cell) else self._downstream
        for later in outdated:
            later.stale = True
        if cell.error or outdated or cell.log != RunLog():
            while self._retractions:
                self._retractions.pop()()


def _kernel_shell() -> Any:
    """IPython's shell inside a Jupyter kernel, else None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def _request() -> dict[str, Any]:
    """What the editor sent along with the running cell."""
    shell = _kernel_shell()
    return (shell.get_parent() or {}).get("metadata", {}) if shell else {}


def _cell_id() -> str | None:
    return _request().get("cellId")


def _error_of(result: Any) -> str | None:
    if (error := result.error_before_exec or result.error_in_exec) is None:
        return None
    return _describe_error(result.execution_count, type(error).__name__, str(error))


def _describe_error(count: int, name: str, message: str) -> str:
    return " ".join(f"cell [{count}] raised {name}: {message}".split()).removesuffix(":")


def _binds(source: str) -> dict[str, bool]:
    return {
        each.get_name(): each.is_assigned() for each in _symbols(source) if each.is_assigned() or each.is_imported()
    }


def _reads(source: str) -> set[str]:
    return {each.get_name() for each in _symbols(source) if each.is_referenced()}


def _resembles(source: str, earlier: str) -> bool:
    """Whether it may be that cell again, perhaps with other values."""
    assigned = {name for name, is_assigned in _binds(earlier).items() if is_assigned}
    same_variables = _binds(source) == _binds(earlier) and _reads(source) & assigned == _reads(earlier) & assigned
    return source.strip() == earlier.strip() or (bool(assigned) and same_variables)


def _symbols(source: str) -> list[symtable.Symbol]:
    """The global names that a cell uses outside its functions."""
    try:
        return symtable.symtable(_kernel_shell().transform_cell(source), "<cell>", "exec").get_symbols()
    except (SyntaxError, ValueError):  # running it will say so
        return []


def _is_inert(source: str) -> bool:
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):  # magics too
        return False
    return all(map(_is_inert_statement, statements))


def _is_inert_statement(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
            return name in _INERT_CALLS
        case ast.Expr(ast.Name() | ast.Attribute() | ast.Subscript() | ast.Tuple() | ast.Constant()) | ast.Import():
            return True
    return False


session = Session()


# The machine that a notebook ran on.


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
