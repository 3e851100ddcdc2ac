"""The commands that work on notebooks."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..errors import LabkitError

commands = typer.Typer()

_JOINT = "\0"  # the one character that no argument can hold


class _CommandWithPairs(TyperCommand):
    """Typer cannot repeat an option of two values, so `-p NAME VALUE` is joined into one before it parses."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        rest = list(args)
        while rest:
            joined.append(rest.pop(0))
            if joined[-1] == "-p":
                joined.append(_JOINT.join(rest[:2]))
                del rest[:2]
        return super().parse_args(ctx, joined)


def _split_pair(pair: str) -> tuple[str, str]:
    name, joint, value = pair.partition(_JOINT)
    if not joint or "=" in name:
        raise LabkitError(f"-p takes a name and a value, as in `-p layer 0`; got {name!r}")
    return name, value


@commands.command(cls=_CommandWithPairs)
def run(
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
    timeout: Annotated[float | None, typer.Option(metavar="S", help="Seconds that each run may take.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Count any skip as a failure.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")] = Path("outputs/latest"),
) -> None:
    """Run notebooks, check their bounds and write one report.

    Exits 0 when the runs pass, 1 when they do not, and 2 on bad usage.
    """
    from ..runs.batch import run_batch
    from ..runs.plan import plan_jobs
    from ..runs.terminal import Terminal

    if timeout is not None and not timeout > 0:
        raise LabkitError(f"--timeout must be a positive number of seconds, got {timeout:g}")
    out = Path(os.path.expanduser(out))
    jobs = plan_jobs(notebooks or [], dict(map(_split_pair, pairs or [])), out)

    with Terminal(jobs) as terminal:
        results = run_batch(jobs, out, terminal, timeout=timeout, strict=strict)
    terminal.conclude(results, out / "report.html")
    raise typer.Exit(0 if results.passed else 1)


@commands.command(context_settings={"ignore_unknown_options": True})
def lab(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="DIR",
            help="Receives the notebooks it lacks. Without it, ./labkit-notebooks, or a checkout's own notebooks.",
        ),
    ] = None,
) -> None:
    """Open JupyterLab on a writable copy of the notebooks. Edits are never overwritten.

    Options after DIR, such as --port 9000, go to JupyterLab.
    """
    from ..runs.workbench import open_lab, prepare_folder

    options = list(arguments or [])
    names_folder = bool(options) and not options[0].startswith("-")
    folder = prepare_folder(Path(os.path.expanduser(options.pop(0))) if names_folder else None)
    print(f"Notebooks: {folder}", flush=True)
    open_lab(folder, options)
