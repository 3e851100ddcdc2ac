"""Does a baseline tell a slowdown from noise? Notebook 04 once for a baseline, once 20% slower, five times unchanged.

    python tests/benchmarks/regression_alarms.py OUT [arguments of labkit run]

It needs the GPU to itself, and exits 0 if only the slow run raises an alarm. OUT keeps each run's results.json, so

    labkit report OUT/unchanged-1.json --baseline OUT/first.json --out DIR

judges one again on any machine. To be short it times two formats at two batch sizes, in CUDA graphs only.
`-p extras true` adds the eager calls and the routings.
"""

import argparse
import io
import json
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from labkit.cli import app
from labkit.runs.sources import find_notebooks

SHORT = ["-p", "formats", "nvfp4", "-p", "tokens", "1,704", "-p", "extras", "false"]
UNCHANGED_RUNS = 5

# Every call of a layer is followed by a kernel that spins for a fifth of the call's own time. No result is edited.
SLOWDOWN = """
import time as clock
from functools import partial

import torch

import labkit

_call, _cycles = labkit.MoELayer.__call__, {}


def _spin(cycles, device):
    if device.type == "cuda":
        torch.cuda._sleep(cycles)
    else:
        clock.sleep(cycles / 1e9)


def _time(call, cycles, device):
    return labkit.time(lambda: (call(), _spin(cycles, device)), device=device).median_us


def _slow_call(layer, x, *arguments, **keywords):
    call, key = partial(_call, layer, x, *arguments, **keywords), (layer, x.shape)
    if key not in _cycles:
        alone = labkit.time(call).median_us
        # Launching the extra kernel costs something too, so two lengths are tried and the line between them is read.
        long = int(alone * 1e3)
        least, most = _time(call, 1, x.device), _time(call, long, x.device)
        _cycles[key] = max(1, int(long * (1.2 * alone - least) / (most - least)))
    output = call()
    _spin(_cycles[key], x.device)
    return output


labkit.MoELayer.__call__ = _slow_call
"""


def plant_slowdown(source, folder):
    notebook = nbformat.read(source, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SLOWDOWN))
    nbformat.write(notebook, folder / source.name)
    return folder / source.name


def run(source, arguments, folder, kept):
    with redirect_stdout(io.StringIO()):
        app(["run", str(source), *arguments, "--out", str(folder)], standalone_mode=False)
    shutil.copyfile(folder / "results.json", kept)
    (result,) = json.loads(kept.read_text())["runs"]
    print(f"{kept.stem:<12} {result['status']:<10} {result['seconds']:5.1f} s  {result['message'] or ''}", flush=True)
    return result


def alarms(result):
    """The times that were judged worse."""
    findings = result.get("baseline", {}).get("metrics", {})
    return [name for name in times(result) if findings.get(name, {}).get("verdict") == "worse"]


def times(result):
    return {name: metric for name, metric in result["metrics"].items() if metric["unit"] == "µs"}


def print_changes(first, results):
    print(f"\n{'':<48}{'µs':>9}{'spread':>8}" + "".join(f"{name:>13}" for name in results))
    for name, old in times(first).items():
        row = f"{name[:47]:<48}{old['value']:9.1f}{old.get('spread', 0) / old['value']:8.1%}"
        for result in results.values():
            value = result["metrics"].get(name, {}).get("value", float("nan"))
            row += f"{value / old['value'] - 1:+12.1%}{'!' if name in alarms(result) else ' '}"
        print(row)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("out", type=Path)
    options, extra = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    (source,) = find_notebooks(["04"])

    with TemporaryDirectory() as name:
        folder = Path(name)
        arguments = [*SHORT, *extra, "--baseline", str(folder / "baseline.json")]
        first = run(source, [*arguments, "--update-baseline"], folder / "first", options.out / "first.json")
        if first["status"] != "passed":
            return 1
        sources = {"slow": plant_slowdown(source, folder)}
        sources |= {f"unchanged-{number + 1}": source for number in range(UNCHANGED_RUNS)}
        results = {
            name: run(path, arguments, folder / name, options.out / f"{name}.json") for name, path in sources.items()
        }

    print_changes(first, results)
    alarmed = [name for name, result in results.items() if alarms(result)]
    print(f"\nOn {first['machine'].get('card', 'the CPU')}, these raised an alarm (!): {', '.join(alarmed) or 'none'}")
    passed = [name for name, result in results.items() if result["status"] == "passed"]
    return 0 if alarmed == ["slow"] and len(passed) == UNCHANGED_RUNS else 1


if __name__ == "__main__":
    sys.exit(main())
