"""The commands for choosing: among releases of a model, and among formats for its layers."""

import sys
from base64 import b64encode
from html import escape
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import LabkitError
from .bench import _CommandWithLists

commands = typer.Typer()

_SOURCE = "A folder, a .safetensors file, a hub id or sample:NAME."
Inputs = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A text for the model to read, or a .safetensors file with x. By default a built-in text or, "
        "if the checkpoint cannot read, random tokens.",
    ),
]
Tokens = Annotated[int, typer.Option(metavar="N", min=1, help="Use at most so many tokens.")]
Device = Annotated[str, typer.Option("--device", metavar="NAME", help="cpu, cuda, ... By default the GPU, if any.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print every figure, for a program to read.")]


@commands.command()
def compare(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL", help=_SOURCE)],
    releases: Annotated[list[str], typer.Argument(metavar="RELEASE...", help="Quantized versions of it.")],
    inputs: Inputs = None,
    layers: Annotated[
        str | None, typer.Option(metavar="0..3", help="Only these layers, both ends included. Or a list: 0,7.")
    ] = None,
    most_tokens: Tokens = 512,
    device: Device = "auto",
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write compare.html and compare.json there.")] = None,
) -> None:
    """Say which release of a model is closest to the original, layer by layer, and whether one is broken.

    Exits 1 if a release is far beyond what its format explains, and 2 on bad usage.
    """
    from ..files import make_folder, write_whole
    from ..releases import compare_releases

    if folder := out and out.expanduser():
        make_folder(folder)
    options = {"inputs": inputs, "layers": layers, "most_tokens": most_tokens, "device": device, "progress": _tell}
    result = compare_releases(original, releases, **options)  # type: ignore[arg-type]
    print(result.to_json() if as_json else result)
    if folder:
        write_whole(folder / "compare.json", result.to_json() + "\n")
        write_whole(folder / "compare.html", _page(result))
        _tell(f"Wrote {folder / 'compare.html'}")
    raise typer.Exit(0 if result else 1)


@commands.command(cls=_CommandWithLists)
def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_SOURCE)],
    bits: Annotated[float, typer.Option(metavar="B", help="Mean bits per weight of the routed experts, with scales.")],
    formats: Annotated[
        list[str] | None, typer.Option(metavar="NAME...", help="By default int4, nvfp4, fp8-block and bf16.")
    ] = None,
    inputs: Inputs = None,
    most_tokens: Tokens = 512,
    device: Device = "auto",
    recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a recipe for llm-compressor.")] = None,
    as_json: AsJson = False,
) -> None:
    """Choose a format for each MoE layer, within a budget of bits.

    Exits 1 if the budget cannot be met, and 2 on bad usage.
    """
    from ..files import make_folder, write_whole
    from ..planning import plan_formats

    if path := recipe and recipe.expanduser():
        if path.is_dir():
            raise LabkitError(f"cannot write {path}: it is a folder")
        make_folder(path.parent)
    options = {"formats": formats or None, "inputs": inputs, "most_tokens": most_tokens, "device": device}
    result = plan_formats(model, bits, **options, progress=_tell)  # type: ignore[arg-type]
    print(result.to_json() if as_json else result)
    if path and result:
        write_whole(path, result.recipe())
        _tell(f"Wrote {path}")
    raise typer.Exit(0 if result else 1)


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _page(result: Any) -> str:
    from ..views import lines

    errors = {each.label: [layer.median_row or float("nan") for layer in each.layers] for each in result.releases}
    title = "Error of each MoE block's output"
    plot = lines(errors, x=result.layers, title=title, xlabel="layer", ylabel="median token", percent=True, basis="")
    heading = escape(f"Releases of {result.original}")
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{heading}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 44rem; margin: 1.5rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.4rem }} h1, td {{ overflow-wrap: anywhere }} table {{ border-collapse: collapse; margin: 1rem 0 }}
th, td {{ padding: 0.2rem 0.9rem 0.2rem 0; border-bottom: 1px solid #ddd }} img {{ width: 100%; max-width: 560px }}
</style>
<h1>{heading}</h1>
{result._repr_html_()}
<img alt="{title}" src="data:image/png;base64,{b64encode(plot.png).decode()}">
{result.table_by_layer._repr_html_()}
</html>
"""
