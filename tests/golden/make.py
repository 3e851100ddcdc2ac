"""Make golden checkpoints with the writers' own packages, and none of labkit's code.

    python tests/golden/make.py NAME ...

It needs llmcompressor, nvidia-modelopt or auto-round, whichever writes that case, in an environment of their own.
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

GOLDEN = Path(__file__).parent
BLOCK = "model.layers.0.mlp"
VOCABULARY, EXPERTS, TOP_K, TOKENS, NAMED_EXPERT = 32, 3, 2, 19, 1
NARROW, WIDE = (128, 64), (256, 128)  # H and I. Groups of 128 need the second
ROLES = ("gate", "up", "down")


def tiny_model(hidden, width, shared):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "intermediate_size": 96, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": VOCABULARY}
    sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
    if shared:
        config = transformers.Qwen2MoeConfig(shared_expert_intermediate_size=96, **sizes)
    else:
        config = transformers.Qwen3MoeConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for weight in model.parameters():
        if weight.ndim > 1:  # with heavy tails, so that scales differ from block to block
            weight.data = torch.randn_like(weight) * torch.randn_like(weight).mul(0.5).exp() / weight.shape[-1] ** 0.5
    return model.bfloat16().eval()


def llmcompressor(scheme, original, folder):
    """Each writer saves the model. It returns its name, its dequantizer's, and that function itself."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"]
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignore))
    model.save_pretrained(folder)
    (group,) = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()

    def dequantize(tensors):
        if tensors["weight_scale"].is_floating_point():
            tensors["weight_scale"] = tensors["weight_scale"].float()  # or the product is rounded to 16 bits
        compressor = BaseCompressor.get_value_from_registry(group["format"])
        return compressor.decompress(tensors, QuantizationScheme(**group))["weight"]

    tools = f"llmcompressor {version('llmcompressor')} with compressed-tensors {version('compressed-tensors')}"
    return f"{tools}: oneshot(QuantizationModifier, {scheme})", f"the {group['format']} compressor", dequantize


