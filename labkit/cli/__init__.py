"""The command line: parse arguments, call, print. Commands import what they need, so `--help` is instant."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..errors import LabkitError
from . import bench, checkpoints, diagnose, notebooks, releases

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(notebooks.commands)
app.add_typer(checkpoints.commands)
app.add_typer(diagnose.commands)
app.add_typer(releases.commands)
app.add_typer(bench.commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"labkit {version('labkit')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Is this quantized Mixture-of-Experts layer right, and how fast is it?"""


def main() -> None:
    try:
        app(prog_name="labkit")
    except LabkitError as error:
        print(f"labkit: {error}", file=sys.stderr)
        sys.exit(2)
