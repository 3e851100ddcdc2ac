"""From a user's choices to a race that grows heat by heat."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import date

import torch

from ...errors import LabkitError
from ...formats.checks import choose
from ...kernels import why_not_triton
from ..archive import installed_versions
from ..floor import ceilings
from .contenders import CONTENDERS, PACKAGES
from .course import FORMATS, MODELS
from .results import Race
from .running import Track


@dataclass(frozen=True)
class Entry:
    models: list[str]
    formats: list[str]
    tokens: list[int]  # empty for each model's own
    skew: float
    contenders: list[str]  # those that are installed
    absent: dict[str, str]


def read_entry(
    models: Sequence[str], formats: Sequence[str], tokens: Sequence[int], skew: float, contenders: Sequence[str]
) -> Entry:
    """An empty list of names chooses all."""
    if any(count < 1 for count in tokens):
        raise LabkitError(f"--tokens has {min(tokens)}: expected positive counts")
    if not 0 <= skew < math.inf:
        raise LabkitError(f"--skew is {skew:g}: expected 0 for even routing, or a positive number")
    missing = {name: CONTENDERS[name].missing() for name in _chosen("contender", contenders, CONTENDERS)}
    entry = Entry(
        models=_chosen("model", models, MODELS),
        formats=_chosen("format", formats, FORMATS),
        tokens=sorted(set(tokens)),
        skew=skew,
        contenders=[name for name, packages in missing.items() if not packages],
        absent={name: "needs " + " and ".join(packages) for name, packages in missing.items() if packages},
    )
    if not any(format in CONTENDERS[name].formats for name in entry.contenders for format in entry.formats):
        lacks = "".join(f"; {name} {reason}" for name, reason in entry.absent.items())
        raise LabkitError(f"no chosen contender that is installed takes {' or '.join(entry.formats)}{lacks}")
    return entry


def _chosen(kind: str, names: Sequence[str], choices: Collection[str]) -> list[str]:
    return list(dict.fromkeys(choose(kind, name, choices) for name in names or choices))


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise LabkitError(
            f"bench needs an NVIDIA GPU, and torch {torch.__version__} finds none. "
            "`labkit run 04` times the layer on any device, and draws recorded GPU curves"
        )
    device = torch.device("cuda", torch.cuda.current_device())
    if obstacle := why_not_triton(device):
        raise LabkitError(f"bench cannot run here: {obstacle}")
    return device


def run(entry: Entry, device: torch.device) -> Iterator[Race]:
    """The race so far, after each heat."""
    track = Track({name: CONTENDERS[name] for name in entry.contenders}, device, ceilings(device), entry.skew)
    race = Race(
        card=torch.cuda.get_device_name(device),
        date=date.today().isoformat(),
        versions=installed_versions(*PACKAGES),
        skew=entry.skew,
        ceilings=asdict(track.ceilings),
        heats=[],
        absent=entry.absent,
    )
    for model in entry.models:
        try:
            for heat in track.heats(model, entry.formats, entry.tokens or MODELS[model].tokens):
                race.heats.append(heat)
                yield race
        except torch.OutOfMemoryError:
            raise LabkitError(f"{model} does not fit on this card: choose other --models or fewer --tokens") from None
