"""The two Gluon GEMMs against the reference, in the simulator. Each case also says which paths it is there to reach."""

import weakref
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from triton.runtime.errors import InterpreterError

import labkit
from labkit import LabkitError
from labkit.kernels import fused_moe, launch, permute
from labkit.kernels.sm90 import pipeline
from labkit.layer import Origin
from tests.kernels.simulator import simulating_hopper
from tests.kernels.support import BF16, FP16, FP32, hold, matrices, randn

GPT_OSS = {"act_fn": "gpt-oss", "swiglu_alpha": 1.7, "swiglu_limit": 1.5, "biased": True}


def make(format, experts, hidden, inner, *, top_k=1, biased=False, held=None, stored=None, **spec):
    """`stored` has the format's options."""
    count = len(held) if held else experts
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    if spec.get("act_fn") == "relu2":
        del shapes["gate"]
    stacks = {role: matrices(count, *shape, format, **stored or {}) for role, shape in shapes.items()}
    biases = {f"{role}_bias": randn(count, rows, scale=0.3) for role, (rows, _) in shapes.items() if biased}
    router = randn(experts, hidden, scale=hidden**-0.5)
    options = {"renormalize": True, "extras": biases, "_origin": Origin(held)} | spec
    return labkit.MoELayer(stacks.get("gate"), stacks["up"], stacks["down"], router, top_k, **options)


def with_uneven_scales(layer):
    """So that no FP8 block's scale can pass for its neighbour's."""
    stacks = {}
    for role in ("gate", "up", "down"):
        parts = getattr(layer, role).parts()
        parts["scales"] *= 0.5 + torch.rand_like(parts["scales"])
        stacks[role] = labkit.QuantizedTensor.from_parts("fp8-block", **parts)
    return layer.replace(**stacks)


def paths_of(launches):
    """The names of the kernels, and of what is special in the tuned ones."""
    paths = set()
    for kernel, arguments in launches:
        paths |= {kernel, arguments.get("ROLE")}
        if task := arguments.get("task"):
            is_taken = {
                "splits": task.SPLITS > 1,
                "blocks": task.BLOCKS > 1,
                "past-k": task.SPLITS * task.STEPS * task.BK > task.K,
                "past-n": task.N.value % (task.BLOCKS * task.SIDE * len(task.weights) // task.MATRICES).value,
                "refills": arguments["STAGES"] < task.BLOCKS * task.STEPS,
                "overlaps": task.overlap.ready > 0,
                "quantizes-tokens": task.quantizer,
                "quantizes-results": len(task.out) == 2,
                "ranks": hasattr(task.schedule.tables, "logits"),
            }
            paths |= {name for name, taken in is_taken.items() if taken}
    return paths


def check(layer, tokens, paths, *, dtype=BF16, sms=1, without=None, **changes):
    """`tokens` is their number, for the whole layer. Or it is each expert's, to which come two with the id -1."""
    layer = layer.to("cpu")
    if isinstance(tokens, int):
        ours, reference, routing = layer, layer.reference, ()
    else:
        ids = torch.arange(-1, len(tokens)).repeat_interleave(torch.tensor((2, *tokens)))
        ours, reference, tokens = layer.routed, layer.reference.routed, len(ids)
        routing = (0.5 + torch.rand(tokens, 1), ids[torch.randperm(tokens), None])
    x = torch.randn(tokens, layer.hidden_size).to(dtype)
    with simulating_hopper(sms) as launches:
        config = layer.config(tokens, dtype=dtype, backend="triton").replace(**changes) if changes else None
        got = ours(x, *routing, backend="triton", config=config)
    hold(got, reference(x, *routing), layer.up.format, layer.activations)
    assert set(paths.split()) <= paths_of(launches)
    assert without is None or without not in paths_of(launches)
    return [kernel for kernel, _ in launches]


# Decode


@pytest.mark.parametrize(
    ("format", "stored", "activations", "dtype"),
    [
        ("fp16", {}, "auto", FP16),
        ("nvfp4", {}, "nvfp4", FP32),
        ("mxfp4", {}, "auto", FP16),
        ("mxfp8", {}, "mxfp8", BF16),
        ("int4", {"group_size": 64}, "auto", BF16),
        ("int4", {"group_size": 32}, "fp8", BF16),
        ("int4", {"group_size": 64, "symmetric": False}, "auto", BF16),
        ("int8", {"group_size": -1}, "int8", BF16),
    ],
)
def test_each_format_with_a_last_step_that_reaches_past_k(format, stored, activations, dtype):
    layer = make(format, 2, 192, 64, stored=stored, activations=activations)
    check(layer, (0, 3), "decode_gemm past-k", dtype=dtype)


# Weights that are converted in registers, most with a scale for each step's dot.
CONVERTED = {
    "w4a8": ("int4", {}, "fp8"),
    "w4a8-zeros": ("int4", {"symmetric": False, "dtype": FP16}, "fp8-ue8m0"),
    "w4a8-by-row": ("int4", {"group_size": -1, "symmetric": False}, "fp8"),
    "w8a8-groups": ("int8", {"symmetric": False}, "int8"),
    "int4-groups-of-32": ("int4", {"group_size": 32, "symmetric": False}, "none"),
    "int4-fp32-scales": ("int4", {"group_size": 32, "dtype": FP32}, "none"),
    "w4a8-fp32-scales": ("int4", {"dtype": FP32}, "fp8"),
    "w8a8-fp32-scales": ("int8", {"dtype": FP32}, "int8"),
    "int4-fp16-scales": ("int4", {"symmetric": False, "dtype": FP16}, "none"),
    "mxfp4-fp8": ("mxfp4", {}, "fp8"),
    "w8a16-block": ("fp8-block", {}, "none"),
    "w8a16-blocks-of-64": ("fp8-block", {"block": (64, 64)}, "none"),
    "w8a8-groups-of-64": ("int8", {"group_size": 64, "symmetric": False}, "int8"),
    "w8a16-channel": ("fp8-channel", {}, "none"),
    "fp16-bf16": ("fp16", {}, "none"),
}


@pytest.mark.parametrize(("gemm", "counts"), [("decode", (0, 3)), ("prefill", (70, 3))])
@pytest.mark.parametrize("recipe", CONVERTED)
def test_weights_that_are_converted(recipe, gemm, counts):
    format, stored, activations = CONVERTED[recipe]
    layer = make(format, 2, 256, 128, stored=stored, activations=activations)
    check(layer, counts, f"{gemm}_gemm")


@pytest.mark.parametrize(("tokens", "gemm"), [(1, "decode"), ((0, 3), "decode"), ((70, 3), "prefill")])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "mxfp4", "int4"])
def test_fp8_tokens_whose_last_group_is_half_of_one(format, tokens, gemm):
    check(make(format, 2, 320, 192, activations="fp8"), tokens, f"{gemm}_gemm past-k")


