"""Each activation, router, norm and projection that a family adds, against the reference."""

import json

import pytest
import torch

import labkit
from labkit.kernels import fused_moe, launch
from labkit.kernels.replay import Recording
from tests.kernels.compiling import compiling_for
from tests.kernels.support import BF16, DEVICE, FP32, hold, randn, same_bits

ACTIVATIONS = {
    "geglu": {"act_fn": "geglu"},
    "geglu-tanh, capped after": {"act_fn": "geglu-tanh", "swiglu_limit": 1.0, "clamp": "after"},
    "gpt-oss": {"act_fn": "gpt-oss", "swiglu_alpha": 1.3, "swiglu_limit": 1.5},
    "situ": {"act_fn": "situ", "gate_softcap": 2.0, "up_softcap": 25.0},
    "relu2": {"act_fn": "relu2"},
}
# A name with the value ... is one of the layer's extras.
ROUTERS = {
    "softmax, biased": {"selection_bias": ..., "renormalize": True},
    "softmax, best of groups": {"groups": 4, "kept_groups": 2, "group_score": "max"},
    "softmax, two best of groups": {"groups": 2},
    "logits": {"score": "sigmoid", "rank_by": "logits"},
    "logits, biased": {"score": "sigmoid", "rank_by": "logits", "selection_bias": ...},
    "capped": {
        "score": "sigmoid",
        "logit_scale": 0.7,
        "logit_softcap": 2.0,
        "renormalize": True,
        "renormalize_eps": 0.1,
    },
    "2-norm": {"renormalize": True, "renormalize_p": 2.0, "expert_scale": ...},
    "sparsemixer": {"score": "sparsemixer", "jitter": 0.2},
}
LATENT = {"latent_down": ..., "latent_up": ...}
STRUCTURES = {
    "llama 4": {"weight_on_input": True, "score": "sigmoid", "rank_by": "logits", "top_k": 1},
    "weighted inputs": {"weight_on_input": True, "score": "sigmoid"},
    "longcat": {"zero_experts": 3},
    "nemotron": {"act_fn": "relu2", **LATENT},
    "kimi k3": {"output_norm": ..., **LATENT},
    "gemma": {"router_norm": ..., "input_norm": ..., "output_norm": ...},
    "ergo": {"expert_norm": ..., "final_norm": ...},
    "muse": {"input_norm": ..., "expert_norm": ..., "expert_norm_gain": "before", **LATENT},
}


def make_layer(options, *, experts=8, hidden=96, width=32, dtype=FP32, shared=True):
    latent = hidden * 2 // 3 if "latent_up" in options else hidden
    rows = experts + options.get("zero_experts", 0)
    spec = {"top_k": 3, "renormalize": False} | {name: value for name, value in options.items() if value is not ...}

    def matrix(*shape):
        return randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5)

    def stacks(count, inputs):
        gate = None if spec.get("act_fn") == "relu2" else matrix(count, width, inputs)
        return gate, matrix(count, width, inputs), matrix(count, inputs, width)

    sizes = {"router_norm": hidden, "final_norm": hidden, "input_norm": latent, "output_norm": latent}
    sizes |= {"selection_bias": rows, "expert_scale": rows, "expert_norm": (experts, latent)}
    extras = {name: 0.5 + torch.rand(size, device=DEVICE, dtype=dtype) for name, size in sizes.items()}
    extras |= {"latent_down": matrix(latent, hidden), "latent_up": matrix(hidden, latent)}
    activation = {"act_fn": spec.get("act_fn", "swiglu")}
    return labkit.MoELayer(
        *stacks(experts, latent),
        matrix(rows, hidden),
        **spec,
        shared_expert=labkit.MoELayer(*stacks(1, hidden), None, 1, renormalize=False, **activation) if shared else None,
        extras={name: extras[name] for name, value in options.items() if value is ...},
    )


def check_routed(layer, x, format, backend="triton"):
    routing = layer.reference.route(x)
    hold(layer.routed(x, *routing, backend), layer.reference.routed(x, *routing), format, backend=backend)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_from_tiny_tokens_to_huge_ones(name):
    layer = make_layer(ACTIVATIONS[name] | {"top_k": 1, "scaling": 2.0}, experts=1, shared=False)
    x = randn(6, 96, dtype=FP32) * torch.tensor([1e-4, 0.1, 1, 3, 30, 1e3], device=DEVICE)[:, None]
    for backend in ("triton", "torch"):
        check_routed(layer, x, "fp32", backend)


@pytest.mark.parametrize("name", ROUTERS)
def test_routers(name):
    layer, x = make_layer(ROUTERS[name], experts=12, shared=False), randn(9, 96, dtype=FP32, scale=2)
    want = layer.reference.route(x)
    for backend in ("triton", "torch"):
        weights, ids = layer.route(x, backend=backend)
        assert torch.equal(ids, want[1])
        torch.testing.assert_close(weights, want[0], rtol=2e-5, atol=0)


