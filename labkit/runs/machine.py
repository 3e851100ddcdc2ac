"""The hardware and software that a run has, found without torch."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

PACKAGES = ("labkit", "torch", "triton", "transformers")


class _Card(NamedTuple):
    number: str
    uuid: str
    name: str
    driver: str


def visible_gpus() -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES would name it."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [card.number for card in _cards()]
    named = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return list(dict.fromkeys(name for name in named if name not in ("", "-1")))


def count_cards() -> int:
    """Visible or not."""
    return len(_cards())


def describe_machine() -> dict[str, str]:
    facts = {**_describe_gpus(), "cpu": _cpu(), "platform": platform.platform(), "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return facts


def _describe_gpus() -> dict[str, str]:
    visible = tuple(visible_gpus())
    if not visible or not _cards():
        return {}
    # A slice of a card has a name of its own, which is in no card's row.
    cards = [card for card in _cards() if card.number in visible or card.uuid.startswith(visible)] or _cards()
    return {"card": " and ".join(sorted({card.name for card in cards})), "driver": cards[0].driver}


@cache
def _cards() -> list[_Card]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version", "--format=csv,noheader"]
    try:
        rows = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [_Card(*fields) for row in rows if len(fields := row.split(", ")) == len(_Card._fields)]


def _cpu() -> str:
    with suppress(OSError):  # `platform` knows only the architecture on Linux
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
