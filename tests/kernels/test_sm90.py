"""The two Gluon GEMMs against the reference and, bit for bit, against the generic one. They have no interpreter."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import labkit
from labkit.kernels import launch
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    awkward_tokens,
    expert_weights,
    hold,
    matrices,
    randn,
    routing,
    same_bits,
)

TAKES_PART = DEVICE.type == "cuda" and launch.card_of(DEVICE).capability == 90
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not TAKES_PART, reason="needs a Hopper GPU")]

# Format, its options, the tokens' dtype and the call's options.
RECIPES = {
    "bf16": ("bf16", {}, BF16, {}),
    "fp16-apart": ("fp16", {"apart": True}, FP16, {"swiglu_limit": 1.0}),
    "nvfp4": ("nvfp4", {}, BF16, {}),
    "w4a4": ("nvfp4", {}, FP16, {"activations": "nvfp4"}),
    "mxfp4": ("mxfp4", {}, FP16, {}),
    "int4": ("int4", {}, BF16, {}),
    "mxfp8": ("mxfp8", {}, BF16, {}),
    "mxfp8-w8a8": ("mxfp8", {}, BF16, {"activations": "mxfp8"}),
    "mxfp4-w4a4": ("mxfp4", {}, BF16, {"activations": "mxfp4"}),
    "int4-fp16": ("int4", {"symmetric": False}, FP16, {}),
    "int4-fp16-scales": ("int4", {"symmetric": False, "dtype": FP16}, BF16, {}),
    "int4-zeros-act-order": ("int4", {"group_size": 64, "symmetric": False, "act_order": True}, BF16, {}),
    "int8": ("int8", {"group_size": -1, "dtype": FP16}, FP16, {}),
    "fp8-block": ("fp8-block", {}, BF16, {"swiglu_limit": 1.0, "clamp": "after"}),
    "w4a8": ("int4", {}, BF16, {"activations": "fp8"}),
    "w4a8-fp16-scales": ("int4", {"symmetric": False, "dtype": FP16}, BF16, {"activations": "fp8"}),
    "w8a8": ("int8", {"group_size": -1}, BF16, {"activations": "int8"}),
    "int4-by-row": ("int4", {"group_size": -1, "dtype": FP32}, BF16, {}),
    "mxfp4-ue8m0": ("mxfp4", {}, BF16, {"activations": "fp8-ue8m0"}),
    "int4-groups-of-32": ("int4", {"group_size": 32}, BF16, {}),
    "int8-fp32-scales": ("int8", {"group_size": 32, "dtype": FP32}, BF16, {}),
    "w4a8-fp32-scales": ("int4", {"dtype": FP32}, BF16, {"activations": "fp8"}),
    "mxfp4-fp8": ("mxfp4", {}, BF16, {"activations": "fp8"}),
    "w8a8-groups": ("int8", {"symmetric": False}, BF16, {"activations": "int8"}),
    "w8a16-block": ("fp8-block", {}, BF16, {"activations": "none"}),
    "w8a16-blocks-of-64": ("fp8-block", {"block": (64, 64)}, BF16, {"activations": "none"}),
    "w8a8-groups-of-64": ("int8", {"group_size": 64, "symmetric": False}, BF16, {"activations": "int8"}),
    "fp8-blocks-of-64": ("fp8-block", {"block": (64, 64)}, BF16, {}),
    "fp8-blocks-of-64-rows": ("fp8-block", {"block": (64, 128)}, BF16, {}),
    "w8a16-channel": ("fp8-channel", {}, BF16, {"activations": "none"}),
    "fp16-bf16": ("fp16", {}, BF16, {}),
    "fp8-channel": ("fp8-channel", {}, BF16, {}),
    "fp8-ue8m0": ("fp8-block", {}, FP16, {"activations": "fp8-ue8m0"}),
    "fp8-static": ("fp8-tensor", {}, BF16, {"input_scales": (3 / 448, 2 / 448)}),
}

# Each expert's tokens: none, one, a full tile, one more, and a tail of each width.
FEW = (0, 1, 2, 0, 9, *[0] * 5)
SOME = (0, 1, 8, 15, 16, 17, 0)
SEVERAL = (0, 1, 16, 17, 32, 33, 49, 0)
NARROW = (0, 1, 16, 17, 32, 33, 64, 65, 97, 0)
WIDE = (0, 1, 64, 65, 96, 97, 128, 129, 160, 161, 288, 289, 700)
MIDDLE = (0, 1, 64, 65, 96, 97, 128, 129, 225)
ONE_TILE = (0, 1, 64, 65, 128, 129, 144, 145, 160, 161, 273)
NAMES = {FEW: "few", SOME: "some", SEVERAL: "several", NARROW: "narrow"}
NAMES |= {MIDDLE: "middle", WIDE: "wide", ONE_TILE: "one-tile"}

each_gemm = pytest.mark.parametrize("gemm", ["decode", "prefill"])


@contextmanager
def choosing(gemm):
    """Whatever the sizes. Yields the names of the kernels that are launched."""
    launched = []
    with (
        patch("labkit.kernels.config._choose_gemm", lambda problem, load: (gemm, "")),
        patch("labkit.kernels.entry_points._can_replay_on", lambda device: False),
        launch.watching_launches(lambda seen: launched.append(seen[0].name)),
    ):
        yield launched
    assert {name for name in launched if "gemm" in name} == {f"{gemm}_gemm"}


def by_both(gemm, call):
    with choosing(gemm):
        got = call()
    with choosing("generic"):
        assert same_bits(got, call())
    return got


def shuffled_ids(counts):
    """With some that name no expert."""
    ids = torch.arange(-1, len(counts)).repeat_interleave(torch.tensor((5, *counts)))
    return ids[torch.randperm(len(ids))][:, None].to(DEVICE)


@pytest.mark.parametrize(
    ("gemm", "recipe", "counts"),
    [
        *(("decode", recipe, counts) for recipe in RECIPES for counts in (FEW, SOME, SEVERAL)),
        *(("decode", recipe, NARROW) for recipe in ("bf16", "fp16-apart")),
        *(("prefill", recipe, NARROW) for recipe in RECIPES),
        *(("prefill", recipe, counts) for recipe in ("bf16", "nvfp4") for counts in (MIDDLE, ONE_TILE)),
        *(("prefill", recipe, WIDE) for recipe in RECIPES),
    ],
    ids=NAMES.get,
)
def test_every_tile_at_its_edges(gemm, recipe, counts):
    format, format_options, dtype, options = RECIPES[recipe]
    ids = shuffled_ids(counts)
    w1, w2 = expert_weights(len(counts), 384, 256, format, **format_options)
    arguments = (randn(len(ids), 384, dtype=dtype), w1, w2, torch.rand(ids.shape, device=DEVICE), ids)
    with patch("labkit.kernels.config._overlap_pays", lambda *sizes: True):
        got = by_both(gemm, lambda: labkit.fused_experts(*arguments, **options))
    hold(got, labkit.reference.fused_experts(*arguments, **options), format, options.get("activations", "auto"))


@pytest.mark.parametrize("recipe", ["bf16", "fp8-block"])
@pytest.mark.parametrize("long_runs", [False, True])
def test_rows_read_in_short_runs_and_in_long(recipe, long_runs):
    format, format_options, dtype, options = RECIPES[recipe]
    ids = shuffled_ids(WIDE)
    w1, w2 = expert_weights(len(WIDE), 1280, 768, format, **format_options)
    arguments = (randn(len(ids), 1280, dtype=dtype), w1, w2, torch.rand(ids.shape, device=DEVICE), ids)
    with patch("labkit.kernels.config._is_memory_bound", lambda shape, load: long_runs):
        got = by_both("prefill", lambda: labkit.fused_experts(*arguments, **options))
    hold(got, labkit.reference.fused_experts(*arguments, **options), format, "auto")


@pytest.mark.parametrize(
    ("recipe", "hidden", "dtype"),
    [
        *(("fp8-block", hidden, dtype) for hidden, dtype in [(128, BF16), (384, FP16), (384, FP32), (2048, BF16)]),
        *((recipe, 1152, BF16) for recipe in ("fp8-channel", "fp8-ue8m0", "fp8-static", "w4a8", "w4a8-fp16-scales")),
        ("mxfp4-fp8", 1152, BF16),
    ],
)
def test_a_gemm_quantizes_a_lone_token_as_the_quantizer_does(recipe, hidden, dtype):
    format, format_options, _, options = RECIPES[recipe]
    w1, w2 = expert_weights(3, hidden, 256, format, **format_options)
    x, chosen = awkward_tokens(8, hidden, dtype) / 64, routing(8, 3, 2)
    x[5, 100], x[6, 0] = torch.nan, -torch.inf
    with choosing("decode") as launched:
        alone = [slice(token, token + 1) for token in range(len(x))]
        got = torch.cat(
            [labkit.fused_experts(x[one], w1, w2, chosen[0][one], chosen[1][one], **options) for one in alone]
        )
    assert "quantize_units" not in launched
    with choosing("generic"):
        want = labkit.fused_experts(x, w1, w2, *chosen, **options)
    spoiled = ~got.isfinite().all(1)
    assert spoiled.nonzero().flatten().tolist() == [5, 6]
    assert same_bits(got[~spoiled], want[~spoiled])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sorted_copy_of_the_tokens(recipe):
    format, format_options, dtype, options = RECIPES[recipe]
    w1, w2 = expert_weights(5, 640, 256, format, **format_options)
    weights, ids = routing(301, 5, 3)
    ids[::7, 1] = -1
    arguments = (randn(301, 640, dtype=dtype), w1, w2, weights, ids)
    with patch("labkit.kernels.config._repays_a_gather", lambda *sizes: True):
        got = by_both("prefill", lambda: labkit.fused_experts(*arguments, **options))
    hold(got, labkit.reference.fused_experts(*arguments, **options), format, options.get("activations", "auto"))


@each_gemm
@pytest.mark.parametrize("format", ["bf16", "nvfp4", "fp8-block"])
def test_rows_that_end_inside_a_side(gemm, format):
    weight, x = matrices(3, 300, 256, format), randn(400, 256)
    _, ids = routing(400, 3, 2)
    got = by_both(gemm, lambda: labkit.routed_matmul(x, weight, ids))
    hold(got, labkit.reference.routed_matmul(x, weight, ids), format)


@pytest.mark.parametrize("format", ["bf16", "int4", "fp8-block"])
def test_rows_that_end_inside_a_decode_programs_second_side(format):
    """Only a product with programs to spare gives each two sides of one matrix."""
    weight, x = matrices(64, 1380, 256, format), randn(150, 256)
    _, ids = routing(150, 64, 4)
    got = by_both("decode", lambda: labkit.routed_matmul(x, weight, ids))
    hold(got, labkit.reference.routed_matmul(x, weight, ids), format)


@pytest.mark.parametrize("format", ["bf16", "int4", "nvfp4", "fp8-block"])
@pytest.mark.parametrize("tokens", [1, 12, 20, 40])
def test_the_most_stages_come_round(format, tokens):
    weight, x = matrices(1, 256, 16384, format)[0], randn(tokens, 16384)
    got = by_both("decode", lambda: labkit.matmul(x, weight, out_dtype=FP32))
    hold(got.to(BF16), labkit.reference.matmul(x, weight, out_dtype=FP32), format)


@each_gemm
@pytest.mark.parametrize(("format", "out_dtype"), [("bf16", FP32), ("int4", BF16), ("fp8-block", FP32)])
def test_dense_tokens_that_end_inside_a_tile_and_start_unaligned(gemm, format, out_dtype):
    weight = matrices(1, 520, 256, format)[0]
    x = randn(1 + 411 * 256)[1:].view(411, 256)
    got = by_both(gemm, lambda: labkit.matmul(x, weight, out_dtype=out_dtype))
    hold(got.to(BF16), labkit.reference.matmul(x, weight, out_dtype=FP32), format)


@each_gemm
@pytest.mark.parametrize("format", ["nvfp4", "fp8-block"])
def test_a_token_that_is_not_finite_spoils_only_itself(gemm, format):
    w1, w2 = expert_weights(2, 384, 256, format)
    x, chosen = randn(300, 384), routing(300, 2, 1)
    with choosing(gemm):
        clean = labkit.fused_experts(x, w1, w2, *chosen)
        x[7, 3], x[100, 5] = torch.nan, torch.inf
        got = labkit.fused_experts(x, w1, w2, *chosen)
    spoiled = ~got.isfinite().all(1)
    assert spoiled.nonzero().flatten().tolist() == [7, 100]
    assert same_bits(got[~spoiled], clean[~spoiled])


@each_gemm
def test_biases(gemm):
    layer = labkit.load_moe(Path(__file__).parents[1] / "golden" / "gpt-oss-mxfp4", device=DEVICE)
    x = randn(200, layer.hidden_size)
    chosen = layer.reference.route(x)
    hold(by_both(gemm, lambda: layer.routed(x, *chosen)), layer.reference.routed(x, *chosen), "mxfp4")


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "int4", "fp8-block"])
@pytest.mark.parametrize(("gemm", "tokens"), [*(("decode", tokens) for tokens in (1, 2, 24, 200)), ("prefill", 700)])
@pytest.mark.clean_scratch
def test_what_is_read_ahead_belongs_to_its_own_call(format, gemm, tokens):
    """In a graph the calls reuse one plan's memory, and each kernel starts before the one ahead of it has ended."""
    w1, w2 = expert_weights(64, 2048, 1536, format)
    popularity = torch.linspace(-1, 1, 64, device=DEVICE, dtype=BF16)
    # From nearly all the tokens on the lower experts, which the second GEMM does not wait for, to nearly none.
    batches = [(randn(tokens, 2048), randn(tokens, 64) + slope * popularity) for slope in range(-6, 7)]

    def run_all():
        return [labkit.fused_moe(x, w1, w2, logits, 4) for x, logits in batches]

    with choosing("generic"):
        want = run_all()
    graph = torch.cuda.CUDAGraph()
    with choosing(gemm):
        run_all()
        with torch.cuda.graph(graph):
            got = run_all()
    for _ in range(10):
        graph.replay()
        assert all(map(same_bits, got, want))


