"""`labkit bench`."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..bench.results import MODELS, Benchmark, progress, report
from ..errors import LabkitError

commands = typer.Typer()

_LISTS = ("--models", "--formats", "--tokens", "--contenders", "--kernel")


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
    models: Annotated[
        list[str] | None,
        _names(
            "Sizes as E,k,H,I; a model's folder or hub id, of which only the config is read; "
            f"the suites standard (the default) and served; or some of their models: {', '.join(MODELS)}."
        ),
    ] = None,
    formats: Annotated[
        list[str] | None,
        _names(
            "Formats of the weights, each perhaps with one for the activations: int4+fp8 is W4A8. "
            "By default bf16, fp8-block, int4, nvfp4 and a config's own; with --kernel, a config's own or bf16."
        ),
    ] = None,
    kernel: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Time function(x, w1, w2, topk_weights, topk_ids) too."),
    ] = None,
    whole_layer: Annotated[
        bool, typer.Option("--whole-layer", help="Include the router's GEMM and the shared expert. Without peers.")
    ] = False,
    contenders: Annotated[
        list[str] | None, _names("Only these, such as labkit, hf-grouped, vllm-triton or marlin.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(metavar="N...", help="Batch sizes, in place of each model's own.")
    ] = None,
    skew: Annotated[float, typer.Option(metavar="S", help="How uneven the routing is: 0 is even, 1 is skewed.")] = 0.0,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results there too, as JSON.")] = None,
) -> None:
    """Time labkit on this GPU, beside the roofline bound and whichever other MoE kernels are installed.

    Each output is checked before it is timed. Exits 1 if labkit or your kernel fails, and 2 on bad usage or no GPU.
    """
    from ..bench import suite

    chosen = suite.read_suite(
        models or [], formats or [], tokens or [], contenders or [], kernel or [], skew, whole_layer
    )
    device = suite.require_gpu()
    path = out and out.expanduser()
    with _claim(path) if path else nullcontext():
        for benchmark in suite.run(chosen, device):
            print(progress(benchmark.points[-1]), file=sys.stderr, flush=True)
            if path:
                benchmark.write(path)  # an interrupted run keeps what it has
    print(report(benchmark))
    raise typer.Exit(int(benchmark.failed))


@contextmanager
def _claim(path: Path) -> Iterator[None]:
    """Whatever stands against the file is found out before the measuring. An earlier failure is kept beside it."""
    from ..files import make_folder, writing_alone

    if path.is_dir():
        raise LabkitError(f"cannot write {path}: it is a folder")
    make_folder(path.parent)
    with writing_alone(path, path.with_name(f".{path.name}.lock")):
        try:
            earlier = Benchmark.read(path) if path.exists() and path.stat().st_size else None
        except LabkitError:
            raise LabkitError(f"{path} was not written by labkit bench: move it, or choose another --out") from None
        if earlier and earlier.failed:
            names = (path.with_stem(f"{path.stem}-failed-{number}") for number in count(1))
            kept = shutil.copy2(path, next(name for name in names if not lexists(name)))
            print(f"The earlier results have a failure, so they are kept in {kept}", file=sys.stderr)
        try:
            path.open("a").close()
        except OSError as error:
            raise LabkitError(f"cannot write {path}: {error.strerror}") from None
        yield
