"""Record the GPU curves that notebooks draw where there is no GPU: `python -m labkit.bench.recording --out FILE`."""

import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from datetime import date
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Annotated

import torch
import typer

from ..errors import LabkitError
from ..formats.checks import choose
from ..formats.tensor import read_device
from ..records import Sweep
from ..studies.catalogue import EXPERIMENTS, load
from ..studies.lab import name_of_device
from .archive import Recording, installed_versions
from .floor import ceilings


def main(
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    device: Annotated[str, typer.Option(help="Where to measure.")] = "cuda",
    only: Annotated[
        list[str] | None,
        typer.Option(help=f"Record this, and keep the rest of the file. May repeat. One of: {', '.join(EXPERIMENTS)}."),
    ] = None,
    compile_jobs: Annotated[int, typer.Option(min=0, help="Compile the kernels first, in that many processes.")] = 0,
) -> None:
    """Check and time every sweep of notebooks 04 to 08. Exits 1 if an output was wrong."""
    target = read_device(device)
    names = _chosen(only or [], target)
    recording = Recording(
        card=name_of_device(target),
        versions=installed_versions("transformers"),
        date=date.today().isoformat(),
        command=shlex.join(
            ["python", "-m", "labkit.bench.recording", "--device", target.type, "--out", out.name]
            + [word for name in only or [] for word in ("--only", name)]
        ),
        ceilings=asdict(ceilings(target)),
        sweeps={},
    )
    if only and out.exists():
        recording = Recording.read(out).continued_by(recording)
    recording.write(out)  # an unwritable path shows now, not after the measuring
    began = perf_counter()
    if compile_jobs:
        _compile(names, target, compile_jobs)
        print(f"compiled, done at {perf_counter() - began:.0f} s")
    wrong = False
    for name in names:
        found = EXPERIMENTS[name].run(target)
        if isinstance(found, Sweep):
            recording.sweeps[name] = sweep = found
        else:
            recording, sweep = replace(recording, breakdown=found), found.routing
        recording.write(out)  # an interrupted run keeps what it has
        print(f"{name} ({sweep.method}), done at {perf_counter() - began:.0f} s")
        _print_points(sweep)
        wrong |= any(point.timing is None for point in sweep.points)
    raise typer.Exit(int(wrong))


def _chosen(only: Sequence[str], device: torch.device) -> list[str]:
    """In the catalogue's order. A breakdown needs a GPU."""
    asked = {choose("sweep", name, [each.lower() for each in EXPERIMENTS]) for name in only}
    if not asked:
        return [name for name in EXPERIMENTS if name != "breakdown" or device.type == "cuda"]
    if "breakdown" in asked and device.type != "cuda":
        raise LabkitError(f"the breakdown profiles a GPU's kernels, and the device is {device}")
    return [name for name in EXPERIMENTS if name.lower() in asked]


def _compile(names: Sequence[str], device: torch.device, jobs: int) -> None:
    """Fill Triton's cache by running each point once. Times are thrown away, and a failure will come again."""
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for name in dict.fromkeys("formats" if name == "breakdown" else name for name in names):
            load(EXPERIMENTS[name].model, device)  # or each process would generate the sample
            for count in EXPERIMENTS[name].tokens:
                pool.submit(_run_point, name, count, device)


def _run_point(name: str, tokens: int, device: torch.device) -> None:
    EXPERIMENTS[name]._replace(tokens=(tokens,)).run(device)


def _print_points(sweep: Sweep) -> None:
    for point in sweep.points:
        time = f"{point.timing.median_us:,.1f} µs" if point.timing else "WRONG OUTPUT"
        detail = f"floor {point.floor_us:,.1f} µs, {point.tolerance_used:.2f} of the error limit"
        print(f"  {point.series}, T = {point.tokens}: {time} ({detail})", flush=True)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (LabkitError, OSError) as error:
        sys.exit(f"error: {error}")
