"""What a diagnosis says beside the name of the fault."""

import pytest
import torch
from torch.nn.functional import gelu, silu

import labkit
from labkit import LabkitError
from tests.golden.cases import Case


@pytest.fixture(scope="module")
def layer():
    loaded = Case("qwen3-bf16").load()
    return loaded.replace(**{role: getattr(loaded, role).dequantize() for role in ("gate", "up", "down")})


@pytest.fixture(scope="module")
def deepseek():
    return Case("deepseek-v3-bf16").load()


def tokens(layer, count=48, dtype=torch.bfloat16):
    return torch.randn(count, layer.hidden_size, generator=torch.Generator().manual_seed(0)).to(dtype)


def words_of(found):
    return " ".join(repr(found).split())


def by_stages(layer, x, routing, activation=silu):
    weights, ids = routing
    gate, up = (torch.einsum("th,tkih->tki", x.float(), each[ids].float()) for each in (layer.gate, layer.up))
    hidden = activation(gate) * up
    down = torch.einsum("tki,tkhi->tkh", hidden, layer.down[ids].float())
    stages = {"gate_out": gate, "up_out": up, "activation": hidden, "down_out": down}
    return (down * weights[..., None]).sum(1).to(x.dtype), {name: each.to(x.dtype) for name, each in stages.items()}


@pytest.mark.parametrize(("factor", "source"), [(2.5, "applied twice"), (0.4, "is missing")])
def test_a_gain_comes_with_its_factor_and_source(deepseek, factor, source):
    x = tokens(deepseek)
    weights, ids = deepseek.route(x)
    found = labkit.diagnose(deepseek, x, deepseek.routed(x, factor * weights, ids) + deepseek.shared_expert(x))
    assert (found.fault, found.part) == ("gain", "routed")
    assert found.factor == pytest.approx(factor, rel=1e-3)
    assert f"routed scaling of 2.5 {'is ' * (factor > 1)}{source}" in " ".join(repr(found).split())


def test_a_small_gain_cannot_hide_in_the_allowance_for_rounding(layer):
    x = tokens(layer)
    assert labkit.diagnose(layer, x, (1.01 * layer.reference(x)).bfloat16()).fault == "gain"


def test_missing_experts_and_dropped_rows_are_listed(deepseek):
    x = tokens(deepseek)
    weights, ids = deepseek.route(x)
    kept = ids.where(~torch.isin(ids, torch.tensor([2, 3, 11])), -1)
    found = labkit.diagnose(deepseek, x, deepseek.routed(x, weights, kept) + deepseek.shared_expert(x))
    assert (found.fault, found.experts) == ("expert-missing", (2, 3, 11))
    output = deepseek(x)
    output[32:] = 0
    found = labkit.diagnose(deepseek, x, output)
    assert (found.fault, found.tokens) == ("rows-dropped", tuple(range(32, 48)))
    assert labkit.diagnose(deepseek, x, deepseek.shared_expert(x)).fault == "all-zero"


def test_faults_that_give_the_same_output_are_all_mentioned(layer):
    top_1, x = layer.replace(top_k=1), tokens(layer, 1)
    (expert,) = top_1.route(x)[1].flatten().tolist()
    found = labkit.diagnose(top_1, x, 0 * x)
    assert found.fault == "all-zero"
    assert f"expert-missing (expert {expert}) and rows-dropped (token 0) would fit too" in words_of(found)
    x = tokens(layer, 2)
    assert top_1.route(x)[1][1] != expert
    found = labkit.diagnose(top_1, x, top_1(x) * torch.tensor([[0], [1]]))
    assert (found.fault, found.tokens) == ("rows-dropped", (0,))
    assert f"expert-missing (expert {expert}) would fit too" in words_of(found)


def test_rounding_is_suggested_only_for_an_error_that_it_could_cause(layer):
    x = tokens(layer)
    gross = words_of(labkit.diagnose(layer, x, x.flip(1)))
    plain, slight = (
        words_of(labkit.diagnose(each, x, each(x) + 0.03 * each(x).std() * x.flip(1)))
        for each in (layer, layer.quantize("fp8-channel").with_activations("none"))
    )
    assert "residual" in gross and "quantize its activations" not in gross
    assert "quantize its activations" in slight and "quantize its activations" not in plain


def test_an_unknown_error_is_located(layer):
    x = tokens(layer)
    output = layer(x)
    output[:, 64:96] *= -1
    found = labkit.diagnose(layer, x, output)
    assert (found.fault, found.channels) == ("unknown", tuple(range(64, 96)))
    assert "expert-missing" in repr(found)  # it was tried, though no expert came near

    down = layer.down.clone()
    down[4] = down[1]
    found = labkit.diagnose(layer, x, layer.replace(down=down)(x))
    assert (found.fault, found.experts, found.channels) == ("unknown", (4,), ())
    assert found.tokens == tuple((layer.route(x)[1] == 4).any(1).nonzero().flatten().tolist())


def test_it_never_guesses(layer):
    x = tokens(layer)
    right, swapped = layer(x), layer.replace(gate=layer.up, up=layer.gate)(x)
    noise = torch.randn(right.shape, generator=torch.Generator().manual_seed(1))
    noisy = (right * (1 + 0.02 * noise)).bfloat16()
    two_faults = 2 * swapped
    nearly_a_fault = (swapped * (1 + 0.02 * noise)).bfloat16()
    for output in (noisy, two_faults, nearly_a_fault, right.roll(1, 1)):
        assert labkit.diagnose(layer, x, output).fault == "unknown"


