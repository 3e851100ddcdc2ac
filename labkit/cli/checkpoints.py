"""The command that checks a checkpoint."""

import gc
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def inspect(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A folder, a .safetensors file, a hub id or sample:NAME.")
    ],
    original: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The unquantized model, to compare each matrix with.")
    ] = None,
    layers: Annotated[
        str | None, typer.Option(metavar="0..3", help="Only these layers, both ends included. Or a list: 0,7.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every finding, for a program to read.")] = False,
) -> None:
    """Say what is in a checkpoint, and what is wrong with it.

    Exits 1 on a finding that would break a run, 2 if the source or a part of it was not checked, and otherwise 0.
    """
    from ..diagnosis.checkup import checkup

    gc.freeze()  # or each full collection, which many small tensors set off, walks all of torch's objects
    result = checkup(source, original, layers)
    print(result.to_json() if as_json else result)
    raise typer.Exit(0 if result.ok else 1 if result.broken else 2)