@pytest.mark.parametrize(
    ("recipe", "tokens", "experts", "top_k", "dtype"),
    [
        ("nvfp4", 1, 128, 8, FP32),
        ("bf16", 1, 7, 7, BF16),
        ("fp8-block", 3, 160, 6, FP16),
        ("int4", 4, 256, 8, FP32),
        ("int4-zeros-act-order", 2, 60, 3, FP32),
    ],
)
def test_gemms_that_rank_the_logits_agree_with_the_routing_kernel(recipe, tokens, experts, top_k, dtype):
    format, format_options, _, options = RECIPES[recipe]
    w1, w2 = expert_weights(experts, 384, 256, format, **format_options)
    x, logits = randn(tokens, 384), randn(experts, tokens, dtype=dtype).T
    tied = logits.round()
    hard_logits = [logits, tied, -tied.abs(), logits.where(logits > 2, -torch.inf), logits.where(logits < 1, torch.nan)]
    for each in hard_logits:
        for renormalize in (True, False):
            with choosing("decode") as launched:
                got = labkit.fused_moe(x, w1, w2, each, top_k, renormalize=renormalize, **options)
            assert ("route_tokens" in launched) == ("act-order" in recipe)  # whose copies need the ids
            want = labkit.fused_experts(x, w1, w2, *labkit.route(each, top_k, renormalize=renormalize), **options)
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@each_gemm
@pytest.mark.parametrize(
    "recipe",
    ["bf16", "nvfp4", "int4-groups-of-32", "fp8-block", "fp8-blocks-of-64", "fp8-channel", "w4a8", "mxfp4-fp8"],
)
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_last_step_that_reaches_past_k_in_gate_and_up_apart(gemm, recipe, tokens):
    format, format_options, _, options = RECIPES[recipe]
    w1, w2 = expert_weights(5, 1088, 192, format, apart=True, **format_options)
    arguments = (randn(tokens, 1088), w1, w2, *routing(tokens, 5, 3))
    got = by_both(gemm, lambda: labkit.fused_experts(*arguments, **options))
    hold(got, labkit.reference.fused_experts(*arguments, **options), format, options.get("activations", "auto"))


