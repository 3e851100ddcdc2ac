import math

import pytest
import torch

import labkit
from tests.checkpoints import handmade
from tests.checkpoints.handmade import copy_of, edit_json, edit_tensors
from tests.diagnosis.files.planting import damaged, errors, grave, removed, setting, times
from tests.golden.cases import ALL_CASES, GOLDEN

NAN = math.nan


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_a_healthy_checkpoint_is_read_whole_and_matches_itself(case):
    result = labkit.checkup(case.folder)
    assert result.ok, result
    assert case.facts["layer"] in result.layers
    assert len(result.experts) == len(result.layers) * case.facts["num_experts"]
    assert "swapped nibbles" in result.not_ruled_out[0]
    assert {expert.distance for expert in labkit.checkup(case.folder, case.folder).experts} == {0}


@pytest.mark.parametrize(
    "format", ["fp32", "fp8-block", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "mxfp8", "int4", "int8"]
)
def test_a_saved_layer_is_healthy_beside_its_original(format, tmp_path):
    labkit.save_moe(labkit.load_moe(GOLDEN / "deepseek-v3-bf16").quantize(format), tmp_path)
    assert errors(tmp_path, original=GOLDEN / "deepseek-v3-bf16") == []


BAD_VALUES = [
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", (17, 3), 0x7F, "nan-scale"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", (17, 3), 0xFF, "nan-scale"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", (17, 3), 0xB8, "negative-scale"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", (17, 3), 0, "zero-scale"),
    ("qwen3-nvfp4-modelopt", "2.down_proj.weight_scale_2", (), 0.0, "zero-scale"),
    ("qwen3-nvfp4-modelopt", "2.down_proj.weight_scale_2", (), math.inf, "nan-scale"),
    ("qwen3-nvfp4-modelopt", "2.down_proj.input_scale", (), 0.0, "zero-input-scale"),
    ("qwen3-nvfp4-ct", "1.gate_proj.weight_global_scale", (0,), 0.0, "zero-scale"),
    ("qwen3-nvfp4-ct", "1.gate_proj.input_global_scale", (0,), NAN, "nan-input-scale"),
    ("deepseek-v4-nvfp4", "shared_experts.up_proj.weight_scale", (0, 0), 0x7F, "nan-scale"),
    ("deepseek-v4-nvfp4-router", "mlp.gate.weight_scale", (7, 3), 0x7F, "nan-scale"),
    ("deepseek-v4-mxfp4-hash", "3.w2.scale", (255, 3), 0xFF, "nan-scale"),
    ("deepseek-v4-mxfp4-hash", "3.w2.scale", (5, 1), 0, "zero-scale"),
    ("gpt-oss-mxfp4", "gate_up_proj_scales", (5, 77, 2), 0xFF, "nan-scale"),
    ("gpt-oss-mxfp4", "gate_up_proj_scales", (5, 77, 2), 0, "zero-scale"),
    ("gpt-oss-mxfp4", "down_proj_bias", (6, 9), NAN, "nan-weight"),
    ("qwen3-fp8-block", "1.down_proj.weight_scale_inv", (1, 0), NAN, "nan-scale"),
    ("qwen3-fp8-block", "1.down_proj.weight_scale_inv", (1, 0), 0.0, "zero-scale"),
    ("qwen3-fp8-block", "1.down_proj.weight", (200, 100), 0xFF, "nan-weight"),
    ("qwen3-fp8-channel-ct", "1.up_proj.weight_scale", (9, 0), -1.0, "negative-scale"),
    ("mixtral-fp8-static", "3.w3.weight_scale", (), 0.0, "zero-scale"),
    ("qwen3-gptq-int4-actorder", "1.up_proj.scales", (1, 40), NAN, "nan-scale"),
    ("qwen3-awq-int4", "1.up_proj.scales", (3, 40), 0.0, "zero-scale"),
    ("mixtral-int8-ct", "1.down_proj.weight_scale", (40, 1), -math.inf, "nan-scale"),
    ("qwen2-int4-ct", "shared_expert_gate.weight", (0, 5), NAN, "nan-weight"),
    ("qwen3-mxfp8-ct", "1.up_proj.weight", (9, 70), 0x7F, "nan-weight"),
    ("qwen3-mxfp8-modelopt", "1.up_proj.weight_scale", (9, 3), 0xFF, "nan-scale"),
    ("qwen3-mxfp4-ct", "1.down_proj.weight_scale", (9, 1), 0, "zero-scale"),
    ("qwen3-w4a8-ct", "1.up_proj.weight_scale", (9, 1), NAN, "nan-scale"),
    ("qwen3-bf16", "4.up_proj.weight", (63, 127), -math.inf, "nan-weight"),
    ("qwen3-bf16-fused", "gate_up_proj", (2, 100, 7), NAN, "nan-weight"),
    ("mixtral-bf16", "q_proj.weight", (3, 4), NAN, "nan-weight"),
    ("mixtral-bf16", "lm_head.weight", (3, 4), NAN, "nan-weight"),
]


