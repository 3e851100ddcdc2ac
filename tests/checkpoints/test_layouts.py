"""Where a layer's tensors may be, and what they may be called."""

import json

import pytest
import torch
from safetensors.torch import save_file

import labkit
from labkit.checkpoints import describe_layer
from tests.checkpoints import handmade as hm


def plain_block(**options):
    return hm.make_block(lambda expert, role: hm.plain(), **options)


@pytest.mark.parametrize("names", [hm.PROJ, hm.W123])
@pytest.mark.parametrize("block", ["model.layers.0.block_sparse_moe", "layers.11.ffn", "model.layers.1.feed_forward"])
def test_any_block_name_and_either_spelling(block, names, tmp_path):
    tensors, values = plain_block(block=block, names=names)
    hm.assert_values(labkit.load_moe(hm.write_checkpoint(tmp_path, hm.qwen3_config(), tensors)), values)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "width"), [(64, 32), (48, 48), (40, 24)])  # gate_up square; down square; neither
def test_fused_tensors_of_a_multimodal_model(hidden, width, transposed, tmp_path):
    block = "model.language_model.layers.0.mlp"
    tensors, values = plain_block(block=block, hidden=hidden, width=width)
    fused = {"gate_up_proj": torch.cat([values["gate"], values["up"]], 1), "down_proj": values["down"]}
    tensors = {f"{block}.gate.weight": tensors[f"{block}.gate.weight"]}
    tensors |= {f"{block}.experts.{name}": (w.mT if transposed else w).bfloat16() for name, w in fused.items()}
    text_config = hm.qwen3_config(hidden, width, model_type="qwen3_vl_moe_text")
    config = {"model_type": "qwen3_vl_moe", "hidden_size": 5, "text_config": text_config}
    hm.assert_values(labkit.load_moe(hm.write_checkpoint(tmp_path, config, tensors)), values)


def fused_fp8(folder, width, transposed=False):
    matrices = {"gate_up_proj": (2 * width, 256), "down_proj": (256, width)}
    tensors = {f"{hm.BLOCK}.gate.weight": torch.randn(hm.EXPERTS, 256)}
    values = {}
    for name, shape in matrices.items():
        experts = [hm.fp8("scale", (128, 128))(*shape) for _ in range(hm.EXPERTS)]
        tensors[f"{hm.BLOCK}.experts.{name}"] = torch.stack([parts["weight"] for parts, _ in experts])
        tensors[f"{hm.BLOCK}.experts.{name}_scale_inv"] = torch.stack([parts["scale"] for parts, _ in experts])
        values[name] = torch.stack([matrix for _, matrix in experts])
    tensors = {key: tensor.mT if transposed and tensor.ndim == 3 else tensor for key, tensor in tensors.items()}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    hm.write_checkpoint(folder, hm.qwen3_config(256, width, quantization_config=quantization), tensors)
    return dict(zip(hm.ROLES, (*values["gate_up_proj"].chunk(2, 1), values["down_proj"]), strict=True))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_fused_fp8(width, transposed, tmp_path):
    values = fused_fp8(tmp_path, width, transposed)
    hm.assert_values(labkit.load_moe(tmp_path), values)


def test_fused_fp8_with_the_seam_inside_a_block_is_refused(tmp_path):
    fused_fp8(tmp_path, 96)
    with pytest.raises(labkit.LabkitError, match="blocks that gate and up share"):
        labkit.load_moe(tmp_path)


@pytest.mark.filterwarnings("ignore:.*is stored as")
@pytest.mark.parametrize(("hidden", "width"), [(128, 32), (32, 64), (64, 32)])  # packed, gate_up or down is square
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_nvfp4_which_modelopt_transposes_for_llama_4(hidden, width, transposed, tmp_path):
    tensors, values = {f"{hm.BLOCK}.gate.weight": torch.randn(hm.EXPERTS, hidden)}, []
    for name, shape in {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}.items():
        parts, matrices = zip(*(hm.nvfp4()(*shape) for _ in range(hm.EXPERTS)), strict=True)
        for key, suffix in ((name, "weight"), (f"{name}_weight_scale", "weight_scale")):
            stack = torch.stack([each[suffix] for each in parts])
            tensors[f"{hm.BLOCK}.experts.{key}"] = stack.mT if transposed else stack
        tensors[f"{hm.BLOCK}.experts.{name}_weight_scale_2"] = parts[0]["weight_scale_2"]
        values.append(torch.stack(matrices))
    layer = labkit.load_moe(hm.write_checkpoint(tmp_path, hm.qwen3_config(hidden, width), tensors))
    hm.assert_values(layer, dict(zip(hm.ROLES, (*values[0].chunk(2, 1), values[1]), strict=True)))