def test_ties_and_near_ties_are_no_fault_but_a_wrong_expert_is(layer):
    x = tokens(layer)
    for nudge, kind in ((0, "ties"), (1e-3, "flips")):
        router = layer.router.float()
        router[5] = router[0] * (1 - nudge)
        twins = layer.replace(router=router)
        weights, ids = twins.route(x)
        alone = ((ids == 0).any(1) != (ids == 5).any(1)).nonzero().flatten()
        traded = ids.where((ids != 0) & (ids != 5), 5 - ids)
        found = labkit.diagnose(twins, x, twins.routed(x, weights, traded))
        assert found.fault is None and len(alone)
        assert getattr(found, kind) == found.ties + found.flips == tuple(alone.tolist())
        given = labkit.diagnose(twins, x, twins.routed(x, weights, traded), routing=(weights, traded))
        assert (given.flips, given.ties) == (found.flips, found.ties) and repr(given).startswith("Right")
    assert labkit.diagnose(layer, x, layer.routed(x, weights, traded)).fault == "wrong-experts"


def test_a_given_routing_stands_in_for_the_router(deepseek):
    x = tokens(deepseek)
    routing = torch.full((len(x), 2), 0.5), torch.tensor([3, -1]).expand(len(x), 2)
    routed = deepseek.routed(x, *routing)
    assert labkit.diagnose(deepseek, x, routed + deepseek.shared_expert(x), routing=routing).fault is None
    assert labkit.diagnose(deepseek, x, routed, routing=routing).fault == "shared-expert-missing"
    assert labkit.diagnose(deepseek.replace(shared_expert=None), x, routed, routing=routing).fault is None


def test_a_right_output_is_doubtful_beside_a_wrong_routing_or_stage(layer):
    x = tokens(layer, 8)
    weights, ids = layer.route(x)
    for routing, words in (((weights / 2, ids), "0.5 times"), ((weights, ids.roll(1, 0)), "picks other experts")):
        found = labkit.diagnose(layer, x, layer.routed(x, *routing), routing=routing)
        assert found.fault is None and repr(found).startswith("Doubtful") and words in words_of(found)
    found = labkit.diagnose(layer, x, layer(x), stages={"router_logits": -x @ layer.router.T})
    assert found.fault is None and repr(found).startswith("Doubtful")


@pytest.mark.parametrize("experts", [range(4, 9), ()])
def test_a_shard(experts):
    shard = Case("deepseek-v3-bf16").load(experts=experts)
    x = tokens(shard)
    assert labkit.diagnose(shard, x, shard(x)).fault is None
    assert labkit.diagnose(shard, x, 3 * shard(x)).fault == "gain"


def test_a_pass_is_weak_until_the_input_reaches_the_clamp(layer):
    clamped, x = layer.replace(swiglu_limit=50.0), tokens(layer)
    found = labkit.diagnose(clamped, x, clamped(x))
    assert found.weak and found.missed == ("clamp-after-silu", "no-clamp")
    assert "gate-up-swapped" in found.caught and "nibbles-swapped" not in found.caught
    assert "cut 0 values" in repr(found)
    clamped = layer.replace(swiglu_limit=1.0)
    found = labkit.diagnose(clamped, x, clamped(x))
    assert found.fault is None and not found.weak


def test_the_first_bad_stage(layer):
    x = tokens(layer)
    routing = layer.route(x)

    def stage(output, stages):
        return labkit.diagnose(layer, x, output, routing=routing, stages=stages).stage

    output, stages = by_stages(layer, x, routing)
    stages["router_logits"] = x @ layer.router.T
    assert stage(output, stages) is None
    assert stage(2 * output, stages) == "output"
    assert stage(*by_stages(layer, x, routing, gelu)) == "activation"
    assert stage(*by_stages(layer.replace(up=2 * layer.up), x, routing)) == "up_out"
    assert stage(*by_stages(layer.replace(down=2 * layer.down), x, routing)) == "down_out"


def test_tensors_as_people_save_them(layer):
    x = tokens(layer)
    output = layer(x)
    assert labkit.diagnose(layer, x.float(), output.double()).fault is None
    assert labkit.diagnose(layer, x.view(2, 24, -1), output).fault is None
    weights, ids = (each.view(2, 24, -1) for each in layer.route(x))
    assert labkit.diagnose(layer, x, output, routing=(weights, ids.to(torch.uint32))).fault is None
    assert "The output is in bfloat16" in repr(labkit.diagnose(layer, 1.0001 * x.float(), output))
    x[3, 0] = torch.nan
    output = layer(x)
    assert labkit.diagnose(layer, x, output).fault is None
    output[7, 5] = torch.inf
    found = labkit.diagnose(layer, x, output)
    assert (found.fault, found.tokens, found.channels) == ("non-finite", (7,), (5,))


def test_bad_input(layer):
    x = tokens(layer)
    for arguments, options, message in [
        (("folder", x, x), {}, "expected an MoELayer"),
        ((layer, x, x[1:]), {}, "output has shape"),
        ((layer, x, x.T), {}, "output has shape"),
        ((layer, x, (x, x)), {}, "output is a tuple"),
        ((layer, x[:0], x[:0]), {}, "no data"),
        ((layer, x * torch.nan, x), {}, "no data"),
        ((layer, x, x), {"routing": x}, "expected the pair"),
        ((layer, x, x), {"routing": layer.route(x)[::-1]}, "topk_ids has dtype"),
        ((layer, x, x), {"stages": {"gate": x}}, "unknown stage"),
        ((layer, x, x), {"stages": {"gate_out": x}}, "give the routing"),
        ((layer, x, x), {"stages": {"router_logits": x}}, "stage router_logits has shape"),
    ]:
        with pytest.raises(LabkitError, match=message):
            labkit.diagnose(*arguments, **options)