def modelopt(routed, shared, original, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(original, experts_implementation="eager")
    recipe = copy.deepcopy(getattr(mtq, routed))
    if shared:
        for entry in getattr(mtq, shared)["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                recipe["quant_cfg"].append(entry | {"quantizer_name": f"*shared_expert.{entry['quantizer_name']}"})
    recipe["quant_cfg"].append({"quantizer_name": "*self_attn*", "enable": False})
    mtq.quantize(model, recipe, lambda model: model(torch.randint(VOCABULARY, (4, 32))))
    export_hf_checkpoint(model, export_dir=folder)

    def dequantize(tensors):
        codes, scale = tensors["weight"], tensors["weight_scale"]
        if codes.dtype == torch.float8_e4m3fn:
            return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        shape = torch.Size([len(codes), 2 * codes.shape[1]])
        if "weight_scale_2" not in tensors:
            return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
        scales = {"scale": scale, "double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(**scales)

    recipes = routed + (f" and {shared} for the shared expert" if shared else "")
    return f"nvidia-modelopt {version('nvidia-modelopt')}: quantize({recipes})", "its QTensors", dequantize


def auto_round(options, original, folder):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    rounder.quantize_and_save(str(folder), format="auto_round")
    written = next(folder.rglob("config.json")).parent
    for file in written.iterdir() if written != folder else ():
        file.rename(folder / file.name)
    packing = json.loads((folder / "config.json").read_text())["quantization_config"]["packing_format"]

    def dequantize(tensors):
        groups, rows = tensors["scales"].shape
        bits = 32 * tensors["qzeros"].shape[1] // rows
        if "awq" in packing:
            size = len(tensors["qweight"]) // groups
            return dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), bits, size).T
        columns = len(tensors["qweight"]) * 32 // bits
        kind = qlinear_torch_zp if "gptq" in packing else qlinear_torch
        linear = kind.QuantLinear(bits, columns // groups, columns, rows, bias=False)
        linear.load_state_dict(tensors, strict=False)
        return linear.float()(torch.eye(columns)).T

    return f"auto-round {version('auto-round')}: AutoRound(iters=0, {options})", f"its {packing} layer", dequantize


MIXED_BITS = {"down_proj": {"bits": 8, "group_size": 32}, "shared_expert": {"bits": 16}}
CASES = {
    "qwen3-mxfp4-ct": (NARROW, partial(llmcompressor, "MXFP4")),
    "qwen3-mxfp4a16-ct": (NARROW, partial(llmcompressor, "MXFP4A16")),
    "qwen3-mxfp8-ct": (NARROW, partial(llmcompressor, "MXFP8")),
    "qwen3-w8a8-ct": (NARROW, partial(llmcompressor, "W8A8")),
    "qwen3-w4a8-ct": (WIDE, partial(llmcompressor, "W4A8")),
    "qwen3-w4afp8-ct": (WIDE, partial(llmcompressor, "W4AFP8")),
    "qwen3-mxfp8-modelopt": (NARROW, partial(modelopt, "MXFP8_DEFAULT_CFG", "")),
    "qwen3-mxfp4-modelopt": (NARROW, partial(modelopt, "MXFP4_DEFAULT_CFG", "")),
    "qwen2-mixed-modelopt": (NARROW, partial(modelopt, "NVFP4_DEFAULT_CFG", "MXFP8_DEFAULT_CFG")),
    "qwen2-mixed-autoround": (NARROW, partial(auto_round, {"group_size": 64, "layer_config": MIXED_BITS})),
    "qwen3-asymmetric-autoround": (NARROW, partial(auto_round, {"group_size": 32, "sym": False})),
}


def save_original(model, folder):
    from tokenizers import Tokenizer, models

    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def expected_tensors(block, stored, dequantize):
    """What transformers' block gives in float32, with the file's weights as their writer decodes them."""

    def matrix(name):
        module = f"{BLOCK}.{name}"
        tensors = {key.rpartition(".")[2]: each for key, each in stored.items() if key.rpartition(".")[0] == module}
        return (tensors["weight"] if len(tensors) == 1 else dequantize(tensors)).float()

    gate, up, down = (torch.stack([matrix(f"experts.{e}.{role}_proj") for e in range(EXPERTS)]) for role in ROLES)
    weights = {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    others = block.state_dict().keys() - weights.keys()
    block.float().load_state_dict(weights | {key: matrix(key.removesuffix(".weight")) for key in others})
    x = torch.randn(8 * TOKENS, gate.shape[2]).bfloat16()
    logits = block.gate(x.float())[0].sort(descending=True).values
    x = x[logits[:, TOP_K - 1] - logits[:, TOP_K] > 0.2][:TOKENS]
    _, topk_weights, topk_ids = block.gate(x.float())
    topk_ids, order = topk_ids.sort()
    routing = {"topk_ids": topk_ids, "topk_weights": topk_weights.gather(1, order)}
    named = {role: stack[NAMED_EXPERT].clone() for role, stack in zip(ROLES, (gate, up, down), strict=True)}
    exact = {role: each.bfloat16() for role, each in named.items() if torch.equal(each.bfloat16().float(), each)}
    return {"x": x, "y": block(x.float()[None])[0], **routing, **named, **exact}


@torch.no_grad()
def make(name):
    (hidden, width), write = CASES[name]
    torch.manual_seed(0)
    model = tiny_model(hidden, width, shared=name.startswith("qwen2"))
    folder = GOLDEN / name
    with tempfile.TemporaryDirectory() as original, tempfile.TemporaryDirectory() as written:
        save_original(model, original)
        written_by, dequantized_by, dequantize = write(original, Path(written))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for pattern in ("config.json", "*quant*.json", "model*.safetensors*"):
            for file in Path(written).glob(pattern):
                shutil.copyfile(file, folder / file.name)
    stored = {key: each for shard in folder.glob("*.safetensors") for key, each in load_file(shard).items()}
    block = model.get_submodule(BLOCK)
    save_file(expected_tensors(block, stored, dequantize), folder / "expected.safetensors")
    facts = {"family": model.config.model_type, "format": name.partition("-")[2], "layer": 0, "expert": NAMED_EXPERT}
    facts |= {"hidden": hidden, "intermediate": width, "num_experts": EXPERTS, "top_k": TOP_K}
    facts |= {"written_by": written_by, "dequantized_by": dequantized_by, "own_layout": None}
    facts["output_by"] = f"transformers {transformers.__version__}: {type(block).__name__}, float32"
    facts["format_only"] = True
    (folder / "case.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        make(each)
