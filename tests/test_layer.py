"""MoELayer against float64, on the PyTorch back end and through its reference."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch

from labkit import LabkitError, MoELayer, QuantizedTensor, compare, quantize
from labkit.layer import Origin, StoredActivations
from tests.formats.oracle import as_bytes, described, e4m3, nvfp4, random
from tests.reference import oracle
from tests.reference.oracle import array, assert_close, by_token, matrices

X = random(6, 32, seed=9)
ROUTER = random(4, 32, seed=8) / 8
TABLE = torch.tensor([[0, 1], [3, 3], [2, 0]])
TOKEN_IDS = torch.tensor([2, 0, 1, 1, 0, 2])
HASHED = {"score": "sqrtsoftplus", "extras": {"hash_table": TABLE}}

both = pytest.mark.parametrize("side", [lambda layer: layer.reference, lambda layer: layer], ids=["reference", "torch"])


def make(**options):
    return MoELayer(*matrices(), ROUTER, 2, renormalize=True, **options)


def make_shared(router=None, **options):
    return MoELayer(*matrices(1, inner=16, seed=20), router, 1, renormalize=False, **options)


def make_shard(held, shared=None, traits=None):
    own = [each[list(held)] for each in matrices()]
    return MoELayer(*own, ROUTER, 2, renormalize=True, shared_expert=shared, _origin=Origin(held), **(traits or {}))


def routing_of(x=X):
    return oracle.route(array(x) @ array(ROUTER).T, 2, True)


def routed_output(layer, x=X, **options):
    return oracle.experts(x, layer.gate, layer.up, layer.down, *routing_of(x), **options)


def shared_output(shared, **options):
    return oracle.experts(X, shared.gate, shared.up, shared.down, np.ones((6, 1)), np.zeros((6, 1), int), **options)


@both
def test_the_layer_its_router_and_its_routed_experts(side):
    layer = make(shared_expert=make_shared())
    weights, ids = side(layer).route(X)
    assert ids.tolist() == routing_of()[1].tolist()
    assert_close(weights, routing_of()[0])
    assert_close(side(layer).routed(X, weights, ids), routed_output(layer))
    assert_close(side(layer.shared_expert)(X), shared_output(layer.shared_expert))
    assert_close(side(layer)(X), routed_output(layer) + shared_output(layer.shared_expert))


@both
def test_a_shared_expert_with_a_sigmoid_gate(side):
    shared = make_shared(ROUTER[:1], score="sigmoid")
    layer = make(shared_expert=shared)
    gate = oracle.sigmoid(array(X) @ array(ROUTER[:1]).T)
    assert_close(side(layer)(X), routed_output(layer) + gate * shared_output(shared))


@both
def test_gpt_oss(side):
    def activate(gate, up):
        gate = np.minimum(gate, 1.5)
        return gate * oracle.sigmoid(1.702 * gate) * (np.clip(up, -1.5, 1.5) + 1)

    biases = {"gate": random(4, 48, seed=4), "up": random(4, 48, seed=5), "down": random(4, 32, seed=6)}
    extras = {"logit_bias": random(4, seed=7), **{f"{role}_bias": bias for role, bias in biases.items()}}
    layer = make(swiglu_limit=1.5, act_fn="gpt-oss", extras=extras)
    routing = oracle.route(array(X) @ array(ROUTER).T + array(extras["logit_bias"]), 2, True)
    assert_close(side(layer)(X), oracle.experts(X, *matrices(), *routing, activate, biases=biases.values()))
    with pytest.raises(LabkitError, match=r"the bias of gate has shape \[4, 48\]: expected \[4, 16\]"):
        layer.replace(**dict(zip(biases, matrices(inner=16), strict=True)))


@both
@pytest.mark.parametrize("shape", [(32,), (2, 3, 32), (1, 2, 3, 32), (0, 32), (2, 0, 32)])
def test_any_leading_dimensions(side, shape):
    layer = make(shared_expert=make_shared())
    count = math.prod(shape[:-1])
    x = X[:count].reshape(shape)
    weights, ids = side(layer).route(x)
    assert weights.shape == ids.shape == (*shape[:-1], 2)
    routed = routed_output(layer)[:count].reshape(shape)
    assert_close(side(layer)(x), routed + shared_output(layer.shared_expert)[:count].reshape(shape))
    assert_close(side(layer).routed(x, weights, ids), routed)
    assert_close(side(layer).routed(x, weights.reshape(-1, 2), ids.reshape(-1, 2)), routed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_results_have_xs_dtype_and_routing_is_float32_even_under_autocast(dtype):
    layer, x = make(), X.to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        weights, ids = layer.route(x)
        outputs = layer(x), layer.routed(x, weights, ids), layer.reference(x)
    assert [each.dtype for each in outputs] == [dtype, dtype, torch.float32]
    assert_close(weights, routing_of(x)[0])
    assert_close(outputs[0], routed_output(layer, x), max(torch.finfo(dtype).eps / 2, 1e-5))
    assert_close(outputs[2], routed_output(layer, x))


def test_intermediate_reaches_the_routed_and_the_shared_experts():
    layer = make(shared_expert=make_shared())
    options = {"intermediate": torch.bfloat16}
    routed = layer.reference.routed(X, *layer.reference.route(X), **options)
    assert torch.equal(layer.reference(X, **options), routed + layer.shared_expert.reference(X, **options))
    assert 1e-4 < np.linalg.norm(array(routed) - routed_output(layer)) / routed.norm() < 2e-2


@both
def test_a_hash_layer(side):
    layer = make(**HASHED)
    ids = TABLE[TOKEN_IDS].numpy()
    scores = np.take_along_axis(oracle.SCORES["sqrtsoftplus"](array(X) @ array(ROUTER).T), ids, 1)
    want = oracle.experts(X, *matrices(), scores / scores.sum(1, keepdims=True), ids).reshape(2, 3, 32)
    for token_ids in (TOKEN_IDS.int(), TOKEN_IDS.view(2, 3)):
        assert_close(side(layer)(X.view(2, 3, 32), token_ids), want)
    for bad, message in [
        (None, "pass input_ids"),
        (TOKEN_IDS[:5], r"input_ids has shape \[5\]"),
        (TOKEN_IDS + 1, r"holds 3 at \[0\]"),
        (TOKEN_IDS - 1, r"holds -1 at \[1\]"),
    ]:
        with pytest.raises(LabkitError, match=message):
            side(layer)(X, bad)


@both
def test_shards_route_over_all_experts_and_sum_to_the_layer(side):
    shared = make_shared()
    first, second = make_shard((2, 0), shared), make_shard((1, 3))
    weights, ids = routing_of()
    assert (second.num_experts, second.gate.shape[0]) == (4, 2)
    assert side(second).route(X)[1].tolist() == ids.tolist()
    assert_close(side(second)(X), oracle.experts(X, *matrices(), weights, np.where(ids % 2, ids, -1)))
    assert_close(side(first)(X) + side(second)(X), routed_output(make()) + shared_output(shared))
    assert not side(second).routed(X, torch.ones(6, 2), torch.tensor([[-1, 0]] * 6)).any()
    with pytest.raises(LabkitError, match="topk_ids holds 4"):
        side(second).routed(X, torch.ones(6, 1), torch.full((6, 1), 4))


def test_a_shard_maps_unchecked_ids_of_no_expert_to_none():
    assert make_shard((3, 1))._held_ids(torch.tensor([-9, -1, 0, 1, 3, 4, 99])).tolist() == [-1, -1, -1, 1, 0, -1, -1]


@both
def test_the_shard_of_no_experts_is_the_shared_expert_and_needs_no_token_ids(side):
    layer = make_shard((), make_shared(), HASHED)
    assert_close(side(layer)(X), shared_output(layer.shared_expert))
    calibrated = layer.quantize("nvfp4").merge_global_scales().with_activations("nvfp4", calibrate=X)
    alone = layer.shared_expert.quantize("nvfp4").merge_global_scales().with_activations("nvfp4", calibrate=X)
    assert torch.equal(side(calibrated)(X), side(alone)(X))


@both
def test_edits_to_plain_tensors_show_through(side):
    gate, up, down, router = map(torch.nn.Parameter, (*matrices(), ROUTER.flip(0)))
    layer = MoELayer(gate, up, down, router, 2, renormalize=True).replace(clamp="after")
    assert not side(layer)(X).requires_grad
    with torch.no_grad():
        gate[1] = 0
        router.copy_(ROUTER)
    down.data = 2 * down.data
    assert_close(side(layer)(X), oracle.experts(X, gate, up, down, *routing_of()))


def test_lone_matrices_make_a_layer_of_one_expert():
    gate, up, down = (each[0] for each in matrices(1))
    layer = MoELayer(gate, quantize(up, "nvfp4"), down, None, 1, renormalize=False)
    down.neg_()
    assert (layer.gate.shape, layer.up.shape) == ((1, 48, 32), (1, 48, 32))
    assert torch.equal(layer.down[0], down)
    assert_close(layer(X), shared_output(layer))


def test_what_a_layer_says_of_itself():
    layer = make(shared_expert=make_shared())
    assert (layer.hidden_size, layer.num_experts, layer.top_k, layer.input_scales) == (32, 4, 2, None)
    assert layer.nbytes == 4 * (3 * 4 * 48 * 32 + 4 * 32 + 3 * 16 * 32) + 2 * 32
    assert repr(layer) == "MoELayer(4 experts and a shared one, top-2, H 32, I 48, fp32 on cpu)"
    assert repr(layer.shared_expert).startswith("MoELayer(1 expert, top-1")
    assert repr(make_shard((1,)).quantize("nvfp4")) == "MoELayer(1 of 4 experts, top-2, H 32, I 48, nvfp4 on cpu)"


def test_options_are_kept_as_python_values():
    """save_moe writes them as JSON."""
    layer = make().replace(
        top_k=torch.tensor(3),
        renormalize=np.False_,
        swiglu_limit=np.float32(2),
        clamp="AFTER",
        activations="NVFP4",
        input_scales=torch.tensor([0.5, 0.25]),
    )
    kept = layer.top_k, layer.renormalize, layer.swiglu_limit, layer.clamp, layer.activations, layer.input_scales
    assert repr(kept) == "(3, False, 2.0, 'after', 'nvfp4', (0.5, 0.25))"


def test_copies_and_moves():
    layer = make_shard((0, 2), make_shared(), HASHED).quantize("nvfp4")
    for again in (copy.deepcopy(layer), layer.to("cpu")):
        assert torch.equal(again(X, TOKEN_IDS), layer(X, TOKEN_IDS))
    moved = make(shared_expert=make_shared()).quantize("int4").to("meta")
    assert {each.device.type for each in (moved.gate, moved.router, moved.shared_expert.down)} == {"meta"}


def test_replace_gives_a_new_layer_and_reaches_the_shared_expert():
    layer = make(shared_expert=make_shared())
    changed = layer.replace(swiglu_limit=1.0, clamp="after")
    activate = partial(oracle.swiglu, limit=1.0, clamp="after")
    want = routed_output(layer, activate=activate) + shared_output(layer.shared_expert, activate=activate)
    assert_close(changed(X), want)
    assert_close(layer(X), routed_output(layer) + shared_output(layer.shared_expert))
    assert layer.replace(top_k=4).route(X)[1].shape == (6, 4)
    with pytest.raises(AttributeError):
        layer.top_k = 3


def test_quantize_takes_each_matrix_alone_and_leaves_the_router():
    layer = make(shared_expert=make_shared())
    rounded = layer.quantize("int4", group_size=16, symmetric=False)
    assert rounded.router is layer.router
    for before, after in ((layer, rounded), (layer.shared_expert, rounded.shared_expert)):
        for role in ("gate", "up", "down"):
            want = quantize(getattr(before, role), "int4", group_size=16, symmetric=False)
            assert described(getattr(after, role).parts()) == described(want.parts())


def largest_into_down(layer, routing, x=X):
    seen = []
    record = (np.array, lambda inner: seen.append(np.abs(inner).max()) or inner)
    activate = partial(oracle.swiglu, limit=layer.swiglu_limit or math.inf)
    oracle.experts(x, layer.gate, layer.up, layer.down, *routing, activate, record)
    return max(seen)


@pytest.mark.parametrize(("activations", "largest_code"), [("nvfp4", 2688), ("fp8", 448)])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_calibration_takes_the_amax_that_enters_each_gemm(activations, largest_code, limit):
    layer = make(shared_expert=make_shared()).replace(swiglu_limit=limit).quantize("fp8-channel")
    got = layer.with_activations(activations, calibrate=X.view(2, 3, 32))
    to_shared = np.ones((6, 1)), np.zeros((6, 1), int)
    for part, routing in ((got, routing_of()), (got.shared_expert, to_shared)):
        want = np.array([X.abs().max(), largest_into_down(part, routing)]) / largest_code
        np.testing.assert_allclose(part.input_scales, want, rtol=1e-5)


@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
@pytest.mark.parametrize("alpha", [1.702, 0.1])
def test_calibration_keeps_clamped_values_off_a_rounding_tie(activations, alpha):
    """gpt-oss's clamp gives 8 and -6 times one number, and 6 / 8 of 448 lies midway between two FP8 values."""
    seeded = torch.Generator().manual_seed(0)
    gate, up, down, x = torch.randn(4, 64, 64, generator=seeded)
    layer = MoELayer(gate, up, down, None, 1, renormalize=True, act_fn="gpt-oss", swiglu_limit=7, swiglu_alpha=alpha)
    layer = layer.quantize("nvfp4").with_activations(activations, calibrate=(x := x.bfloat16()))
    want, (first, second) = layer.reference(x), layer.input_scales
    for last_bits in (1 - 1e-6, 1 + 1e-6):  # as by another machine's sigmoid
        assert compare(layer.replace(input_scales=(first, second * last_bits)).reference(x), want).median_row < 1e-5
    compare(layer(x, backend="triton"), want).check(activations=activations)


