"""Files that are well formed and wrong. The originals are the healthy files' values with rounding-sized noise."""

import pytest
import torch

import labkit
from labkit.formats import FORMATS
from tests.checkpoints.handmade import copy_of, edit_tensors
from tests.diagnosis.files.planting import damaged, errors, times
from tests.golden.cases import GOLDEN, Case


def original_of(name, folder):
    def unrounded(layer):
        values = {role: getattr(layer, role).dequantize() for role in ("gate", "up", "down")}
        noise = 0.09 if layer.gate.format.endswith("4") else 0.01
        noisy = {role: each * (1 + noise * torch.randn_like(each)) for role, each in values.items()}
        return layer.replace(**noisy, shared_expert=layer.shared_expert and unrounded(layer.shared_expert))

    labkit.save_moe(unrounded(Case(name).load()), folder / "original")
    return {"original": folder / "original", "layers": Case(name).facts["layer"]}


def swap_nibbles(tensors, key):
    pairs = tensors[key].view(torch.uint8)
    pairs.copy_(pairs % 16 * 16 + pairs // 16)


def swizzle(tensors, key):
    """By the offset formula in cuBLAS's manual."""
    scales = tensors[key].view(torch.uint8)
    rows, columns = scales.flatten(0, -2).shape  # a fused tensor's experts each fill whole tiles
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    offset = (row // 128 * (columns // 4) + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    scales.view(-1)[offset.flatten()] = scales.flatten().clone()


def transpose(tensors, key):
    tensors[key] = tensors[key].T.reshape(tensors[key].shape).clone()


def shuffle_rows(tensors, key):
    tensors[key] = tensors[key].roll(1, 0)


WRONG = [
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight", swap_nibbles, "nibbles-swapped"),
    ("qwen3-nvfp4-ct", "2.down_proj.weight_packed", swap_nibbles, "nibbles-swapped"),
    ("deepseek-v4-mxfp4-hash", "2.w1.weight", swap_nibbles, "nibbles-swapped"),
    ("gpt-oss-mxfp4", "gate_up_proj_blocks", swap_nibbles, "nibbles-swapped"),
    ("qwen3-gptq-int4-actorder", "2.up_proj.qweight", swap_nibbles, "nibbles-swapped"),
    ("qwen3-awq-int4", "2.up_proj.qweight", swap_nibbles, "nibbles-swapped"),
    ("qwen2-int4-ct", "shared_expert.up_proj.weight_packed", swap_nibbles, "nibbles-swapped"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", swizzle, "scales-swizzled"),
    ("qwen3-nvfp4-ct", "2.down_proj.weight_scale", swizzle, "scales-swizzled"),
    ("deepseek-v4-mxfp4-hash", "2.w2.scale", swizzle, "scales-swizzled"),
    ("gpt-oss-mxfp4", "gate_up_proj_scales", swizzle, "scales-swizzled"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", transpose, "wrong-scales"),
    ("qwen2-int4-ct", "2.up_proj.weight_scale", transpose, "wrong-scales"),
    ("qwen3-nvfp4-modelopt", "2.down_proj.weight_scale_2", times(1.25), "gain"),
    (
        "qwen3-awq-int4",
        "2.up_proj.qzeros",
        lambda tensors, key: tensors[key].sub_(0x1111_1111),
        "zero-point-off-by-one",
    ),
    ("mixtral-fp8-static", "2.w1.weight", shuffle_rows, "far-from-original"),
]


@pytest.mark.parametrize(("name", "ending", "change", "kind"), WRONG)
def test_only_the_original_shows_it(name, ending, change, kind, tmp_path):
    folder, key, shard = damaged(name, tmp_path, ending, change)
    assert errors(folder) == []
    assert {(f.kind, f.tensor, f.shard) for f in errors(folder, **original_of(name, tmp_path))} == {(kind, key, shard)}


@pytest.mark.parametrize(
    ("name", "ending"),
    [("qwen3-nvfp4-ct", ""), ("qwen3-fp8-channel-ct", ""), ("qwen3-awq-int4", ""), ("deepseek-v4-nvfp4", "weight")],
)
def test_swapped_gate_and_up(name, ending, tmp_path):
    def swap(tensors):
        for gate in [key for key in tensors if "experts.1.gate_proj" in key and key.endswith(ending)]:
            up = gate.replace("gate_proj", "up_proj")
            tensors[gate], tensors[up] = tensors[up], tensors[gate]

    folder = copy_of(name, tmp_path)
    edit_tensors(folder, swap)
    found = errors(folder, **original_of(name, tmp_path))
    assert [(f.kind, f.expert, f.tensor.split(".")[-2]) for f in found] == [
        ("gate-up-swapped", 1, "gate_proj"),
        ("gate-up-swapped", 1, "up_proj"),
    ]


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_factors_between_up_and_down_are_right_only_if_they_cancel(format, tmp_path):
    """Those between the norm and the block take a whole checkpoint: tests/releases has them."""
    layer = labkit.load_moe(GOLDEN / "mixtral-bf16")
    factors = torch.randn(layer.up.shape[:2], generator=torch.Generator().manual_seed(0)).mul(0.5).exp()
    up, down = layer.up.dequantize() * factors[:, :, None], layer.down.dequantize() / factors[:, None]
    for name, changes in {"both": {"up": up, "down": down}, "up": {"up": up}, "down": {"down": down}}.items():
        labkit.save_moe(layer.replace(**changes).quantize(format), tmp_path / name)
        result = labkit.checkup(tmp_path / name, GOLDEN / "mixtral-bf16")
        assert result.ok == (name == "both")
        assert {each.kind for each in result.findings} == {
            "channels-rescaled" if result.ok else "rescaled-inconsistently"
        }


@pytest.mark.parametrize("format", FORMATS)
def test_plain_rounding_to_any_format_has_no_error(format, tmp_path):
    labkit.save_moe(labkit.load_moe(GOLDEN / "mixtral-bf16").quantize(format), tmp_path)
    assert errors(tmp_path, original=GOLDEN / "mixtral-bf16") == []


def test_another_model_is_no_original():
    with pytest.raises(labkit.LabkitError, match="quantized from"):
        labkit.checkup(GOLDEN / "mixtral-fp8-static", GOLDEN / "mixtral-bf16")


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8-block"])
@pytest.mark.parametrize(("place", "words"), [(5, "Row 5"), ((slice(None), 7), "Column 7")])
def test_one_lost_channel_in_a_matrix_that_is_close_as_a_whole(format, place, words, tmp_path):
    gate, up, down = torch.randn(3, 2, 256, 256, generator=torch.Generator().manual_seed(0))
    layer = labkit.MoELayer(gate, up, down, gate[:, 0], 1, renormalize=False)
    labkit.save_moe(layer, tmp_path / "original")
    up[1][place] = 0
    labkit.save_moe(layer.quantize(format), tmp_path / "release")
    (finding,) = errors(tmp_path / "release", original=tmp_path / "original")
    assert (finding.kind, finding.expert, words in finding.message) == ("far-from-original", 1, True)
