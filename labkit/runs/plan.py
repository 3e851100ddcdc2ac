"""From what the user typed to the jobs to run. Every usage error is found here, before a kernel starts."""

from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from nbformat import NotebookNode

from ..errors import LabkitError
from .copies import is_untouched_copy
from .parameters import Parameter, read_parameters
from .sources import find_notebooks, read_notebook, suggest


@dataclass(frozen=True)
class Job:
    source: Path
    notebook: NotebookNode
    parameters: dict[str, Any]
    output: Path  # the executed copy. Its stem tells this job from every other


def plan_jobs(names: list[str], settings: dict[str, str], out: Path) -> list[Job]:
    """Also makes the folder `out`."""
    sources = find_notebooks(names)
    notebooks = [read_notebook(source) for source in sources]
    declared = [_declared(*pair) if settings else {} for pair in zip(sources, notebooks, strict=True)]
    _check_names(settings, declared)
    values = [{name: own[name].convert(text) for name, text in settings.items() if name in own} for own in declared]

    _make_folder(out)
    return [Job(*job) for job in zip(sources, notebooks, values, _outputs(sources, out), strict=True)]


def _declared(source: Path, notebook: NotebookNode) -> dict[str, Parameter]:
    try:
        return read_parameters(notebook)
    except SyntaxError as error:
        raise LabkitError(f"{source}: line {error.lineno} of the parameters cell: {error.msg}") from error


def _check_names(settings: dict[str, str], declared: list[dict[str, Parameter]]) -> None:
    known = dict.fromkeys(chain(*declared))
    for name in settings:
        if name not in known:
            advice = suggest(name, known) if known else "Assign it in a cell tagged 'parameters'."
            raise LabkitError(f"no selected notebook has the parameter {name!r}. {advice}")


def _make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=out).close()
    except FileExistsError as error:
        raise LabkitError(f"--out {out} is a file, expected a folder") from error
    except OSError as error:
        raise LabkitError(f"cannot write to {out}: {error.strerror}") from error


def _outputs(sources: list[Path], out: Path) -> list[Path]:
    """NAME.ipynb, or else NAME-2.ipynb and so on: the first that holds nobody's work."""
    outputs: list[Path] = []

    def is_free(path: Path) -> bool:
        if any(path.name.casefold() == output.name.casefold() for output in outputs):
            return False
        return not path.exists() or (is_untouched_copy(path) and not any(map(path.samefile, sources)))

    for source in sources:
        suffixes = chain([""], (f"-{number}" for number in count(2)))
        outputs.append(next(filter(is_free, (out / f"{source.stem}{suffix}.ipynb" for suffix in suffixes))))
    return outputs
