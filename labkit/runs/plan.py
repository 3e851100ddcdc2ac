"""From what the user typed to the jobs to run. Every usage error is found here, before a kernel starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from ..errors import LabkitError
from .copies import place_copies
from .parameters import Parameter, read_parameters
from .privacy import shareable
from .sources import find_notebooks, read_notebook, suggest
from .sweeps import MOST_RUNS, name_run, read_values


@dataclass(frozen=True)
class Job:
    source: Path
    notebook: NotebookNode
    parameters: dict[str, Any]
    swept: tuple[str, ...]  # the names of those parameters that come from a sweep
    output: Path  # the executed copy. Its stem tells this job from every other


def plan_jobs(names: list[str], settings: Mapping[str, str], sweeps: Mapping[str, str], out: Path) -> list[Job]:
    """Notebook by notebook, and within each in sweep order: the last sweep changes fastest."""
    sources = find_notebooks(names)
    notebooks = [read_notebook(source) for source in sources]
    declared = [_declared(*pair) if settings or sweeps else {} for pair in zip(sources, notebooks, strict=True)]
    _check_names([*settings, *sweeps], declared)
    axes = _read_axes(sweeps, settings)

    drafts, stems = [], []
    for source, notebook, own in zip(sources, notebooks, declared, strict=True):
        fixed = {name: own[name].convert(text, "-p") for name, text in settings.items() if name in own}
        swept = {name: [own[name].convert(text, "--sweep") for text in axes[name]] for name in axes if name in own}
        for values in product(*swept.values()):
            point = dict(zip(swept, values, strict=True))
            drafts.append((source, notebook, fixed | point, tuple(swept)))
            stems.append(name_run(source.stem, shareable(point, fixed | point)))
    return [Job(*draft, output) for draft, output in zip(drafts, place_copies(stems, out, sources), strict=True)]


def _declared(source: Path, notebook: NotebookNode) -> dict[str, Parameter]:
    try:
        return read_parameters(notebook)
    except SyntaxError as error:
        raise LabkitError(f"{source}: line {error.lineno} of the parameters cell: {error.msg}") from error


def _check_names(names: list[str], declared: list[dict[str, Parameter]]) -> None:
    known = dict.fromkeys(chain(*declared))
    for name in names:
        if name not in known:
            advice = suggest(name, known) if known else "Assign it in a cell tagged 'parameters'."
            raise LabkitError(f"no selected notebook has the parameter {name!r}. {advice}")


def _read_axes(sweeps: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, list[str]]:
    if both := sorted(sweeps.keys() & settings.keys()):
        raise LabkitError(f"{both[0]!r} is given to both -p and --sweep")
    axes = {name: read_values(name, text) for name, text in sweeps.items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise LabkitError(f"these sweeps make {count:,} runs of a notebook, and the most is {MOST_RUNS:,}")
    return axes
