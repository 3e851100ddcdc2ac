"""`layer.config` and `config=`. What Hopper would select is tested anywhere, since selecting needs no GPU."""

import itertools
import random
from unittest.mock import patch

import numpy
import pytest
import torch

import labkit
from labkit import LabkitError
from labkit.kernels.config import Card, GemmShape, Kind, Problem, select_config
from tests.kernels.compiling import compiling_for
from tests.kernels.support import DEVICE, FP32, hold, matrices, randn, same_bits

H, I = 512, 256  # noqa: E741


def make(format, experts=8, hidden=H, inner=I, device=DEVICE, top_k=2, **options):
    stacks = [matrices(experts, *shape, format, **options) for shape in [(inner, hidden)] * 2 + [(hidden, inner)]]
    return labkit.MoELayer(*stacks, randn(experts, hidden, scale=0.05), top_k, renormalize=True).to(device)


def on_hopper(layer, tokens, sms=8, **options):
    with compiling_for(90, sms):
        return layer.to("cpu").config(tokens, backend="triton", **options)


def test_on_a_cpu_it_is_the_fallback_and_says_so():
    layer, x = make("int4", device="cpu"), torch.randn(3, H)
    config = layer.config(3)
    assert (config.tuned, config.reason) == (False, "the layer is on the CPU")
    assert same_bits(layer(x, config=config), layer(x))
    with pytest.raises(LabkitError, match="has no tiles"):
        config.replace(block_m=32)
    with pytest.raises(LabkitError, match='is for backend="torch"'):
        layer(x, backend="triton", config=config)


@pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4", "nvfp4", "mxfp4", "mxfp8"])
def test_hopper_decodes_few_tokens_and_prefills_many(format):
    layer = make(format)
    few, many = on_hopper(layer, 1), on_hopper(layer, numpy.int64(1024))
    assert [(each.gemm, each.tuned, each.reason) for each in (few, many)] == [
        ("decode", True, ""),
        ("prefill", True, ""),
    ]
    assert (few.sorts, few.fuses_topk, many.sorts, many.fuses_topk) == (False, True, True, False)
    assert "tuned for Hopper" in repr(few)
    assert f"block_k {many.down.block_k}" in many._repr_html_()


@pytest.mark.parametrize("activations", ["none", "fp8", "fp8-ue8m0", "mxfp8", "int8", "nvfp4", "mxfp4"])
def test_no_pair_of_formats_is_left_to_the_generic_gemm(activations):
    formats = ["bf16", "fp16", "fp8-block", "fp8-channel", "fp8-tensor", "mxfp8", "int8", "int4", "nvfp4", "mxfp4"]
    layers = {format: make(format, 1, 256, 256, top_k=1) for format in formats}
    layers["int4 in groups of 32"] = make("int4", 1, 256, 256, top_k=1, group_size=32)
    layers["FP8 in blocks of 64"] = make("fp8-block", 1, 256, 256, top_k=1, block=(64, 64))
    configs = {name: on_hopper(layer.replace(activations=activations), 1) for name, layer in layers.items()}
    assert {name: config.reason for name, config in configs.items() if not config.tuned} == {}


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        ({"format": "bf16", "hidden": 200}, {}, "K is 200"),
        *(({"format": format}, {"dtype": FP32}, "three dots") for format in ("bf16", "int4", "int8", "nvfp4")),
        ({"format": "int4", "group_size": 32}, {"dtype": FP32}, "the dots are in float32"),
        ({"format": "fp8-block", "block": (128, 32)}, {}, "every 32 columns"),
        ({"format": "fp8-block", "block": (32, 128)}, {}, "within 64 rows"),
        ({"format": "bf16"}, {"dtype": torch.float16}, "two dots"),
        ({"format": "bf16"}, {"gemm": "generic"}, "asked for"),
    ],
)
def test_an_untuned_call_says_why(layer, options, reason):
    config = on_hopper(make(**layer), 4, **options)
    assert not config.tuned
    assert reason in config.reason
    assert reason in repr(config)


@pytest.mark.parametrize(
    ("format", "options", "activations", "dtype"),
    [
        ("bf16", {}, "none", torch.float16),
        ("fp32", {}, "fp8", torch.bfloat16),
        ("int8", {"group_size": 32}, "int8", torch.bfloat16),
        ("int4", {}, "none", FP32),
        ("fp16", {}, "none", FP32),
    ],
    ids=str,
)
def test_steps_of_several_dots_have_one_depth_in_any_batch(format, options, activations, dtype):
    """It sets the order in which the dots are added, and so a token's last bits."""
    layer = make(format, device="cpu", **options).replace(activations=activations)
    configs = [on_hopper(layer, tokens, dtype=dtype) for tokens in (1, 16, 60, 200, 350, 700, 5000)]
    assert len({(each.gate_up.block_k, each.down.block_k) for each in configs}) == 1


