"""Sweeps recorded on a GPU, as JSON files in `data/`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from .._bundled import bundled
from ..errors import LabkitError
from ..records import Sweep

FORMAT = 1


@dataclass(frozen=True)
class Recording:
    card: str
    versions: dict[str, str]
    date: str
    command: str
    ceilings: dict[str, float]
    sweeps: dict[str, Sweep]

    def write(self, path: Path) -> None:
        data = {"format": FORMAT, **asdict(self)}
        for name, sweep in self.sweeps.items():
            data["sweeps"][name] = {"method": sweep.method, **data["sweeps"][name]}
        path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Recording":
        try:
            data = json.loads(path.read_bytes())
            if (found := data.pop("format")) != FORMAT:
                raise ValueError(f"it has format {found!r}, and this labkit reads format {FORMAT}")
            return cls(**data | {"sweeps": {name: Sweep.from_json(each) for name, each in data["sweeps"].items()}})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise LabkitError(f"{path} is not a latency recording: {error}") from None


def bundled_recordings() -> list[Recording]:
    return [Recording.read(path) for path in sorted(bundled("data").glob("latency*.json"))]