def test_calibration_on_a_given_routing_or_token_ids():
    layer = make(**HASHED)
    routing = torch.ones(6, 2), TABLE[TOKEN_IDS]
    for way in ({"routing": routing}, {"input_ids": TOKEN_IDS}):
        scale = layer.with_activations("fp8", calibrate=X, **way).input_scales[1]
        assert scale == pytest.approx(largest_into_down(layer, routing) / 448, rel=1e-5)


def test_auto_calibrates_only_the_part_that_rounds():
    routed_rounds = make().quantize("fp8-tensor").replace(shared_expert=make_shared())
    shared_rounds = make(shared_expert=make_shared().quantize("fp8-tensor"))
    layers = [layer.with_activations("auto", calibrate=X) for layer in (routed_rounds, shared_rounds)]
    static = [[part.input_scales is not None for part in (layer, layer.shared_expert)] for layer in layers]
    assert static == [[True, False], [False, True]]


@both
def test_static_scales_last_until_the_rounding_changes(side):
    static = make(activations="nvfp4", input_scales=(2e-3, 5e-3)).quantize("nvfp4").replace(clamp="after")
    assert_close(side(static)(X), routed_output(static, rounded=(by_token(nvfp4, 2e-3), by_token(nvfp4, 5e-3))))
    assert_close(side(static.with_activations("nvfp4"))(X), routed_output(static, rounded=[by_token(nvfp4)] * 2))
    assert_close(side(static.with_activations("none"))(X), routed_output(static))


