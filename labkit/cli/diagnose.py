"""The command that finds the first bad layer in an engine's dump."""

from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def diagnose(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The checkpoint: a folder, a hub id or sample:NAME.")],
    dump: Annotated[
        str, typer.Argument(metavar="DUMP", help="What labkit.dump or SGLang's tensor dumper wrote, or one file of it.")
    ],
    layers: Annotated[
        str | None, typer.Option(metavar="0..3", help="Only these layers, both ends included. Or a list: 0,7.")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="How the engine quantizes them. Else as the checkpoint asks, or none."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where the reference runs. auto is the GPU if there is one.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print every verdict, for a program to read.")] = False,
) -> None:
    """Judge each dumped MoE layer on its own input, and lead with the first bad one.

    Exits 1 if a layer is wrong, 2 if nothing could be judged, and otherwise 0.
    """
    from ..diagnosis.dumps import diagnose_dump

    result = diagnose_dump(model, dump, layers=layers, activations=activations, device=device)
    print(result.to_json() if as_json else result)
    raise typer.Exit(0 if result else 1)