@pytest.mark.parametrize(("tokens", "gemm"), [((0, 3), "decode"), ((70, 3), "prefill")])
@pytest.mark.parametrize(
    ("block", "activations"),
    [((64, 64), "fp8"), ((64, 64), "none"), ((64, 128), "fp8"), ((128, 64), "fp8-ue8m0"), ((192, 192), "fp8")],
    ids=str,
)
def test_fp8_blocks_in_multiples_of_64(block, activations, tokens, gemm):
    layer = make("fp8-block", 2, 320, 192, stored={"block": block}, activations=activations)
    check(with_uneven_scales(layer), tokens, f"{gemm}_gemm past-k")


def test_a_lone_token_is_quantized_ahead_for_blocks_of_64():
    layer = make("fp8-block", 2, 256, 128, stored={"block": (64, 64)}, input_scales=(3 / 448, 8 / 448))
    check(with_uneven_scales(layer), 1, "decode_gemm quantize_units", without="quantizes-tokens")


def test_up_has_a_scale_for_each_step_and_gate_has_none():
    layer = make("int4", 2, 256, 128, stored={"symmetric": False}, activations="fp8")
    check(layer.replace(gate=matrices(2, 128, 256, "int4", symmetric=False, group_size=-1)), (0, 3), "decode_gemm")


def test_scaled_steps_in_a_tile_of_two_parts():
    check(make("mxfp4", 1, 256, 128, activations="fp8", biased=True), (90,), "prefill_gemm")


@pytest.mark.parametrize(
    ("format", "hidden", "spec"),
    [("bf16", 3136, GPT_OSS), *(("fp8-block", hidden, {"biased": True}) for hidden in (3072, 3200))],
)
def test_a_split_k(format, hidden, spec):
    layer = make(format, 1, hidden, 128 if format == "fp8-block" else 64, **spec)
    check(layer, 1, "decode_gemm splits", sms=16)


def test_float32_tokens_that_the_gemm_quantizes():
    layer = make("fp8-block", 2, 384, 128, act_fn="relu2")
    check(layer, 1, "decode_gemm quantizes-tokens refills", dtype=FP32, blocks=2, stages=2)


@pytest.mark.parametrize(
    ("format", "spec"),
    [
        ("int4", {"activations": "fp8"}),
        ("mxfp4", {"activations": "fp8"}),
        ("fp8-block", {"activations": "fp8-ue8m0"}),
        ("fp8-tensor", {"input_scales": (3 / 448, 2 / 448)}),
    ],
)
def test_both_gemms_quantize_a_lone_token_by_each_rule(format, spec):
    layer = make(format, 2, 384, 256, top_k=2, **spec)
    check(layer, 1, "decode_gemm quantizes-tokens", sms=132, without="quantize_units")


def test_thin_experts_in_blocks_and_overlapping():
    check(
        make("bf16", 4, 576, 64, act_fn="relu2"),
        (17, 0, 33, 1),
        "decode_gemm blocks past-n refills overlaps",
        sms=1,
        overlaps=True,
    )