def test_only_checkpoint_uses_the_files_scales():
    layer = make(_origin=Origin(stored=StoredActivations("nvfp4", (0.5, 0.25))))
    assert layer.input_scales is layer.with_activations("nvfp4").input_scales is None
    asked = layer.with_activations("Checkpoint")
    assert (asked.activations, asked.input_scales) == ("nvfp4", (0.5, 0.25))
    with pytest.raises(LabkitError, match="no scales to calibrate"):
        layer.with_activations("checkpoint", calibrate=X)
    with pytest.raises(LabkitError, match="brings its own input_scales"):
        layer.replace(activations="checkpoint", input_scales=(1.0, 1.0))


@pytest.mark.parametrize("ratio", [1.25, 10, 0.1])
def test_gate_and_up_keep_their_global_scales_until_they_are_merged(ratio):
    layer = make().quantize("nvfp4")
    parts = layer.up.parts() | {"global_scale": ratio * layer.gate.parts()["global_scale"]}
    layer = layer.replace(up=QuantizedTensor.from_parts("nvfp4", **parts))
    assert_close(layer(X), routed_output(layer))

    merged = layer.merge_global_scales()
    larger, smaller = ("up", "gate") if ratio > 1 else ("gate", "up")
    kept, before, after = (getattr(*each).parts() for each in ((layer, larger), (layer, smaller), (merged, smaller)))
    assert described(getattr(merged, larger).parts()) == described(kept)
    assert torch.equal(after["global_scale"], kept["global_scale"])
    assert as_bytes(after["codes"]) == as_bytes(before["codes"])
    shrunk = before["scales"].float() * (before["global_scale"] / kept["global_scale"])[:, None, None]
    assert after["scales"].float().flatten().tolist() == [e4m3(scale) for scale in shrunk.flatten().tolist()]


