"""Files of an earlier release, cut to one point of each kind. Never regenerate them: users keep such files."""

import json
from pathlib import Path

import pytest

from labkit.bench.recording import Recording
from labkit.bench.results import Benchmark

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(("name", "kind"), [("race-2.json", Benchmark), ("latency-2.json", Recording)])
def test_a_stored_file_opens_whole(name, kind, tmp_path):
    kind.read(STORED / name).write(tmp_path / name)
    assert holds(*(json.loads((folder / name).read_bytes()) for folder in (tmp_path, STORED)))


def holds(new, old):
    """Keys may be added, and the format raised."""
    if isinstance(old, dict):
        return all(holds(new[key], each) for key, each in old.items() if (key, type(each)) != ("format", int))
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old
