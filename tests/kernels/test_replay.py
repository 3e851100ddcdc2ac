"""A replayed call launches just what working it out again would."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaLauncher
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
from labkit.kernels import entry_points, fused_moe, launch, replay, triton_compat
from labkit.kernels.replay import Recording
from labkit.kernels.sm90.pipeline import row_descriptor
from tests.kernels.support import (
    DEVICE,
    FP32,
    expert_weights,
    hold,
    matrices,
    randn,
    routing,
    same_bits,
    shuffled_groups,
)

pytestmark = pytest.mark.clean_scratch
GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def repeated(monkeypatch):
    """The recordings that were replayed. Without a GPU, the interpreter stands in for compiled kernels."""
    if DEVICE.type == "cpu":
        _pretend_to_compile(monkeypatch)
    seen = []
    original = Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self, given: seen.append(self) or original(self, given))
    return seen


def _pretend_to_compile(monkeypatch):
    def at_addresses(original, given):
        """The recorded argument, with each tensor moved to the address that a repeat gave for it."""
        if isinstance(original, torch.Tensor):
            storage = torch._C._construct_storage_from_data_pointer(given, original.device, len(replay._span(original)))
            return torch.tensor([], dtype=original.dtype).set_(storage, 0, original.shape, original.stride())
        if hasattr(original, "block_shape"):
            return type(original).from_tensor(at_addresses(original.base, given), original.block_shape)
        if isinstance(original, tuple):
            items = list(map(at_addresses, original, given))
            return type(original)(*items) if hasattr(original, "_fields") else tuple(items)
        return given

    def interpret(kernel, grid, arguments):
        token = launch._launching_on.set(interpreter)
        with torch.utils._python_dispatch._disable_current_modes():
            launch._interpret(kernel, grid, {name: arguments[name] for name in kernel.arg_names})
        launch._launching_on.reset(token)

    def run(kernel, grid, device, arguments):
        def run_again(*words):
            given = zip(kernel.arg_names, words[-1], strict=True)
            interpret(kernel, grid, {name: at_addresses(arguments[name], each) for name, each in given})

        interpret(kernel, grid, arguments)
        return SimpleNamespace(run_again=run_again, function=0, metadata=SimpleNamespace(tensordesc_meta=[None, None]))

    monkeypatch.setattr(launch, "_keep_shared_memory", lambda function: None)

    def launcher_of(kernel, grid):
        own = []
        return kernel.run_again, [None] * (triton_compat.STREAM + 1) + [own], own

    interpreter = launch.INTERPRETER
    monkeypatch.setattr(launch, "card_of", lambda device: interpreter._replace(interpreted=False))
    monkeypatch.setattr(launch, "_run", run)
    monkeypatch.setattr(replay, "launcher_of", launcher_of)
    monkeypatch.setattr(replay, "descriptor_encoder", lambda *form: lambda address: [address])
    monkeypatch.setattr(entry_points, "_can_replay_on", lambda device: True)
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


@pytest.mark.each_triton
def test_a_replay_calls_the_c_launcher_as_triton_does(monkeypatch):
    calls = []
    wrapper = CudaLauncher.__new__(CudaLauncher)
    scratch = {f"{kind}_scratch_{field}": 0 for kind in ("global", "profile") for field in ("size", "align")}
    named = {name: name for name in ("launch_cooperative_grid", "launch_pdl", "arg_annotations", "kernel_signature")}
    vars(wrapper).update(scratch | named, gsan_enabled=False, launch=partial(lambda *launch: calls.append(launch)))
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace())
    wrapper(2, 3, 1, "stream", "function", "metadata", None, None, None, 7, 8)

    kernel = SimpleNamespace(run=wrapper, function="function", packed_metadata="metadata")
    function, arguments, own = triton_compat.launcher_of(kernel, (2, 3))
    own += [7, 8]
    arguments[triton_compat.STREAM] = "stream"
    function(*(tuple(each) if each is own else each for each in arguments))
    assert calls[0] == calls[1]


def _strided(matrix):
    return matrix.T.contiguous().T


ENTRY_POINTS = {
    "layer": lambda layer, x, chosen: layer(x, backend="triton"),
    "route": lambda layer, x, chosen: layer.route(x, backend="triton")[0],
    "float16": lambda layer, x, chosen: layer(x.half(), backend="triton"),
    "strided": lambda layer, x, chosen: layer(_strided(x), backend="triton"),
    # On a CPU the ids are checked, which is more than a recording can hold.
    "routed": lambda layer, x, chosen: layer.routed(x, *map(_strided, chosen)),
}


@pytest.mark.parametrize(
    ("entry", "case", "experts"),
    [
        *((entry, "qwen3-bf16", None) for entry in ("layer", "route", "float16", "strided")),
        ("layer", "qwen3-bf16", range(1, 4)),
        ("layer", "deepseek-v3-bf16", None),
        on_gpu_only("routed", "qwen3-bf16", None),
        on_gpu_only("routed", "qwen3-nvfp4-ct", range(1, 4)),
        on_gpu_only("layer", "gpt-oss-mxfp4", None),
        on_gpu_only("layer", "qwen3-gptq-int4-actorder", None),
    ],
)
def test_each_entry_point_is_one_replay_with_the_first_calls_bits(entry, case, experts, repeated):
    layer = labkit.load_moe(GOLDEN / case, device=DEVICE, experts=experts)
    x, other = randn(2, 2, layer.hidden_size)
    call = partial(ENTRY_POINTS[entry], layer)
    first = call(x, layer.reference.route(x))
    call(other, layer.reference.route(other))
    assert not repeated
    assert same_bits(call(x, layer.reference.route(x)), first)
    assert len(repeated) == 1


def small_layer(format, *, stored=None, biased=(), **options):
    gate, up, down = (matrices(3, 128, 128, format, **stored or {}) for _ in range(3))
    extras = {f"{role}_bias": randn(3, 128) for role in biased}
    return labkit.MoELayer(gate, up, down, randn(3, 128, scale=0.1), 2, renormalize=True, extras=extras, **options)


@pytest.mark.parametrize("format", ["bf16", "fp8-block", *map(on_gpu_only, ["int4", "int8", "nvfp4", "mxfp4"])])
def test_a_models_layers_share_a_recording_and_each_reads_its_own_weights(format, repeated):
    x = randn(3, 128)
    for _ in range(4):
        layer = small_layer(format, biased=["down"])
        hold(layer(x, backend="triton"), layer.reference(x), format)
        arguments = (x, (layer.gate, layer.up), layer.down, randn(3, 3), 1)
        hold(labkit.fused_moe(*arguments, backend="triton"), labkit.reference.fused_moe(*arguments), format)
    assert len(repeated) == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"scaling": 2.0},
        {"swiglu_limit": 0.5},
        {"input_scales": (0.002, 0.001)},
        {"biased": ["up"]},
        {"stored": {"block": (128, 64)}},
    ],
    ids=str,
)
def test_a_layer_that_differs_in_more_than_its_weights_does_not_share(changes, repeated):
    x, options = randn(3, 128), {"biased": ["gate"], "input_scales": (0.01, 0.01)}
    for layer in (small_layer("fp8-block", **each) for each in (options, options, options, options | changes)):
        hold(layer(x, backend="triton"), layer.reference(x), "fp8-block")
    assert len(repeated) == 1


def test_shards_of_one_size_each_find_their_own_experts(repeated):
    for first in (0, 1, 2, 0, 0):
        shard = labkit.load_moe(GOLDEN / "qwen3-bf16", device=DEVICE, experts=range(first, first + 2))
        x = randn(4, shard.hidden_size)
        hold(shard(x, backend="triton"), shard.reference(x), "bf16")
    assert len(repeated) == 1


@pytest.mark.gpu
def test_gate_and_up_with_one_order_of_columns_do_not_share_with_those_that_have_two(repeated):
    x = randn(3, 128)
    for orders in (1, 2, 1, 2, 1, 2):
        stored = {"g_idx": shuffled_groups(3, 128, 32)} if orders == 1 else {"act_order": True}
        layer = small_layer("int4", stored={"group_size": 32} | stored)
        hold(layer(x), layer.reference(x), "int4")
    assert len(repeated) == 2
    assert repeated[0] is not repeated[1]


def test_layers_share_a_recording_wherever_their_weights_lie_in_one_buffer(repeated):
    arena, x, logits = randn(6, 2, 64, 64, scale=0.1), randn(1, 64), randn(1, 2)
    for gate, up, down in [(0, 1, 2), (0, 5, 3), (4, 2, 5), (1, 3, 0)]:
        arguments = (x, (arena[gate], arena[up]), arena[down], logits, 1)
        hold(labkit.fused_moe(*arguments, backend="triton"), labkit.reference.fused_moe(*arguments), "bf16")
    assert len(repeated) == 2


def test_weights_stay_where_they_are_under_another_default_device(repeated):
    weight, x = matrices(1, 128, 128, "fp8-block")[0], randn(2, 128)
    with torch.device("meta"):
        labkit.matmul(x, weight, backend="triton")
    for _ in range(2):
        hold(labkit.matmul(x, weight, backend="triton"), labkit.reference.matmul(x, weight), "fp8-block")
    assert len(repeated) == 1


def test_gate_and_up_may_be_views_of_one_tensor(repeated):
    x, logits, w2 = randn(1, 64), randn(1, 2), randn(2, 64, 32, scale=0.1)
    for step in (1, 1, 1, -1):  # the last has them the other way round, which the recording must notice
        arguments = (x, randn(2, 64, 64, scale=0.1).chunk(2, 1)[::step], w2, logits, 1)
        hold(labkit.fused_moe(*arguments, backend="triton"), labkit.reference.fused_moe(*arguments), "bf16")
    assert len(repeated) == 1


def test_a_layer_follows_its_plain_tensors_to_new_memory(repeated):
    def layer_of(experts, router, **more):
        stacks = (randn(experts, *shape, scale=0.1) for shape in [(32, 64), (32, 64), (64, 32)])
        return labkit.MoELayer(*stacks, router, 1, renormalize=False, **more)

    layer = layer_of(3, randn(3, 64), shared_expert=layer_of(1, None))
    for _ in range(2):
        layer(layer.router[None], backend="triton")  # a recording of this could mistake x for the router
    for _ in range(4):
        layer.down.data = randn(3, 64, 32, scale=0.1)
        layer.shared_expert.up.data = randn(1, 32, 64, scale=0.1)
        x = randn(1, 3, 64)
        hold(layer(x, backend="triton"), layer.reference(x), "bf16")
    assert len(repeated) == 2


def test_a_call_that_converts_or_checks_is_worked_out_each_time(repeated):
    w1, w2 = expert_weights(2, 64, 32, "bf16")
    weights, ids = routing(3, 2, 1)
    for _ in range(3):
        arguments = (randn(3, 64), w1, w2, randn(3, 2, dtype=torch.float64), 1)
        hold(labkit.fused_moe(*arguments, backend="triton"), labkit.reference.fused_moe(*arguments), "bf16")
        labkit.fused_experts(randn(3, 64), w1, w2, weights, ids, check_ids=True, backend="triton")
    assert not repeated
    with pytest.raises(labkit.LabkitError, match="topk_ids holds 2"):
        labkit.fused_experts(randn(3, 64), w1, w2, weights, torch.full_like(ids, 2), check_ids=True, backend="triton")


@pytest.mark.parametrize(("chunks", "repeats"), [(1, 1), (2, 0)])
def test_one_large_buffer_is_replayed_but_chunks_are_not_held_together(chunks, repeats, repeated, monkeypatch):
    tokens, top_k, hidden, inner = 4, 4, 256, 32
    results_bytes = 2 * tokens * top_k * hidden
    monkeypatch.setattr(fused_moe, "_CHUNK_VALUES", tokens * top_k * (hidden + inner))
    monkeypatch.setattr(replay, "_MOST_EXTRA_BYTES", results_bytes - 1)
    w1, w2 = expert_weights(top_k, hidden, inner, "bf16")
    for x in randn(3, chunks * tokens, hidden):
        arguments = (x, w1, w2, randn(len(x), top_k), top_k)
        hold(labkit.fused_moe(*arguments, backend="triton"), labkit.reference.fused_moe(*arguments), "bf16")
    assert len(repeated) == repeats


@pytest.mark.parametrize(
    "allocate",
    [
        partial(torch.empty, 256),
        partial(torch.empty, 2, 64, dtype=torch.int64),
        partial(torch.ones(1, dtype=torch.bfloat16).new_empty, 2, 256),
        partial(torch.ones(1).new_empty, 1024, dtype=torch.uint8),
    ],
)
@pytest.mark.parametrize(("limit", "fits"), [(1023, False), (1024, True)])
def test_a_buffer_counts_with_its_own_bytes(allocate, limit, fits, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_EXTRA_BYTES", limit)
    with replay._Watcher() as watcher:
        torch.empty(4096)
        assert allocate().nbytes == 1024
    assert watcher.replayable == fits


def test_a_call_that_is_too_large_to_record_never_holds_two_chunks(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_EXTRA_BYTES", 1023)
    made, alive = [], []

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            alive.append(sum(each() is not None for each in made))
            return func(*args, **kwargs)

    def call():
        for _ in range(3):
            scratch = torch.empty(1024, dtype=torch.uint8)
            made.append(weakref.ref(scratch))
            launch._watching.get()((None, (1,), (scratch,)))
            del scratch
        return ()

    with Counting():
        assert replay.record(call, []) == ((), None)
    assert set(alive) == {0}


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


@pytest.mark.each_triton
@pytest.mark.parametrize(
    "describe",
    [partial(row_descriptor, rows=64, depth=64), partial(TensorDescriptor.from_tensor, block_shape=[1, 64, 64])],
)
def test_a_descriptor_is_encoded_at_a_new_address(describe, monkeypatch):
    fills = dict.fromkeys(["fill_tma_descriptor", "fill_tma_descriptor_tiled"], lambda address, *form: address)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=SimpleNamespace(**fills)))
    descriptor = describe(torch.ones(2, 64, 128, dtype=torch.bfloat16))
    metadata = {"swizzle": 3, "elem_size": 2, "elem_type": 1, "block_size": descriptor.block_shape, "fp4_padded": False}
    assert triton_compat.descriptor_encoder(descriptor, metadata)(4096) == [
        4096,
        *descriptor.shape,
        *descriptor.strides,
    ]
