"""Every kind of layer passes when it is right, and fails without a misleading hint when it is not."""

import pytest
import torch

import labkit
from tests.benchmarks.false_alarms import KINDS, of_kind
from tests.diagnosis.bugs import noise
from tests.kernels.test_specs import STRUCTURES


@pytest.mark.parametrize("kind", KINDS)
def test_diagnose(kind):
    layer = of_kind(kind)
    x = noise(torch.empty(32, layer.hidden_size)).to(layer.device, torch.bfloat16)
    assert labkit.diagnose(layer, x, layer(x))
    if layer.gate is not None:
        found = labkit.diagnose(layer, x, layer.replace(gate=layer.up, up=layer.gate)(x))
        assert (found.fault, found.step) == ("gate-up-swapped", "gate-up")
    if kind in ("relu2", *STRUCTURES):
        found = labkit.diagnose(layer, x, layer.replace(down=layer.down.roll(1, 0))(x))
        is_linear = kind in ("relu2", "llama 4", "weighted inputs")
        assert (found.fault, found.step) == ("unknown", "down" if is_linear else None)


@pytest.mark.parametrize("kind", ["llama 4", "longcat", "nemotron", "gemma", "ergo"])
def test_check_kernel(kind):
    layer = of_kind(kind)
    check = labkit.check_kernel(lambda x, _w1, _w2, *routing: layer.routed(x, *routing), layer, replays=None)
    assert check, check


@pytest.mark.parametrize(
    ("kind", "changes", "step"),
    [("llama 4", {"weight_on_input": False}, "combine"), ("2-norm", {"renormalize_p": 1.0}, "routing")],
)
def test_a_field_of_any_family_is_a_suspect(kind, changes, step):
    layer = of_kind(kind)
    x = noise(torch.empty(32, layer.hidden_size)).to(layer.device, torch.bfloat16)
    found = labkit.diagnose(layer, x, layer.replace(**changes)(x))
    assert found.step == step and next(iter(changes)) in found.cause
