"""What is wrong with a file is said by name: the tensor, the shard, the position, and what would work."""

import json
import os
import traceback

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit.checkpoints import describe_layer, loading
from tests.checkpoints import handmade as hm
from tests.checkpoints.handmade import copy_of, edit_json, edit_tensors
from tests.golden.cases import GOLDEN

INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.experts.1.up_proj"


def refusal(source, *arguments, **options):
    with pytest.raises(labkit.LabkitError) as caught:
        labkit.load_moe(source, *arguments, **options)
    return str(caught.value)


def assert_says(message, *phrases):
    assert [phrase for phrase in phrases if phrase not in message] == [], message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 20), "is truncated"),
        (lambda path: os.truncate(path, 0), "is truncated"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "Git LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html><p>Sign in"), "not safetensors"),
        (lambda path: path.write_bytes((10**8 + 1).to_bytes(8, "little")), "100,000,001 bytes"),
        (lambda path: path.write_bytes(hm.join_shard({}, b"")), "has no tensor model.layers.1.mlp"),
    ],
)
def test_a_bad_shard_costs_only_its_layer(damage, cause, tmp_path):
    folder = copy_of("qwen3-bf16", tmp_path)
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    shard = weight_map["model.layers.1.mlp.experts.5.up_proj.weight"]
    damage(folder / shard)
    assert_says(refusal(folder, 1), shard, cause, "Layers that would load: 0")
    assert labkit.load_moe(folder, 0).num_experts == 6


@pytest.mark.parametrize("shard", ["../model.safetensors", "{outside}", "a/../../model.safetensors", "..\\m", "", 3])
def test_a_shard_must_lie_inside_the_folder(shard, tmp_path):
    folder = copy_of("qwen3-bf16", tmp_path)
    shard = shard.format(outside=tmp_path / "model.safetensors") if isinstance(shard, str) else shard
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({f"{UP}.weight": shard}))
    assert_says(refusal(folder), INDEX, UP, "inside the checkpoint's folder")


@pytest.mark.parametrize(
    ("layer", "cause"), [(0, "is dense"), (2, "no layer 2"), (-1, "no layer -1"), ("1", "integer"), (True, "integer")]
)
def test_a_layer_that_is_not_moe(layer, cause):
    assert_says(refusal(GOLDEN / "deepseek-v3-bf16", layer), cause, "MoE layers are 1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"experts": range(7)}, "no expert 6 in model.layers.0.mlp: it has 0..5"),
        ({"experts": [1, 1]}, "expert 1 twice"),
        ({"experts": 4}, "such as range(48)"),
        ({"experts": ()}, "no shared expert"),
        ({"activations": "fp4"}, "unknown activations"),
        ({"device": "gpu"}, "device 'gpu'"),
    ],
)
def test_a_bad_argument(options, cause):
    assert_says(refusal(GOLDEN / "qwen3-bf16", **options), cause)


def test_things_that_are_no_checkpoint(tmp_path):
    assert_says(refusal(tmp_path / "absent"), "absent does not exist")
    assert_says(refusal(None), "expected a path")
    assert_says(refusal(tmp_path), "is not a checkpoint")
    assert_says(refusal("sample:qwen4"), "qwen3-nvfp4")
    assert_says(refusal(GOLDEN / "qwen3-bf16" / "config.json"), "the folder that holds config.json")
    assert_says(refusal(GOLDEN / "qwen3-bf16" / "expected.safetensors"), "has no MoE layer")
    (tmp_path / "model.gguf").touch()
    assert_says(refusal(tmp_path), "GGUF")
    (tmp_path / "model.gguf").rename(tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(hm.qwen3_config()))
    assert_says(refusal(tmp_path), "pytorch_model.bin is a pickle")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has no config.json"),
        (lambda path: path.write_text('{"a": 1,}'), "config.json is not valid JSON"),
        (lambda path: path.write_text("[" * 100_000), "config.json is not valid JSON"),
        (lambda path: path.write_text("[]"), "expected a JSON object"),
        (lambda path: os.truncate(path, 10**8 + 1), "100,000,001 bytes"),
    ],
)
def test_a_config_that_cannot_be_read(damage, cause, tmp_path):
    folder = copy_of("mixtral-bf16", tmp_path)
    damage(folder / "config.json")
    assert_says(refusal(folder), cause)


