"""What only a GPU can show: real sizes, graphs, streams, repeatability and packing."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.kernels import fused_moe, launch
from labkit.layer import Origin
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    check_experts,
    expert_weights,
    hold,
    matrices,
    randn,
    routing,
    same_bits,
)

pytestmark = pytest.mark.gpu

RECIPES = [
    ("bf16", "auto"),
    ("nvfp4", "auto"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "fp8"),
    ("fp8-block", "auto"),
    ("int4", "auto"),
    ("int8", "auto"),
    ("fp32", "auto"),  # narrowed to the tokens' bfloat16 in registers
]
each_recipe = pytest.mark.parametrize(("format", "activations"), RECIPES)


def make_layer(format, experts, top_k, hidden, inner, **options):
    (gate, up), down = expert_weights(experts, hidden, inner, format, apart=True)
    router = randn(experts, hidden, scale=hidden**-0.5)
    return labkit.MoELayer(gate, up, down, router, top_k, renormalize=True, **options)


def qwen3(format, activations):
    """Qwen3-30B-A3B's layer size."""
    return make_layer(format, 128, 8, 2048, 768, activations=activations)


@each_recipe
@pytest.mark.parametrize("tokens", [1, 16, 128, 704, 2000, 8192])
def test_qwen3_is_right_and_gives_the_same_bits_twenty_times(format, activations, tokens):
    layer = qwen3(format, activations)
    x = randn(tokens, 2048)
    chosen = layer.route(x)
    got = layer.routed(x, *chosen)
    hold(got, layer.reference.routed(x, *chosen), format, activations)
    for _ in range(20):
        assert same_bits(layer(x), got)


@each_recipe
def test_a_token_has_the_same_bits_alone_and_in_a_batch(format, activations):
    layer = qwen3(format, activations)
    x = randn(8192, 2048)
    alone = layer(x[:1], config="batch-invariant")
    for tokens in (16, 128, 704, 8192):
        assert same_bits(layer(x[:tokens], config="batch-invariant")[:1], alone), tokens


@pytest.mark.parametrize(
    ("format", "activations", "dtype"),
    [
        *(("bf16", "none", dtype) for dtype in (BF16, FP16, FP32)),
        *((format, "none", FP32) for format in ("int4", "fp16")),
        ("fp32", "fp8", BF16),
    ],
    ids=str,
)
def test_so_has_one_whose_operands_are_split_into_terms(format, activations, dtype):
    layer = make_layer(format, 16, 2, 1024, 384, activations=activations)
    layer = layer.replace(router=randn(16, 1024, dtype=FP32, scale=0.03))
    x = randn(4096, 1024, dtype=dtype)
    calls = [
        partial(layer, config="batch-invariant"),
        partial(fused_moe.router_logits, router=layer.router, config="batch-invariant"),
        partial(labkit.matmul, w=layer.up[0], out_dtype=FP32, activations=activations),
    ]
    few = [call(x[:8]) for call in calls]
    for tokens in (128, 704, 1100, 4096):
        hold(layer(x[:tokens]), layer.reference.routed(x[:tokens], *layer.route(x[:tokens])), format, activations)
        assert all(same_bits(call(x[:tokens])[:8], want) for call, want in zip(calls, few, strict=True)), tokens


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "int8"])
def test_float32_tokens_keep_their_precision_over_long_rows(format):
    """With one sign, so that a tensor core's habit of cutting its sums would add up."""
    weight, x = labkit.quantize(randn(128, 16384).abs(), format), randn(100, 16384, dtype=FP32).abs()
    exact = x.double() @ weight.dequantize().double().T
    assert (labkit.matmul(x, weight) / exact - 1).abs().max() < 3e-6


@pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4"])
def test_thin_experts_split_k_unless_the_call_is_batch_invariant(format):
    layer = make_layer(format, 32, 8, 7168, 256, shared_expert=make_layer(format, 1, 1, 7168, 256))
    x = randn(600, 7168)
    assert layer.config(1).gate_up.splits > 1 or not layer.config(1).tuned
    alone = layer(x[:1], config="batch-invariant")
    for tokens in (1, 8, 64, 600):
        got = layer(x[:tokens])
        hold(got, layer.reference(x[:tokens]), format)
        assert same_bits(layer(x[:tokens]), got)
        assert same_bits(layer(x[:tokens], config="batch-invariant")[:1], alone), tokens


@pytest.mark.parametrize(
    ("routed", "shared", "score"),
    [
        ("nvfp4", "nvfp4", "softmax"),
        ("fp8-block", "fp8-block", "sigmoid"),
        ("int4", "bf16", "sigmoid"),
        ("bf16", "fp8-block", "softmax"),
    ],
)
@pytest.mark.parametrize("tokens", [1, 12, 128, 3000])
@pytest.mark.clean_scratch
def test_a_shared_expert_beside_the_routed_ones_reads_only_its_own_call(routed, shared, score, tokens):
    """In a graph the calls reuse one another's scratch, and each kernel starts before the one ahead of it has ended."""
    shared_expert = make_layer(shared, 1, 1, 2048, 1536, score=score).replace(renormalize=False)
    layer = make_layer(routed, 128, 8, 2048, 768, shared_expert=shared_expert)
    batches = [randn(tokens, 2048) for _ in range(6)]
    want = [(layer(x), torch.cuda.synchronize())[0] for x in batches]
    apart = layer.reference.routed(batches[0], *layer.route(batches[0])) + shared_expert.reference(batches[0])
    hold(want[0], apart, "fp8-block" if "fp8-block" in (routed, shared) else routed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [layer(x) for x in batches]
    for _ in range(20):
        graph.replay()
        assert all(map(same_bits, got, want))


@each_recipe
@pytest.mark.parametrize("tokens", [16, 704])
def test_graphs_and_streams_with_no_wait_for_the_device(format, activations, tokens):
    layer = qwen3(format, activations)
    if activations == "nvfp4":
        layer = layer.replace(input_scales=(0.002, 0.002))
    first, second = randn(2, tokens, 2048)
    expected = [layer(first), layer(second)]

    x = first.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(x)
    other_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(other_graph):
        other_captured = layer(first)
    x.copy_(second)
    layer(first)
    other_graph.replay()
    graph.replay()
    assert same_bits(captured, expected[1])
    assert same_bits(other_captured, expected[0])

    results = []
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in (first, second):
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append(layer(batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(same_bits, results, expected))


def test_a_kernel_that_failed_to_compile_in_a_thread_is_never_skipped():
    @triton.jit
    def broken(x):
        tl.static_assert(False, "planted")

    x = randn(1)
    call = partial(launch.launch, broken, (1,), x.device, x=x)
    launch.compile_side_by_side(call, x)
    for _ in range(2):
        with pytest.raises(triton.CompilationError, match="planted"):
            call()


@pytest.mark.parametrize("tokens", [1, 128, 2000])
def test_every_entry_point_takes_the_same_gemms(tokens):
    layer, x = qwen3("nvfp4", "auto"), randn(tokens, 2048)
    weights, chosen = ((layer.gate, layer.up), layer.down), layer.route(x)
    held = {role: getattr(layer, role)[:16] for role in ("gate", "up", "down")}
    shard = layer.replace(**held, _origin=Origin(held=tuple(range(16))))

    def gemms_of(call):
        launched = []
        with launch.watching_launches(lambda launch: launched.append(launch[0])):
            call()
        return [kernel for kernel in launched if "gemm" in kernel.name][-2:]

    whole = gemms_of(lambda: labkit.fused_moe(x, *weights, randn(tokens, 128, dtype=FP32), 8, renormalize=True))
    assert gemms_of(lambda: layer(x)) == whole
    routed = gemms_of(lambda: labkit.fused_experts(x, *weights, *chosen))
    assert gemms_of(lambda: layer.routed(x, *chosen)) == routed
    for kernels in (routed, gemms_of(lambda: shard(x))):
        assert [kernel.name for kernel in kernels] == [kernel.name for kernel in whole]
    hold(shard.routed(x, *chosen), shard.reference.routed(x, *chosen), "nvfp4")


def test_offsets_past_two_to_the_31():
    tokens, hidden = 65_600, 4096
    w1, w2 = expert_weights(8, hidden, 128, "bf16")
    x = randn(tokens, hidden)
    weights, ids = routing(tokens, 8, 8)
    ends = torch.cat([torch.arange(64), torch.arange(tokens - 64, tokens)]).to(DEVICE)
    got = labkit.fused_experts(x, w1, w2, weights, ids)[ends]
    hold(got, labkit.reference.fused_experts(x[ends], w1, w2, weights[ends], ids[ends]), "bf16")
    narrow = randn(tokens, 128)
    hold(
        labkit.routed_matmul(narrow, w2, ids)[ends], labkit.reference.routed_matmul(narrow[ends], w2, ids[ends]), "bf16"
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "int8", "fp8-block"])
def test_weights_stay_small_and_give_back_their_bytes(format):
    values = randn(3, 192, 384)
    on_cpu = labkit.quantize(values.cpu(), format)
    for weight in (on_cpu.to(DEVICE), labkit.quantize(values, format), on_cpu.to(DEVICE).to("cpu")):
        assert weight.nbytes <= 1.07 * on_cpu.nbytes
        assert torch.equal(weight.dequantize().cpu(), on_cpu.dequantize())
        for name in ("codes", "scales"):
            assert same_bits(weight.parts()[name].cpu(), on_cpu.parts()[name])


def test_the_interpreter_and_the_gpu_take_turns_in_one_process():
    weight, x = matrices(1, 64, 64, "nvfp4")[0], randn(4, 64, dtype=FP32)
    want = labkit.reference.matmul(x, weight)
    for device in ("cpu", DEVICE, "cpu"):
        hold(labkit.matmul(x.to(device), weight.to(device), backend="triton"), want, "nvfp4")


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_all_tokens_on_one_of_many_experts(format):
    weights, ids = routing(3000, 128, 8)
    check_experts(randn(3000, 2048), *expert_weights(128, 2048, 768, format), weights, torch.full_like(ids, 77))


# DeepSeek-V4-Pro's size: 7168 x 3072, with a SwiGLU limit of 10


def variants_of(layer, x):
    """W4A16, and W4A4 with each token's own scales and with calibrated ones."""
    yield layer, "none"
    yield layer.with_activations("nvfp4"), "nvfp4"
    yield layer.with_activations("nvfp4", calibrate=x), "nvfp4"


@pytest.mark.parametrize("tokens", [4, 8192])
def test_deepseeks_shared_expert(tokens):
    layer = make_layer("nvfp4", 1, 1, 7168, 3072, swiglu_limit=10.0)
    x = randn(tokens, 7168, scale=4)
    weight_only = layer.reference(x)
    for variant, rounding in variants_of(layer, x):
        got = variant(x)
        hold(got, variant.reference(x), "nvfp4", rounding)
        assert labkit.compare(got, weight_only).cosine > 0.98


@pytest.mark.parametrize("tokens", [5, 8192])
def test_deepseeks_routed_experts_stacked_with_residuals(tokens):
    layer = make_layer("nvfp4", 48, 6, 7168, 3072, swiglu_limit=10.0)
    start = randn(tokens, 7168)
    for variant, rounding in variants_of(layer, start):
        state = start
        for _ in range(3):
            chosen = variant.route(state)
            got = variant.routed(state, *chosen)
            hold(got, variant.reference.routed(state, *chosen), "nvfp4", rounding)
            state = state + got