@pytest.mark.parametrize("name", STRUCTURES)
def test_what_lies_around_the_experts(name):
    layer, x = make_layer(STRUCTURES[name], experts=4), randn(96, 3, dtype=FP32).T
    for backend in ("triton", "torch"):
        hold(layer(x, backend=backend), layer.reference(x), "fp32")
        assert layer(x[:0], backend=backend).shape == (0, 96)


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_layer_of_any_structure_can_be_changed_and_saved(name, tmp_path):
    layer, x = make_layer(STRUCTURES[name]), randn(16, 96, dtype=FP32)
    changed = layer.quantize("fp8-channel").with_activations("fp8", calibrate=x).replace(scaling=1.0).to(DEVICE)
    assert changed.input_scales and changed.nbytes < layer.nbytes
    assert 0.01 < labkit.compare(changed.reference(x), layer.reference(x)).rel_l2 < 0.2
    check_routed(changed, x, "fp8-channel", "torch")

    labkit.save_moe(changed, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["labkit"]["format"] == 2
    assert same_bits(labkit.load_moe(tmp_path, device=DEVICE).reference(x), changed.reference(x))


def test_the_kernels_around_the_experts_compile_for_hopper():
    options = STRUCTURES["ergo"] | STRUCTURES["longcat"] | ROUTERS["2-norm"] | ROUTERS["sparsemixer"]
    layer = make_layer(options | ACTIVATIONS["situ"], hidden=128, width=128, dtype=BF16, shared=False).to("cpu")
    with compiling_for(90) as kernels:
        layer(torch.ones(1, 128, dtype=BF16), backend="triton")
    assert {"decode_gemm", "spread_rows", "sum_rows", "zero_expert_rows", "add_rms_norm_rows"} <= {
        each.name for each in kernels
    }


@pytest.mark.parametrize("act_fn", ["swiglu", "relu2"])
def test_each_persistent_gemm_has_a_counter_of_its_own(act_fn, monkeypatch):
    """With a shared one, down would skip all the jobs that the first GEMM has counted."""
    layer = make_layer({"act_fn": act_fn}, hidden=256, width=256, dtype=BF16, shared=False).to("cpu")
    tasks = []
    with compiling_for(90, sms=8), monkeypatch.context() as patched:
        patched.setattr(launch, "_run", lambda kernel, grid, device, given: tasks.append(given.get("task")))
        patched.setattr(fused_moe, "compile_side_by_side", lambda call, x: None)
        layer.routed(torch.ones(900, 256, dtype=BF16), torch.ones(900, 3), torch.zeros(900, 3).long(), "triton")
    first, second = [task for task in tasks if task]
    assert first.schedule is second.schedule and first.QUEUE != second.QUEUE


@pytest.mark.parametrize(
    "fields", [{"model_type": "muse_spark", "moe_hidden_size": 32}, {"model_type": "longcat_flash"}]
)
def test_a_shard_with_ids_that_name_none_of_its_experts(fields, tmp_path):
    sizes = {"hidden_size": 48, "moe_intermediate_size": 16, "expert_ffn_hidden_size": 16, "num_experts": 4}
    zero = {"zero_expert_num": 2} if fields["model_type"] == "longcat_flash" else {}
    (tmp_path / "config.json").write_text(json.dumps(sizes | fields | zero | {"num_experts_per_tok": 3}))
    shard = labkit.random_layer(tmp_path, experts=[2, 0], device=DEVICE)
    x, weights = randn(3, 48), randn(3, 3)
    ids = torch.tensor([[0, 1, 2], [-1, 3, 1], [len(shard.router) - 1, 2, 2]], device=DEVICE)
    hold(shard.routed(x, weights, ids, "triton"), shard.reference.routed(x, weights, ids), "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("name", [*ACTIVATIONS, *STRUCTURES])
def test_on_the_tuned_kernels(name, format):
    layer = make_layer((ACTIVATIONS | STRUCTURES)[name], experts=32, hidden=1536, width=640, dtype=BF16).quantize(
        format
    )
    for tokens in (1, 40, 4000):
        assert layer.config(tokens).tuned or torch.cuda.get_device_capability() != (9, 0)
        check_routed(layer, randn(tokens, 1536), format)


@pytest.mark.gpu
@pytest.mark.clean_scratch
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", [*ROUTERS, *STRUCTURES])
def test_a_call_is_launches_alone_and_works_in_a_graph(name, tokens, monkeypatch):
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *arguments: replays.append(1) or replay(*arguments))
    layer = make_layer((ROUTERS | STRUCTURES)[name], experts=32, hidden=384, width=128, dtype=BF16)
    x = randn(tokens, 384)
    first, _, third = (layer(x) for _ in range(3))
    assert replays and same_bits(first, third)
    hold(first, layer.reference(x), "bf16")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer(x)
    graph.replay()
    assert same_bits(captured, first)
