"""The command that races MoE kernels."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..bench.race.course import FORMATS, MODELS
from ..errors import LabkitError

commands = typer.Typer()

_LISTS = ("--models", "--formats", "--tokens", "--contenders")


class _CommandWithLists(TyperCommand):
    """Typer takes one value for each mention of an option, so `--tokens 1 16` becomes `--tokens 1 --tokens 16`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = ""
        for word in args:
            if word.startswith("--"):
                option = word.partition("=")[0]
            elif option in _LISTS and spread[-1] != option:
                spread.append(option)
            spread.append(word)
        return super().parse_args(ctx, spread)


def _names(help: str) -> Any:
    return typer.Option(metavar="NAME...", help=help, show_default=False)


@commands.command(cls=_CommandWithLists)
def bench(
    models: Annotated[list[str] | None, _names(f"Only these of {', '.join(MODELS)}.")] = None,
    formats: Annotated[list[str] | None, _names(f"Only these of {', '.join(FORMATS)}.")] = None,
    contenders: Annotated[
        list[str] | None, _names("Only these, such as labkit, hf-grouped, vllm-triton or marlin.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(metavar="N...", help="Batch sizes, in place of each model's own.")
    ] = None,
    skew: Annotated[float, typer.Option(metavar="S", help="How uneven the routing is: 0 is even, 1 is skewed.")] = 0.0,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results there too, as JSON.")] = None,
) -> None:
    """Time labkit on this GPU, beside the hardware's floor and whichever other MoE kernels are installed.

    Each output is checked before it is timed. Exits 1 if labkit's is wrong or fails, and 2 on bad usage or no GPU.
    """
    from ..bench.race import entry, tables
    from ..bench.race.results import OURS

    chosen = entry.read_entry(models or [], formats or [], tokens or [], skew, contenders or [])
    device = entry.require_gpu()
    path = out and _writable(out.expanduser())
    for race in entry.run(chosen, device):
        print(tables.progress(race.heats[-1]), file=sys.stderr, flush=True)
        if path:
            race.write(path)  # an interrupted run keeps what it has
    print(tables.report(race))
    raise typer.Exit(int(any(OURS in heat.failures for heat in race.heats)))


def _writable(path: Path) -> Path:
    """Found out before the measuring, and without emptying an earlier file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise LabkitError(f"cannot write {path}: {error.strerror}") from None
    return path
