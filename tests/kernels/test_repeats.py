"""A repeated call launches just what working it out again would."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton

import labkit
from labkit.kernels import launching, relaunching, releases, repeats
from labkit.kernels.recording import Recording
from tests.kernels.support import DEVICE, FP32, expert_weights, hold, randn, routing, same_bits

CLEAN_SCRATCH = True  # poisoning it is an operation, and a call with one is not recorded


@pytest.fixture
def repeated(monkeypatch):
    """The recordings that were repeated. Without a GPU, the interpreter stands in for compiled kernels."""
    if DEVICE.type == "cpu":
        _pretend_to_compile(monkeypatch)
    elif not repeats.triton_was_tried():
        pytest.skip(f"calls are not repeated on Triton {triton.__version__}")
    seen = []
    repeat = Recording.repeat
    monkeypatch.setattr(Recording, "repeat", lambda self, tensors: seen.append(self) or repeat(self, tensors))
    return seen


def _pretend_to_compile(monkeypatch):
    def at_addresses(original, given):
        """The recorded argument, with each tensor moved to the address that a repeat gave for it."""
        if isinstance(original, torch.Tensor):
            storage = torch._C._construct_storage_from_data_pointer(given, original.device, original.nbytes)
            return torch.tensor([], dtype=original.dtype).set_(storage, 0, original.shape, original.stride())
        if hasattr(original, "block_shape"):
            return type(original).from_tensor(at_addresses(original.base, given), original.block_shape)
        if isinstance(original, tuple):
            items = list(map(at_addresses, original, given))
            return type(original)(*items) if hasattr(original, "_fields") else tuple(items)
        return given

    def interpret(kernel, grid, arguments):
        token = launching._launching_on.set(interpreter)
        with torch.utils._python_dispatch._disable_current_modes():
            launching._interpret(kernel, grid, {name: arguments[name] for name in kernel.arg_names})
        launching._launching_on.reset(token)

    def run(kernel, grid, device, arguments):
        def run_again(*launch):
            given = zip(kernel.arg_names, launch[13:], strict=True)
            interpret(kernel, launch[:3], {name: at_addresses(arguments[name], each) for name, each in given})

        def encoding_descriptors(launcher):
            return lambda *launch: pytest.fail(f"a repeat should call {launcher} itself")

        interpret(kernel, grid, arguments)
        has_descriptors = any(hasattr(each, "block_shape") for each in arguments.values())
        launch = encoding_descriptors(run_again) if has_descriptors else run_again
        launcher = SimpleNamespace(launch=launch, launch_cooperative_grid=False, launch_pdl=False)
        metadata = SimpleNamespace(tensordesc_meta=[None, None])
        return SimpleNamespace(run=launcher, function=None, packed_metadata=None, metadata=metadata)

    interpreter = launching.INTERPRETER
    monkeypatch.setattr(launching, "card_of", lambda device: interpreter._replace(interpreted=False))
    monkeypatch.setattr(launching, "_run", run)
    monkeypatch.setattr(relaunching, "make_tensordesc_arg", lambda descriptor, metadata: [descriptor.base.data_ptr()])
    monkeypatch.setattr(repeats, "_can_repeat_on", lambda device: True)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_stream=lambda index: 0))


def on_gpu_only(*values):
    """On a CPU these are packed at each call, which is more than a recording can hold."""
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("bf16", {}),
        ("fp8-block", {}),
        on_gpu_only("int4", {}),
        on_gpu_only("nvfp4", {"activations": "nvfp4", "input_scales": (0.002, 0.002)}),
    ],
)
def test_later_calls_are_repeats_and_right(format, options, mode, repeated):
    w1, w2 = expert_weights(2, 128, 64, format)
    results = []
    with mode():
        for x in randn(4, 5, 128):
            arguments = (x, w1, w2, randn(5, 2, dtype=FP32), 2)
            results.append((labkit.fused_moe(*arguments, backend="triton", **options), arguments))
    assert len(repeated) == 2
    for got, arguments in results:
        hold(got, labkit.reference.fused_moe(*arguments, **options), format, options.get("activations", "auto"))


@pytest.mark.parametrize(("release", "repeats_calls"), [("3.6.0", True), ("3.7.0", False), ("3.60.1", False)])
def test_other_releases_of_triton_get_the_ordinary_launch(release, repeats_calls, monkeypatch):
    monkeypatch.setattr(releases, "version", lambda package: release)
    monkeypatch.setattr(repeats, "triton_was_tried", releases.triton_was_tried.__wrapped__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert repeats._can_repeat_on(torch.device("cuda", 0)) == repeats_calls


def test_a_layer_follows_its_plain_tensors_to_new_memory(repeated):
    def layer_of(experts, router, **more):
        matrices = (randn(experts, *shape, scale=0.1) for shape in [(32, 64), (32, 64), (64, 32)])
        return labkit.MoELayer(*matrices, router, 1, renormalize=False, **more)

    layer = layer_of(3, randn(3, 64), shared_expert=layer_of(1, None))
    for _ in range(2):
        layer(layer.router[None], backend="triton")  # a recording of this would mistake x for the router
    for _ in range(2):
        layer.down.data = randn(3, 64, 32, scale=0.1)
        x = randn(1, 3, 64)
        hold(layer(x, backend="triton"), layer.reference(x), "bf16")
    assert len(repeated) == 3  # the shared expert twice, the routed ones once


def test_a_call_that_copies_or_checks_is_worked_out_each_time(repeated):
    w1, w2 = expert_weights(2, 64, 32, "bf16")
    weights, ids = routing(3, 2, 1)
    for _ in range(3):
        arguments = (randn(64, 3).T, w1, w2, randn(3, 2), 1)
        hold(labkit.fused_moe(*arguments, backend="triton"), labkit.reference.fused_moe(*arguments), "bf16")
        labkit.fused_experts(randn(3, 64), w1, w2, weights, ids, check_ids=True, backend="triton")
    assert not repeated
    with pytest.raises(labkit.LabkitError, match="topk_ids holds 2"):
        labkit.fused_experts(randn(3, 64), w1, w2, weights, torch.full_like(ids, 2), check_ids=True, backend="triton")


@pytest.mark.gpu
def test_threads_can_share_a_recording(repeated):
    w1, w2 = expert_weights(8, 512, 256, "fp8-block")
    logits = randn(4, 8)

    def call(x):
        with torch.cuda.device(x.device):
            return labkit.fused_moe(x, w1, w2, logits, 2)

    batches = list(randn(200, 4, 512))
    expected = list(map(call, batches))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same_bits, pool.map(call, batches), expected))
    assert len(repeated) == 398


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tokens"), [("bf16", 40), ("nvfp4", 40), ("fp8-block", 4000)])
def test_a_recording_keeps_no_weight_alive_and_works_in_a_graph(format, tokens, repeated):
    w1, w2 = expert_weights(8, 512, 256, format)
    x, logits = randn(tokens, 512), randn(tokens, 8)
    expected, _ = [labkit.fused_moe(x, w1, w2, logits, 2) for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = labkit.fused_moe(x, w1, w2, logits, 2)
    labkit.fused_moe(x.flip(0), w1, w2, logits, 2)
    graph.replay()
    assert same_bits(captured, expected)
    assert len(repeated) == 2

    stored = [weakref.ref(tensor) for tensor in w1._encoding.tensors().values()]
    del w1
    gc.collect()
    assert all(tensor() is None for tensor in stored)