def test_merging_reaches_a_shared_expert_that_alone_is_nvfp4():
    shared = make(shared_expert=make_shared().quantize("nvfp4")).merge_global_scales().shared_expert
    gate, up, _ = matrices(1, inner=16, seed=20)
    want = pytest.approx(max(gate.abs().max(), up.abs().max()).item() / 2688)
    assert [each.parts()["global_scale"].item() for each in (shared.gate, shared.up)] == [want, want]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: make(swiglu_limt=2), "MoELayer has no argument 'swiglu_limt': did you mean 'swiglu_limit'"),
        (lambda: make().replace(topk=2), "did you mean 'top_k'"),
        (lambda: make().replace(top_k=5), "top_k is 5"),
        (lambda: make().replace(gate=None), "needs a gate"),
        (lambda: make().replace(router=None), "router is None"),
        (lambda: make().replace(router=ROUTER.T), r"router has shape \[32, 4\]: expected \[4, 32\]"),
        (lambda: make().replace(router=ROUTER.to("meta")), "the router is on meta"),
        (lambda: make(shared_expert=make()), "expected an MoELayer of one expert"),
        (lambda: make(shared_expert=True), "shared_expert is True"),
        (lambda: make(activations="checkpoint"), "not loaded from a checkpoint"),
        (lambda: make_shard((3,)).replace(router=ROUTER[:2]), r"expected \[4, 32\]"),
        (lambda: make_shard((3,)).replace(**dict(zip(("gate", "up", "down"), matrices(), strict=True))), "the 1 that"),
        (lambda: make()(X[:, :31]), r"x has shape \[6, 31\]"),
        (lambda: make()(X.tolist()), "x is a list"),
        (lambda: make()(X, "triton"), "input_ids is a str"),
        (lambda: make()(X, backend="cuda"), "unknown backend"),
        (lambda: make().reference(X, intermediates=None), "did you mean 'intermediate'"),
        (lambda: make().routed(X[0], torch.tensor(1.0), torch.tensor(0)), r"topk_ids has shape \[\]: expected \[k\]"),
        (lambda: make().to("gpu"), "device 'gpu' cannot be used"),
        (lambda: make().quantize("mxfp4"), "quantizing down: .* multiple of 32, not 48"),
        (lambda: make().merge_global_scales(), "only NVFP4"),
        (lambda: make().with_activations("auto", calibrate=X), "no scales to calibrate"),
        (lambda: make().with_activations("fp8", calibrate=True), "calibrate is a bool"),
        (lambda: make().with_activations("fp8", calibrate=X[:0]), "calibrate has no tokens"),
        (lambda: make().with_activations("fp8", calibrate=X / 0), r"calibrate holds -?inf at \[0, 0\]"),
        (lambda: make().with_activations("fp8", calibrate=X * 1e30), "the input of down on calibrate holds"),
        (lambda: make().with_activations("fp8", calibrate=X, routing=TABLE), "routing is a Tensor"),
        (lambda: make().with_activations("fp8", X, routing=(None, torch.full((6, 1), -1))), "no token of calibrate"),
    ],
)
def test_refusals(act, message):
    with pytest.raises(LabkitError, match=message):
        act()