@pytest.mark.parametrize(
    ("name", "fields", "phrases"),
    [
        ("qwen3-bf16", {"model_type": "llama"}, ["model_type is 'llama'", "experts.N.up_proj.weight"]),
        ("qwen3-bf16", {"hidden_act": "mish"}, ["hidden_act is 'mish'"]),
        ("qwen3-bf16", {"num_experts_per_tok": None}, ["no num_experts_per_tok"]),
        ("qwen3-bf16", {"num_experts_per_tok": 7}, ["config.json", "top_k is 7"]),
        ("qwen3-bf16", {"norm_topk_prob": "false"}, ["norm_topk_prob is 'false'"]),
        ("qwen3-bf16", {"num_local_experts": 5}, ["experts.5.", "past the 5 experts"]),
        ("qwen3-bf16", {"num_local_experts": 2**30}, ["gate.weight", "[6, 128]", "[1073741824, 128]"]),
        ("qwen3-bf16", {"hidden_size": 10**30}, ["hidden_size is"]),
        ("qwen3-bf16", {"moe_intermediate_size": 32}, ["experts.0.gate_proj.weight", "[64, 128]", "[32, 128]"]),
        ("qwen3-bf16-fused", {"moe_intermediate_size": 32}, ["experts.gate_up_proj", "[4, 128, 128]"]),
        ("qwen3-bf16", {"quantization_config": {"quant_method": "quark"}}, ["'quark'", "gptq"]),
        ("qwen3-bf16", {"labkit": {"format": 3}}, ["newer labkit"]),
        ("qwen3-bf16", {"hidden_act": None}, ["hidden_act is null"]),
        ("qwen3-bf16", {"decoder_sparse_step": None}, ["decoder_sparse_step is null"]),
        ("qwen3-bf16", {"decoder_sparse_step": 2}, ["makes it dense", "decoder_sparse_step 2"]),
        ("qwen3-bf16", {"mlp_only_layers": [0]}, ["makes it dense", "mlp_only_layers"]),
        ("qwen3-bf16", {"transformers_weights": "../a.safetensors"}, ["transformers_weights"]),
        ("deepseek-v3-bf16", {"first_k_dense_replace": 2}, ["makes it dense", "first_k_dense_replace 2"]),
        ("deepseek-v3-bf16", {"routed_scaling_factor": None}, ["routed_scaling_factor is null"]),
        ("deepseek-v3-bf16", {"n_group": None}, ["n_group is null"]),
        ("deepseek-v3-bf16", {"n_shared_experts": 0}, ["shared_experts.gate_proj", "n_shared_experts 0"]),
        ("deepseek-v3-bf16", {"n_shared_experts": 2}, ["shared_experts.gate_proj", "wide", "n_shared_experts 2"]),
        ("qwen2-int4-ct", {"shared_expert_intermediate_size": 64}, ["128 wide", "shared_expert_intermediate_size 64"]),
        (
            "deepseek-v3-bf16",
            {"num_hidden_layers": 1, "num_nextn_predict_layers": 0},
            ["num_hidden_layers 1", "no layer 1"],
        ),
        ("deepseek-v3-bf16", {"scoring_func": "sqrtsoftplus"}, ["scoring_func", "expected sigmoid"]),
        ("deepseek-v3-bf16", {"topk_method": "greedy"}, ["topk_method is 'greedy'"]),
        ("deepseek-v4-mxfp4-hash", {"scoring_func": "softmax"}, ["scoring_func is 'softmax'"]),
        ("deepseek-v4-nvfp4", {"swiglu_limit": None}, ["swiglu_limit is null"]),
        ("gpt-oss-mxfp4", {"swiglu_limit": 0}, ["swiglu_limit is 0"]),
        ("gpt-oss-mxfp4", {"num_experts_per_tok": None, "experts_per_token": 2}, ["no num_experts_per_tok"]),
        ("qwen2-int4-ct", {"model_type": "qwen3_moe"}, ["shared_expert", "this family"]),
    ],
)
def test_a_config_that_is_wrong(name, fields, phrases, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(fields))
    assert_says(refusal(folder), *phrases)