@each_gemm
@pytest.mark.parametrize("format", ["bf16", "nvfp4", "int8", "fp8-block"])
def test_a_last_step_that_reaches_past_k(gemm, format):
    w1, w2 = expert_weights(5, 1088, 192, format, **{"group_size": 64} if format == "int8" else {})
    arguments = (randn(70, 1088), w1, w2, *routing(70, 5, 3))
    hold(by_both(gemm, lambda: labkit.fused_experts(*arguments)), labkit.reference.fused_experts(*arguments), format)


def biased_layer(format, hidden, inner, **options):
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    stacks = [matrices(6, *shape, format) for shape in shapes.values()]
    extras = {f"{role}_bias": randn(6, shape[0], scale=0.3) for role, shape in shapes.items()}
    return labkit.MoELayer(*stacks, randn(6, hidden), 2, renormalize=True, extras=extras, **options)


@each_gemm
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel"])
def test_fp8_with_biases(gemm, format):
    layer, x = biased_layer(format, 384, 256), randn(200, 384)
    chosen = routing(200, 6, 2)
    hold(by_both(gemm, lambda: layer.routed(x, *chosen)), layer.reference.routed(x, *chosen), format)


@pytest.mark.parametrize("format", ["bf16", "int4", "fp8-block"])
@pytest.mark.clean_scratch
def test_slices_of_h_change_no_bit(format):
    layer = biased_layer(format, 1408, 256, shared_expert=labkit.random_layer("1,1,1408,128", device=DEVICE))
    batches, whole = [randn(40, 1408) for _ in range(10)], layer.config(40, gemm="decode")
    want = [layer(x, config=whole) for x in batches]
    sliced, graph = whole.replace(slices=3), torch.cuda.CUDAGraph()
    assert all(same_bits(layer(x, config=sliced), each) for x, each in zip(batches, want, strict=True))
    with torch.cuda.graph(graph):
        got = [layer(x, config=sliced) for x in batches]
    for _ in range(10):
        graph.replay()
        assert all(map(same_bits, got, want))