@pytest.mark.parametrize(("name", "ending", "position", "value", "kind"), BAD_VALUES)
def test_a_bad_value_is_found_once_and_located(name, ending, position, value, kind, tmp_path):
    folder, key, shard = damaged(name, tmp_path, ending, setting(position, value))
    assert [(f.kind, f.tensor, f.shard, f.position) for f in errors(folder)] == [(kind, key, shard, position)]


MISSING = [
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale", "missing-scale"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight_scale_2", "missing-scale"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.weight", "missing-tensor"),
    ("qwen3-nvfp4-modelopt", "2.up_proj.input_scale", "missing-input-scale"),
    ("qwen3-nvfp4-ct", "0.gate_proj.weight_global_scale", "missing-scale"),
    ("qwen3-nvfp4-ct", "0.gate_proj.input_global_scale", "missing-input-scale"),
    ("deepseek-v4-nvfp4", "shared_experts.down_proj.input_scale", "missing-input-scale"),
    ("deepseek-v4-mxfp4-hash", "1.w3.scale", "missing-scale"),
    ("deepseek-v4-mxfp4-hash", "shared_experts.w1.scale", "missing-scale"),
    ("deepseek-v4-mxfp4-hash", "tid2eid", "missing-tensor"),
    ("gpt-oss-mxfp4", "down_proj_scales", "missing-scale"),
    ("gpt-oss-mxfp4", "down_proj_bias", "missing-tensor"),
    ("qwen3-fp8-block", "1.up_proj.weight_scale_inv", "missing-scale"),
    ("mixtral-fp8-static", "1.w2.weight_scale", "missing-scale"),
    ("qwen3-gptq-int4-actorder", "1.up_proj.g_idx", "missing-tensor"),
    ("qwen3-awq-int4", "1.up_proj.scales", "missing-scale"),
    ("qwen2-int4-ct", "1.up_proj.weight_scale", "missing-scale"),
    ("qwen3-mxfp4-ct", "1.up_proj.weight_scale", "missing-scale"),
    ("qwen3-w8a8-ct", "1.up_proj.weight_scale", "missing-scale"),
    ("qwen3-bf16", "4.up_proj.weight", "missing-tensor"),
    ("qwen3-bf16-fused", "experts.down_proj", "missing-tensor"),
    ("mixtral-bf16", "gate.weight", "missing-tensor"),
    ("deepseek-v3-bf16", "e_score_correction_bias", "missing-tensor"),
]


@pytest.mark.parametrize(("name", "ending", "kind"), MISSING)
def test_a_missing_tensor_is_named_as_it_would_have_been(name, ending, kind, tmp_path):
    folder, key, shard = damaged(name, tmp_path, ending, removed)
    assert [(f.kind, f.tensor, f.shard) for f in errors(folder)] == [(kind, key, shard)]


