"""The six operations as a caller meets them: what they take, what they return and what they refuse."""

import inspect
import math

import numpy as np
import pytest
import torch

import labkit
from labkit import LabkitError, kernels, quantize, reference
from tests.formats.oracle import random
from tests.reference import oracle
from tests.reference.oracle import assert_close, matrices

OPERATIONS = ["route", "fused_moe", "fused_experts", "routed_matmul", "quantize_activations", "matmul"]
PRODUCTS = ["fused_moe", "fused_experts", "routed_matmul", "matmul"]
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]

both = pytest.mark.parametrize("ops", [reference, labkit], ids=["reference", "torch"])


def arguments_of(name, tokens=5):
    gate, up, down = matrices()
    w1 = torch.cat([gate, up], 1)
    x, logits = random(tokens, 32, seed=9), random(tokens, 4, seed=8)
    weights, ids = logits.topk(2)
    return {
        "route": {"router_logits": logits, "top_k": 2},
        "fused_moe": {"x": x, "w1": w1, "w2": down, "router_logits": logits, "top_k": 2},
        "fused_experts": {"x": x, "w1": w1, "w2": down, "topk_weights": weights, "topk_ids": ids},
        "routed_matmul": {"x": x, "w": gate, "topk_ids": ids},
        "quantize_activations": {"x": x, "format": "nvfp4"},
        "matmul": {"x": x, "w": gate[0]},
    }[name]


def call(ops, name, arguments=None, **changes):
    """The result as one tensor."""
    result = getattr(ops, name)(**(arguments or arguments_of(name)) | changes)
    if name == "route":
        return torch.cat([each.float() for each in result], 1)
    return result.dequantize() if name == "quantize_activations" else result


def with_tensors(arguments, change):
    return {name: change(value) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}


@pytest.fixture(params=[torch.float64, torch.bfloat16])
def set_another_default_dtype(request):
    yield lambda: torch.set_default_dtype(request.param)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_reference_takes_the_same_arguments(name):
    ours, theirs = (list(inspect.signature(getattr(ops, name)).parameters.values()) for ops in (labkit, reference))
    # The reference may not import the kernels' MoEConfig, so it takes any `config`.
    ours = [each.replace(annotation=object) if each.name == "config" else each for each in ours]
    assert [each for each in theirs if each.name != "intermediate"] == ours
    assert len(theirs) - len(ours) == name.startswith("fused")


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_results_have_xs_dtype_and_references_float32(name, dtype):
    x = arguments_of(name)["x"].to(dtype)
    got, want = call(labkit, name, x=x), call(reference, name, x=x)
    assert (got.dtype, want.dtype) == (dtype, torch.float32)
    assert_close(got, want, max(torch.finfo(dtype).eps / 2, 1e-5))  # on a CPU only the result is rounded


def test_matmuls_output_dtype():
    x, w = arguments_of("matmul").values()
    rounded = labkit.quantize_activations(x, "fp8")
    assert labkit.matmul(rounded, w).dtype == torch.bfloat16
    assert labkit.matmul(quantize(x, "fp16"), w).dtype == torch.float16
    assert labkit.matmul(rounded, w, out_dtype=torch.float16).dtype == torch.float16
    assert reference.matmul(rounded, w, out_dtype=torch.float16).dtype == torch.float32
    assert_close(labkit.matmul(x.half(), w, out_dtype=torch.float32), oracle.array(x.half()) @ oracle.array(w).T)


@both
@pytest.mark.parametrize("name", OPERATIONS)
def test_how_tensors_are_held_changes_nothing_and_none_is_written_to(ops, name):
    arguments = arguments_of(name)
    want = call(ops, name, arguments)
    strided = with_tensors(arguments, lambda tensor: torch.stack([tensor, tensor], -1)[..., 0])
    assert_close(call(ops, name, strided), want)
    trained = with_tensors(arguments, lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()))
    assert not call(ops, name, trained).requires_grad
    with torch.inference_mode():
        frozen = with_tensors(arguments, torch.clone)
        assert torch.equal(call(ops, name, trained), want)
    assert torch.equal(call(ops, name, frozen), want)
    assert with_tensors(arguments, torch.Tensor.tolist) == with_tensors(arguments_of(name), torch.Tensor.tolist)