@pytest.mark.parametrize("experts", [8, 160])
@pytest.mark.clean_scratch
def test_the_quantizer_beside_a_sort_of_many_pairs(experts):
    w1, w2 = expert_weights(experts, 256, 128, "fp8-block")
    x, logits, graph = randn(3000, 256), randn(3000, experts), torch.cuda.CUDAGraph()
    want = labkit.fused_moe(x, w1, w2, logits, 4)
    hold(want, labkit.reference.fused_moe(x, w1, w2, logits, 4), "fp8-block")
    with patch("labkit.kernels.entry_points._can_replay_on", lambda device: False), torch.cuda.graph(graph):
        got = labkit.fused_moe(x, w1, w2, logits, 4)
    for _ in range(20):
        graph.replay()
        assert same_bits(got, want)


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize(("format", "hidden"), [("bf16", 1088), ("nvfp4", 1088), ("int4", 1536), ("fp8-block", 1536)])
def test_a_split_k_is_right_and_repeatable_and_blocks_change_no_bit(format, hidden, tokens):
    layer, x = biased_layer(format, hidden, 384, swiglu_limit=1.0), randn(tokens, hidden)
    weights, ids = routing(tokens, 6, 2)
    ids[1::5, 0] = -1
    whole = layer.config(tokens, gemm="decode").replace(splits=1, blocks=1, stages=2, fuses_topk=False, overlaps=False)
    assert same_bits(
        layer.routed(x, weights, ids, config=whole.replace(blocks=4)), layer.routed(x, weights, ids, config=whole)
    )
    split = whole.replace(gate_up=whole.gate_up.replace(splits=3))
    got = layer.routed(x, weights, ids, config=split)
    hold(got, layer.reference.routed(x, weights, ids), format)
    assert all(same_bits(got, layer.routed(x, weights, ids, config=split)) for _ in range(20))