SUSPECT = [
    ("deepseek-v4-nvfp4", "2.up_proj.weight_scale", setting((9, slice(2, 8)), 0x7E), "saturated-scales", (9, 2)),
    ("deepseek-v4-nvfp4", "2.up_proj.weight_scale", setting((9, slice(3, 7)), 0x7E), "saturated-scales", (9, 3)),
    ("deepseek-v4-nvfp4", "2.up_proj.weight_scale", setting((slice(None), 0), 0x7E), "saturated-scales", (0, 0)),
    ("deepseek-v4-nvfp4", "2.up_proj.weight_scale", setting((slice(20, 24), 5), 0x7E), "saturated-scales", (20, 5)),
    ("deepseek-v4-nvfp4", "2.up_proj.weight_scale", setting(slice(100, 120), 0x7E), "saturated-scales", (100, 0)),
    ("deepseek-v4-nvfp4", "2.up_proj.weight_scale_2", times(0.1), "gate-up-scale-ratio", ()),
    ("deepseek-v4-nvfp4", "5.gate_proj.weight_scale_2", times(10), "gate-up-scale-ratio", ()),
    ("mixtral-fp8-static", "1.w3.weight_scale", times(1.25), "gate-up-scale-ratio", ()),
    ("mixtral-fp8-static", "1.w2.input_scale", times(100), "outlying-input-scale", ()),
    ("deepseek-v4-nvfp4", "shared_experts.up_proj.input_scale", times(100), "outlying-input-scale", ()),
    ("qwen3-nvfp4-ct", "1.down_proj.input_global_scale", times(100), "outlying-input-scale", ()),
    ("deepseek-v4-nvfp4", "2.down_proj.weight_scale_2", times(2688), "outlying-weights", ()),
    ("deepseek-v4-nvfp4", "2.down_proj.weight", times(0), "all-zero", ()),
    ("qwen3-bf16-fused", "experts.down_proj", setting(2, 0.0), "all-zero", (2,)),
]


@pytest.mark.parametrize(("name", "ending", "change", "kind", "position"), SUSPECT)
def test_what_is_suspect_but_runs_is_a_warning(name, ending, change, kind, position, tmp_path):
    folder, key, _ = damaged(name, tmp_path, ending, change)
    (finding,) = grave(folder)
    assert (finding.severity, finding.kind, finding.position) == ("warning", kind, position)
    assert key == finding.tensor or key in finding.message


def test_a_few_scattered_scales_of_448_are_no_finding(tmp_path):
    diagonal = setting((torch.arange(6), torch.arange(6)), 0x7E)
    assert grave(damaged("deepseek-v4-nvfp4", tmp_path, "2.up_proj.weight_scale", diagonal)[0]) == []


def test_a_zero_scale_over_zero_codes_is_no_finding(tmp_path):
    def clear_a_block(tensors, key):
        tensors[key].view(torch.uint8)[4, 1] = 0
        tensors[key.removesuffix("_scale")][4, 8:16] = 0

    assert grave(damaged("deepseek-v4-nvfp4", tmp_path, "2.up_proj.weight_scale", clear_a_block)[0]) == []


@pytest.mark.parametrize(
    ("shape", "kind"), [((128, 4), "scales-swizzled"), ((512,), "scales-swizzled"), ((2, 64), "config-mismatch")]
)
def test_padding_gives_swizzled_scales_away(shape, kind, tmp_path):
    def pad(tensors, key):
        tensors[key] = torch.ones(shape).to(torch.float8_e4m3fn)

    folder, key, _ = damaged("deepseek-v4-nvfp4-router", tmp_path, "2.down_proj.weight_scale", pad)
    assert [(f.kind, f.tensor) for f in errors(folder)] == [(kind, key)]


def test_a_position_past_the_first_chunk_of_a_transposed_tensor(tmp_path):
    tensors = {
        f"{handmade.BLOCK}.gate.weight": torch.randn(3, 320),
        f"{handmade.BLOCK}.experts.gate_up_proj": torch.randn(3, 320, 384),
        f"{handmade.BLOCK}.experts.down_proj": torch.randn(3, 192, 320),
    }
    tensors[f"{handmade.BLOCK}.experts.gate_up_proj"][2, 300:, 383] = NAN
    (finding,) = grave(handmade.write_checkpoint(tmp_path, handmade.qwen3_config(), tensors))
    assert (finding.position, finding.expert) == ((2, 300, 383), 2)
    assert "20 of" in finding.message


