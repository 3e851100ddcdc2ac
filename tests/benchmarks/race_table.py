"""The table of docs/performance.md and the README's plot, from the JSON of `labkit bench`. Needs no GPU."""

import argparse
import sys
from pathlib import Path

from labkit import LabkitError, views
from labkit.bench.results import Benchmark, summary

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="the PNG to write")
    options = parser.parse_args()
    try:
        print(summary(Benchmark.read(options.results)))
        if options.plot:
            options.plot.write_bytes(views.speedups(options.results).png)
    except LabkitError as error:
        sys.exit(str(error))
