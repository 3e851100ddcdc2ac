"""Does a baseline tell a slowdown from noise? Notebook 04 once for a baseline, once 20% slower, five times unchanged.

    python tests/benchmarks/regression_alarms.py OUT [-p NAME VALUE ...]

It needs the GPU to itself, and exits 0 if only the slow run raises an alarm. OUT keeps each run's results.json, so

    labkit report OUT/unchanged-1.json --baseline OUT/first.json --out DIR

judges one again on any machine. To be short, the sweep has two formats at two batch sizes.
`-p extras false` also leaves out the eager calls, the routings and the profiler, and takes about half as long.
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from labkit.cli import app
from labkit.runs.plan import find_notebooks

SHORT = ["-p", "formats", "nvfp4", "-p", "tokens", "1,704"]
UNCHANGED = [f"unchanged-{number}" for number in range(1, 6)]

# Each run is a process of its own. All import at once, and then each has the GPU alone until it has exited.
TAKE_TURNS = """
import fcntl
from contextlib import suppress

import labkit.notebook
import labkit.views

with suppress(ImportError):
    import transformers.models.qwen3_moe.modeling_qwen3_moe
    import triton

_turn = open({lock!r}, "w")
fcntl.flock(_turn, fcntl.LOCK_EX)
"""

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


def start(name, folder, arguments):
    (source,) = find_notebooks(["04"])
    notebook = nbformat.read(source, 4)
    cells = [TAKE_TURNS.format(lock=str(folder / "lock")), *([SLOWDOWN] if name == "slow" else [])]
    notebook.cells[:0] = map(nbformat.v4.new_code_cell, cells)
    copy = folder / name / source.name
    copy.parent.mkdir()
    nbformat.write(notebook, copy)
    command = [sys.executable, "-m", "labkit", "run", copy, *SHORT, *arguments, "--out", folder / name / "out"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def judge(kept, baseline, folder):
    with redirect_stdout(io.StringIO()):
        app(["report", str(kept), "--baseline", str(baseline), "--out", str(folder)], standalone_mode=False)
    return read(folder / "results.json")


def read(path):
    (result,) = json.loads(path.read_text())["runs"]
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
    options, arguments = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    kept = {name: options.out / f"{name}.json" for name in ["first", "slow", *UNCHANGED]}

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        processes = {name: start(name, folder, arguments) for name in kept}
        for name, process in processes.items():
            if process.wait() == 2:  # bad usage, which it has explained
                return 2
            shutil.copyfile(folder / name / "out/results.json", kept[name])
        first = read(kept["first"])
        if first["status"] != "passed":
            print(f"The run for the baseline did not pass: {first['message']}")
            return 1
        results = {name: judge(kept[name], kept["first"], folder / "judged") for name in ["slow", *UNCHANGED]}

    for name, result in results.items():
        print(f"{name:<12} {result['status']:<10} {result['message'] or ''}")
    print_changes(first, results)
    alarmed = [name for name, result in results.items() if alarms(result)]
    print(f"\nOn {first['machine'].get('card', 'the CPU')}, these raised an alarm (!): {', '.join(alarmed) or 'none'}")
    passed = [name for name, result in results.items() if result["status"] == "passed"]
    return 0 if alarmed == ["slow"] and passed == UNCHANGED else 1


if __name__ == "__main__":
    sys.exit(main())
