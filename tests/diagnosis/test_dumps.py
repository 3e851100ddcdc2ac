"""From a running model to its first bad layer: `labkit.dump`, SGLang's files, and `labkit diagnose`."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import labkit
from labkit import LabkitError
from labkit.cli import app
from tests.golden.cases import Case

QWEN = Case("qwen3-bf16").folder
DEEPSEEK = Case("deepseek-v3-bf16").folder


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(model, *words):
    return CliRunner().invoke(app, ["diagnose", str(model), *words, "--device", "cpu"], catch_exceptions=False)


def verdicts(model, *words):
    result = command(model, *words, "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == (document["first_bad_layer"] is not None) and document["format"] == 1
    return {each["layer"]: (each["fault"], each["step"]) for each in document["layers"]}


def tokens(layer, seed=0):
    return torch.randn(24, layer.hidden_size, generator=torch.Generator().manual_seed(seed)).bfloat16()


def test_a_fault_in_one_layer_under_transformers():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(QWEN, dtype=torch.bfloat16)
    input_ids = torch.arange(24)[None]
    with labkit.dump(model, "dump"):
        model.generate(input_ids, min_new_tokens=3, max_new_tokens=3)
    saved = load_file("dump/layer_1.safetensors")
    assert saved.keys() == {"x", "output", "input_ids", "topk_weights", "topk_ids"}
    assert {len(each) for each in saved.values()} == {26}
    assert verdicts(QWEN, "dump") == {0: (None, None), 1: (None, None)}
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())

    model.model.layers[0].mlp.experts.act_fn = torch.nn.GELU()
    with labkit.dump(model, "dump"):
        model(input_ids)
    assert verdicts(QWEN, "dump") == {0: ("wrong-activation", "activation"), 1: (None, None)}
    assert command(QWEN, "dump").stdout.startswith("Layer 0 is the first bad one. Wrong, wrong-activation")
    assert verdicts(QWEN, "dump", "--layers", "1") == verdicts(QWEN, "dump/layer_1.safetensors") == {1: (None, None)}

    for part in (model.model.layers[1], model.model.layers[1:]):
        with labkit.dump(part, "part"):
            model(input_ids)
        assert verdicts(QWEN, "part") == {1: (None, None)}
    assert "Layer 0: not in the dump" in command(QWEN, "part").stdout
    assert "not in the dump" not in command(QWEN, "part", "--layers", "1").stdout
    with labkit.dump(model.model.layers[1].mlp, "block"):
        model(input_ids)
    assert "Is this the checkpoint that ran?" in command(QWEN, "block").stdout
    assert "Is this the checkpoint" not in command(QWEN, "dump").stdout


class InPlaceMoE(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states):
        return hidden_states.copy_(self.layer(hidden_states)), None


def test_any_module_also_one_that_works_in_place_and_then_fails():
    layers = [labkit.load_moe(QWEN, index) for index in (0, 1)]
    model = torch.nn.ModuleList(map(InPlaceMoE, layers))
    with pytest.raises(ZeroDivisionError), labkit.dump(model, "dump"):
        model[1](hidden_states=model[0](tokens(layers[0])[None])[0])
        raise ZeroDivisionError
    assert verdicts(QWEN, "dump") == {0: (None, None), 1: (None, None)}
    with labkit.dump(model, "dump"):
        model[0](tokens(layers[0]))
    assert [path.name for path in Path("dump").iterdir()] == ["layer_0.safetensors"]

    with pytest.raises(LabkitError, match="no MoE block ran"), labkit.dump(model, "dump"):
        pass
    save_file({"mine": torch.zeros(1)}, "dump/layer_7.safetensors")
    for arguments, message in [
        ((model, "dump"), "not written by labkit"),
        ((torch.nn.Linear(1, 1), "other"), "has no MoE block"),
        ((layers[0], "other"), "expected a torch.nn.Module"),
    ]:
        with pytest.raises(LabkitError, match=message), labkit.dump(*arguments):
            pass
    assert len(list(Path("dump").iterdir())) == 2


def module(name, **children):
    made = type(name, (torch.nn.Module,), {"forward": lambda self, x: sum(each(x) for each in self.children())})()
    for key, child in children.items():
        made.add_module(key, child)
    return made


def test_only_moe_blocks_are_dumped_whatever_else_is_named_for_them():
    def block():
        return module("Block", experts=module("Stack", **{"0": torch.nn.Identity()}))

    dense = module("Layer", mlp=module("Glm4MoeMLP", down_proj=torch.nn.Identity()))
    layers = module("Layers", **{"0": dense, "1": module("Layer", self_attention=block(), mlp=block())})
    without_attention = module("Layers", **{"0": dense, "1": module("Layer", mlp=block())})
    for model in (module("Model", layers=layers), module("TinyMoE", layers=without_attention)):
        with labkit.dump(model, type(model).__name__):
            model(torch.ones(2, 4))
        assert [path.name for path in Path(type(model).__name__).iterdir()] == ["layer_1.safetensors"]


def test_an_earlier_dump_with_other_ranks_is_replaced():
    model = module("MoE", experts=torch.nn.Identity())
    for folder in ("dump/rank_0", "dump/rank_1", "dump"):
        with labkit.dump(model, folder):
            model(torch.ones(2, 4))
    assert list(Path("dump").rglob("*.safetensors")) == [Path("dump/layer_0.safetensors")]


def write(folder, layer, **tensors):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file({name: each.clone() for name, each in tensors.items()}, Path(folder, f"layer_{layer}.safetensors"))


def test_ranks_are_added_and_one_alone_is_recognised():
    layer = labkit.load_moe("sample:qwen3", 2, device="cpu")
    x, half = tokens(layer), torch.arange(layer.down.shape[2]) < layer.down.shape[2] // 2
    for rank, kept in enumerate((half, ~half)):
        write(f"dump/rank_{rank}", 2, x=x, output=layer.replace(down=layer.down.dequantize() * kept)(x))
        write(f"reduced/rank_{rank}", 2, x=x, output=layer(x))
        write(f"replicas/rank_{rank}", 2, x=x, output=layer(x) * (1 + rank / 256))
    for folder in ("dump", "reduced", "replicas"):
        assert verdicts("sample:qwen3", folder) == {2: (None, None)}
    assert verdicts("sample:qwen3", "dump/rank_1") == {2: ("partial-sum", "combine")}


def test_ranks_that_hold_few_rows_each_are_added():
    layer = labkit.load_moe(QWEN, 0)
    x = tokens(layer)
    for rank in range(8):
        write(f"dump/rank_{rank}", 0, x=x, output=layer(x) * (torch.arange(len(x)) % 8 == rank)[:, None])
    assert verdicts(QWEN, "dump") == {0: (None, None)}


def test_one_rank_is_recognised_whatever_it_has_of_the_shared_expert():
    layer = labkit.load_moe(DEEPSEEK, 1)
    x, routed, shared = tokens(layer), layer.replace(shared_expert=None), layer.shared_expert
    weights, ids = layer.route(x)

    def first_half(part):
        return part.replace(down=part.down.dequantize() * (torch.arange(32) < 16))(x)

    first_experts = routed.routed(x, weights, ids.where(ids < 8, -1))
    for output, fault, words in [
        (first_half(routed) + first_half(shared), "partial-sum", "on rank 0"),
        (first_half(routed), "partial-sum", "shared expert is not added either"),
        (first_experts, "expert-missing", "shared expert is not added either"),
        (first_experts + first_half(shared), "expert-missing", "that rank's part of the shared expert"),
        (first_experts + shared(x) / 2, "expert-missing", "that rank's part of the shared expert"),
        (routed.replace(gate=layer.up, up=layer.gate)(x), "gate-up-swapped", "shared expert is not added either"),
    ]:
        found = labkit.diagnose(layer, x, output)
        assert found.fault == fault and words in found.cause


def test_no_shared_expert_weight_only_and_nan():
    layer = labkit.load_moe(DEEPSEEK, 1)
    x = tokens(layer)
    write("routed", 1, x=x, output=layer.replace(shared_expert=None)(x))
    assert verdicts(DEEPSEEK, "routed") == {1: ("shared-expert-missing", "combine")}

    case = Case("qwen3-nvfp4-modelopt")
    index, x = case.facts["layer"], case.expected()["x"]
    write("marlin", index, x=x, output=case.load()(x))
    assert "weight-only" in command(case.folder, "marlin").stdout and verdicts(case.folder, "marlin")[index][0] is None
    assert verdicts(case.folder, "marlin", "--activations", "nvfp4")[index][0] == "unknown"

    x = tokens(labkit.load_moe(QWEN))
    write("nan", 0, x=x, output=x * torch.nan)
    write("nan", 1, x=x * torch.nan, output=x * torch.nan)
    assert verdicts(QWEN, "nan") == {0: ("non-finite", None)}
    with pytest.raises(LabkitError, match="enters layer 1 as NaN"):
        command(QWEN, "nan", "--layers", "1")


def sglang_pass(folder, modules):
    Path(folder).mkdir(parents=True)
    torch.save({f"model.layers.{key}": value for key, value in modules.items()}, Path(folder, "Pass00000.pt"))


def test_sglangs_files_with_the_experts_output_on_each_rank():
    layer = labkit.load_moe(DEEPSEEK, 1).replace(shared_expert=None)
    x = tokens(layer)
    weights, ids = layer.route(x)
    for rank in (0, 1):
        modules = {
            "0.post_attention_layernorm": [x, x],
            "0.mlp.down_proj": x,
            "1.post_attention_layernorm": [x, x],
            "1.mlp.topk": [weights, ids.int(), x @ layer.router.T.to(x)],
            "1.mlp.experts": layer.routed(x, weights, ids.where(ids % 2 == rank, -1)),
        }
        sglang_pass(f"dump/TP{rank}_PP0_Rank{rank}_pid4{rank}", modules)
    assert verdicts(DEEPSEEK, "dump") == {1: (None, None)}
    sglang_pass("dump/TP0_PP0_Rank0_pid50", modules)
    with pytest.raises(LabkitError, match="several runs"):
        command(DEEPSEEK, "dump")


@pytest.mark.parametrize("fault", [None, "gate-up-swapped"])
def test_sglangs_files_with_only_the_residual_stream(fault):
    layer = labkit.load_moe(QWEN, 0)
    x = tokens(layer)
    output = (layer.replace(gate=layer.up, up=layer.gate) if fault else layer)(x)
    residual = 30 * output.std() * tokens(layer, 1)
    modules = {
        "0.post_attention_layernorm": [x, residual],
        "0.mlp.gate": x,
        "1.input_layernorm": [x, residual + output],
    }
    sglang_pass("TP0_PP0_Rank0_pid1", modules)
    assert verdicts(QWEN, ".")[0][0] == fault


def test_bad_dumps():
    Path("empty").mkdir()
    Path("code").mkdir()
    Path("code/Pass00000.pt").write_bytes(pickle.dumps(Path("."), protocol=2))
    write("narrow", 0, x=torch.ones(2, 3), output=torch.ones(2, 3))
    write("fp8", 0, x=torch.ones(2, 128).to(torch.float8_e4m3fn), output=torch.ones(2, 128))
    write("no tokens", 0, x=torch.ones(0, 128), output=torch.ones(0, 128))
    for words, message in [
        (["fp8"], "x has dtype float8"),
        (["no tokens"], "nothing to judge"),
        (["absent"], "does not exist"),
        (["empty"], "holds no dump"),
        (["code"], "cannot be read as tensors alone"),
        (["narrow"], "layer 0 of narrow: x has shape"),
        (["narrow", "--layers", "1"], "none of the layers"),
    ]:
        with pytest.raises(LabkitError, match=message):
            command(QWEN, *words)
