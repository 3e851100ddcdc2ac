"""Under `torch.compile(fullgraph=True)` every entry point gives the eager bits."""

from pathlib import Path

import numpy
import pytest
import torch

import labkit

GOLDEN = Path(__file__).parent / "golden"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Inductor's C++ for a CPU takes many seconds to build, and the ops are the same to it.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": BACKEND} | options)


def load(case, **options):
    return labkit.load_moe(GOLDEN / case, device=DEVICE, **options)


def tokens_for(layer, *leading):
    return torch.randn(*leading, layer.hidden_size, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3-bf16", {"experts": range(1, 3)}),
        ("deepseek-v3-bf16", {}),
        ("mixtral-fp8-static", {"activations": "checkpoint"}),
        ("qwen3-nvfp4-modelopt", {"activations": "checkpoint"}),
        ("qwen3-gptq-int4-actorder", {}),
        ("gpt-oss-mxfp4", {}),
        ("deepseek-v4-mxfp4-hash", {}),
    ],
)
def test_a_layer_at_changing_sizes(case, options):
    layer = load(case, **options)
    fast = compiled(layer)
    for leading in [(2, 3), (2, 3), (2, 3), (2, 5), (2, 7), (1,)]:
        x = tokens_for(layer, *leading)
        input_ids = torch.randint(4, leading, device=DEVICE)
        assert torch.equal(fast(x, input_ids), layer(x, input_ids))


def test_with_every_default():
    layer = load("qwen3-bf16").quantize("nvfp4")
    x = tokens_for(layer, 3).requires_grad_()
    got = torch.compile(layer)(x)
    assert torch.equal(got, layer(x))
    assert not got.requires_grad


def test_layers_of_one_shape_share_a_graph_and_keep_their_own_weights():
    first, second = (load("qwen3-bf16", layer=index) for index in (0, 1))
    x, fast = tokens_for(first, 3), compiled(lambda layer, x: layer(x))
    fast(first.quantize("int4"), x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for factor in (2, 3, 4):
            layer = second.replace(down=second.down.dequantize().bfloat16() * factor).quantize("int4")
            assert torch.equal(fast(layer, x), layer(x))


def test_an_edit_to_a_plain_weight_shows():
    gate, up, down = torch.randn(3, 2, 32, 32, device=DEVICE).bfloat16()
    layer = labkit.MoELayer(gate, up, down, gate[:, 0], 1, renormalize=False)
    x, fast = tokens_for(layer, 3), compiled(layer)
    for _ in range(4):
        down.mul_(2)
        assert torch.equal(fast(x), layer(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_operations_and_a_layers_parts(dynamic):
    layer = load("qwen3-bf16").quantize("fp8-block")
    w1, w2 = (layer.gate, layer.up), layer.down
    matrix = layer.gate[0]

    def everything(x, logits):
        chosen = labkit.route(logits, 2, renormalize=True)
        return (
            *chosen,
            labkit.fused_moe(x, w1, w2, logits, top_k=2, swiglu_limit=0.5, clamp="after"),
            labkit.fused_experts(x, w1, w2, *chosen, input_scales=[0.01, 0.02]),
            labkit.routed_matmul(x, layer.gate, chosen[1]),
            labkit.matmul(x, matrix, out_dtype=torch.float32),
            2 * layer.routed(x, *layer.route(x)),
        )

    x = tokens_for(layer, 5)
    logits = torch.randn(5, layer.num_experts, device=DEVICE)
    torch.testing.assert_close(compiled(everything, dynamic=dynamic)(x, logits), everything(x, logits), rtol=0, atol=0)


def test_quantized_tokens_break_the_graph_and_are_right():
    layer = load("qwen3-bf16")
    x, matrix = tokens_for(layer, 5), layer.gate[0]

    def product(x):
        return labkit.matmul(labkit.quantize_activations(x, "fp8", scale=numpy.float32(0.01)), matrix)

    assert torch.equal(compiled(product, fullgraph=False)(x), product(x))


def test_a_graph_break_never_leads_into_the_kernels():
    pytest.importorskip("triton")
    logits, top_k = torch.randn(3, 4, device=DEVICE), numpy.int64(2)
    got = compiled(lambda logits: labkit.route(logits, top_k, backend="triton"), fullgraph=False)(logits)
    torch.testing.assert_close(got, labkit.route(logits, top_k, backend="triton"), rtol=0, atol=0)


def test_bad_input_gets_the_eager_error():
    layer = load("qwen3-bf16")
    with pytest.raises(labkit.LabkitError, match=r"x has shape \[3, 7\]"):
        compiled(layer)(torch.ones(3, 7, device=DEVICE))


@pytest.mark.gpu
def test_with_cuda_graphs():
    layer = load("deepseek-v3-bf16").quantize("int4", group_size=32)
    fast = compiled(layer, mode="reduce-overhead")
    for x in tokens_for(layer, 5, 3):
        assert torch.equal(fast(x), layer(x))