@pytest.mark.filterwarnings("ignore:This GPU has no FP8")
@pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4", "nvfp4"])
def test_whatever_is_selected_may_be_forced(format):
    """`layer.config` checks its own answer."""
    layer = make(format, experts=16, device="cpu")
    for card, tokens in itertools.product([80, 90], [1, 2, 9, 17, 100, 300, 900, 1100, 5000]):
        with compiling_for(card, sms=8):
            assert layer.config(tokens, backend="triton").block_m >= 8


@pytest.mark.parametrize(
    ("format", "tokens", "gemm", "changes", "reason"),
    [
        ("fp8-block", 4, "generic", {"block_k": 256}, "would straddle a scale group"),
        ("fp8-block", 900, None, {"block_k": 256}, "would straddle a scale group"),
        ("bf16", 4, None, {"stages": 40}, "40 stages of .* do not fit"),
        ("bf16", 900, "generic", {"block_n": 256, "block_k": 256}, "do not fit"),
        ("bf16", 4, None, {"block_k": 512, "stages": 2}, "do not fit|does not divide"),
        ("bf16", 4, None, {"block_m": 24}, "takes 8, 16, 32 or 64"),
        ("int4", 900, None, {"widths": (64, 128, 192)}, "widths is"),
        ("int4", 900, None, {"block_n": 64}, "takes only 128"),
        ("fp8-channel", 1, None, {"splits": 2}, "no splits unless the scales are in whole groups"),
        ("int4", 1, None, {"sorts": True}, "Set fuses_topk=False"),
        ("int4", 1, None, {"overlaps": True}, "sorted pairs"),
        ("int4", 900, None, {"slices": 2}, "Set slices=1"),
        ("int4", 1, None, {"gathers": True}, "does not apply"),
        ("int4", 1, None, {"down": None}, "needs a tile"),
        ("int4", 1, None, {"stages": 0}, "positive integer"),
        ("int4", 1, None, {"blockm": 8}, "did you mean 'block_m'"),
    ],
)
def test_what_cannot_fit_or_would_be_wrong_is_refused(format, tokens, gemm, changes, reason):
    layer = make(format, device="cpu")
    config = on_hopper(layer, tokens, gemm=gemm)
    with compiling_for(90, sms=8) as kernels, pytest.raises(LabkitError, match=reason):
        x, logits = randn(tokens, H).cpu(), torch.zeros(tokens, 8)
        labkit.fused_moe(x, (layer.gate, layer.up), layer.down, logits, 2, config=config.replace(**changes))
    assert kernels == []


def test_a_layers_config_also_serves_tokens_that_are_already_routed():
    layer, x = make("int4", device="cpu"), randn(4, H).cpu()
    config = on_hopper(layer, 4)
    assert config.fuses_topk
    with compiling_for(90, sms=8) as kernels:
        layer.routed(x, *layer.reference.route(x), config=config)
    assert [each.name for each in kernels[-3:]] == ["decode_gemm", "decode_gemm", "combine_pairs"]


def test_a_config_for_hopper_is_refused_elsewhere():
    layer = make("int4", device="cpu")
    with pytest.raises(LabkitError, match="do not run in Triton's interpreter"):
        layer(torch.randn(4, H).bfloat16(), config=on_hopper(layer, 4))


def test_every_entry_point_takes_a_forced_tile():
    layer, x = make("int4", experts=2, hidden=64, inner=64), randn(2, 64)
    config = layer.config(2, gemm="generic").replace(block_m=32, block_n=128, block_k=64, interleaves=False)
    logits = x.float() @ layer.router.float().T
    weights = ((layer.gate, layer.up), layer.down)
    chosen = layer.reference.route(x)
    for got in (
        layer(x, config=config),
        layer.routed(x, *chosen, config=config),
        labkit.fused_moe(x, *weights, logits, 2, renormalize=True, config=config),
        labkit.fused_experts(x, *weights, *chosen, config=config),
    ):
        hold(got, layer.reference(x), "int4")


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gemm", ["decode", "prefill", "generic"])
@pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4", "nvfp4"])
def test_a_random_config_is_refused_or_right(format, gemm, seed):
    if gemm != "generic" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    pick = random.Random(f"{format} {gemm} {seed}").choice
    layer, x = make(format, hidden=1024, inner=512), randn(300, 1024)
    base, chosen = layer.config(300, gemm=gemm), layer.reference.route(x)
    choices = {
        "block_m": [8, 16, 32, 64, 128],
        "block_n": [32, 64, 128],
        "block_k": [64, 128, 256, 512],
        "stages": [2, 3, 5],
        "slices": [1, 3],
    }
    choices |= dict.fromkeys(["sorts", "overlaps", "evicts_weights"], (False, True))
    for _ in range(300):
        names = {pick(list(choices)) for _ in range(4)}
        try:
            got = layer.routed(x, *chosen, config=base.replace(**{name: pick(choices[name]) for name in sorted(names)}))
        except LabkitError:
            continue
        hold(got, layer.reference.routed(x, *chosen), format)
        return
    pytest.fail("every config was refused")


