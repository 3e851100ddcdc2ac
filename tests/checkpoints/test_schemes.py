"""Every writer's layout, on sizes that leave partial blocks and groups."""

import json

import pytest
import torch

import labkit
from tests.checkpoints import handmade as hm
from tests.checkpoints.handmade import compressed_tensors, group

E8M0 = torch.float8_e8m0fnu
WHOLE, ROW = (None, None), (1, None)
DYNAMIC = {"type": "float", "num_bits": 8, "dynamic": True}
STATIC = {"type": "float", "num_bits": 8, "dynamic": False}


def fp8_method(**fields):
    return {"quant_method": "fp8", **fields}


def modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **fields}


def gptq_method(bits, group_size, **fields):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, **fields}


def auto_round(data_type, bits, group_size, **fields):
    return {"quant_method": "auto-round", "data_type": data_type, "bits": bits, "group_size": group_size, **fields}


def scalar(*grid):
    return ()


MXFP8 = hm.fp8("weight_scale", (1, 32), dtype=torch.uint8)
STATIC_INT8 = {"type": "int", "num_bits": 8, "strategy": "tensor", "dynamic": False}
BLOCKS = fp8_method(weight_block_size=[128, 128])
UE8M0 = BLOCKS | {"scale_fmt": "ue8m0"}