@both
@pytest.mark.parametrize(("format", "activations"), [("fp8-block", "fp8-ue8m0"), ("nvfp4", "nvfp4"), ("int4", "none")])
def test_the_default_dtype_changes_nothing(ops, format, activations, set_another_default_dtype):
    arguments = arguments_of("fused_moe")

    def run():
        weights = {name: quantize(arguments[name], format) for name in ("w1", "w2")}
        return call(ops, "fused_moe", arguments, **weights, activations=activations)

    want = run()
    set_another_default_dtype()
    torch.testing.assert_close(run(), want, rtol=0, atol=0)


@both
@pytest.mark.parametrize("activations", ["none", "fp8", "nvfp4"])
def test_zero_tokens(ops, activations):
    shapes = [call(ops, name, arguments_of(name, 0), activations=activations).shape for name in PRODUCTS]
    assert shapes == [(0, 32), (0, 32), (0, 2, 48), (0, 48)]
    assert [each.shape for each in ops.route(torch.ones(0, 4), 2)] == [(0, 2), (0, 2)]
    assert ops.quantize_activations(torch.ones(0, 32), "fp8").dequantize().shape == (0, 32)


@both
@pytest.mark.parametrize(
    "same",
    [
        {"top_k": np.int64(2)},
        {"top_k": torch.tensor(2)},
        {"renormalize": np.True_},
        {"renormalize": 1},
        {"swiglu_limit": np.float32(1)},
        {"swiglu_limit": torch.tensor(1)},
        {"clamp": "After", "activations": "NVFP4", "backend": "Torch"},
        {"input_scales": [torch.tensor(0.25), np.float32(0.5)]},
        {"input_scales": torch.tensor([0.25, 0.5], requires_grad=True)},
        {"input_scales": np.array([0.25, 0.5])},
        {"w1": list(matrices()[:2])},
        {"router_logits": random(5, 4, seed=8).double()},
    ],
    ids=lambda same: next(iter(same)),
)
def test_arguments_as_people_pass_them(ops, same):
    options = {"renormalize": True, "swiglu_limit": 1.0, "clamp": "after", "activations": "nvfp4"}
    arguments = arguments_of("fused_moe") | options | {"input_scales": (0.25, 0.5)}
    assert torch.equal(call(ops, "fused_moe", arguments, **same), call(ops, "fused_moe", arguments))


@both
def test_ids_may_be_int32_and_weights_any_float(ops):
    arguments = arguments_of("fused_experts")
    weights = arguments["topk_weights"].bfloat16()
    got = call(ops, "fused_experts", topk_weights=weights, topk_ids=arguments["topk_ids"].int())
    assert torch.equal(got, call(ops, "fused_experts", topk_weights=weights.double()))


@both
@pytest.mark.parametrize("name", ["fused_experts", "routed_matmul"])
@pytest.mark.parametrize("bad", [4, -2])
def test_an_id_of_no_expert_is_named_by_its_position(ops, name, bad):
    arguments = arguments_of(name)
    arguments["topk_ids"][3, 1] = bad
    with pytest.raises(LabkitError, match=rf"topk_ids holds {bad} at \[3, 1\]: expected an expert from 0 to 3, or -1"):
        call(ops, name, arguments)