def selected(sizes, kind, tokens):
    """On an H100, for a layer of these sizes, whose weights are never made."""
    experts, top_k, hidden, inner = sizes
    in_fp8 = kind == Kind.FP8

    def gemm(matrices, n, k):
        weight_bytes = matrices * {Kind.DIRECT: 2, Kind.FP8: 1, Kind.DEQUANT: 0.5}[kind]
        flags = {"input_as_it_is": not in_fp8, "input_in_fp8_groups": in_fp8, "input_in_fp8": in_fp8}
        flags |= {"widens_tokens": False, "act_order": False, "not_sm90": ""}
        return GemmShape(kind, matrices, n, k, 128, 64, weight_bytes, 1 if in_fp8 else 2, 2, **flags)

    problem = Problem((gemm(2, inner, hidden), gemm(1, hidden, inner)), experts, experts, top_k)
    return select_config(problem, tokens, Card(90, 227 * 1024))


GRANITE, MIXTRAL, DSV3_TP8 = (32, 8, 1024, 512), (8, 2, 4096, 14336), (256, 8, 7168, 256)


def test_pairs_are_sorted_once_reading_experts_again_costs_more():
    assert [selected(GRANITE, Kind.DEQUANT, tokens).sorts for tokens in (1, 2, 4, 6)] == [False, False, False, True]
    assert [selected(GRANITE, Kind.DIRECT, tokens).sorts for tokens in (1, 2, 4)] == [False, False, True]
    assert [selected(MIXTRAL, Kind.DEQUANT, tokens).sorts for tokens in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "splits"), [(Kind.DIRECT, [8, 4, 1, 1, 1]), (Kind.FP8, [7, 4, 2, 1, 1]), (Kind.DEQUANT, [7, 4, 4, 2, 1])]
)
def test_k_is_split_less_as_tokens_fill_the_card(kind, splits):
    assert [selected(DSV3_TP8, kind, tokens).gate_up.splits for tokens in (1, 2, 4, 8, 16)] == splits


@pytest.mark.parametrize("kind", [Kind.FP8, Kind.DEQUANT])
def test_at_20_pairs_an_expert_prefill_takes_only_thick_experts_that_fill_the_card(kind):
    points = [(MIXTRAL, 80), (DSV3_TP8, 640), ((4, 1, 1024, 1024), 80)]
    assert [selected(sizes, kind, tokens).gemm for sizes, tokens in points] == ["prefill", "decode", "decode"]


def test_a_shard_splits_k_only_while_the_partial_sums_of_all_pairs_are_few():
    shard = labkit.random_layer("256,8,3072,256", experts=range(1))
    assert [on_hopper(shard, tokens, sms=132).gate_up.splits > 1 for tokens in (1, 768)] == [True, False]


def test_h_is_sliced_only_once_the_results_outgrow_l2():
    layer = labkit.random_layer("256,8,1024,64", format="int4")
    with patch("labkit.kernels.config._HALF_OF_L2_BYTES", 4 * 2**20):
        few, many = (on_hopper(layer, tokens, sms=132) for tokens in (256, 512))
    assert [(each.slices, each.down.evicts_weights) for each in (few, many)] == [(1, True), (2, True)]
    assert "slices 2" in repr(many)


def test_the_config_shows_that_a_shared_experts_launch_ends_the_overlap():
    layer = make("bf16", device="cpu")
    shared = labkit.random_layer(f"1,1,{H},128").with_activations("fp8")
    overlapping, interrupted = on_hopper(layer, 64, sms=2), layer.replace(shared_expert=shared)
    assert (overlapping.overlaps, on_hopper(interrupted, 64, sms=2).overlaps) == (True, False)
    with compiling_for(90, sms=8), pytest.raises(LabkitError, match="shared expert has a launch"):
        interrupted(torch.ones(24, H).bfloat16(), config=overlapping)


def test_the_fallback_refuses_to_be_batch_invariant():
    with pytest.raises(LabkitError, match="needs the kernels"):
        make("bf16", device="cpu")(torch.ones(2, H), config="batch-invariant")


def test_a_step_of_w4a8_is_no_shallower_than_a_packed_tile():
    layer = make("int4", device="cpu").replace(activations="fp8")
    config = on_hopper(layer, 4, gemm="generic").replace(block_k=32)
    with compiling_for(90), pytest.raises(LabkitError, match="block_k is 32"):
        layer(torch.ones(4, H, dtype=torch.bfloat16), config=config)


def test_zero_tokens_launch_nothing_on_a_gpu():
    layer, x = make("int4", device="cpu"), torch.ones(0, H, dtype=torch.bfloat16)
    with compiling_for(90) as kernels:
        assert layer(x, backend="triton").shape == x.shape
        assert [each.shape for each in layer.route(x, backend="triton")] == [(0, 2)] * 2
    assert not kernels