def test_a_shared_expert_beside_routed_ones_that_rank_the_logits():
    shared = make("bf16", 1, 128, 192, score="sigmoid", renormalize=False)
    check(make("bf16", 5, 128, 64, top_k=2, shared_expert=shared), 1, "leads beside ranks")


@pytest.mark.parametrize("format", ["int4", "fp8-block"])
def test_slices_of_h_with_biases_and_a_shared_expert(format):
    shared = make("bf16", 1, 320, 64, score="sigmoid", renormalize=False)
    layer = make(format, 3, 320, 128, top_k=2, biased=True, shared_expert=shared)
    check(layer, 5, "leads beside", sms=132, slices=2)


def test_a_shard():
    check(make("fp8-channel", 6, 128, 128, top_k=2, held=(1, 4)), 9, "decode_gemm place_ids")


# Prefill


def relu2_prefill():
    check(make("bf16", 3, 192, 320, act_fn="relu2"), (161, 0, 70), "prefill_gemm past-n overlaps")


def test_experts_of_one_matrix():
    relu2_prefill()


@pytest.mark.parametrize("act_fn", ["swiglu", "relu2"])
def test_fp8_that_leaves_the_first_gemm_quantized(act_fn):
    layer = make("fp8-block", 2, 256, 384 if act_fn == "relu2" else 128, act_fn=act_fn, biased=True)
    check(layer, (65, 3), "prefill_gemm quantizes-results", dtype=FP32)


def test_two_stages_do_for_fp8_which_holds_one_while_it_awaits_the_next():
    check(with_uneven_scales(make("fp8-block", 1, 512, 256)), (65,), "prefill_gemm refills", stages=2)


@pytest.mark.parametrize(("tokens", "hidden", "paths"), [((65, 3), 256, "quantizes-results"), (1, 3072, "splits")])
def test_results_that_are_quantized_under_powers_of_two(tokens, hidden, paths):
    layer = make("fp8-block", 1 if tokens == 1 else 2, hidden, 128, activations="fp8-ue8m0")
    launched = check(layer, tokens, paths, sms=16 if tokens == 1 else 1)
    assert launched.count("quantize_units") == (tokens != 1)  # for the tokens, and never for down


def test_a_last_tile_wider_than_block_m_from_a_sorted_copy():
    layer = make("mxfp4", 1, 192, 64, **GPT_OSS)
    with simulating_hopper(1):
        first = layer.to("cpu").config(147, backend="triton").gate_up.replace(gathers=True, stages=2)
    check(layer, (145,), "prefill_gemm sort_rows refills", gate_up=first)


@pytest.mark.parametrize(("tokens", "gemm"), [(1, "decode"), ((0, 11), "decode"), ((70, 3), "prefill")])
def test_act_order_that_gate_and_up_have_in_common(tokens, gemm):
    layer = make("int4", 2, 256, 128, stored={"group_size": 64, "act_order": True}).to("cpu")
    same = labkit.quantize(layer.up.dequantize().bfloat16(), "int4", group_size=64, g_idx=layer.gate.parts()["g_idx"])
    gate, *ups = (replace(each, _encoding=each._encoding.packed()) for each in (layer.gate, layer.up, same))
    differing, common = (layer.replace(gate=gate, up=up) for up in ups)  # packed, as on a GPU
    check(differing, tokens, "generic_gemm permute_columns")
    check(common, tokens, f"{gemm}_gemm permute_columns")


def test_a_shared_expert_between_the_routed_gemms():
    shared = make("bf16", 1, 128, 64)
    check(make("int4", 2, 128, 128, shared_expert=shared), 60, "prefill_gemm", overlaps=True)


def test_a_kernel_beside_the_sort_is_given_nothing_that_the_sort_still_reads(monkeypatch):
    monkeypatch.setattr(permute, "_MOST_PAIRS_IN_ONE_LAUNCH", 0)
    layer, read, alive = make("fp8-block", 2, 128, 128).to("cpu"), [], []

    def watch(kernel, grid, arguments):
        if arguments.get("BESIDE_SORT"):
            alive.extend(each() is not None for each in read)
        read[:] = [weakref.ref(each) for each in arguments.values() if isinstance(each, torch.Tensor)]

    with simulating_hopper(), patch.object(launch, "_interpret", watch):
        layer(torch.ones(9, 128, dtype=BF16), backend="triton")
    assert alive == [True] * 3  # the ids, the counts and the ranks


# The simulator can fail


def test_a_job_counter_that_serves_both_gemms_is_noticed(monkeypatch):
    monkeypatch.setattr(fused_moe, "FIRST_QUEUE", permute.LAST_QUEUE)
    with pytest.raises(LabkitError, match="non-finite"):
        relu2_prefill()


def test_a_barrier_that_never_completes_is_a_failure(monkeypatch):
    monkeypatch.setattr(pipeline, "CONSUMERS", pipeline.CONSUMERS + 1)
    with pytest.raises(InterpreterError, match="can never complete"):
        relu2_prefill()
