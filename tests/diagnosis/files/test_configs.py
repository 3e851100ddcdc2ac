"""The config against the tensors: contradictions, healthy mixtures, and formats that labkit does not know."""

import json
from contextlib import nullcontext

import pytest
import torch
from typer.testing import CliRunner

import labkit
from labkit.cli import app
from tests.checkpoints import handmade as hm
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


def without(word):
    """Takes the entries that end so off every skip list."""

    def change(config):
        settings = config.get("quantization_config") or config["quantization"]
        for field in settings.keys() & {"ignore", "exclude_modules", "modules_to_not_convert"}:
            settings[field] = [entry for entry in settings[field] if not entry.endswith(word)]
        settings.pop("extra_config", None)

    return change


@pytest.mark.parametrize(
    ("name", "file", "module", "severity"),
    [
        ("qwen3-nvfp4-modelopt", "config.json", "mlp.gate", "error"),
        ("qwen3-nvfp4-modelopt", "hf_quant_config.json", "mlp.gate", "error"),
        ("qwen3-w8a8-ct", "config.json", "mlp.gate", "error"),
        ("qwen3-fp8-block", "config.json", "mlp.gate", "error"),
        ("qwen3-awq-int4", "config.json", "mlp.gate", "error"),
        ("qwen3-asymmetric-autoround", "config.json", "mlp.gate", "error"),
        ("mixtral-fp8-static", "config.json", "block_sparse_moe.gate", "warning"),
        ("qwen2-int4-ct", "config.json", "mlp.shared_expert_gate", "warning"),
        ("deepseek-v4-nvfp4", "config.json", "mlp.gate", None),  # DeepSeek's own releases do not exempt it
        ("gpt-oss-mxfp4", "config.json", "mlp.router", None),  # that method touches only the experts
    ],
)
def test_a_16_bit_router_that_is_not_exempted(name, file, module, severity, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / file, without(module))
    found = [(each.severity, each.tensor) for each in labkit.checkup(folder).findings if each.kind == "config-mismatch"]
    assert found == ([(severity, f"model.layers.0.{module}.weight")] if severity else [])


@pytest.mark.parametrize(("entry", "exempts"), [("re:.*mlp.gate$", True), ("mlp.gate", False), ("*.mlp.gate", False)])
def test_compressed_tensors_exempts_only_by_whole_name_or_expression(entry, exempts, tmp_path):
    folder = copy_of("qwen3-nvfp4-ct", tmp_path)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("model.layers.0.mlp.gate", entry))
    assert [each.tensor for each in errors(folder)] == ([] if exempts else ["model.layers.0.mlp.gate.weight"])