@pytest.mark.parametrize(
    ("name", "fields", "phrase"),
    [
        ("qwen3-awq-int4", {"version": "gemv"}, "version is 'gemv'"),
        ("qwen3-gptq-int4-actorder", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("qwen3-gptq-int4-actorder", {"bits": 3}, "bits is 3"),
        ("qwen3-gptq-int4-actorder", {"group_size": 32}, "gate_proj.scales in model.safetensors has shape [4, 128]"),
        ("qwen3-gptq-int4-actorder", {"dynamic": {"+:(": {"bits": 8}}}, "not a regular expression"),
        ("qwen3-nvfp4-ct", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("qwen3-nvfp4-modelopt", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("qwen3-fp8-block", {"weight_block_size": [64, 64]}, "expected [4, 4] for blocks of [64, 64]"),
    ],
)
def test_quantization_that_is_unknown_or_contradicts_the_tensors(name, fields, phrase, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(fields))
    assert_says(refusal(folder), phrase)


@pytest.mark.parametrize(
    ("name", "key", "position", "value"),
    [
        ("qwen3-nvfp4-ct", f"{UP}.weight_scale", (5, 3), 0x7F),
        ("qwen3-nvfp4-ct", f"{UP}.weight_scale", (127, 15), 0xB8),
        ("qwen3-nvfp4-ct", f"{UP}.weight_global_scale", (0,), 0.0),
        ("qwen3-fp8-block", f"{UP}.weight_scale_inv", (1, 0), torch.inf),
        ("qwen3-awq-int4", f"{UP}.scales", (2, 9), torch.nan),
        ("gpt-oss-mxfp4", "model.layers.0.mlp.experts.gate_up_proj_scales", (6, 11, 2), 0xFF),
        ("deepseek-v4-mxfp4-hash", "layers.0.ffn.shared_experts.w2.scale", (1, 0), 0xFF),
        ("deepseek-v4-mxfp4-hash", "layers.0.ffn.gate.tid2eid", (7, 1), 4),
    ],
)
def test_a_bad_value_is_located(name, key, position, value, tmp_path):
    def plant(tensors):
        tensor = tensors[key]
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor)[position] = value

    folder = copy_of(name, tmp_path)
    edit_tensors(folder, plant)
    assert_says(refusal(folder), f"{key} in model.safetensors", f"at {list(position)}")


def test_a_zero_scale_over_nonzero_codes_gives_zeros(tmp_path):
    folder = copy_of("qwen3-nvfp4-ct", tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.weight_scale"].view(torch.uint8)[5].zero_())
    up = labkit.load_moe(folder).up[1].dequantize()
    assert up.isfinite().all() and not up[5].any() and up[4].any()


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("qwen3-nvfp4-ct", UP),
        ("qwen3-nvfp4-ct", f"{UP}.weight_global_scale"),
        ("qwen3-nvfp4-ct", f"{UP}.weight_packed"),
        ("qwen3-fp8-block", f"{UP}.weight_scale_inv"),
        ("mixtral-bf16", "model.layers.0.block_sparse_moe.experts.2.w3"),
        ("mixtral-bf16", "model.layers.0.block_sparse_moe.gate"),
        ("deepseek-v3-bf16", "model.layers.1.mlp.shared_experts"),
        ("deepseek-v3-bf16", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("deepseek-v4-mxfp4-hash", "layers.0.ffn.gate.tid2eid"),
        ("qwen2-int4-ct", "model.layers.0.mlp.shared_expert_gate"),
        ("gpt-oss-mxfp4", "model.layers.0.mlp.router.bias"),
    ],
)
def test_nothing_stands_in_for_a_missing_tensor(name, removed, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(removed)])
    assert_says(refusal(folder), removed)


@pytest.mark.parametrize(
    ("name", "key", "tensor"),
    [
        ("qwen3-nvfp4-ct", f"{UP}.pre_quant_scale", torch.ones(256)),
        ("qwen3-nvfp4-ct", "model.layers.0.mlp.latent_proj.weight", torch.ones(2, 2)),
        ("qwen3-nvfp4-ct", f"{UP}.weight_scale", torch.ones(128, 16)),
        ("qwen3-nvfp4-ct", f"{UP}.weight_packed", torch.ones(128, 64, dtype=torch.uint8)),
        ("qwen3-gptq-int4-actorder", f"{UP}.g_idx", torch.full((256,), 9, dtype=torch.int32)),
        ("qwen2-int4-ct", f"{UP}.weight_shape", torch.tensor([64, 120])),
        ("qwen3-nvfp4-ct", f"{UP}.bias", torch.ones(128)),
        ("qwen3-nvfp4-ct", "model.layers.0.mlp.gate.bias", torch.ones(4)),
    ],
)
def test_a_tensor_that_does_not_belong(name, key, tensor, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({key: tensor}))
    assert_says(refusal(folder), key, "model.safetensors")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shape": [2**40, 2**20]}, "2,305,843,009,213,693,952 bytes"),
        ({"shape": [2**40, 1], "data_offsets": [2**30, 2**30 + 2**41]}, "truncated"),
        ({"shape": [-4, -64]}, "expected a dtype, a shape"),
        ({"data_offsets": [0, 512]}, "overlaps"),
    ],
)
def test_a_header_that_claims_the_absurd(fields, cause, tmp_path):
    shard = copy_of("mixtral-bf16", tmp_path) / "model.safetensors"
    header, body = hm.split_shard(shard.read_bytes())
    header["model.layers.0.block_sparse_moe.gate.weight"].update(fields)
    shard.write_bytes(hm.join_shard(header, body))
    assert_says(refusal(shard), "model.safetensors", cause)


