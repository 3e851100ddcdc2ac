"""Records the GPU curves that notebooks draw where there is no GPU: `python -m labkit.bench.recording --out FILE`.

They are the sweeps of notebooks 04 to 08 on their default models, and 04's breakdown.
"""

import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from datetime import date
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Annotated, NamedTuple

import torch
import typer

from ..bench.profiling import Breakdown
from ..bench.recording import Recording, installed_versions
from ..bench.roofline import ceilings
from ..checkpoints import load_moe
from ..errors import LabkitError
from ..formats import quantize
from ..formats.checks import choose
from ..formats.tensor import read_device
from ..layer import MoELayer
from ..records import Sweep
from .examples import values, with_act_order
from .lab import Lab, name_of_device, setup
from .latency import (
    roofline,
    routings,
    time_beside_transformers,
    time_by_kernel,
    time_fp8_quantizer,
    time_layers,
    time_matmul,
    time_routed_matmul,
    time_routings,
)

_QWEN = "sample:qwen3"
_DEEPSEEK = "sample:deepseek-v4-nvfp4"
_FORMATS = ("fp8-block", "int4", "nvfp4")
_DECODE_AND_PREFILL = (16, 704)
_FEW = (16, 704, 8192)
_MANY = (1, 16, 128, 704, 8192)


class Experiment(NamedTuple):
    model: str
    tokens: tuple[int, ...]
    measure: Callable[[Lab, MoELayer, Sequence[int]], Sweep | Breakdown]

    def run(self, device: torch.device) -> Sweep | Breakdown:
        return self.measure(*load(self.model, device), self.tokens)


@cache
def load(model: str, device: torch.device) -> tuple[Lab, MoELayer]:
    layer = load_moe(model, device=device, activations="auto")  # each experiment names the rounding that it times
    return setup(model, layer), layer


@cache
def _quantized(layer: MoELayer, format: str) -> MoELayer:
    return layer.quantize(format)


def _beside_bf16(layer: MoELayer, *formats: str) -> dict[str, MoELayer]:
    return {"bf16": layer} | {format: _quantized(layer, format) for format in formats}


@cache  # the breakdown rests on it too
def _formats(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_layers(lab, _beside_bf16(layer, *_FORMATS), tokens)


def _transformers(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_beside_transformers(lab, _beside_bf16(layer, "nvfp4"), tokens)


def _fp8_quantizer(lab: Lab, _layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_fp8_quantizer(lab, {"per token": -1, "groups of 128": 128}, tokens)


def _fp8_matmul(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    dense = values(layer.up[:8]).flatten(0, 1).to(lab.x.dtype)
    return time_matmul(lab, {"bf16": dense, "fp8-block": quantize(dense, "fp8-block")}, tokens)


def _fp8_layer(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_layers(lab, _beside_bf16(layer, "fp8-block"), tokens)


def _integer_layer(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    layers = {
        "bf16": layer,
        "int8, groups of 128": layer.quantize("int8"),
        "int4, groups of 128": _quantized(layer, "int4"),
        "int4, groups of 32": layer.quantize("int4", group_size=32),
        "int4, groups of 128, act-order": with_act_order(layer, "int4", group_size=128),
    }
    return time_layers(lab, layers, tokens)


def _integer_gemm(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_routed_matmul(lab, {"bf16": layer.up, "int4, groups of 128": _quantized(layer, "int4").up}, tokens)


def _shared_expert(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    shared = layer.shared_expert
    assert shared is not None
    layers = {"W4A16": shared, "W4A4": shared.with_activations("nvfp4", calibrate=lab.x)}
    return time_layers(lab, layers, tokens, title="Latency of the shared expert")


def _routed_experts(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    routed = layer.replace(shared_expert=None)
    layers = {"W4A16": routed, "W4A4": routed.with_activations("nvfp4", calibrate=lab.x, routing=lab.routing)}
    return time_layers(lab, layers, tokens, title="Latency of one layer's routed experts")


def _breakdown(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Breakdown:
    layers = _beside_bf16(layer, *_FORMATS)
    curves = _formats(lab, layer, tokens)
    by_routing = time_routings(lab, layer, routings(lab, layer), _DECODE_AND_PREFILL)
    profiles = time_by_kernel(lab, layers, curves)
    if not profiles:
        raise LabkitError("there is no breakdown without a profile of the Triton kernels")
    return Breakdown(profiles[0], roofline(lab, layers, curves), by_routing)


EXPERIMENTS = {
    "formats": Experiment(_QWEN, _MANY, _formats),
    "transformers": Experiment(_QWEN, _DECODE_AND_PREFILL, _transformers),
    "fp8 quantizer": Experiment(_QWEN, _FEW, _fp8_quantizer),
    "fp8 matmul": Experiment(_QWEN, _FEW, _fp8_matmul),
    "fp8 layer": Experiment(_QWEN, _FEW, _fp8_layer),
    "integer layer": Experiment(_QWEN, _FEW, _integer_layer),
    "integer GEMM": Experiment(_QWEN, _DECODE_AND_PREFILL, _integer_gemm),
    "shared expert": Experiment(_DEEPSEEK, (4, 704, 8192), _shared_expert),
    "routed experts": Experiment(_DEEPSEEK, (5, 704, 8192), _routed_experts),
    "breakdown": Experiment(_QWEN, _MANY, _breakdown),  # last, since the profiler can slow what follows it
}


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
        detail = f"roofline bound {point.floor_us:,.1f} µs, {point.tolerance_used:.2f} of the error limit"
        print(f"  {point.series}, T = {point.tokens}: {time} ({detail})", flush=True)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (LabkitError, OSError) as error:
        sys.exit(f"error: {error}")
