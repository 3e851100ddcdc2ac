"""QuantizedTensor: the way in and out by parts, indexing, and that it never changes."""

import copy
import math

import numpy as np
import pytest
import torch

from labkit import LabkitError, QuantizedTensor, quantize
from tests.formats import oracle
from tests.formats.oracle import E2M1, E4M3, as_e4m3, described, random

from_parts = QuantizedTensor.from_parts
FP8, FP32, I32, U8 = torch.float8_e4m3fn, torch.float32, torch.int32, torch.uint8
G_IDX = torch.arange(96).flip(0) // 32

# The parts of a float32 matrix of [10, 96].
LAYOUTS = [
    ("bf16", {}, {"codes": (torch.bfloat16, (10, 96))}),
    ("fp16", {}, {"codes": (torch.float16, (10, 96))}),
    ("fp32", {}, {"codes": (FP32, (10, 96))}),
    ("fp8-block", {"block": (4, 64)}, {"codes": (FP8, (10, 96)), "scales": (FP32, (3, 2)), "block": (4, 64)}),
    ("fp8-channel", {}, {"codes": (FP8, (10, 96)), "scales": (FP32, (10, 1))}),
    ("fp8-tensor", {}, {"codes": (FP8, (10, 96)), "scales": (FP32, ())}),
    ("nvfp4", {}, {"codes": (U8, (10, 48)), "scales": (FP8, (10, 6)), "global_scale": (FP32, ())}),
    ("mxfp4", {}, {"codes": (U8, (10, 48)), "scales": (U8, (10, 3))}),
    ("int4", {"group_size": 64}, {"codes": (I32, (10, 12)), "scales": (FP32, (10, 2)), "block": (1, 64)}),
    (
        "int8",
        {"group_size": 32, "symmetric": False, "g_idx": G_IDX},
        {"codes": (I32, (10, 24)), "scales": (FP32, (10, 3)), "zeros": (I32, (3, 3)), "g_idx": (I32, (96,))},
    ),
]
each_format = pytest.mark.parametrize(("format", "options"), [layout[:2] for layout in LAYOUTS])


def tensors_of(parts):
    return [part for part in parts.values() if isinstance(part, torch.Tensor)]


@pytest.mark.parametrize(("format", "options", "layout"), LAYOUTS)
def test_parts_have_a_checkpoints_layout(format, options, layout):
    weight = quantize(random(10, 96), format, **options)
    parts = weight.parts()
    assert {name: part if name == "block" else (part.dtype, part.shape) for name, part in parts.items()} == layout
    assert weight.nbytes == sum(part.nbytes for part in tensors_of(parts))
    assert (weight.format, weight.shape, weight.dequantize().dtype) == (format, (10, 96), FP32)


@each_format
@pytest.mark.parametrize("lead", [(), (0,), (1,), (3,)])
def test_from_parts_and_copies_give_the_same_tensor(format, options, lead):
    weight = quantize(random(*lead, 10, 96), format, **options)
    for again in (from_parts(format, **weight.parts()), copy.deepcopy(weight), weight.to("cpu")):
        assert described(again.parts()) == described(weight.parts())
        assert torch.equal(again.dequantize(), weight.dequantize())


@each_format
def test_nothing_that_went_in_or_came_out_can_change_it(format, options):
    values = random(2, 10, 96)
    options = {name: value.clone() if name == "g_idx" else value for name, value in options.items()}
    weight = quantize(values, format, **options)
    want = weight.dequantize().tolist()
    parts = weight.parts()
    rebuilt = from_parts(format, **parts)
    for tensor in (values, weight.dequantize(), *tensors_of(parts), *tensors_of(options)):
        tensor.zero_()
    assert weight.dequantize().tolist() == rebuilt.dequantize().tolist() == want
    with pytest.raises(AttributeError):
        weight.format = "int4"


@each_format
def test_an_expert_is_what_its_matrix_gives_alone(format, options):
    values = random(3, 10, 96)
    stack = quantize(values, format, **options)
    alone = [described(quantize(matrix, format, **options).parts()) for matrix in values]
    assert [described(each.parts()) for each in stack] == alone
    assert [described(stack[index].parts()) for index in (np.int64(0), torch.tensor(1), -1)] == alone
    assert [described(each.parts()) for each in stack[::2]] == alone[::2]


@pytest.mark.parametrize("index", [3, -4, 1.0, (0, 1), [0], torch.tensor([0]), slice(None, None, -1)])
def test_a_bad_index(index):
    with pytest.raises(LabkitError, match="expert"):
        quantize(random(3, 2, 16), "nvfp4")[index]


def test_a_matrix_has_no_experts_and_a_device_must_exist():
    weight = quantize(random(2, 16), "nvfp4")
    with pytest.raises(LabkitError, match="only a stack"):
        weight[0]
    for device in ("gpu", "cuda:99", torch.float16):
        with pytest.raises(LabkitError, match="cannot be used"):
            weight.to(device)


def test_nvfp4_from_bytes():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 3], dtype=U8)
    weight = from_parts("nvfp4", codes=codes, scales=as_e4m3([[0x38, 0x00, 0x7E]]), global_scale=0.25)
    assert weight.dequantize().tolist() == [[code * scale * 0.25 for scale in (1, 0, 448) for code in E2M1]]