def test_a_layer_larger_than_memory_is_refused_before_it_is_read(tmp_path):
    """The file is sparse, so its 1.5 TiB take no room."""
    size = 2**18
    shapes = {
        "gate.weight": [4, size],
        "experts.gate_up_proj": [4, 2 * size, size],
        "experts.down_proj": [4, size, size],
    }
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[f"{hm.BLOCK}.{name}"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    shard = tmp_path / "model.safetensors"
    shard.write_bytes(hm.join_shard(header, b""))
    os.truncate(shard, shard.stat().st_size + end)
    (tmp_path / "config.json").write_text(json.dumps(hm.qwen3_config(size, size, num_experts=4)))
    assert_says(refusal(tmp_path), "needs 1,536.00 GiB", "free")
    shard.unlink()


def test_the_shard_that_a_refusal_offers_does_fit(monkeypatch):
    monkeypatch.setattr(loading, "free_bytes", lambda device: 200_000)
    assert_says(refusal(GOLDEN / "qwen3-bf16"), "experts=range(4)")
    assert labkit.load_moe(GOLDEN / "qwen3-bf16", experts=range(4)).nbytes <= 200_000


@pytest.mark.parametrize("name", ["model.safetensors", "newer.safetensors"])
def test_the_file_that_transformers_reads_wins_over_a_stale_index(name, tmp_path):
    folder = copy_of("qwen3-bf16", tmp_path)
    old = {key: tensor for shard in folder.glob("model-*") for key, tensor in load_file(shard).items()}
    save_file({key: 2 * tensor for key, tensor in old.items()}, folder / name)
    if name != "model.safetensors":
        edit_json(folder / "config.json", lambda config: config.update(transformers_weights=name))
    assert torch.equal(labkit.load_moe(folder).router, 2 * old["model.layers.0.mlp.gate.weight"])
    assert [(f.severity, f.kind) for f in labkit.checkup(folder).findings] == [("warning", "stale-index")]


@pytest.mark.parametrize("key", [f"{UP}.weight", f"{UP}.bias"])
def test_a_tensor_of_the_layer_in_a_shard_where_the_index_does_not_put_it(key, tmp_path):
    folder = copy_of("qwen3-bf16", tmp_path)
    last = max(folder.glob("model-*"))
    save_file({name: each.clone() for name, each in load_file(last).items()} | {key: torch.ones(64, 128)}, last)
    assert_says(refusal(folder, 0), key, last.name, INDEX)
    assert labkit.load_moe(folder, 1).num_experts == 6
    for layers in (None, 0):
        assert [(f.kind, f.tensor) for f in labkit.checkup(folder, layers=layers).findings] == [("stale-index", key)]


def with_a_hole(header, body):
    for key in header.keys() - {"__metadata__"}:
        header[key]["data_offsets"] = [offset + 8 for offset in header[key]["data_offsets"]]
    return hm.join_shard(header, bytes(8) + body)


@pytest.mark.parametrize(
    "damage",
    [
        lambda header, body: hm.join_shard(header, body + bytes(64)),
        with_a_hole,
        lambda header, body: hm.join_shard(header | {"__metadata__": {"step": 1}}, body),
        lambda header, body: hm.join_shard(header | {"x": {"dtype": "F7", "shape": [0], "data_offsets": [0, 0]}}, body),
    ],
    ids=["trailing bytes", "a hole", "metadata that is no string", "no such dtype"],
)
def test_a_shard_that_safetensors_refuses(damage, tmp_path):
    shard = copy_of("mixtral-bf16", tmp_path) / "model.safetensors"
    shard.write_bytes(damage(*hm.split_shard(shard.read_bytes())))
    assert_says(refusal(shard), "model.safetensors", "safetensors refuses it")
    assert [(f.severity, f.kind) for f in labkit.checkup(shard).findings] == [("error", "broken-file")]


@pytest.mark.parametrize("read", [labkit.load_moe, describe_layer, lambda folder: labkit.capture(folder, "A text.")])
def test_a_checkpoints_strings_reach_a_traceback_escaped(read, tmp_path):
    pytest.importorskip("transformers")
    folder = copy_of("mixtral-bf16", tmp_path)
    key = "model.layers.0.block_sparse_moe.\x1b[2J\r\x9b\u202e"
    edit_tensors(folder, lambda tensors: tensors.update({key: torch.ones(1)}))
    with pytest.raises(labkit.LabkitError) as caught:
        read(folder)
    assert r"\x1b[2J\r\x9b\u202e" in str(caught.value)
    assert all(map(str.isprintable, "".join(traceback.format_exception(caught.value)).split("\n")))
