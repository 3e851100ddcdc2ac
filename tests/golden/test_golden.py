import pytest
import torch

import labkit
from labkit.checkpoints import describe_layer
from labkit.checkpoints.checkpoint import Checkpoint, Folder
from tests.golden.cases import ALL_CASES, CASES, Case, relative_error

pytestmark = pytest.mark.filterwarnings("error:.*but the config")
every_family = pytest.mark.parametrize("case", CASES, ids=str)
every_case = pytest.mark.parametrize("case", ALL_CASES, ids=str)


def test_no_case_has_gone_missing():
    assert len(ALL_CASES) == 28


@every_case
def test_reference(case):
    want = case.expected()
    assert relative_error(case.load().reference(want["x"], want["input_ids"]), want["y"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "activations", "static"),
    [
        ("qwen3-nvfp4-modelopt", "nvfp4", True),
        ("deepseek-v4-nvfp4", "nvfp4", True),
        ("mixtral-fp8-static", "fp8", True),
        ("qwen3-fp8-block", "fp8", False),
        ("deepseek-v4-mxfp4-hash", "fp8-ue8m0", False),
        ("gpt-oss-mxfp4", "none", False),
        ("qwen3-awq-int4", "none", False),
        ("qwen3-mxfp4-ct", "mxfp4", False),
        ("qwen3-mxfp4a16-ct", "none", False),
        ("qwen3-mxfp4-modelopt", "mxfp4", False),
        ("qwen3-mxfp8-ct", "mxfp8", False),
        ("qwen3-mxfp8-modelopt", "mxfp8", False),
        ("qwen3-w8a8-ct", "int8", False),
        ("qwen3-w4a8-ct", "int8", False),
        ("qwen3-w4afp8-ct", "fp8", False),
        ("qwen2-mixed-autoround", "none", False),
    ],
)
def test_by_default_activations_are_quantized_as_the_file_asks(name, activations, static):
    layer = labkit.load_moe(Case(name).folder)
    for part in filter(None, (layer, layer.shared_expert)):
        assert (part.activations, part.input_scales is not None) == (activations, static)


@pytest.mark.parametrize("case", [case for case in ALL_CASES if case not in CASES], ids=str)
def test_a_writers_format_is_saved_with_its_activations(case, tmp_path):
    layer, x = case.load(activations=None), case.expected()["x"]
    labkit.save_moe(layer, tmp_path)
    assert torch.equal(labkit.load_moe(tmp_path)(x), layer(x))
    assert labkit.checkup(tmp_path, case.folder).ok


def test_a_mixed_precision_table_gives_each_part_its_own_activations():
    layer = Case("qwen2-mixed-modelopt").load(activations=None)
    assert [(part.up.format, part.activations) for part in (layer, layer.shared_expert)] == [
        ("nvfp4", "nvfp4"),
        ("mxfp8", "mxfp8"),
    ]


@every_case
def test_the_config_alone_tells_what_the_tensors_hold(case):
    layer = case.load(activations=None)
    quantization = Checkpoint(Folder(case.folder)).quantization
    shared = "shared_expert" if case.name.startswith("qwen") else "shared_experts"
    for part, name in ((layer, "experts.0"), (layer.shared_expert, shared))[: 1 + (layer.shared_expert is not None)]:
        declared = quantization.declared(f"model.layers.0.mlp.{name}.down_proj", routed=part is layer)
        made = labkit.quantize(part.down[:1], declared.format or "bf16", **declared.options)
        assert (made.format, declared.activations) == (part.down.format, part.activations)
        assert declared.static == (part.input_scales is not None)
        assert all(
            part.down[:1].parts()[name].shape == each.shape for name, each in made.parts().items() if name != "block"
        )


@pytest.mark.parametrize("name", ["qwen3-bf16", "deepseek-v4-nvfp4", "mixtral-fp8-static"])
@pytest.mark.parametrize("format", ["fp8-block", "int8"])
def test_another_format_brings_its_own_rounding_unless_one_was_named(name, format):
    case = Case(name)
    x, input_ids = (case.expected()[key] for key in ("x", "input_ids"))
    layer, want = case.load(activations=None), case.load(activations="auto").quantize(format)
    assert torch.equal(layer.quantize(format)(x, input_ids), want(x, input_ids))
    replaced = layer.replace(gate=want.gate, up=want.up, down=want.down, shared_expert=want.shared_expert)
    assert torch.equal(replaced(x, input_ids), want(x, input_ids))
    for named in (case.load(activations="checkpoint"), layer.with_activations("checkpoint")):
        kept = named.quantize(format)
        assert (kept.activations, kept.input_scales) == (layer.activations, layer.input_scales)