@pytest.mark.parametrize(("codes_dtype", "scales_dtype"), [(U8, U8), (torch.int8, torch.float8_e8m0fnu)])
def test_mxfp4_from_bytes(codes_dtype, scales_dtype):
    codes = torch.full((1, 32), 0xF3, dtype=U8).view(codes_dtype)
    weight = from_parts("mxfp4", codes=codes, scales=torch.tensor([[127, 124]], dtype=U8).view(scales_dtype))
    assert weight.dequantize().tolist() == [[1.5, -6.0] * 16 + [1.5 / 8, -6.0 / 8] * 16]


def test_fp8_from_bytes_with_partial_blocks_and_a_zero_scale():
    codes = [[1, 0x38, 0x7E], [0x40, 0x48, 0x50], [9, 0x39, 0x41]]
    scales = [[2.0, 0.0], [0.5, 4.0]]
    weight = from_parts("fp8-block", codes=as_e4m3(codes), scales=torch.tensor(scales), block=[2, 2])
    want = [[E4M3[codes[n][k]] * scales[n // 2][k // 2] for k in range(3)] for n in range(3)]
    assert weight.dequantize().tolist() == want


@pytest.mark.parametrize("bits", [4, 8])
def test_integers_from_words_with_zero_points_and_act_order(bits):
    rng = np.random.default_rng(0)
    fields, zeros = rng.integers(2**bits, size=(9, 16)), rng.integers(2**bits, size=(9, 2))
    scales = rng.integers(-8, 9, size=(9, 2)) / 8
    g_idx = rng.permutation(16) // 8
    parts = {
        "codes": torch.tensor([oracle.words(row, bits) for row in fields.tolist()], dtype=I32),
        "scales": torch.tensor(scales).half(),
    }
    plain = np.arange(16) // 8
    symmetric = (fields - 2 ** (bits - 1)) * scales[:, plain]
    assert from_parts(f"int{bits}", **parts).dequantize().tolist() == symmetric.tolist()
    parts["zeros"] = torch.tensor([oracle.words(column, bits) for column in zeros.T.tolist()], dtype=I32).T
    want = (fields - zeros[:, g_idx]) * scales[:, g_idx]
    assert from_parts(f"int{bits}", **parts, g_idx=torch.tensor(g_idx)).dequantize().tolist() == want.tolist()


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), torch.tensor(2.0), torch.tensor(2.0, dtype=torch.float64)])
@pytest.mark.parametrize("lead", [(), (3,)])
def test_one_number_serves_as_every_matrixs_scale(scale, lead):
    ones = torch.ones(*lead, 2, 16).to(FP8)
    assert from_parts("fp8-tensor", codes=ones, scales=scale).dequantize().unique().tolist() == [2.0]
    parts = {"codes": torch.full((*lead, 2, 8), 0x55, dtype=U8), "scales": ones[..., :1], "global_scale": scale}
    assert from_parts("nvfp4", **parts).dequantize().unique().tolist() == [6.0]


@pytest.mark.parametrize(
    ("format", "name", "position", "bad"),
    [
        ("nvfp4", "scales", (2, 1, 3), as_e4m3(0x7F)),
        ("nvfp4", "scales", (1, 0, 2), as_e4m3(0xB8)),
        ("nvfp4", "scales", (1, 0, 2), as_e4m3(0x80)),
        ("nvfp4", "global_scale", (1,), -1.0),
        ("nvfp4", "global_scale", (2,), math.inf),
        ("mxfp4", "scales", (2, 3, 1), 255),
        ("fp8-block", "scales", (1, 0, 0), math.nan),
        ("fp8-channel", "scales", (2, 3, 0), -1.0),
        ("fp8-tensor", "scales", (2,), math.inf),
        ("int4", "scales", (1, 2, 0), math.nan),
    ],
)
def test_a_bad_scale_is_named_by_its_position(format, name, position, bad):
    parts = quantize(random(3, 4, 64), format).parts()
    parts[name][position] = bad
    with pytest.raises(LabkitError) as refusal:
        from_parts(format, **parts)
    assert str(refusal.value).startswith(f"{name} holds")
    assert f"at {list(position)}" in str(refusal.value)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("nvfp4", {"global_scale": ...}, "needs the part 'global_scale'"),
        ("nvfp4", {"zeros": torch.ones(1)}, "no part 'zeros'"),
        ("nvfp4", {"scales": torch.ones(4, 4)}, "scales has dtype float32: expected float8_e4m3fn"),
        ("nvfp4", {"scales": torch.ones(4, 2).to(FP8)}, r"scales has shape \[4, 2\]: expected \[4, 4\]"),
        ("nvfp4", {"global_scale": torch.ones(2)}, r"global_scale has shape \[2\]"),
        ("nvfp4", {"global_scale": "1"}, "global_scale is a str"),
        ("mxfp4", {"codes": torch.ones(4, 32, dtype=U8, device="meta")}, "cpu and meta"),
        ("fp8-block", {"block": (2, 2)}, r"expected \[2, 32\]"),
        ("fp8-channel", {"scales": 1.0}, r"expected \[4, 1\]"),
        ("int4", {"scales": torch.ones(4, 3)}, "3 groups do not divide 64"),
        ("int4", {"block": (2, 64)}, r"expected \(1, group_size\)"),
        ("int4", {"zeros": torch.ones(4, 1, dtype=I32)}, r"zeros has shape \[4, 1\]: expected \[1, 1\]"),
        ("bf16", {"codes": torch.ones(4, 64)}, "expected bfloat16"),
    ],
)
def test_parts_that_do_not_fit(format, changes, message):
    parts = quantize(random(4, 64), format).parts() | changes
    with pytest.raises(LabkitError, match=message):
        from_parts(format, **{name: part for name, part in parts.items() if part is not ...})
