"""The commands that work on notebooks."""

import os
from itertools import islice, zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..errors import LabkitError

commands = typer.Typer()

_PAIRS = {"-p": "-p layer 0", "--sweep": "--sweep layer 0..47"}  # options of two values, each with an example
_WORDS = "labkit.words"

_Strict = Annotated[bool, typer.Option("--strict", help="Count any skip as a failure.")]
_Out = Annotated[
    Path, typer.Option(metavar="DIR", help="Where the report goes. An earlier one that did not pass is kept.")
]
_Baseline = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Fail if a metric is worse than in this baseline or results.json.")
]


class _ReportingCommand(TyperCommand):
    """Keeps the words as they were typed, for the report to quote.

    Typer cannot repeat an option of two values, so it is given `-p NAME VALUE` as `-p NAME -p VALUE`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_WORDS] = ["labkit", self.name, *args]
        words, spelled = iter(args), []
        for word in words:
            pair = islice(words, 2 if word in _PAIRS else 0)
            spelled += [part for value in pair for part in (word, value)] or [word]
        return super().parse_args(ctx, spelled)


def _by_name(option: str, words: list[str]) -> dict[str, str]:
    found = {}
    for name, value in zip_longest(words[::2], words[1::2]):
        if value is None or "=" in name:
            raise LabkitError(f"{option} takes a name and a value, as in `{_PAIRS[option]}`; got {name!r}")
        if option == "--sweep" and name in found:
            raise LabkitError(f"--sweep {name} is given twice: list all its values in one")
        found[name] = value
    return found


def _expand(path: Path) -> Path:
    return Path(os.path.expanduser(path))


@commands.command(cls=_ReportingCommand)
def run(
    context: typer.Context,
    notebooks: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NOTEBOOK",
            help="A bundled name, a prefix such as 02, or a path. Without any, every bundled notebook.",
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        typer.Option("-p", metavar="NAME VALUE", help="Set a parameter in every notebook that has it. May repeat."),
    ] = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option(
            "--sweep", metavar="NAME VALUES", help="One run for each of 1,16,64 or 0..47. Several make a product."
        ),
    ] = None,
    baseline: _Baseline = None,
    update_baseline: Annotated[
        bool, typer.Option("--update-baseline", help="If the runs pass, store them in FILE instead of comparing.")
    ] = False,
    timeout: Annotated[float | None, typer.Option(metavar="S", help="Seconds that each run may take.")] = None,
    jobs: Annotated[
        int, typer.Option(metavar="N", help="Runs at a time. Where there are GPUs, at most one on each.")
    ] = 1,
    strict: _Strict = False,
    out: _Out = Path("outputs/latest"),
) -> None:
    """Run notebooks, check their bounds and write one report. Under torchrun, the ranks share the runs.

    Exits 0 when the runs pass, 1 when they do not, and 2 on bad usage.
    """
    from ..runs.batch import Reporting, run_notebooks
    from ..runs.plan import plan_jobs
    from ..runs.privacy import shareable_command

    if timeout is not None and not timeout > 0:
        raise LabkitError(f"--timeout must be a positive number of seconds, got {timeout:g}")
    if jobs < 1:
        raise LabkitError(f"--jobs must be at least 1, got {jobs}")
    if update_baseline and baseline is None:
        raise LabkitError("--update-baseline needs --baseline FILE, the file to write")
    out, baseline = _expand(out), baseline and _expand(baseline)
    planned = plan_jobs(notebooks or [], _by_name("-p", pairs or []), _by_name("--sweep", sweeps or []), out)

    command = shareable_command(context.meta[_WORDS], [job.parameters for job in planned])
    reporting = Reporting(command, out, strict, compare_with=None if update_baseline else baseline)
    passed = run_notebooks(planned, reporting, jobs, timeout, update=baseline if update_baseline else None)
    raise typer.Exit(0 if passed else 1)


@commands.command(cls=_ReportingCommand)
def report(
    context: typer.Context,
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="NOTEBOOK_OR_DIR", help="Executed notebooks, results.json files, or folders of them."),
    ],
    out: _Out,
    baseline: _Baseline = None,
    strict: _Strict = False,
) -> None:
    """Write one report from runs that were made elsewhere, plain papermill's included. Nothing is run.

    Exits as `labkit run` does.
    """
    from ..runs.batch import Reporting, report_runs
    from ..runs.privacy import shareable_command

    command = shareable_command(context.meta[_WORDS], [])
    reporting = Reporting(command, _expand(out), strict, compare_with=baseline and _expand(baseline))
    raise typer.Exit(0 if report_runs([_expand(source) for source in sources], reporting) else 1)


@commands.command(context_settings={"ignore_unknown_options": True})
def lab(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="DIR",
            help="Receives the notebooks it lacks. Without it, ./labkit-notebooks.",
        ),
    ] = None,
) -> None:
    """Open JupyterLab on a writable copy of the notebooks. Edits are never overwritten.

    Relative paths in a notebook start from the current folder. Options after DIR, such as --port 9000,
    go to JupyterLab.
    """
    from ..runs.workbench import open_lab, prepare_folder

    options = list(arguments or [])
    names_folder = bool(options) and not options[0].startswith("-")
    folder = prepare_folder(_expand(Path(options.pop(0))) if names_folder else Path("labkit-notebooks"))
    print(f"Notebooks: {folder}\nRelative paths in them start from {Path.cwd()}", flush=True)
    open_lab(folder, options)