def test_the_files_rounding_lasts_as_long_as_its_formats():
    layer = Case("deepseek-v4-nvfp4").load(activations=None)
    changed = layer.replace(gate=layer.up, up=layer.gate).merge_global_scales().to("cpu").quantize("nvfp4")
    for got, want in ((changed, layer), (changed.shared_expert, layer.shared_expert)):
        assert (got.activations, got.input_scales) == ("nvfp4", want.input_scales)
    assert changed.quantize("bf16").activations == "auto"


@every_family
def test_routing(case):
    want = case.expected()
    layer = case.load()
    for route in (layer.reference.route, layer.route):
        weights, ids = route(want["x"], want["input_ids"])
        ids, order = ids.sort()
        assert torch.equal(ids, want["topk_ids"].long())
        torch.testing.assert_close(weights.gather(1, order), want["topk_weights"], rtol=1e-5, atol=0)


@every_case
def test_the_named_experts_matrices(case):
    want = case.expected()
    layer = case.load()
    for role in ("gate", "up", "down"):
        matrix = getattr(layer, role)[case.facts["expert"]].dequantize()
        torch.testing.assert_close(matrix, want[role].float(), rtol=1e-6, atol=0)


@every_case
def test_pytorch_back_end(case):
    want = case.expected()
    got = case.load()(want["x"].float(), want["input_ids"], backend="torch")
    assert relative_error(got, want["y"]) < 1e-5


@every_family
def test_shards_sum_to_the_layer(case):
    want = case.expected()
    experts = case.facts["num_experts"]
    shards = [case.load(experts=held) for held in (range(0, experts, 2), reversed(range(1, experts, 2)))]
    assert shards[1].shared_expert is None
    assert sum(len(shard.gate) for shard in shards) == experts
    assert relative_error(sum(shard.reference(want["x"], want["input_ids"]) for shard in shards), want["y"]) < 1e-5


@pytest.mark.parametrize("name", ["deepseek-v4-mxfp4-hash", "deepseek-v4-nvfp4", "qwen2-int4-ct"])
def test_no_experts_is_the_shared_expert_alone(name):
    case = Case(name)
    x = case.expected()["x"]
    alone = case.load(experts=())
    assert alone.gate.format == case.load().gate.format
    assert torch.equal(alone.reference(x), case.load().shared_expert.reference(x))


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("qwen3-nvfp4-modelopt", {"experts": "nvfp4, ModelOpt"}),
        ("qwen3-nvfp4-ct", {"experts": "nvfp4, compressed-tensors"}),
        ("qwen3-awq-int4", {"experts": "int4, AWQ", "router": "fp16"}),
        ("deepseek-v4-mxfp4-hash", {"experts": "mxfp4, DeepSeek", "shared expert": "fp8-block, DeepSeek"}),
    ],
)
def test_description_names_formats_and_writers(name, formats):
    assert describe_layer(Case(name).folder).formats == {"router": "bf16", **formats}


def test_description_lists_the_layers_tensors():
    case = Case("qwen3-bf16")
    described = describe_layer(case.folder, 1)
    assert (described.source, described.is_sample, described.model_type) == ("qwen3-bf16", False, "qwen3_moe")
    assert (described.layer_index, described.moe_layers) == (1, (0, 1))
    first = described.tensors[0]
    assert (first.key, first.dtype, first.shape) == ("model.layers.1.mlp.experts.0.down_proj.weight", "BF16", (128, 64))
    assert len({tensor.shard for tensor in described.tensors}) > 1
    assert sum(tensor.nbytes for tensor in described.tensors) == case.load().nbytes


def test_the_first_moe_layer_is_the_default():
    assert labkit.load_moe(Case("deepseek-v3-bf16").folder)._origin.layer_index == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_case
def test_loading_to_a_gpu_keeps_the_values(case):
    want = case.expected("cuda")
    assert relative_error(case.load(device="cuda").reference(want["x"], want["input_ids"]), want["y"]) < 1e-5
