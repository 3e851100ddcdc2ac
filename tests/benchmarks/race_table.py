"""The table of docs/performance.md and the README's plot, from the JSON of `labkit bench`. Needs no GPU."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from labkit import LabkitError, views
from labkit.bench.results import OURS, Race, summary


def with_peers(race, other):
    """labkit's times from one race, beside the peers' from another."""
    if (race.card, race.skew) != (other.card, other.skew):
        raise LabkitError(f"the peers ran on {other.card} with {other.routing}: expected {race.card}, {race.routing}")

    def joined(heat):
        theirs = other.heats_in(heat.format)[heat.model, heat.tokens].results
        return replace(heat, results={name: each for name, each in theirs.items() if name != OURS} | heat.results)

    return replace(race, heats=list(map(joined, race.heats)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--peers", type=Path, help="take the peers' times from this race of the same points")
    parser.add_argument("--plot", type=Path, help="the PNG to write")
    options = parser.parse_args()
    try:
        race = Race.read(options.results)
        if options.peers:
            race = with_peers(race, Race.read(options.peers))
        print(summary(race))
        if options.plot:
            with TemporaryDirectory() as folder:
                race.write(path := Path(folder, "race.json"))
                options.plot.write_bytes(views.speedups(path).png)
    except LabkitError as error:
        sys.exit(str(error))
