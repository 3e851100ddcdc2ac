"""The table of docs/performance.md and the README's plot, from the JSON of `labkit bench`. Needs no GPU."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from labkit import LabkitError, views
from labkit.bench.results import OURS, Benchmark, summary


def with_peers(benchmark, other):
    """labkit's times from one benchmark, beside the peers' from another."""
    if (benchmark.card, benchmark.skew) != (other.card, other.skew):
        raise LabkitError(
            f"the peers ran on {other.card} with {other.routing}: expected {benchmark.card}, {benchmark.routing}"
        )

    def joined(point):
        theirs = other.points_in(point.format)[point.model, point.tokens].results
        return replace(point, results={name: each for name, each in theirs.items() if name != OURS} | point.results)

    return benchmark.model_copy(update={"points": list(map(joined, benchmark.points))})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--peers", type=Path, help="take the peers' times from this benchmark of the same points")
    parser.add_argument("--plot", type=Path, help="the PNG to write")
    options = parser.parse_args()
    try:
        benchmark = Benchmark.read(options.results)
        if options.peers:
            benchmark = with_peers(benchmark, Benchmark.read(options.peers))
        print(summary(benchmark))
        if options.plot:
            with TemporaryDirectory() as folder:
                benchmark.write(path := Path(folder, "benchmark.json"))
                options.plot.write_bytes(views.speedups(path).png)
    except LabkitError as error:
        sys.exit(str(error))
