import json

import pytest
import torch

import labkit
from tests.checkpoints import handmade as hm
from tests.golden.cases import relative_error

DEEPSEEK = {
    "model_type": "deepseek_v4", "hidden_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 8,
    "n_shared_experts": 1, "num_experts_per_tok": 2, "num_hidden_layers": 4, "num_hash_layers": 2, "vocab_size": 50,
}  # fmt: skip
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def described(folder, **fields):
    (folder / "config.json").write_text(json.dumps(DEEPSEEK | fields))
    return folder


def test_sizes_as_people_type_them_give_a_balanced_layer_of_unit_gain():
    state = torch.get_rng_state()
    layer = labkit.random_layer(" 8, 2,128 ,64")
    assert torch.equal(torch.get_rng_state(), state)
    assert (layer.num_experts, layer.top_k, layer.up.shape, layer.up.format) == (8, 2, (8, 64, 128), "bf16")
    x = torch.randn(512, 128)
    assert layer.down.dequantize().std() == pytest.approx(64**-0.5, rel=0.03)
    assert layer.route(x)[1].flatten().bincount().min() > 70  # of 128


def test_the_seed_decides_and_shards_and_formats_are_of_the_same_weights(tmp_path):
    whole = labkit.random_layer(described(tmp_path), seed=3)
    shards = [labkit.random_layer(tmp_path, experts=held, seed=3) for held in ([5, 0, 1], [2, 3, 4, 6, 7])]
    x = torch.randn(20, 256)
    assert relative_error(shards[0](x) + shards[1](x), whole(x)) < 1e-5
    assert torch.equal(labkit.random_layer(tmp_path, format="nvfp4", seed=3)(x), whole.quantize("nvfp4")(x))
    assert relative_error(labkit.random_layer(tmp_path)(x), whole(x)) > 1
    assert torch.equal(labkit.random_layer(tmp_path, experts=(), seed=3)(x), whole.shared_expert(x))


def test_a_hash_layer_comes_only_when_asked_for(tmp_path):
    assert "hash_table" not in labkit.random_layer(described(tmp_path)).extras
    ids = labkit.random_layer(tmp_path, 0).route(torch.randn(50, 256), torch.arange(50))[1]
    assert (ids[:, 0] != ids[:, 1]).all()


def test_declared_formats(tmp_path):
    layer = labkit.random_layer(described(tmp_path, quantization_config=FP8, expert_dtype="fp4"))
    assert (layer.down.format, layer.shared_expert.down.format, layer.activations) == (
        "mxfp4",
        "fp8-block",
        "fp8-ue8m0",
    )
    assert labkit.random_layer(tmp_path, format="bf16").shared_expert.down.format == "bf16"
    assert labkit.random_layer(described(tmp_path, torch_dtype="float16")).down.format == "fp16"


def test_sizes_as_a_tuple_and_the_config_file_itself(tmp_path):
    for sizes in ((8, 2, 64, 32), "[8, 2, 64, 32]"):
        assert labkit.random_layer(sizes).up.shape == (8, 32, 64)
    assert labkit.random_layer(described(tmp_path) / "config.json").shared_expert is not None


def test_act_order_is_drawn_for_each_expert(tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    g_idx = labkit.random_layer(described(tmp_path, quantization_config=gptq)).up.parts()["g_idx"]
    assert g_idx[0].diff().min() < 0 and not torch.equal(g_idx[0], g_idx[1])
    assert torch.equal(labkit.random_layer(tmp_path, experts=[1]).up.parts()["g_idx"][0], g_idx[1])


@pytest.mark.parametrize(
    ("fields", "targets", "ignore"),
    [
        ({}, [r"re:model\.language_model\.layers\.\d+\.mlp\.experts\."], []),
        ({}, [r"re:.*\.experts\.\d+\.w[123]$"], []),
        ({}, ["Linear"], [r"re:language_model\.model\..*shared_experts"]),
        ({"model_type": "step3p7", "share_expert_dim": 128}, ["Linear"], ["model.layers.3.share_expert"]),
    ],
)
def test_modules_under_the_names_that_the_writer_saw(fields, targets, ignore, tmp_path):
    quantization = hm.compressed_tensors(hm.group("int", 4, "channel", targets=targets)) | {"ignore": ignore}
    layer = labkit.random_layer(described(tmp_path, quantization_config=quantization, **fields), 3)
    assert (layer.up.format, layer.shared_expert.up.format) == ("int4", "bf16")


def test_a_side_file_with_static_scales_and_a_shared_expert_that_it_leaves_alone(tmp_path):
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*shared_experts*"]}
    (described(tmp_path) / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    layer = labkit.random_layer(tmp_path)
    assert (layer.up.format, layer.activations, layer.shared_expert.up.format) == ("nvfp4", "nvfp4", "bf16")
    x, routing = torch.randn(64, 256), layer.route(torch.randn(64, 256))
    exact = layer.with_activations("none").routed(x, *routing)
    assert layer.input_scales and 0.05 < relative_error(layer.routed(x, *routing), exact) < 0.25


def test_torch_compile_takes_a_layer_with_no_gate_and_latent_projections(tmp_path):
    fields = {"model_type": "nemotron_h", "moe_latent_size": 64, "moe_shared_expert_intermediate_size": 32}
    layer, x = labkit.random_layer(described(tmp_path, **fields, num_hash_layers=None)), torch.randn(5, 256)
    assert layer.gate is None and layer.up.shape[2] == 64
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_a_sample_is_a_config_too():
    assert labkit.random_layer("sample:qwen3-fp8").up.format == "fp8-block"


@pytest.mark.parametrize(
    ("model", "options", "phrase"),
    [
        ("8,2,64", {}, "four positive integers"),
        ("8 2 64 32", {}, "four positive integers"),
        ("8,2,64,32", {"device": "meta"}, "device is meta"),
        ("8,0,64,32", {}, "four positive integers"),
        ("8,9,64,32", {}, "top_k is 9"),
        ("8,2,64,32", {"experts": [8]}, "no expert 8"),
        ("8,2,64,32", {"experts": ()}, "no shared expert"),
        ("8,2,64,32", {"format": "fp5"}, "fp5"),
        ("8,2,64,32", {"seed": 0.5}, "seed is 0.5"),
        ("8,2,64,32", {"layer": "1"}, "layer is '1'"),
        ("4096,2,8192,65536", {}, "GiB free"),
        ("2000000000,2,8192,64", {}, "GiB free"),
    ],
)
def test_bad_arguments(model, options, phrase):
    with pytest.raises(labkit.LabkitError, match=phrase):
        labkit.random_layer(model, **options)


def test_a_config_that_does_not_size_its_shared_expert(tmp_path):
    hm.edit_json(described(tmp_path) / "config.json", lambda config: config.pop("n_shared_experts"))
    with pytest.raises(labkit.LabkitError, match="no n_shared_experts"):
        labkit.random_layer(tmp_path)


def test_a_shared_expert_in_a_family_that_has_none(tmp_path):
    with pytest.raises(labkit.LabkitError, match="n_shared_experts is 1: expected 0"):
        labkit.random_layer(described(tmp_path, model_type="qwen3_moe"))
