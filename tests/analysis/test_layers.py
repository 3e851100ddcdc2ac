import math

import pytest
import torch

import labkit
from labkit import LabkitError, notebook
from labkit.analysis import bits_per_weight
from labkit.spec import CHOICES

H = 16


def identity_layer(down_gain=1.0):
    """One expert that gives down_gain * silu(x) * x."""
    eye = torch.eye(H)[None]
    return labkit.MoELayer(eye, eye, down_gain * eye, None, 1, renormalize=False)


@pytest.mark.parametrize(
    ("format", "backend", "whole"),
    [("nvfp4", "triton", 6e-3), ("int4", "triton", 8e-3), ("int4", "torch", 2e-2), ("fp8-block", "torch", 2e-2)],
)
def test_a_layer_is_held_to_the_limits_of_its_numerics(format, backend, whole):
    if backend == "triton":
        pytest.importorskip("triton")
    assert notebook.limits_of(identity_layer().quantize(format), torch.bfloat16, backend).whole == pytest.approx(whole)


@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 4.25), ("int8", 8.125)])
def test_bits_per_weight_are_the_formats_own_even_when_packed_for_a_gpu(format, bits):
    stored = labkit.quantize(torch.ones(3, 64, 128, dtype=torch.bfloat16), format)
    packed = labkit.QuantizedTensor(format, stored._encoding.packed(), True)
    assert packed.nbytes > stored.nbytes
    assert bits_per_weight([packed]) == bits_per_weight([stored]) == bits


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "int4", "int8"])
def test_a_layers_stored_size_is_the_same_when_packed_for_a_gpu(format, monkeypatch):
    def in_format():
        stack, router = torch.ones(3, 96, 96, dtype=torch.bfloat16), torch.ones(3, 96)
        shared = labkit.MoELayer(stack[:1], stack[:1], stack[:1], None, 1, renormalize=False)
        options = {"shared_expert": shared, "extras": {"selection_bias": torch.zeros(3)}}
        return labkit.MoELayer(stack, stack, stack, router, 2, renormalize=True, **options).quantize(format)

    stored = in_format()
    monkeypatch.setattr("labkit.formats.tensor._is_held_packed", lambda stack: True)
    packed = in_format()
    assert notebook.stored_bytes(packed) == notebook.stored_bytes(stored) == stored.nbytes < packed.nbytes


def test_clipped_shares_count_each_gemms_input():
    x = torch.zeros(2, H)
    x[0, 0] = 20
    x[1, :3] = 6
    layer = identity_layer().replace(activations="nvfp4", input_scales=(10 / 2688, 30 / 2688))
    # Only the 20 is beyond 10. Down receives about 100 for it, and about 6 * 6 for the others.
    assert notebook.clipped_shares(layer, x) == (1 / 32, 4 / 32)
    assert notebook.clipped_shares(layer.with_activations("nvfp4"), x) == (0, 0)


def test_drift_of_a_layer_that_is_ten_percent_too_loud():
    output = 1 / (1 + math.exp(-1))  # silu(1) * 1; the norm brings every layer's input back to ones
    steps = notebook.drift([identity_layer()] * 3, lambda *_: {"loud": identity_layer(1.1)}, torch.ones(2, H))["loud"]
    assert len(steps) == 3
    for depth, step in enumerate(steps, start=1):
        assert (step.local_error, step.gain, step.mean_abs_ratio) == pytest.approx((0.1, 1.1, 0.1), rel=1e-4)
        assert step.state_error == pytest.approx(0.1 * depth * output / (1 + depth * output), rel=1e-4)
        assert step.amax == pytest.approx(1 + 1.1 * depth * output, rel=1e-4)


def test_drift_stops_a_variant_at_its_first_nan_and_reads_no_layer_once_all_have_stopped():
    def run(names):
        layers = iter([identity_layer()] * 4)
        gains = iter([1, math.nan, 1, 1])

        def variants(layer, x, routing):
            every = {"sound": layer, "broken": identity_layer(next(gains))}
            return {name: every[name] for name in names}

        found = notebook.drift(layers, variants, torch.ones(2, H))
        return {name: [step.nonfinite for step in steps] for name, steps in found.items()}, len(list(layers))

    assert run(["sound", "broken"]) == ({"sound": [0, 0, 0, 0], "broken": [0, 2 * H]}, 0)
    assert run(["broken"]) == ({"broken": [0, 2 * H]}, 2)


def test_drift_counts_the_tokens_that_change_experts():
    eye = torch.eye(H).expand(2, H, H)
    layer = labkit.MoELayer(eye, eye, eye, torch.eye(2, H), 1, renormalize=True)
    biased = layer.replace(router=torch.eye(2, H) * torch.tensor([[1], [3]]))
    x = torch.ones(4, H)
    x[:, 0] = torch.tensor([0.5, 2, 4, 5])  # only the second lies between the two routers' thresholds
    assert notebook.drift([layer], lambda *_: {"biased": biased}, x)["biased"][0].rerouted == 0.25


@pytest.mark.parametrize("activations", CHOICES["activations"])
def test_every_format_of_activations_has_limits(activations):
    layer = labkit.random_layer("2,1,64,32").with_activations(activations)
    is_quantized = activations not in ("auto", "none")
    assert (notebook.limits_of(layer, torch.bfloat16).median_row is not None) == is_quantized


def filled_bins(histogram):
    bins = zip(histogram.edges, histogram.edges[1:], histogram.shares, strict=False)
    return [each for each in bins if each[2]]


def test_log_bins_hold_magnitudes_and_leave_out_zero_and_nan():
    histogram = notebook.histogram(torch.tensor([0.02, -0.05, 3, 0, math.nan]), per_decade=1)
    assert filled_bins(histogram) == [pytest.approx((0.01, 0.1, 2 / 5)), pytest.approx((1, 10, 1 / 5))]


def test_linear_bins_keep_the_sign_and_both_ends():
    histogram = notebook.histogram(torch.tensor([-50, 0.5, 0.7, 50]), span=50)
    assert filled_bins(histogram) == [pytest.approx(each) for each in [(-50, -49, 0.25), (0, 1, 0.5), (49, 50, 0.25)]]


def test_nothing_to_count_gives_no_bins():
    assert notebook.histogram(torch.zeros(4)).shares == ()


def test_median_by_expert():
    medians = notebook.median_by_expert(torch.tensor([1.0, 9, 2, 5]), torch.tensor([[0, 0], [0, 2]]), 3)
    torch.testing.assert_close(medians, torch.tensor([2, math.nan, 5]), equal_nan=True)
    with pytest.raises(LabkitError, match="one each"):
        notebook.median_by_expert(torch.ones(3), torch.zeros(2), 3)


def test_the_order_of_a_tokens_experts_is_no_change_of_routing():
    ids = torch.tensor([[0, 1], [2, 3], [4, 5], [6, 7]])
    assert notebook.rerouted_share(ids, torch.tensor([[1, 0], [2, 3], [4, 6], [6, 7]])) == 0.25
