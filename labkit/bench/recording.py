"""Record the GPU curves that notebooks draw where there is no GPU: `python -m labkit.bench.recording --out FILE`."""

import sys
from dataclasses import asdict
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from ..errors import LabkitError
from ..formats.tensor import read_device
from ..studies.catalogue import sweeps_to_record
from ..studies.lab import name_of_device
from .archive import Recording
from .floor import ceilings


def main(
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    device: Annotated[str, typer.Option(help="Where to measure.")] = "cuda",
) -> None:
    """Check and time every sweep of notebooks 04 to 08. Exits 1 if an output was wrong."""
    target = read_device(device)
    recording = Recording(
        card=name_of_device(target),
        versions={name: _version(name) for name in ("labkit", "torch", "triton", "transformers")},
        date=date.today().isoformat(),
        command=f"python -m labkit.bench.recording --device {target.type} --out {out.name}",
        ceilings=asdict(ceilings(target)),
        sweeps={},
    )
    recording.write(out)  # an unwritable path shows now, not after the measuring
    began = perf_counter()
    wrong = False
    for name, sweep in sweeps_to_record(target):
        recording.sweeps[name] = sweep
        recording.write(out)  # an interrupted run keeps what it has
        print(f"{name} ({sweep.method}), done at {perf_counter() - began:.0f} s")
        for point in sweep.points:
            time = f"{point.timing.median_us:,.1f} µs" if point.timing else "WRONG OUTPUT"
            detail = f"floor {point.floor_us:,.1f} µs, {point.tolerance_used:.2f} of the error limit"
            print(f"  {point.series}, T = {point.tokens}: {time} ({detail})", flush=True)
            wrong |= point.timing is None
    raise typer.Exit(int(wrong))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    try:
        typer.run(main)
    except (LabkitError, OSError) as error:
        sys.exit(f"error: {error}")
