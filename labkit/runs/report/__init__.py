"""report.html: one file that opens offline. The verdict, then the key plots, then the notebooks."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..comparison import tally
from ..outputs import abridge, read_key_plots
from ..results import Results, Run, as_sweeps
from . import markup

if TYPE_CHECKING:
    from .plots import Plot

_MOST_BYTES = 9_500_000  # mail takes 10 MB
_MOST_VERDICT_BYTES = 7_000_000  # beyond this only what failed is detailed, which leaves room for notebooks
_LONGEST_TEXT = 4000  # characters of a run's message, conclusion or basis
_MOST_PLOTS = 150  # of sweeps' metrics, at about 15 kB each
_SHORT_SWEEP = 4


@dataclass(frozen=True)
class _Group:
    """A sweep, or a run that stands alone."""

    runs: list[Run]
    plots: list["Plot"]
    unplotted: int


def render_report(results: Results) -> str:
    results = replace(results, runs=as_sweeps(results.runs))
    # Every string is escaped, unless `markup` has made it into HTML.
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        results=results,
        machine=results.machine,
        number={run.output: number for number, run in enumerate(results.runs, 1)},
        key_plots=read_key_plots,
        markup=markup,
        tally=tally,
    )
    environment.filters["abridged"] = lambda text: abridge(text, _LONGEST_TEXT)
    environment.tests["objected_to"] = lambda run: results.objection(run) is not None
    groups = _group(results.runs)
    page = environment.get_template("page.html.j2")
    parts = environment.get_template("notebook.html.j2").make_module()

    brief = _size(page.render(groups=groups, shown={}, brief=False)) > _MOST_VERDICT_BYTES
    room = _MOST_BYTES - _size(page.render(groups=groups, shown={}, brief=brief))
    shown = {}
    for run in _worth_showing(results, groups):
        pieces = {"plots": parts.plots(run), "notebook": parts.notebook(run)}  # type: ignore[attr-defined]
        if (size := sum(map(_size, pieces.values()))) <= room:
            shown[run.output] = pieces
            room -= size
    return page.render(groups=groups, shown=shown, brief=brief)


def _size(html: str) -> int:
    return len(html.encode(errors="backslashreplace"))


def _group(runs: list[Run]) -> list[_Group]:
    members: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        members.setdefault(("sweep", run.notebook) if run.swept else ("run", run.output), []).append(run)
    sweeps = sum(len(each) > 1 for each in members.values())
    return [_sweep(each, _MOST_PLOTS // sweeps) if len(each) > 1 else _Group(each, [], 0) for each in members.values()]


def _sweep(runs: list[Run], most_plots: int) -> _Group:
    from .plots import plot_metric  # matplotlib takes a while to load

    # What failed comes first. Metrics that are named after the swept value have one point each, and come last.
    counts = Counter(name for run in runs for name in run.ledger.metrics)
    metrics = sorted(counts, key=lambda name: (not any(run.fails_on(name) for run in runs), -counts[name]))
    return _Group(runs, [plot_metric(runs, name) for name in metrics[:most_plots]], len(metrics[most_plots:]))


def _worth_showing(results: Results, groups: list[_Group]) -> list[Run]:
    """The most wanted first: each group's first run, then the runs that did not pass, then the rest of short sweeps."""
    firsts = [group.runs[0] for group in groups]
    failures = [run for run in results.runs if results.objection(run)]
    others = [run for group in groups if len(group.runs) <= _SHORT_SWEEP for run in group.runs]
    wanted = {run.output: run for run in [*firsts, *failures, *others]}
    return [run for run in wanted.values() if any(cell.get("execution_count") for cell in run.executed.cells)]
