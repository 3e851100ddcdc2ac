"""The check-up on families whose blocks are unlike Qwen's, as transformers saves them."""

import math
import re

import pytest
import torch

import labkit
from labkit.checkpoints import describe_layer
from tests.checkpoints.handmade import edit_tensors

from .planting import errors

zoo = pytest.importorskip("tests.checkpoints.zoo")

FAMILIES = {
    "nemotron_h": {"moe_latent_size": 32},  # no gate, and latent projections
    "gemma4": {},  # norms, and no block around the experts
    "dbrx": {},  # all experts' rows in one matrix
    "granitemoeshared": {},  # a fused shared expert beside the block
    "longcat_flash": {},  # more router rows than experts
}


def saved(family, folder):
    model, tensors = zoo.make_model(family, zoo.choose_settings(family, 0) | FAMILIES[family])
    model.save_pretrained(folder, state_dict=tensors)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_healthy_until_a_nan_is_in_each_kind_of_its_tensors(family, tmp_path):
    report = labkit.checkup(saved(family, tmp_path))
    assert report.ok and not report.findings, report
    one_of_each = {re.sub(r"experts\.\d+", "", each.key): each for each in describe_layer(tmp_path).tensors}

    def plant(tensors):
        for each in one_of_each.values():
            tensors[each.key].view(-1)[-1] = math.nan

    edit_tensors(tmp_path, plant)
    found = {finding.tensor: finding for finding in errors(tmp_path)}
    assert found.keys() == {each.key for each in one_of_each.values()}
    for each in one_of_each.values():
        last = tuple(size - 1 for size in each.shape)
        assert found[each.key].kind == "bad-routing" or found[each.key].position == last


def test_a_lost_norm_is_named(tmp_path):
    key = next(each.key for each in describe_layer(saved("gemma4", tmp_path)).tensors if "layernorm_2" in each.key)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(key))
    assert [(finding.kind, finding.tensor) for finding in errors(tmp_path)] == [("missing-tensor", key)]


def test_experts_without_a_gate_keep_their_input_scales(tmp_path):
    layer = labkit.load_moe(saved("nemotron_h", tmp_path / "original")).quantize("fp8-tensor")
    layer = layer.with_activations("fp8", calibrate=torch.randn(8, layer.hidden_size))
    labkit.save_moe(layer, tmp_path / "saved")
    assert labkit.load_moe(tmp_path / "saved").input_scales == layer.input_scales
    assert not errors(tmp_path / "saved", original=tmp_path / "original")