def quantization(**changes):
    return lambda config: config["quantization_config"].update(changes)


def weights(**changes):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)


CONTRADICTIONS = [
    ("qwen3-nvfp4-modelopt", quantization(quant_algo="FP8"), "declares modelopt FP8"),
    ("qwen3-nvfp4-modelopt", quantization(ignore=["*.experts.3.*"]), "not quantized"),
    ("qwen3-nvfp4-ct", weights(group_size=32), "groups of 32"),
    ("qwen3-fp8-block", lambda config: config.pop("quantization_config"), "no quantization_config"),
    ("qwen3-fp8-block", quantization(weight_block_size=[64, 64]), "[64, 64]"),
    ("qwen3-fp8-block", quantization(weight_block_size=None), "no block size"),
    ("qwen3-fp8-channel-ct", weights(strategy="block", block_structure=[128, 128]), "each block"),
    ("qwen3-bf16", lambda config: config.update(quantization_config={"quant_method": "fp8"}), "has it quantized"),
    ("qwen3-gptq-int4-actorder", quantization(desc_act=False), "desc_act false"),
    ("qwen3-gptq-int4-actorder", quantization(bits=8), "8 bits"),
    ("gpt-oss-mxfp4", quantization(quant_method="fp8"), "declares fp8"),
    ("qwen3-awq-int4", quantization(group_size=64), "groups of 64"),
    ("qwen2-int4-ct", weights(num_bits=8), "8 bits"),
    ("deepseek-v4-mxfp4-hash", lambda config: config.update(expert_dtype="fp8"), "expert_dtype"),
    ("mixtral-bf16", lambda config: config.update(hidden_size=128), "expected [128, 128]"),
    ("mixtral-bf16", lambda config: config.update(num_local_experts=3), "past the 3 experts"),
    ("mixtral-bf16", lambda config: config.update(num_experts_per_tok=5), "top_k"),
]


@pytest.mark.parametrize(("name", "change", "words"), CONTRADICTIONS)
def test_a_config_that_contradicts_the_tensors(name, change, words, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", change)
    found = [finding for finding in errors(folder) if finding.kind == "config-mismatch" and words in finding.message]
    assert found
    assert all(finding.tensor.startswith(("model.layers.", "layers.")) and finding.shard for finding in found)


def test_a_side_file_is_held_to_the_tensors_too(tmp_path):
    folder = copy_of("deepseek-v4-nvfp4", tmp_path)
    edit_json(folder / "hf_quant_config.json", lambda config: config["quantization"].update(quant_algo="FP8"))
    assert "hf_quant_config.json declares" in errors(folder)[0].message


@pytest.mark.parametrize(
    ("written", "declared", "healthy"), [(1, "gptq", True), (2, "gptq_v2", True), (2, "gptq", False)]
)
def test_the_two_conventions_for_gptq_zero_points(written, declared, healthy, tmp_path):
    tensors, _ = handmade.make_block(lambda *_: handmade.gptq(4, 64, version=written, symmetric=True))
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "checkpoint_format": declared}
    handmade.write_checkpoint(tmp_path, handmade.qwen3_config(quantization_config=settings), tensors)
    assert labkit.checkup(tmp_path).ok == healthy


def test_several_defects_in_one_matrix_and_layer_are_all_found(tmp_path):
    module = "model.layers.0.mlp.experts"

    def change(tensors):
        tensors[f"{module}.1.up_proj.weight_scale"].view(torch.uint8)[0, :2] = torch.tensor([0x7F, 0xB8])
        tensors["model.layers.0.mlp.mystery"] = torch.ones(1)
        del tensors[f"{module}.0.gate_proj.weight_scale"]

    folder = copy_of("deepseek-v4-nvfp4", tmp_path)
    edit_tensors(folder, change)
    kinds = {finding.kind for finding in errors(folder, original=GOLDEN / "deepseek-v4-nvfp4")}
    assert kinds == {"nan-scale", "negative-scale", "unknown-tensor", "missing-scale"}
