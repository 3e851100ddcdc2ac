"""The golden checkpoints, for any test that wants a real file with a known answer."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

import labkit

GOLDEN = Path(__file__).parent


@dataclass(frozen=True)
class Case:
    name: str

    def __str__(self):
        return self.name

    @property
    def folder(self):
        return GOLDEN / self.name

    @property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    def load(self, **options):
        """Without rounding of activations unless asked for, as the expected output has none."""
        return labkit.load_moe(self.folder, self.facts["layer"], **{"activations": "none", **options})

    def expected(self, device="cpu"):
        """By name; `input_ids` is None unless the layer needs them."""
        return {"input_ids": None, **load_file(self.folder / "expected.safetensors", device=str(device))}


ALL_CASES = [Case(path.parent.name) for path in sorted(GOLDEN.glob("*/case.json"))]
CASES = [case for case in ALL_CASES if not case.facts.get("format_only")]  # enough for all but tests of reading


def relative_error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())
