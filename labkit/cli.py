"""The command line: parse arguments, call, print. Commands import what they need, so `--help` is instant."""

import gc
import os
import sys
from contextlib import nullcontext
from importlib.metadata import version
from itertools import islice, zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from .bench.results import MODELS, claim_file, progress, report
from .errors import LabkitError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_LISTS = ("--models", "--formats", "--tokens", "--contenders", "--kernel")  # options of any number of values
_PAIRS = {"-p": "-p layer 0", "--sweep": "--sweep layer 0..47"}  # options of two values, each with an example
_WORDS = "labkit.words"
_SOURCE = "A folder, a .safetensors file, a hub id or sample:NAME."

_Layers = Annotated[
    str | None, typer.Option(metavar="0..3", help="Only these layers, both ends included. Or a list: 0,7.")
]
_Json = Annotated[bool, typer.Option("--json", help="Print all that was found, for a program to read.")]
_Inputs = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A text for the model to read, or a .safetensors file with x. By default a built-in text or, "
        "if the checkpoint cannot read, random tokens.",
    ),
]
_Tokens = Annotated[int, typer.Option(metavar="N", min=1, help="Use at most so many tokens.")]
_Device = Annotated[str, typer.Option("--device", metavar="NAME", help="cpu, cuda, ... By default the GPU, if any.")]
_Strict = Annotated[bool, typer.Option("--strict", help="Count any skip as a failure.")]
_Out = Annotated[
    Path, typer.Option(metavar="DIR", help="Where the report goes. An earlier one that did not pass is kept.")
]
_Baseline = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Fail if a metric is worse than in this baseline or results.json.")
]


def main() -> None:
    try:
        app(prog_name="labkit")
    except LabkitError as error:
        print(f"labkit: {error}", file=sys.stderr)
        sys.exit(2)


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


def _names(help: str) -> Any:
    return typer.Option(metavar="NAME...", help=help, show_default=False)


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


# Checkpoints


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)],
    original: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The unquantized model, to compare each matrix with.")
    ] = None,
    layers: _Layers = None,
    as_json: _Json = False,
) -> None:
    """Say what is in a checkpoint, and what is wrong with it.

    Exits 1 on a finding that would break a run, 2 if the source or a part of it was not checked, and otherwise 0.
    """
    from .diagnosis.checkup import checkup

    gc.freeze()  # or each full collection, which many small tensors set off, walks all of torch's objects
    result = checkup(source, original, layers)
    print(result.to_json() if as_json else result)
    raise typer.Exit(0 if result.ok else 1 if result.broken else 2)


@app.command()
def compare(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL", help=_SOURCE)],
    releases: Annotated[list[str], typer.Argument(metavar="RELEASE...", help="Quantized versions of it.")],
    inputs: _Inputs = None,
    layers: _Layers = None,
    most_tokens: _Tokens = 512,
    device: _Device = "auto",
    as_json: _Json = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write compare.html and compare.json there.")] = None,
) -> None:
    """Say which release of a model is closest to the original, layer by layer, and whether one is broken.

    Exits 1 if a release is far beyond what its format explains, and 2 on bad usage.
    """
    from .files import make_folder, write_whole
    from .releases import compare_releases

    if folder := out and _expand(out):
        make_folder(folder)
    options = {"inputs": inputs, "layers": layers, "most_tokens": most_tokens, "device": device, "progress": _tell}
    result = compare_releases(original, releases, **options)  # type: ignore[arg-type]
    print(result.to_json() if as_json else result)
    if folder:
        write_whole(folder / "compare.json", result.to_json() + "\n")
        write_whole(folder / "compare.html", result.to_html())
        _tell(f"Wrote {folder / 'compare.html'}")
    raise typer.Exit(0 if result else 1)


@app.command(cls=_CommandWithLists)
def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_SOURCE)],
    bits: Annotated[float, typer.Option(metavar="B", help="Mean bits per weight of the routed experts, with scales.")],
    formats: Annotated[
        list[str] | None, typer.Option(metavar="NAME...", help="By default int4, nvfp4, fp8-block and bf16.")
    ] = None,
    inputs: _Inputs = None,
    most_tokens: _Tokens = 512,
    device: _Device = "auto",
    recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a recipe for llm-compressor.")] = None,
    as_json: _Json = False,
) -> None:
    """Choose a format for each MoE layer, within a budget of bits.

    Exits 1 if the budget cannot be met, and 2 on bad usage.
    """
    from .files import make_folder, write_whole
    from .planning import plan_formats

    if path := recipe and _expand(recipe):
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


# Kernels and engines


@app.command()
def diagnose(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The checkpoint: a folder, a hub id or sample:NAME.")],
    dump: Annotated[
        str, typer.Argument(metavar="DUMP", help="What labkit.dump or SGLang's tensor dumper wrote, or one file of it.")
    ],
    layers: _Layers = None,
    activations: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="How the engine quantizes them. Else as the checkpoint asks, or none."),
    ] = None,
    device: _Device = "auto",
    as_json: _Json = False,
) -> None:
    """Judge each dumped MoE layer on its own input, and lead with the first bad one.

    Exits 1 if a layer is wrong, 2 if nothing could be judged, and otherwise 0.
    """
    from .diagnosis.dumps import diagnose_dump

    result = diagnose_dump(model, dump, layers=layers, activations=activations, device=device)
    print(result.to_json() if as_json else result)
    raise typer.Exit(0 if result else 1)


@app.command(cls=_CommandWithLists)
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
    from .bench import suite

    chosen = suite.read_suite(
        models or [], formats or [], tokens or [], contenders or [], kernel or [], skew, whole_layer
    )
    device = suite.require_gpu()
    path = out and _expand(out)
    with claim_file(path) if path else nullcontext():
        for benchmark in suite.run(chosen, device):
            _tell(benchmark.stopped or progress(benchmark.points[-1]))
            if path:
                benchmark.write(path)  # an interrupted run keeps what it has
    print(report(benchmark))
    raise typer.Exit(int(benchmark.failed))


# Notebooks


@app.command(cls=_ReportingCommand)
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
    from .runs.batch import Reporting, run_notebooks
    from .runs.plan import plan_jobs
    from .runs.privacy import shareable_command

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


@app.command("report", cls=_ReportingCommand)
def write_report(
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
    from .runs.batch import Reporting, report_runs
    from .runs.privacy import shareable_command

    command = shareable_command(context.meta[_WORDS], [])
    reporting = Reporting(command, _expand(out), strict, compare_with=baseline and _expand(baseline))
    raise typer.Exit(0 if report_runs([_expand(source) for source in sources], reporting) else 1)


@app.command(context_settings={"ignore_unknown_options": True})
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
    from .runs.workbench import open_lab, prepare_folder

    options = list(arguments or [])
    names_folder = bool(options) and not options[0].startswith("-")
    folder = prepare_folder(_expand(Path(options.pop(0))) if names_folder else Path("labkit-notebooks"))
    print(f"Notebooks: {folder}\nRelative paths in them start from {Path.cwd()}", flush=True)
    open_lab(folder, options)
