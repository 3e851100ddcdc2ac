"""Routing and experts from their definitions, one token at a time in float64. Nothing here comes from labkit."""

import math

import numpy as np
import torch

from tests.formats.oracle import random


def array(tensor):
    values = tensor if isinstance(tensor, torch.Tensor) else tensor.dequantize()
    return values.detach().double().numpy()


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(logits):
    raised = np.exp(logits - logits.max())
    return raised / raised.sum()


SCORES = {"softmax": softmax, "sigmoid": sigmoid, "sqrtsoftplus": lambda logits: np.sqrt(np.log1p(np.exp(logits)))}


def best(merit, count):
    return sorted(range(len(merit)), key=lambda place: (-merit[place], place))[:count]


def route(logits, top_k, renormalize=False, score="softmax", scaling=1.0, selection_bias=0.0, groups=1, kept_groups=1):
    all_weights, all_ids = [], []
    for row in logits:
        scores = SCORES[score](row)
        merit = scores + selection_bias
        kept = best([np.sort(run)[-2:].sum() for run in np.split(merit, groups)], kept_groups)
        ids = best([value if e * groups // len(row) in kept else -math.inf for e, value in enumerate(merit)], top_k)
        all_weights.append(scaling * scores[ids] / (scores[ids].sum() if renormalize else 1))
        all_ids.append(ids)
    return np.array(all_weights), np.array(all_ids)


def swiglu(gate, up, limit=math.inf, clamp="before"):
    if clamp == "before":
        gate = np.minimum(gate, limit)
    silu = gate * sigmoid(gate)
    return (np.minimum(silu, limit) if clamp == "after" else silu) * np.clip(up, -limit, limit)


def experts(x, gate, up, down, weights, ids, activate=swiglu, rounded=(np.array, np.array), biases=None):
    """`rounded` has what is done to the input of each GEMM, and `biases` those of gate, up and down."""
    gate, up, down = map(array, (gate, up, down))
    gate_bias, up_bias, down_bias = map(array, biases) if biases else np.zeros((3, len(gate)))
    out = np.zeros(x.shape)
    for row, token in enumerate(array(x)):
        token = rounded[0](token)
        for weight, e in zip(weights[row].tolist(), ids[row].tolist(), strict=True):
            if e >= 0:
                inner = activate(gate[e] @ token + gate_bias[e], up[e] @ token + up_bias[e])
                out[row] += weight * (down[e] @ rounded[1](inner) + down_bias[e])
    return out


def by_token(rule, *arguments, **options):
    """A format's rule for a float32 matrix, as one for a float64 token."""
    return lambda token: rule(token[None].astype(np.float32), *arguments, **options)[0].astype(np.float64)


def matrices(count=4, hidden=32, inner=48, seed=0):
    """Gate, up and down, of a size at which a limit of 1 matters."""
    gate, up = (random(count, inner, hidden, seed=seed + each) / hidden**0.5 for each in (1, 2))
    return gate, up, random(count, hidden, inner, seed=seed + 3) / inner**0.5


def assert_close(got, want, limit=1e-5):
    """Each row's relative L2 error. A row that should be zero must be exactly that."""
    got = array(got)
    want = array(want) if isinstance(want, torch.Tensor) else want
    assert got.shape == want.shape
    np.testing.assert_array_less(np.linalg.norm(got - want, axis=-1), limit * np.linalg.norm(want, axis=-1) + 1e-300)