@both
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        *(("route", {"top_k": bad}, "top_k is .* from 1 to the 4 experts") for bad in (0, 5, 2.0, True, None)),
        ("route", {"renormalize": "false"}, "renormalize is 'false'"),
        ("route", {"router_logits": torch.ones(4)}, r"expected \[T, E\]"),
        ("route", {"renormalise": True}, "route has no argument 'renormalise': did you mean 'renormalize'"),
        ("fused_moe", {"inplace": True}, "no argument 'inplace': it takes x, w1"),
        ("fused_moe", {"x": np.ones((5, 32))}, "x is a ndarray"),
        ("fused_moe", {"x": torch.ones(5, 32).long()}, "x has dtype int64"),
        ("fused_moe", {"x": torch.ones(5, 31)}, r"x has shape \[5, 31\]: expected \[T, 32\]"),
        ("fused_moe", {"x": torch.ones(1, 5, 32)}, r"expected \[T, 32\]"),
        ("fused_moe", {"x": torch.tensor(1.0)}, r"x has shape \[\]"),
        ("fused_moe", {"x": torch.ones(5, 32, device="meta")}, "on cpu and x on meta"),
        ("fused_moe", {"w1": torch.ones(4, 95, 32)}, r"expected \[E, 2I, H\]"),
        ("fused_moe", {"w1": torch.ones(4, 96, 32).double()}, "w1 has dtype float64"),
        ("fused_moe", {"w1": torch.ones(4, 96, 32).to(torch.float8_e4m3fn)}, "w1 has dtype float8_e4m3fn"),
        ("fused_moe", {"w1": matrices()}, "w1 has 3 items"),
        ("fused_moe", {"w1": matrices()[1:]}, "expected one shape"),
        ("fused_moe", {"w2": torch.ones(4, 48, 32)}, r"expected \[E, H, I\] = \[4, 32, 48\]"),
        ("fused_moe", {"w2": torch.ones(4, 32, 48, device="meta")}, "cpu, cpu and meta"),
        ("fused_moe", {"router_logits": torch.ones(5, 3)}, r"router_logits has shape \[5, 3\]: expected \[5, 4\]"),
        ("fused_moe", {"router_logits": torch.ones(5, 4, device="meta")}, "router_logits is on meta"),
        *(("fused_moe", {"swiglu_limit": bad}, "swiglu_limit is") for bad in (0, -1, math.nan, "7", True)),
        ("fused_moe", {"clamp": "both"}, "unknown clamp 'both'"),
        ("fused_moe", {"activations": "checkpoint"}, "unknown activations"),
        ("fused_moe", {"input_scales": (1.0, 1.0)}, "activations are not rounded"),
        ("fused_moe", {"activations": "fp8", "input_scales": 1.0}, r"expected \(for gate and up, for down\)"),
        ("fused_moe", {"activations": "fp8", "input_scales": (1.0, 0.0)}, r"input_scales\[1\] is 0.0"),
        ("fused_experts", {"topk_ids": torch.ones(5, 2)}, "topk_ids has dtype float32"),
        ("fused_experts", {"topk_ids": torch.ones(5).long()}, r"expected \[5, k\]"),
        ("fused_experts", {"topk_ids": torch.ones(5, 0).long()}, r"expected \[5, k\]"),
        ("fused_experts", {"topk_weights": torch.ones(5, 3)}, r"topk_weights has shape \[5, 3\]"),
        ("fused_experts", {"topk_weights": torch.ones(5, 2, device="meta")}, "topk_weights is on meta"),
        ("matmul", {"w": torch.ones(1, 8, 32)}, "expected one matrix"),
        ("matmul", {"out_dtype": "float16"}, "out_dtype is 'float16'"),
        ("matmul", {"x": quantize(torch.ones(5, 16), "nvfp4")}, r"expected \[T, 32\]"),
        ("matmul", {"x": torch.ones(5, 24), "w": torch.ones(8, 24), "activations": "nvfp4"}, "multiple of 16"),
    ],
)
def test_refusals(ops, name, changes, message):
    with pytest.raises(LabkitError, match=message):
        call(ops, name, **changes)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_unknown_back_end_or_keyword(name):
    with pytest.raises(LabkitError, match="unknown backend 'cuda': expected one of auto, triton, torch"):
        call(labkit, name, backend="cuda")
    with pytest.raises(TypeError, match="did you mean 'backend'"):
        call(labkit, name, backends="torch")


def test_without_triton_only_asking_for_it_fails(monkeypatch):
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    assert kernels.backend_name("auto", torch.device("cuda")) == "torch"
    with pytest.raises(LabkitError, match="Triton is not installed"):
        call(labkit, "matmul", backend="triton")


@pytest.mark.parametrize(("capability", "want"), [((7, 5), "torch"), ((8, 0), "triton"), ((12, 0), "triton")])
def test_auto_takes_the_kernels_on_a_recent_gpu_and_then_leaves_the_ids_unread(monkeypatch, capability, want):
    monkeypatch.setattr(kernels, "find_spec", lambda name: object())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    gpu = torch.device("cuda")
    assert kernels.backend_name("auto", gpu) == want
    assert kernels.backend_name("auto", torch.device("cpu")) == "torch"
    assert kernels.should_check_ids("auto", gpu, False) == (want == "torch")
    assert kernels.should_check_ids("auto", gpu, True)