def with_plain_shared_expert(folder, writer, settings):
    tensors, _ = hm.make_block(lambda *_: writer, hidden=64, width=32)
    shapes = {"shared_expert_gate": (1, 64)} | {f"shared_expert.{name}": (64, 64) for name in hm.PROJ}
    tensors |= {f"{hm.BLOCK}.{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    config = hm.qwen3_config(64, 32, model_type="qwen2_moe", quantization_config=settings)
    return hm.write_checkpoint(folder, config, tensors)


SHARED = [f"{hm.BLOCK}.shared_expert.{name}" for name in hm.PROJ]
INT4 = {"bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "modules_to_not_convert": ["gate"], **INT4}
GPTQ = {"quant_method": "gptq", **INT4}
W4A16 = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CT = hm.compressed_tensors(hm.group("int", 4, "group", group_size=32))
ROUTED_ONLY = hm.compressed_tensors(hm.group("int", 4, "group", group_size=32, targets=[r"re:.*\.experts\..*"]))
TABLE = {"quantized_layers": {f"{hm.BLOCK}.experts": {"quant_algo": "W4A16_NVFP4"}}}


@pytest.mark.parametrize(
    ("writer", "settings", "exemption"),
    [
        (hm.nvfp4(), W4A16, {"ignore": ["model.language_model.layers.0.mlp.shared_expert*"]}),
        (hm.nvfp4(), W4A16, {"exclude_modules": ["*.shared_expert.*"]}),
        (hm.nvfp4(), W4A16, {"quant_algo": "MIXED_PRECISION", **TABLE}),
        (hm.packed(4, 32), CT, {"ignore": SHARED}),
        (hm.packed(4, 32), CT, {"ignore": ["re:.*shared_expert.*"]}),
        (hm.packed(4, 32), CT, ROUTED_ONLY),
        (hm.fp8("weight_scale_inv", (128, 128)), FP8, {"ignored_layers": SHARED}),
        (hm.fp8("weight_scale_inv", (128, 128)), FP8, {"modules_to_not_convert": ["shared_expert"]}),
        (hm.awq(32), AWQ, {"modules_to_not_convert": ["gate", "shared"]}),
        (hm.gptq(4, 32), GPTQ, {"dynamic": {"-:.*shared_expert.*": {}}}),
        (hm.gptq(4, 32), GPTQ, {"modules_in_block_to_quantize": [["mlp.experts.0.up_proj"]]}),
        (hm.gptq(4, 32), {"quant_method": "auto-round", **INT4}, {"extra_config": {".*shared_expert": {"bits": 16}}}),
    ],
)
def test_a_16_bit_shared_expert_needs_an_exemption_in_its_writers_spelling(writer, settings, exemption, tmp_path):
    assert not errors(with_plain_shared_expert(tmp_path, writer, settings | exemption))
    found = errors(with_plain_shared_expert(tmp_path, writer, settings))
    assert [each.tensor for each in found] == [f"{module}.weight" for module in SHARED]
    with pytest.warns(UserWarning, match="shared_expert.* is stored as bf16, but the config has it quantized"):
        labkit.load_moe(tmp_path)


@pytest.mark.parametrize(
    ("name", "field", "value", "tensor", "words"),
    [
        ("qwen3-gptq-int4-actorder", "checkpoint_format", "gptq_v2", "qzeros", "as in symmetric GPTQ v1"),
        ("qwen3-gptq-int4-actorder", "desc_act", False, "g_idx", "desc_act false"),
        ("qwen2-mixed-autoround", "packing_format", "auto_round:gptqmodel", "qzeros", "one step off"),
        ("qwen3-asymmetric-autoround", "sym", True, "qzeros", "the weights are symmetric"),
        ("qwen2-int4-ct", "symmetric", False, "weight_zero_point", "symmetric false"),
        ("qwen2-int4-ct", "actorder", "group", "weight_g_idx", "actorder group"),
        ("qwen3-w8a8-ct", "num_bits", 4, "weight", "4 bits"),
    ],
)
def test_a_contradiction_that_leaves_the_values_in_doubt_does_not_load(name, field, value, tensor, words, tmp_path):
    def change(config):
        settings = config["quantization_config"]
        (settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings)[field] = value

    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", change)
    assert any(each.tensor.endswith(tensor) and words in each.message for each in errors(folder))
    with pytest.raises(labkit.LabkitError, match=rf"_proj\.{tensor} .*{words}"):
        labkit.load_moe(folder, activations="none")


@pytest.mark.parametrize("declared", [1, 2])
@pytest.mark.parametrize("written", [1, 2])
def test_asymmetric_gptq_under_the_wrong_version_is_told_by_its_mean(written, declared, tmp_path):
    def writer(n, k):
        groups = (torch.randn(n, k) * torch.randn(n, k).mul(0.5).exp()).unflatten(1, (-1, 32))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = (high - low) / 15
        zeros = (-low / scales).round().long()
        codes = ((groups / scales).round().long() + zeros).clamp(0, 15).flatten(1)
        words = hm.pack(zeros[..., 0].T, 4) - 0x1111_1111 * (written == 1)
        return {"qweight": hm.pack(codes, 4).int().T, "qzeros": words.int(), "scales": scales[..., 0].T}, codes

    settings = {"quant_method": "gptq", "sym": False, "format": ["gptq", "gptq_v2"][declared - 1], **INT4}
    hm.write_checkpoint(tmp_path, hm.qwen3_config(quantization_config=settings), hm.make_block(lambda *_: writer)[0])
    assert [each.kind for each in errors(tmp_path)] == ["zero-point-off-by-one"] * (written != declared)
    with pytest.raises(labkit.LabkitError, match=f"they are v{written}") if written != declared else nullcontext():
        labkit.load_moe(tmp_path)


def test_a_mixed_precision_table_is_held_to_each_module(tmp_path):
    def swap(config):
        table = config["quantization_config"]["quantized_layers"]
        table[f"{hm.BLOCK}.shared_expert.up_proj"]["quant_algo"] = "NVFP4"

    folder = copy_of("qwen2-mixed-modelopt", tmp_path)
    edit_json(folder / "config.json", swap)
    assert [each.tensor for each in mismatches(folder, "gives it nvfp4")] == [f"{SHARED[1]}.weight"]


def test_another_packing_of_awq_is_still_a_refusal(tmp_path):
    folder = copy_of("qwen3-awq-int4", tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(version="gemv"))
    with pytest.raises(labkit.LabkitError, match="gemm"):
        labkit.checkup(folder)


def test_a_layer_that_the_engines_default_makes_dense(tmp_path):
    folder = copy_of("deepseek-v3-bf16", tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("first_k_dense_replace"))
    assert mismatches(folder, "no first_k_dense_replace")
    with pytest.raises(labkit.LabkitError, match="no first_k_dense_replace, which engines then take for 3"):
        labkit.load_moe(folder)


def test_a_layer_past_the_last_is_a_warning(tmp_path):
    folder = copy_of("qwen3-bf16", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=1))
    (finding,) = labkit.checkup(folder).findings
    assert (finding.severity, finding.layer) == ("warning", 1)
    assert "engines build no layer 1" in finding.message


def converted_from_fp8(folder, experts, left_alone=("*.shared_expert.*",)):
    """In the form of NVIDIA's DeepSeek-V4: ModelOpt's fields beside those of the FP8 release, and in a side file."""
    layers = {f"{hm.BLOCK}.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    modelopt = {"quant_algo": "MIXED_PRECISION", "group_size": 16, "quantized_layers": layers}
    release = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    tensors, _ = hm.make_block(lambda *place: experts)
    tensors[f"{hm.BLOCK}.shared_expert_gate.weight"] = torch.randn(1, hm.HIDDEN)
    for name in hm.PROJ:
        shape = (hm.HIDDEN, hm.WIDTH) if name == "down_proj" else (hm.WIDTH, hm.HIDDEN)
        parts, _ = hm.fp8("scale", (128, 128))(*shape)
        tensors |= {f"{hm.BLOCK}.shared_expert.{name}.{suffix}": part for suffix, part in parts.items()}
    settings = release | modelopt | {"moe_quant_algo": "NVFP4", "ignore": left_alone}
    hm.write_checkpoint(folder, hm.qwen3_config(model_type="qwen2_moe", quantization_config=settings), tensors)
    side_file = {"quantization": modelopt | {"exclude_modules": left_alone}}
    (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
    return folder


def test_what_modelopt_left_alone_in_an_fp8_release_is_still_fp8(tmp_path):
    nvfp4 = hm.nvfp4(input_scale=0.5)
    assert not mismatches(converted_from_fp8(tmp_path / "healthy", nvfp4), "")
    assert mismatches(converted_from_fp8(tmp_path / "skipped", nvfp4, ["*expert*"]), "not quantized")
    assert mismatches(converted_from_fp8(tmp_path / "unconverted", hm.mxfp4()), "declares modelopt")


def stored_as(**dtypes):
    """Tensors of those names and dtypes, whose shapes labkit never gets to."""
    return lambda n, k: ({name: torch.ones(n, 8).to(dtype) for name, dtype in dtypes.items()}, torch.ones(n, k))


def in_groups(kind, bits):
    return hm.compressed_tensors(hm.group(kind, bits, "group", group_size=32)) | {"ignore": ["re:.*gate$"]}


UNKNOWN_FORMATS = {
    "MXFP6": (stored_as(weight_packed=torch.uint8, weight_scale=torch.uint8), in_groups("float", 6)),
    "3 bits": (stored_as(weight_packed=torch.int32, weight_scale=torch.half), in_groups("int", 3)),
    "E5M2": (
        stored_as(weight=torch.float8_e5m2, weight_scale=torch.half),
        {"quant_method": "fp8", "ignored_layers": ["gate"]},
    ),
    "one module's algorithm": (
        stored_as(weight=torch.uint8, weight_scale=torch.float32),
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {f"{hm.BLOCK}.experts": {"quant_algo": "W4A16_AWQ"}}},
    ),
    "another quantizer": (hm.plain(), {"quant_method": "quark"}),
}


@pytest.mark.parametrize("name", UNKNOWN_FORMATS)
def test_a_format_that_labkit_does_not_know_is_not_checked(name, tmp_path):
    writer, settings = UNKNOWN_FORMATS[name]
    hm.write_checkpoint(tmp_path, hm.qwen3_config(quantization_config=settings), hm.make_block(lambda *_: writer)[0])
    with pytest.raises(labkit.LabkitError, match="was not checked"):
        labkit.checkup(tmp_path)


def test_an_unknown_algorithm_in_a_side_file_is_not_checked(tmp_path):
    writer, _ = UNKNOWN_FORMATS["one module's algorithm"]
    hm.write_checkpoint(tmp_path, hm.qwen3_config(), hm.make_block(lambda *_: writer)[0])
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(labkit.LabkitError, match=r"was not checked.*W4A16_AWQ"):
        labkit.checkup(tmp_path)


@pytest.mark.parametrize("renamed", [False, True])
def test_one_layer_in_an_unknown_format_is_neither_a_pass_nor_broken(renamed, tmp_path):
    second, _ = hm.make_block(lambda *_: UNKNOWN_FORMATS["E5M2"][0], block="model.layers.1.mlp")
    second = {key.replace("_proj", "_linear" if renamed else "_proj"): tensor for key, tensor in second.items()}
    hm.write_checkpoint(tmp_path, hm.qwen3_config(), hm.make_block(lambda *_: hm.plain())[0] | second)
    report = labkit.checkup(tmp_path)
    assert (report.ok, report.findings, len(report.not_checked)) == (False, (), 1)
    done = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert (done.exit_code, "not checked" in done.stdout, "would break" in done.stdout) == (2, True, False)
    assert labkit.checkup(tmp_path, layers=0).ok


def test_one_expert_that_is_unlike_the_others_is_broken(tmp_path):
    tensors, _ = hm.make_block(lambda expert, role: hm.plain(torch.bfloat16 if expert else torch.int32))
    assert {each.kind for each in errors(hm.write_checkpoint(tmp_path, hm.qwen3_config(), tensors))} == {
        "unknown-format"
    }
