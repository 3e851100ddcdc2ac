"""Where the notebooks and the recorded data that ship with labkit are."""

from pathlib import Path
from typing import Literal


def bundled(name: Literal["notebooks", "data"]) -> Path:
    """A wheel holds these folders inside the package; a checkout holds them beside it."""
    package = Path(__file__).resolve().parent
    inside = package / name
    return inside if inside.is_dir() else package.parent / name