def fused_shared_expert(folder, write, quantization, width):
    """As Granite has it. Gives the values of its gate and up."""
    block = "model.layers.0.block_sparse_moe"
    tensors = plain_block(block=block, hidden=64, width=32)[0]
    both, values = write(2 * width, 64)
    tensors |= {f"model.layers.0.shared_mlp.input_linear.{suffix}": part for suffix, part in both.items()}
    tensors["model.layers.0.shared_mlp.output_linear.weight"] = torch.randn(64, width)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "shared_intermediate_size": width, "num_local_experts": 3}
    config = {"model_type": "granitemoeshared", "num_experts_per_tok": 2, "quantization_config": quantization}
    hm.write_checkpoint(folder, config | sizes, tensors)
    return values


GROUPS_OF_32 = {"bits": 4, "group_size": 32}
INTEGERS = {
    "gptq": (hm.gptq(4, 32, act_order=True), {"quant_method": "gptq", **GROUPS_OF_32}),
    "awq": (hm.awq(32), {"quant_method": "awq", **GROUPS_OF_32}),
    "compressed-tensors": (
        hm.packed(4, 32, symmetric=False, act_order=True),
        hm.compressed_tensors(hm.group("int", 4, "group", group_size=32)),
    ),
}


@pytest.mark.filterwarnings("ignore:.*is stored as")
@pytest.mark.parametrize("writer", INTEGERS)
def test_integer_gate_and_up_in_one_matrix(writer, tmp_path):
    values = fused_shared_expert(tmp_path, *INTEGERS[writer], width=48)
    shared = labkit.load_moe(tmp_path).shared_expert
    torch.testing.assert_close(torch.cat([shared.gate.dequantize()[0], shared.up.dequantize()[0]]), values)


def test_zero_points_with_the_seam_inside_a_word_are_refused(tmp_path):
    fused_shared_expert(tmp_path, *INTEGERS["compressed-tensors"], width=47)
    with pytest.raises(labkit.LabkitError, match="words that gate and up do not share"):
        labkit.load_moe(tmp_path)


@pytest.mark.parametrize("field", ["llm_config", "language_config"])
def test_other_names_for_the_language_models_config(field, tmp_path):
    tensors, values = plain_block(block="language_model.model.layers.0.mlp")
    config = {"model_type": "internvl_chat", field: hm.qwen3_config()}
    hm.assert_values(labkit.load_moe(hm.write_checkpoint(tmp_path, config, tensors)), values)


def test_layers_with_similar_numbers_and_prediction_layers_stay_apart(tmp_path):
    blocks = ["model.layers.1.mlp", "model.layers.11.mlp", "mtp.layers.1.mlp", "model.layers.12.mlp"]
    made = [plain_block(block=block) for block in blocks]
    config = hm.qwen3_config(num_hidden_layers=12, num_nextn_predict_layers=1)
    hm.write_checkpoint(tmp_path, config, {key: tensor for tensors, _ in made for key, tensor in tensors.items()})
    assert describe_layer(tmp_path).moe_layers == (1, 11)
    hm.assert_values(labkit.load_moe(tmp_path, 1), made[0][1])
    hm.assert_values(labkit.load_moe(tmp_path, 11), made[1][1])


@pytest.mark.parametrize("indexed", [True, False])
def test_a_matrix_and_its_scale_in_different_shards(indexed, tmp_path):
    tensors, values = hm.make_block(lambda expert, role: hm.nvfp4())
    weight_map = {key: f"part-{place % 2}.safetensors" for place, key in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == shard}, tmp_path / shard)
    save_file({"x": torch.zeros(2)}, tmp_path / "inputs.safetensors")
    (tmp_path / "._part-0.safetensors").write_bytes(b"left by macOS")
    (tmp_path / "config.json").write_text(json.dumps(hm.qwen3_config()))
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        hm.assert_values(labkit.load_moe(tmp_path / "part-1.safetensors"), values)
    hm.assert_values(labkit.load_moe(tmp_path), values)


def test_a_file_of_any_name_with_its_config_beside_it(tmp_path):
    tensors, values = plain_block()
    hm.write_checkpoint(tmp_path, hm.qwen3_config(), plain_block()[0])
    save_file(tensors, tmp_path / "Mine.SafeTensors")
    hm.assert_values(labkit.load_moe(str(tmp_path / "Mine.SafeTensors")), values)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_in_a_folder_as_people_type_it(encoding, tmp_path, monkeypatch):
    tensors, values = plain_block()
    folder = hm.write_checkpoint(tmp_path / "my 模型 [v2]", {}, tensors)
    text = json.dumps(hm.qwen3_config(model_type="Qwen3_MoE"), indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode(encoding))
    monkeypatch.setenv("HOME", str(tmp_path))
    hm.assert_values(labkit.load_moe(" ~/my 模型 [v2]/\n", device=" CPU", activations="None"), values)


def test_a_snapshot_of_symlinks(tmp_path):
    tensors, values = plain_block()
    hm.write_checkpoint(tmp_path / "blobs", hm.qwen3_config(), tensors)
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, name in enumerate(["config.json", "model.safetensors"]):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    hm.assert_values(labkit.load_moe(snapshot), values)
    hm.assert_values(labkit.load_moe(snapshot / "model.safetensors"), values)
