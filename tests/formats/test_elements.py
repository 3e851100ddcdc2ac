"""Every code and every tie of the small floats."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from labkit.formats import elements
from tests.formats.oracle import E2M1, E4M3, F32, as_bytes

# Halfway between two neighbours, and the code of the even one.
E2M1_TIES = {0.25: 0, 0.75: 2, 1.25: 2, 1.75: 4, 2.5: 4, 3.5: 6, 5.0: 6}


def e2m1_code(value):
    return elements.encode_e2m1(torch.tensor([float(value), 0.0])).item()


def test_every_byte_decodes_to_two_fp4_values_low_nibble_first():
    want = torch.tensor([E2M1[code] for byte in range(256) for code in (byte % 16, byte // 16)])
    assert as_bytes(elements.decode_e2m1(torch.arange(256).to(torch.uint8))) == as_bytes(want)


def test_decoding_fp4_copies_nothing_from_the_host(monkeypatch):
    """On a GPU such a copy waits for the device, and no CUDA graph can hold it."""
    codes = torch.zeros(4, dtype=torch.uint8)
    monkeypatch.delattr(torch, "tensor")
    assert elements.decode_e2m1(codes).shape == (8,)


def test_every_fp4_value_encodes_to_its_own_code():
    assert [e2m1_code(value) for value in E2M1] == [*range(8), 0, *range(9, 16)]
    assert elements.encode_e2m1(torch.tensor([0.5, -6.0])).tolist() == [0xF1]


@pytest.mark.parametrize(("below", "tie"), list(enumerate(E2M1_TIES)))
@pytest.mark.parametrize(("sign", "sign_bit"), [(1, 0), (-1, 8)])
def test_an_fp4_tie_goes_to_the_even_code_and_its_neighbours_to_the_nearer(below, tie, sign, sign_bit):
    around = np.nextafter(F32(tie), F32(0)), tie, np.nextafter(F32(tie), F32(9))
    assert [e2m1_code(sign * value) - sign_bit for value in around] == [below, E2M1_TIES[tie], below + 1]


def test_fp4_saturates():
    assert [e2m1_code(value) for value in (6.5, 7.0, 1e30, math.inf, -7.0, -math.inf)] == [7, 7, 7, 7, 15, 15]


def test_every_e4m3_value_and_tie():
    assert as_bytes(elements.encode_e4m3(torch.tensor(E4M3))) == list(range(127))
    assert as_bytes(elements.encode_e4m3(-torch.tensor(E4M3))) == list(range(128, 255))
    ties = torch.tensor([(low + high) / 2 for low, high in pairwise(E4M3)])
    assert as_bytes(elements.encode_e4m3(ties)) == [low + low % 2 for low in range(126)]


def test_e4m3_saturates_but_does_not_hide_an_infinity():
    assert elements.encode_e4m3(torch.tensor([465.0, 1e30, -1e30])).float().tolist() == [448, 448, -448]
    assert elements.encode_e4m3(torch.tensor([math.inf, -math.inf, math.nan])).float().isnan().all()


def test_every_e8m0_byte():
    *values, last = elements.decode_e8m0(torch.arange(256).to(torch.uint8)).tolist()
    assert values == [2.0 ** (byte - 127) for byte in range(255)]
    assert math.isnan(last)


def test_e8m0_rounds_up():
    powers = torch.tensor([2.0 ** (byte - 127) for byte in range(1, 254)])
    assert elements.encode_e8m0(powers).tolist() == list(range(1, 254))
    assert elements.encode_e8m0(powers.nextafter(2 * powers)).tolist() == list(range(2, 255))
