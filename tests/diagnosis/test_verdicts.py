"""A verdict cannot be mistaken, and friendly inputs hide no fault from `check_kernel`."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

import labkit
from labkit import LabkitError, notebook
from tests.golden.cases import Case


@pytest.fixture(scope="module")
def layer():
    return Case("mixtral-bf16").load()


def tokens(layer, count=32):
    return torch.randn(count, layer.hidden_size, generator=torch.Generator().manual_seed(0)).bfloat16()


def headline(result):
    return " ".join(line for line in repr(result).splitlines() if not line.startswith(" "))


def check(kernel, layer):
    return labkit.check_kernel(kernel, layer, replays=None)


def failed_cases(result):
    return [name for name, case in result.cases.items() if not case]


def kernel_of(layer):
    return lambda x, _w1, _w2, weights, ids: layer.routed(x, weights, ids)


def by_hand(activate):
    def kernel(x, w1, w2, weights, ids):
        out = torch.zeros(x.shape)
        for expert in range(len(w1)):
            rows, slots = torch.where(ids == expert)
            gate, up = (x[rows].float() @ w1[expert].float().T).chunk(2, 1)
            out[rows] += weights[rows, slots, None] * (activate(gate, up).float() @ w2[expert].float().T)
        return out.to(x.dtype)

    return kernel


def assert_verdicts(right, wrong, words):
    assert right and not wrong
    assert right.check() is None
    with pytest.raises(LabkitError, match=words):
        wrong.check()


def test_a_result_is_true_only_if_it_is_right(layer):
    x = tokens(layer)
    assert_verdicts(*(labkit.diagnose(layer, x, factor * layer(x)) for factor in (1, 2)), "Wrong, gain")
    right = check(labkit.fused_experts, layer)
    assert_verdicts(right, check(lambda *given: 2 * labkit.fused_experts(*given), layer), "Wrong, gain")
    assert_verdicts(right, check(lambda *_: 1 / 0, layer), "ZeroDivisionError")
    assert labkit.compare(x, -x)  # a measurement, with no verdict until it is checked
    assert notebook.error_budget(layer, x, layer.route(x))


def test_a_checkup_is_true_only_if_it_is_ok(tmp_path):
    golden = Case("mixtral-bf16").folder
    folder = shutil.copytree(golden, tmp_path / "model")
    weights = load_file(golden / "model.safetensors")
    weights[next(key for key in weights if ".experts.0." in key)][0, 0] = torch.nan
    save_file(weights, folder / "model.safetensors")
    assert_verdicts(labkit.checkup(golden), labkit.checkup(folder), "would break a run")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda weights, ids: (weights / 2, ids), "0.5 times"),
        (lambda weights, ids: (weights.flip(1), ids), "in the order of the ids"),
        (lambda weights, ids: (weights.index_fill(0, torch.tensor(3), 0.1), ids), "weights of token 3 are not"),
        (lambda weights, ids: (weights.index_fill(0, torch.tensor(3), torch.nan), ids), "token 3 are not finite"),
        (lambda weights, ids: (weights[:, :1].clone(), ids[:, :1].clone()), "picks other experts"),
    ],
)
def test_an_engines_wrong_routing_does_not_pass(layer, spoil, words, tmp_path):
    x = tokens(layer)
    weights, ids = spoil(*layer.route(x))
    output = layer.routed(x, weights, ids)
    found = labkit.diagnose(layer, x, output, routing=(weights, ids))
    assert not found and found.fault is None and words in " ".join(repr(found).split())
    save_file({"x": x, "output": output, "topk_weights": weights, "topk_ids": ids}, tmp_path / "dump.safetensors")
    saved = labkit.check_kernel(tmp_path / "dump.safetensors", layer)
    assert not saved and not saved.passed and saved.fault is None and saved.cases["saved"].status == "doubtful"


def test_a_shards_routing_may_leave_out_the_experts_of_other_ranks():
    shard = Case("mixtral-bf16").load(experts=[0, 1])
    x = tokens(shard)
    weights, ids = shard.route(x)
    assert labkit.diagnose(shard, x, shard(x), routing=(weights, ids.where(ids < 2, -1)))


def test_the_headline_of_a_pass_says_what_it_could_not_show(layer):
    x = tokens(layer)
    assert headline(labkit.diagnose(layer, x, layer(x))) == "Right."
    one = labkit.diagnose(layer, x[:1], layer(x[:1]))
    assert one and one.weak and "cannot show expert-missing" in headline(one)
    # Only gate reaches this limit, so a kernel that leaves up unclamped would pass.
    lopsided = layer.replace(up=layer.up.dequantize() / 100, swiglu_limit=0.5)
    assert "no-clamp" in headline(labkit.diagnose(lopsided, x, lopsided(x)))
    x[2] = torch.nan
    assert "leaving out the non-finite token 2" in headline(labkit.diagnose(layer, x, layer(x)))

    hashed = Case("deepseek-v4-mxfp4-hash").load()
    x, input_ids = tokens(hashed, 4), torch.arange(4)
    found = labkit.diagnose(hashed, x, hashed(x, input_ids), routing=hashed.route(x, input_ids))
    assert found.weak and "a wrong routing" in headline(found)


@pytest.mark.parametrize(
    ("name", "activations", "limit"),
    [
        ("mixtral-bf16", "none", 4.0),
        ("mixtral-bf16", "none", 10.0),
        ("deepseek-v4-nvfp4-router", "checkpoint", 10.0),
    ],
)
def test_a_clamp_after_silu_is_found_and_a_right_kernel_is_cleared_of_it(name, activations, limit, tmp_path):
    layer = Case(name).load(activations=activations).replace(swiglu_limit=limit)
    wrong = labkit.check_kernel(kernel_of(layer.replace(clamp="after")), layer, replays=tmp_path)
    assert wrong.fault == labkit.check_kernel(wrong.replay, layer).fault == "clamp-after-silu"
    right = check(kernel_of(layer), layer)
    assert right and not right.weak and "clamp-after-silu" in right.diagnosis.caught


@pytest.mark.parametrize(
    "rounded_silu",
    [
        lambda gate: silu(gate.bfloat16()),
        lambda gate: silu(gate).half(),
        lambda gate: gate * (1 + torch.tanh(gate / 2).half().float()) / 2,
    ],
)
def test_a_kernel_whose_silu_of_10_rounds_to_10_is_right_and_its_pass_is_weak(layer, rounded_silu):
    kernel = by_hand(lambda gate, up: rounded_silu(gate.clamp(max=10)) * up.clamp(-10, 10))
    result = check(kernel, layer.replace(swiglu_limit=10.0))
    assert result and result.weak and "no case can show clamp-after-silu" in headline(result)
    assert "no-clamp" in headline(result.cases["typical"].diagnosis)


@pytest.mark.parametrize(
    ("limit", "activate", "fault"),
    [
        (300.0, lambda gate, up: silu(gate) * up, "no-clamp"),
        (300.0, lambda gate, up: silu(gate.clamp(max=300)) * up.clamp(max=300), "wrong-clamp"),
        (10.0, lambda gate, up: silu(gate.clamp(-10, 10)) * up.clamp(-10, 10), "wrong-clamp"),
        (None, lambda gate, up: silu(gate.clamp(max=100)) * up.clamp(-100, 100), "wrong-activation"),
        (None, lambda gate, up: (silu(gate) * up).half(), "non-finite"),
        (None, lambda gate, up: gate * gate.exp() / (1 + gate.exp()) * up, "non-finite"),
    ],
)
def test_a_mistake_that_only_large_values_show(layer, limit, activate, fault):
    result = check(by_hand(activate), layer.replace(swiglu_limit=limit))
    assert result.fault == fault and "typical" not in failed_cases(result)


@pytest.mark.parametrize(
    ("change", "case"),
    [
        (lambda x, weights: weights / weights.sum(1, keepdim=True), "uneven weights"),
        (lambda x, weights: weights * (weights > 0.01), "uneven weights"),
        (lambda x, weights: weights * (torch.arange(len(x)) < 1024)[:, None], "a long batch"),
        (lambda x, weights: weights * (1 + (1 < len(x) < 8)), "a few tokens"),
        (lambda x, weights: weights * (x.abs().amax(1, keepdim=True) > 0.2), "small tokens"),
    ],
)
def test_a_mistake_that_one_case_alone_shows(layer, change, case):
    def kernel(x, w1, w2, weights, ids):
        return labkit.fused_experts(x, w1, w2, change(x, weights), ids)

    assert failed_cases(check(kernel, layer)) == [case]


def test_a_forgotten_last_tile_is_dropped_rows_though_small_batches_lose_everything(layer):
    def kernel(x, *others):
        return labkit.fused_experts(x, *others) * (torch.arange(len(x)) < len(x) // 16 * 16)[:, None]

    assert check(kernel, layer).fault == "rows-dropped"


def test_each_of_many_experts_is_reached():
    gate, up, down = torch.randn(3, 96, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16() / 4
    layer = labkit.MoELayer(gate, up, down, gate[:, 0], 1, renormalize=True)
    result = check(labkit.fused_experts, layer)
    assert result and not result.weak
    assert result.cases["typical"].diagnosis.weak and not result.cases["every expert"].diagnosis.weak


def test_float16_is_not_driven_to_overflow(layer):
    kernel = by_hand(lambda gate, up: silu(gate.half()) * up.half())
    assert labkit.check_kernel(kernel, layer, inputs=tokens(layer).half(), replays=None)


def test_a_replay_goes_to_a_temporary_folder_unless_one_is_named(layer, tmp_path, monkeypatch):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    replay = labkit.check_kernel(lambda *_: None, layer).replay
    assert replay.is_file() and replay.is_relative_to(tmp_path / "temporary") and not list(Path().iterdir())
    assert labkit.check_kernel(lambda *_: None, layer, replays="mine").replay.parent.resolve() == Path("mine").resolve()


def test_a_kernels_message_cannot_drive_the_terminal(layer):
    def shouting(*_):
        raise RuntimeError("\x1b[2J")

    assert "\x1b" not in repr(check(shouting, layer))
