"""Checkpoints written by other packages, through the kernels."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import labkit
from tests.kernels.support import DEVICE

FOLDERS = sorted(path.parent for path in (Path(__file__).parents[1] / "golden").glob("*/case.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_kernels_give_transformers_output(folder):
    case = json.loads((folder / "case.json").read_text())
    expected = load_file(folder / "expected.safetensors", device=str(DEVICE))
    layer = labkit.load_moe(folder, case["layer"], device=DEVICE, activations="none")
    if DEVICE.type == "cpu":  # the interpreter is slow, and tests/golden takes every token through the fallback
        expected = {name: expected[name][:2] for name in ("x", "y", "input_ids", "topk_ids") if name in expected}
    x, input_ids = expected["x"], expected.get("input_ids")

    _, ids = layer.route(x, input_ids, backend="triton")
    assert torch.equal(ids.sort().values, expected["topk_ids"].long())
    got = layer(x, input_ids, backend="triton")
    labkit.compare(got, expected["y"]).check(integer_weights=layer.gate.format.startswith("int"))

    as_served = layer.with_activations("checkpoint")
    rounding = as_served.activations.removesuffix("-ue8m0")
    if rounding != "none":
        got = as_served(x, input_ids, backend="triton")
        labkit.compare(got, as_served.reference(x, input_ids)).check(activations=rounding)
