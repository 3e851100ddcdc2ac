"""Contradictions that labkit's loader never meets, because it goes by the tensors or by another file."""

import pytest
import torch

import labkit
from tests.checkpoints.handmade import copy_of, edit_json

from .planting import errors


def setting_field(field, value):
    """Wherever the config has it."""

    def change(section):
        for inner in section.values():
            if isinstance(inner, dict):
                change(inner)
        if field in section:
            section[field] = value

    return change


def mismatches(folder, words):
    return [each for each in errors(folder) if each.kind == "config-mismatch" and words in each.message]


def random_layer(experts, width, shared=None):
    gate, up = torch.randn(2, experts, width, 256).bfloat16()
    down = torch.randn(experts, 256, width).bfloat16()
    router = torch.randn(experts, 256).bfloat16() if experts > 1 else None
    return labkit.MoELayer(gate, up, down, router, 1, renormalize=False, shared_expert=shared)


@pytest.mark.parametrize(
    ("name", "field", "value", "words", "tensor"),
    [
        ("deepseek-v3-bf16", "n_shared_experts", 2, "n_shared_experts 2", "shared_experts.gate_proj"),
        ("deepseek-v4-nvfp4", "n_shared_experts", 0, "n_shared_experts 0", "shared_experts.gate_proj"),
        ("qwen2-int4-ct", "shared_expert_intermediate_size", 64, "128 wide", "shared_expert.gate_proj"),
        ("deepseek-v3-bf16", "first_k_dense_replace", 2, "makes it dense", "layers.1.mlp"),
        ("deepseek-v3-bf16", "first_k_dense_replace", 0, "gives it experts", "layers.0.mlp.down_proj"),
        ("qwen3-fp8-block", "mlp_only_layers", [0], "mlp_only_layers", "layers.0.mlp"),
        ("qwen3-fp8-block", "decoder_sparse_step", 2, "decoder_sparse_step", "layers.0.mlp"),
        ("qwen3-fp8-channel-ct", "strategy", "tensor", "strategy tensor", "experts."),
        ("qwen3-nvfp4-modelopt", "num_bits", 8, "8 bits, not 4", "experts."),
        ("mixtral-fp8-static", "num_bits", 4, "4 bits, not 8", "experts."),
        ("qwen3-gptq-int4-actorder", "quant_method", "awq", "no such tensor", "g_idx"),
        ("qwen2-int4-ct", "quant_method", "awq", "no such tensor", "experts."),
        ("qwen3-awq-int4", "bits", 8, "codes of 4 bits", "qweight"),
    ],
)
def test_in_a_golden_config(name, field, value, words, tensor, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", setting_field(field, value))
    finding, *_ = mismatches(folder, words)
    assert tensor in finding.tensor
    assert finding.shard.endswith(".safetensors")


@pytest.mark.parametrize(("field", "value", "words"), [("bits", 8, "8 bits"), ("group_size", 32, "groups of 32")])
def test_in_a_side_file(field, value, words, tmp_path):
    folder = copy_of("qwen3-gptq-int4-actorder", tmp_path)
    edit_json(folder / "quantize_config.json", setting_field(field, value))
    assert "quantize_config.json" in mismatches(folder, words)[0].message


@pytest.mark.parametrize(
    ("format", "options", "field", "value", "words"),
    [
        ("int4", {"group_size": 32}, "group_size", 64, "groups of 64"),
        ("int4", {"group_size": 32}, "strategy", "channel", "groups of -1"),
        ("int8", {"group_size": -1}, "num_bits", 4, "4 bits, not 8"),
        ("fp8-block", {}, "weight_block_size", [64, 64], "blocks of [64, 64]"),
        ("fp8-channel", {}, "strategy", "tensor", "strategy tensor"),
    ],
)
def test_in_a_saved_layer(format, options, field, value, words, tmp_path):
    labkit.save_moe(random_layer(3, 64, random_layer(1, 96)).quantize(format, **options), tmp_path)
    assert not errors(tmp_path)
    edit_json(tmp_path / "config.json", setting_field(field, value))
    assert mismatches(tmp_path, words)


@pytest.mark.parametrize(
    ("format", "field", "value"), [("fp8-block", "activation_scheme", "static"), ("nvfp4", "quant_algo", "NVFP4")]
)
def test_a_saved_config_that_asks_for_input_scales_needs_them(format, field, value, tmp_path):
    labkit.save_moe(random_layer(3, 64).quantize(format), tmp_path)
    edit_json(tmp_path / "config.json", setting_field(field, value))
    found = errors(tmp_path)
    assert len(found) == 9
    assert {(each.kind, each.tensor.rpartition(".")[2]) for each in found} == {("missing-input-scale", "input_scale")}


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("format", "activations"), [("nvfp4", "nvfp4"), ("fp8-tensor", "fp8"), ("fp8-channel", "fp8")])
def test_a_layer_saved_with_rounded_activations_is_healthy(format, activations, calibrated, tmp_path):
    batch = torch.randn(8, 256) if calibrated else None
    layer = random_layer(3, 64, random_layer(1, 96)).quantize(format).with_activations(activations, calibrate=batch)
    labkit.save_moe(layer, tmp_path)
    assert not errors(tmp_path)


def test_a_saved_shared_expert_may_have_a_width_that_its_family_cannot_state(tmp_path):
    layer = labkit.load_moe(copy_of("deepseek-v4-nvfp4", tmp_path / "golden"))
    labkit.save_moe(layer.replace(shared_expert=random_layer(1, 160)), tmp_path / "saved")
    assert not errors(tmp_path / "saved")


def test_another_packing_of_awq_is_still_a_refusal(tmp_path):
    folder = copy_of("qwen3-awq-int4", tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(version="gemv"))
    with pytest.raises(labkit.LabkitError, match="gemm"):
        labkit.checkup(folder)