# name: the writer, quantization_config, the format, and how activations are rounded
VARIANTS = {
    "fp16": (hm.plain(torch.float16), None, "fp16", "none"),
    "fp32": (hm.plain(torch.float32), None, "fp32", "none"),
    "plain on an ignore list": (hm.plain(), BLOCKS | {"ignored_layers": ["experts"]}, "bf16", "none"),
    "fp8 block": (hm.fp8("weight_scale_inv", (128, 128)), BLOCKS, "fp8-block", "fp8"),
    "fp8 block 64x128": (
        hm.fp8("weight_scale_inv", (64, 128)), fp8_method(weight_block_size=[64, 128]), "fp8-block", "fp8"),
    "ue8m0 as f32": (hm.fp8("scale", (128, 128)), UE8M0, "fp8-block", "fp8-ue8m0"),
    "ue8m0 as e8m0": (hm.fp8("scale", (128, 128), dtype=E8M0), UE8M0, "fp8-block", "fp8-ue8m0"),
    "ue8m0 as u8": (hm.fp8("weight_scale_inv", (128, 128), dtype=torch.uint8), UE8M0, "fp8-block", "fp8-ue8m0"),
    "fp8 block CT": (
        hm.fp8("weight_scale", (128, 64), dtype=torch.bfloat16),
        compressed_tensors(group("float", 8, "block", block_structure=[128, 64], inputs=DYNAMIC)), "fp8-block", "fp8"),
    "fp8 block ModelOpt": (
        hm.fp8("weight_scale", (128, 128), lambda n, k: (n, 1, k, 1)), modelopt("FP8_PB_WO"), "fp8-block", "none"),
    "fp8 tensor": (hm.fp8("weight_scale", WHOLE, scalar), fp8_method(), "fp8-tensor", "fp8"),
    "fp8 tensor transformers": (
        hm.fp8("weight_scale_inv", WHOLE, activation_scale=0.5), fp8_method(activation_scheme="static"),
        "fp8-tensor", "static fp8"),
    "fp8 tensor CT": (
        hm.fp8("weight_scale", WHOLE, lambda n, k: (1,), torch.bfloat16, input_scale=[0.5]),
        compressed_tensors(group("float", 8, "tensor", inputs=STATIC)), "fp8-tensor", "static fp8"),
    "fp8 channel weight-only": (
        hm.fp8("weight_scale", ROW), compressed_tensors(group("float", 8, "channel")), "fp8-channel", "none"),
    "fp8 channel ModelOpt": (
        hm.fp8("weight_scale", ROW, lambda n, k: (n,)), modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8-channel", "fp8"),
    "nvfp4": (hm.nvfp4(input_scale=0.5), modelopt("NVFP4"), "nvfp4", "static nvfp4"),
    "nvfp4 in lower case": (hm.nvfp4(input_scale=0.5), {"quant_method": "ModelOpt_FP4", "quant_algo": "nvfp4"},
        "nvfp4", "static nvfp4"),
    "nvfp4 weight-only": (hm.nvfp4(), modelopt("W4A16_NVFP4"), "nvfp4", "none"),
    "nvfp4 CT weight-only": (
        hm.nvfp4(compressed_tensors=True), compressed_tensors(group("float", 4, "tensor_group")), "nvfp4", "none"),
    "nvfp4 under fp8": (
        hm.nvfp4(input_scale=0.5), BLOCKS | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION"},
        "nvfp4", "static nvfp4"),
    "nvfp4 by module": (
        hm.nvfp4(input_scale=0.5),
        modelopt("MIXED_PRECISION", quantized_layers={
            "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
            "model.layers.0.self_attn.q_proj": {"quant_algo": "INT4_AWQ"},
            "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}}),
        "nvfp4", "static nvfp4"),
    "mxfp4": (hm.mxfp4(), UE8M0, "mxfp4", "fp8-ue8m0"),
    "mxfp4 with u8 scales": (hm.mxfp4(torch.uint8), UE8M0, "mxfp4", "fp8-ue8m0"),
    "gptq v1 int4": (hm.gptq(4, 128), gptq_method(4, 128), "int4", "none"),
    "gptq v1 int8 act-order": (hm.gptq(8, 128, act_order=True), gptq_method(8, 128, desc_act=True), "int8", "none"),
    "gptq v2 int4": (hm.gptq(4, 32, version=2), gptq_method(4, 32, checkpoint_format="gptq_v2"), "int4", "none"),
    "gptq v2 int8 rows": (hm.gptq(8, -1, version=2), gptq_method(8, -1, checkpoint_format="GPTQ_V2"), "int8", "none"),
    "gptq without g_idx": (hm.gptq(4, 64, with_g_idx=False), gptq_method(4, 64), "int4", "none"),
    "awq": (hm.awq(128), {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}, "int4", "none"),
    "CT asymmetric": (
        hm.packed(4, 128, symmetric=False), compressed_tensors(group("int", 4, "group", group_size=128)),
        "int4", "none"),
    "CT int8 channel": (
        hm.packed(8, -1, symmetric=False), compressed_tensors(group("int", 8, "channel")), "int8", "none"),
    "CT act-order": (
        hm.packed(4, 32, act_order=True), compressed_tensors(group("int", 4, "group", group_size=32)), "int4", "none"),
    "CT bytes, asymmetric": (
        hm.unpacked(4, 32, symmetric=False), compressed_tensors(group("int", 4, "group", group_size=32)),
        "int4", "none"),
    "CT static W8A8": (
        hm.int8_per_tensor, compressed_tensors(group("int", 8, "tensor", inputs=STATIC_INT8)), "int8", "static int8"),
    "CT packed W4AFP8": (
        hm.packed(4, 64), compressed_tensors(group("int", 4, "group", group_size=64, inputs=DYNAMIC)), "int4", "fp8"),
    "mxfp8 MiniMax": (
        hm.fp8("weight_scale_inv", (1, 32), dtype=torch.uint8), {"quant_method": "mxfp8"}, "mxfp8", "mxfp8"),
    "AutoRound zeros as they are": (
        hm.gptq(4, 64, version=2, with_g_idx=False), auto_round("int", 4, 64, packing_format="auto_round"),
        "int4", "none"),
    "AutoRound mxfp8": (MXFP8, auto_round("mx_fp", 8, 32, act_bits=8, act_data_type="mx_fp"), "mxfp8", "mxfp8"),
    "AutoRound fp8 block": (
        hm.fp8("weight_scale_inv", (128, 128)),
        auto_round("fp", 8, [128, 128], act_bits=8, act_data_type="fp", act_group_size=128), "fp8-block", "fp8"),
}  # fmt: skip


def write(folder, writer_for, quantization, **sizes):
    tensors, values = hm.make_block(writer_for, **sizes)
    hm.write_checkpoint(folder, hm.qwen3_config(quantization_config=quantization, **sizes), tensors)
    return tensors, values


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, tmp_path):
    writer, quantization, format, activations = VARIANTS[name]
    _, values = write(tmp_path, lambda expert, role: writer, quantization)
    layer = labkit.load_moe(tmp_path)
    hm.assert_values(layer, values)
    assert layer.gate.format == layer.up.format == layer.down.format == format
    assert layer.activations == activations.removeprefix("static ")
    assert layer.input_scales == ((0.5, 0.5) if "static" in activations else None)
    assert labkit.load_moe(tmp_path, activations="auto").input_scales is None
    labkit.save_moe(layer, tmp_path / "saved")
    saved = labkit.load_moe(tmp_path / "saved")
    hm.assert_values(saved, values)
    assert (saved.gate.format, saved.spec) == (format, layer.spec)
    assert labkit.checkup(tmp_path / "saved").ok


@pytest.mark.parametrize(
    ("file", "settings", "writer"),
    [
        (
            "quantize_config.json",
            {"bits": 8, "group_size": 128, "checkpoint_format": "gptq_v2"},
            hm.gptq(8, 128, version=2),
        ),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_NVFP4"}}, hm.nvfp4(input_scale=0.5)),
    ],
)
def test_settings_in_a_side_file(file, settings, writer, tmp_path):
    _, values = write(tmp_path, lambda expert, role: writer, None)
    (tmp_path / file).write_text(json.dumps(settings))
    layer = labkit.load_moe(tmp_path, activations="checkpoint")
    hm.assert_values(layer, values)
    assert layer.activations == "none"


@pytest.mark.parametrize(
    ("quantization", "writer"),
    [
        (gptq_method(4, 128, dynamic={"-:.*attn.*": {}, r"+:.*\.down_proj": {"group_size": 96}}), hm.gptq),
        (
            compressed_tensors(
                group("int", 4, "group", group_size=128),
                group("int", 4, "group", group_size=96, targets=["re:.*down_proj$"]),
            ),
            hm.packed,
        ),
    ],
)
def test_a_modules_own_rule_wins_where_shapes_fit_both(quantization, writer, tmp_path):
    _, values = write(tmp_path, lambda expert, role: writer(4, 96 if role == "down" else 128), quantization)
    hm.assert_values(labkit.load_moe(tmp_path), values)


def test_formats_differ_by_role(tmp_path):
    writers = {"gate": hm.nvfp4(input_scale=0.5), "up": hm.fp8("weight_scale_inv", (128, 128)), "down": hm.plain()}
    _, values = write(tmp_path, lambda expert, role: writers[role], BLOCKS | {"moe_quant_algo": "NVFP4"})
    with pytest.warns(UserWarning, match="but the config"):
        layer = labkit.load_moe(tmp_path, activations="none")
    hm.assert_values(layer, values)
    assert [layer.gate.format, layer.up.format, layer.down.format] == ["nvfp4", "fp8-block", "bf16"]
    with pytest.raises(labkit.LabkitError, match="quantizes all its activations one way"):
        labkit.load_moe(tmp_path)


def test_formats_that_differ_by_expert_are_held_exactly_and_with_a_warning(tmp_path):
    def writer_for(expert, role):
        return hm.plain() if (expert, role) == (1, "up") else hm.gptq(4, 64)

    _, values = write(tmp_path, writer_for, gptq_method(4, 64, dynamic={r"-:.*\.1\.up_proj": {}}))
    with pytest.warns(UserWarning, match="held as float32"):
        layer = labkit.load_moe(tmp_path)
    hm.assert_values(layer, values)
    assert [layer.gate.format, layer.up.format] == ["int4", "fp32"]


def test_rows_that_end_inside_a_word(tmp_path):
    quantization = compressed_tensors(group("int", 4, "group", group_size=20))
    _, values = write(tmp_path, lambda expert, role: hm.packed(4, 20, symmetric=False), quantization, width=100)
    with pytest.warns(UserWarning, match="held as float32"):
        hm.assert_values(labkit.load_moe(tmp_path), values)


def test_a_g_idx_and_zero_points_that_say_nothing_are_dropped(tmp_path):
    def writer_for(expert, role):
        return hm.gptq(4, 64, symmetric=role != "up", act_order=(expert, role) == (2, "down"))

    _, values = write(tmp_path, writer_for, gptq_method(4, 64))
    layer = labkit.load_moe(tmp_path)
    hm.assert_values(layer, values)
    extras = [getattr(layer, role).parts().keys() - {"codes", "scales"} for role in hm.ROLES]
    assert extras == [set(), {"zeros"}, {"g_idx"}]


@pytest.mark.parametrize("ratio", [1.25, 10, 0.1])
def test_gate_and_up_keep_their_own_global_scales(ratio, tmp_path):
    tensors, values = write(
        tmp_path, lambda expert, role: hm.nvfp4(0.01 * (ratio if role == "up" else 1)), modelopt("W4A16_NVFP4")
    )
    layer = labkit.load_moe(tmp_path)
    hm.assert_values(layer, values)
    stored = tensors[f"{hm.BLOCK}.experts.1.up_proj.weight_scale"]
    assert torch.equal(layer.up[1].parts()["scales"].view(torch.uint8), stored.view(torch.uint8))


def test_input_scales_are_the_largest_of_all_experts_even_in_a_shard(tmp_path):
    largest = {(2, "up"): 0.5, (1, "down"): 2.0}
    write(tmp_path, lambda *place: hm.nvfp4(input_scale=largest.get(place, 0.25)), modelopt("NVFP4"))
    assert labkit.load_moe(tmp_path, experts=[0], activations="checkpoint").input_scales == (0.5, 2.0)


@pytest.mark.parametrize(
    ("scale_of", "message"),
    [
        (lambda *place: None if place == (1, "up") else 0.5, r"expert 1 .*experts\.1\.up_proj\.input_scale is absent"),
        (lambda *place: 0.0 if place == (2, "down") else 0.5, r"expert 2 .*experts\.2\.down_proj\.input_scale in .* 0"),
        (lambda *place: None, "no input scales for the W4A4"),
    ],
)
def test_a_bad_input_scale_is_refused_with_the_way_out(scale_of, message, tmp_path):
    _, values = write(tmp_path, lambda *place: hm.nvfp4(input_scale=scale_of(*place)), modelopt("NVFP4"))
    layer = labkit.load_moe(tmp_path, activations="none")
    hm.assert_values(layer, values)
    for activations in (None, "checkpoint"):
        with pytest.raises(labkit.LabkitError, match=f'{message}.*activations="none"'):
            labkit.load_moe(tmp_path, activations=activations)
    with pytest.raises(labkit.LabkitError, match=message):
        layer.with_activations("checkpoint")


def dynamic_fp8(weights, strategy, **inputs):
    block = {"block_structure": [128, 128]} if weights == "block" else {}
    return compressed_tensors(group("float", 8, weights, inputs=DYNAMIC | {"strategy": strategy, **inputs}, **block))


def integer_inputs(**inputs):
    return compressed_tensors(group("int", 4, "channel", inputs={"type": "int", **inputs}))


def by_module(**algorithms):
    layers = {f"model.layers.{name[1:]}.mlp.experts": {"quant_algo": each} for name, each in algorithms.items()}
    return modelopt("MIXED_PRECISION", quantized_layers=layers)


@pytest.mark.parametrize(
    ("writer", "quantization", "cause"),
    [
        (hm.fp8("weight_scale", ROW), dynamic_fp8("channel", "tensor"), "per tensor"),
        (hm.fp8("weight_scale", ROW), dynamic_fp8("channel", "group", group_size=64), "per 64 values"),
        (hm.fp8("weight_scale", (128, 128)), dynamic_fp8("block", "token"), "per token"),
        (hm.fp8("weight_scale_inv", (128, 128)), BLOCKS | {"activation_scheme": "none"}, "activation_scheme 'none'"),
        (hm.packed(4, -1), integer_inputs(num_bits=4), "int4 activations"),
        (hm.unpacked(4, -1, input_zero_point=[3]), integer_inputs(symmetric=False), "asymmetric int8"),
        (hm.packed(4, -1), integer_inputs(strategy="tensor", dynamic=True), "dynamic per-tensor int8"),
        (hm.nvfp4(input_scale=0.5), by_module(_0="W4A8_NVFP4_FP8"), "W4A8_NVFP4_FP8"),
        (hm.nvfp4(input_scale=0.5), by_module(_1="NVFP4", _2="W4A16_NVFP4"), "names none"),
    ],
)
def test_activations_that_labkit_does_not_model_are_never_replaced_by_others(writer, quantization, cause, tmp_path):
    _, values = write(tmp_path, lambda expert, role: writer, quantization)
    with pytest.raises(labkit.LabkitError, match=f'{cause}.*activations="none"'):
        labkit.load_moe(tmp_path)
    hm.assert_values(labkit.load_moe(tmp_path, activations="none"), values)


def test_a_modules_rounding_is_found_whatever_wraps_the_model(tmp_path):
    layers = {f"layers.{index}.mlp.experts": {"quant_algo": name} for index, name in ((1, "NVFP4"), (0, "W4A16_NVFP4"))}
    write(tmp_path, lambda *place: hm.nvfp4(input_scale=0.5), modelopt("MIXED_PRECISION", quantized_layers=layers))
    assert labkit.load_moe(tmp_path).activations == "none"


def test_fp8_experts_beside_a_plain_one_are_not_run_unrounded(tmp_path):
    write(tmp_path, lambda expert, role: hm.fp8("weight_scale_inv", (128, 128)) if expert else hm.plain(), BLOCKS)
    with pytest.raises(labkit.LabkitError, match="quantizes all its activations one way"):
        labkit.load_moe(tmp_path)


def test_compressed_tensors_input_scales_divide(tmp_path):
    inputs = {"type": "float", "num_bits": 4, "dynamic": "local"}
    tensors, _ = hm.make_block(lambda expert, role: hm.nvfp4(compressed_tensors=True))
    for expert in range(hm.EXPERTS):
        for name in hm.PROJ:
            tensors[f"{hm.BLOCK}.experts.{expert}.{name}.input_global_scale"] = torch.tensor([4.0 + expert])
    quantization = compressed_tensors(group("float", 4, "tensor_group", inputs=inputs))
    hm.write_checkpoint(tmp_path, hm.qwen3_config(quantization_config=quantization), tensors)
    assert labkit.load_moe(tmp_path, activations="checkpoint").input_scales == (0.25, 0.25)
