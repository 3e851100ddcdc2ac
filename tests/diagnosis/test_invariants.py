"""Kernels that are right on friendly calls, and break something that any right kernel obeys."""

import itertools

import pytest
import torch
from torch.nn.functional import silu

import labkit


@pytest.fixture(scope="module")
def layer():
    gate, up, down = torch.randn(3, 4, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16() / 6
    return labkit.MoELayer(gate, up, down, gate[:, 0], 2, renormalize=True)


def plain(x, w1, w2, weights, ids, new=torch.zeros):
    results = new((*ids.shape, x.shape[1]))
    for expert in range(len(w1)):
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens].float() @ w1[expert].float().T).chunk(2, 1)
        results[tokens, slots] = (silu(gate) * up) @ w2[expert].float().T
    return (results * weights[..., None]).sum(1).to(x.dtype)


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def spoiling(position, change):
    return lambda *given: plain(*given[:position], change(given[position]), *given[position + 1 :])


def in_place(x, *others):
    return x.copy_(plain(x, *others))


def as_int64(ids):
    return ids if ids.dtype == torch.int64 else ids.flatten().repeat(2).view(torch.int64).view(ids.shape) % 4


def remembering_by_address():
    seen = {}
    return lambda x, w1, w2, weights, ids: plain(x, w1, w2, weights, seen.setdefault(id(ids), (ids, ids.clone()))[1])


def remembering_the_weights():
    seen = {}

    def kernel(x, w1, w2, weights, ids):
        key = x.float().numpy().tobytes(), ids.numpy().tobytes()
        return plain(x, w1, w2, seen.setdefault(key, weights.clone()), ids)

    return kernel


def when_decoding(kernel):
    return lambda x, *others: (kernel if len(x) <= 8 else plain)(x, *others)


def stale_where_unset(x, w1, w2, weights, ids):
    return plain(x, w1, w2, weights, ids, new=torch.empty)


@pytest.mark.parametrize(
    ("kernel", "broken"),
    [
        (in_place, ["arguments left unwritten"]),
        (spoiling(4, lambda ids: ids.masked_fill_(ids < 0, 4)), ["arguments left unwritten"]),
        (when_decoding(in_place), ["arguments left unwritten"]),
        (spoiling(0, as_if_contiguous), ["strided x", "strided, a few tokens", "column-major arguments"]),
        (spoiling(3, as_if_contiguous), ["strided routing", "strided, a few tokens", "column-major arguments"]),
        (when_decoding(spoiling(0, as_if_contiguous)), ["strided, a few tokens"]),
        (spoiling(2, as_if_contiguous), ["strided weights"]),
        (spoiling(0, lambda x: x.as_strided(x.shape, x.stride(), 0)), ["offset arguments", "a batch in two parts"]),
        (spoiling(4, as_int64), ["int32 ids"]),
        (when_decoding(spoiling(4, lambda ids: ids % 4)), ["ids of -1, a few tokens"]),
        (stale_where_unset, ["ids of -1", "ids of -1, a few tokens"]),
        (remembering_the_weights(), ["after another call"]),
        (remembering_by_address(), ["after another call"]),
    ],
)
def test_a_broken_invariant_fails_the_kernel(layer, kernel, broken):
    check = labkit.check_kernel(kernel, layer, replays=None)
    assert all(check.cases.values()) and not check and check.fault and check.speedup is None
    assert [name for name, result in check.invariants.items() if not result] == broken
    assert broken[0] in repr(check)


def test_writing_to_the_weights_is_named_though_it_spoils_the_cases(layer):
    check = labkit.check_kernel(lambda x, w1, w2, *routing: plain(x, w1, w2.neg_(), *routing), layer, replays=None)
    assert check.fault == "overwrites-arguments" and "it wrote to w2" in repr(check)


def test_a_kernel_may_refuse_a_layout(layer):
    def strict(x, *others):
        assert x.is_contiguous(), "x must be contiguous"
        return plain(x, *others)

    check = labkit.check_kernel(strict, layer)
    assert check and check.invariants["strided x"].status == "refused" and "must be contiguous" in repr(check)


def test_no_timed_call_can_be_answered_from_a_cache(layer):
    keys = []

    def counting(x, *others):
        keys.append(x.float().numpy().tobytes())
        return plain(x, *others)

    check = labkit.check_kernel(counting, layer)
    timed = keys[len(check.cases) + len(check.invariants) + 2 : -1]  # two invariants make two calls
    assert check.speedup and len(set(timed)) == len(timed) > 3

    def lazy_while_timed(x, *others):
        calls.append(x.float().numpy().tobytes())
        return torch.zeros_like(x) if calls[-1] not in keys[: -len(timed) - 1] else plain(x, *others)

    calls = []
    check = labkit.check_kernel(lazy_while_timed, layer, replays=None)
    assert not check.cases["repeated calls"] and check.speedup is None


def test_a_kernel_that_is_wrong_in_the_same_way_each_time_has_no_cache(layer):
    check = labkit.check_kernel(plain, layer.with_activations("mxfp4"), replays=None)
    assert "not quantized as the layer's are" in check.diagnosis.cause and "cache" not in repr(check)


@pytest.mark.parametrize(("correct_calls", "words"), [(0, 'output of the case "typical" again'), (40, "later calls")])
def test_a_kept_output_is_called_so(layer, correct_calls, words):
    kept, calls = {}, itertools.count()

    def caching(x, *others):
        if next(calls) < correct_calls or x.shape not in kept:
            kept[x.shape] = plain(x, *others)
        return kept[x.shape]

    check = labkit.check_kernel(caching, layer, replays=None)
    assert not check and any(words in each.diagnosis.cause for each in check.cases.values() if not each)
