"""The format of a latency recording: sweeps that were measured on a GPU, as the JSON files in `data/` hold them."""

import json
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from ..errors import LabkitError
from ..files import bundled, read_model, write_whole
from ..records import Breakdown, Sweep


@dataclass(frozen=True)
class Recording:
    format: Literal[2] = field(default=2, kw_only=True)
    card: str
    versions: dict[str, str]
    date: str
    command: str
    ceilings: dict[str, float]
    sweeps: dict[str, Sweep]
    breakdown: Breakdown | None = None

    def continued_by(self, later: "Recording") -> "Recording":
        """This one's contents, under dates and commands that cover both."""
        if (setting := self._setting) != later._setting:
            raise LabkitError(f"that recording is from {setting}, and this is {later._setting}: write another file")
        dates = dict.fromkeys([self.date.partition(" to ")[0], later.date])
        return replace(self, date=" to ".join(dates), command=f"{self.command}; {later.command}")

    @property
    def _setting(self) -> str:
        return f"{self.card} with torch {self.versions.get('torch')} and Triton {self.versions.get('triton')}"

    def write(self, path: Path) -> None:
        """Replaces nothing but a recording."""
        if path.exists() and path.stat().st_size:
            try:
                self.read(path)
            except LabkitError as error:
                raise LabkitError(f"{error}. It is left as it is: write another file") from None
        data = asdict(self)
        for name, sweep in self.sweeps.items():
            data["sweeps"][name] = {"method": sweep.method, **data["sweeps"][name]}
        write_whole(path, json.dumps(data, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Recording":
        return read_model(path, cls, "latency recording")


def bundled_recordings() -> list[Recording]:
    return [Recording.read(path) for path in sorted(bundled("data").glob("latency*.json"))]


def installed_versions(*peers: str) -> dict[str, str]:
    """Of what a measurement rests on."""
    return {package: _version(package) for package in ("labkit", "torch", "triton", *peers)}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":  # the recorder lives beside the notebooks whose sweeps it runs
    import_module("labkit.notebook.latency").recorder_command()
