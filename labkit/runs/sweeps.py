"""The values of `--sweep`, and the names of the runs that they make."""

import re
from pathlib import PurePath
from typing import Any

from ..errors import LabkitError

MOST_RUNS = 10_000  # more is a slip of the finger, and planning it would look like a hang
FORMS = "a list such as 1,16,64 or a range such as 0..47"
_LONGEST_LABEL = 32


def read_values(name: str, text: str) -> list[str]:
    """From `1,16,64`, `0..47` or both mixed, or a value on each line. A comma in brackets belongs to its value."""
    items = [item.strip() for item in re.split(r"[,\n](?![^\[({]*[\])}])", text)]
    values = [value for item in items if item for value in _expand(name, item)]
    if not values:
        raise LabkitError(f"--sweep {name} has no values: expected {FORMS}")
    return values


def _expand(name: str, item: str) -> list[str]:
    ends = re.fullmatch(r"(-?\d+) *\.\. *(-?\d+)", item)
    if ends is None:
        return [item]
    first, last = map(int, ends.groups())
    if not 0 <= last - first < MOST_RUNS:
        raise LabkitError(f"--sweep {name} {item}: a range goes upwards, and holds at most {MOST_RUNS:,} values")
    return [str(value) for value in range(first, last + 1)]


def name_run(notebook: str, point: dict[str, Any]) -> str:
    """As in 03_error_histograms-layer-5: a file name on every system."""
    labels = {name: re.sub(r"[^A-Za-z0-9.-]+", "_", PurePath(str(value)).name) for name, value in point.items()}
    return "-".join([notebook, *(f"{name}-{label.strip('_')[:_LONGEST_LABEL]}" for name, label in labels.items())])
