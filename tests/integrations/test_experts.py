"""labkit's kernels inside a transformers model."""

import copy
import weakref

import pytest
import torch

import labkit
from labkit.formats import FORMATS
from labkit.integrations import experts as integration
from labkit.layer import _backend_engine
from tests.golden.cases import relative_error
from tests.integrations.tiny_models import INPUT_IDS, save_model, tiny_model, transformers

FAMILIES = ["qwen3_moe", "granitemoe", "gpt_oss"]


@torch.no_grad()
def logits(model):
    return model(INPUT_IDS.to(model.device)).logits.cpu()


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def with_labkit(model):
    model.set_experts_implementation("labkit")
    return model


def arguments(tokens=5, dtype=torch.float32, device="cpu"):
    x, weights, ids = torch.randn(tokens, 64), torch.rand(tokens, 2), torch.rand(tokens, 4).argsort(1)[:, :2]
    return x.to(device, dtype), ids.contiguous().to(device), weights.to(device, dtype)


@torch.no_grad()
def rounded_by_hand(model, format, layers=(0, 1, 2), **options):
    """transformers' own experts, on weights that have been through the format."""
    model = copy.deepcopy(model)
    for module in (each for layer in layers for each in experts_of(model.model.layers[layer])):
        gate_up, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
        halves = gate_up.chunk(2, 1) if module.is_concatenated else (gate_up[:, ::2], gate_up[:, 1::2])
        for matrix in (*halves, down):
            matrix.copy_(labkit.quantize(matrix, format, **options).dequantize())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_gives_transformers_own_logits_and_saves_as_it_was(family, tmp_path, monkeypatch):
    original = tiny_model(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_model(original, tmp_path / "before"), experts_implementation="labkit"
    )
    devices = []
    monkeypatch.setattr(integration, "_backend_engine", lambda *call: devices.append(call) or _backend_engine(*call))
    with torch.inference_mode():
        assert relative_error(logits(model), logits(original)) < 1e-5
    assert len(devices) == len(experts_of(model))
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(INPUT_IDS, **options), original.generate(INPUT_IDS, **options))
    model.save_pretrained(tmp_path / "after")
    before, after = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after"))
    assert before == after


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_kernels_take_each_layout(family, monkeypatch):
    pytest.importorskip("triton")
    model = tiny_model(family)
    module, given = experts_of(model)[0], arguments()
    want = module(*given).detach()
    with_labkit(model)
    monkeypatch.setattr(integration, "_backend_engine", lambda _, device: _backend_engine("triton", device))
    assert relative_error(module(*given).detach(), want) < 1e-5


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", None), ("gpt_oss", None), ("gpt_oss", "mxfp4")])
def test_the_experts_compile_into_one_graph_and_still_have_no_gradient(family, format):
    model = labkit.quantize_experts(tiny_model(family), format) if format else with_labkit(tiny_model(family))
    module, (x, ids, weights) = experts_of(model.bfloat16())[0], arguments(dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        first = compiled(x, ids, weights)  # before any eager call has read the module's layout
    want = module(x, ids, weights)
    assert torch.equal(first, want)
    got = compiled(x.requires_grad_(), ids, weights)
    assert torch.equal(got, want)
    with pytest.raises(labkit.LabkitError, match="inference only"):
        got.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", None), ("gpt_oss", None), ("gpt_oss", "mxfp4")])
@torch.no_grad()
def test_on_a_gpu_a_call_neither_waits_nor_copies(family, format):
    model = tiny_model(family).bfloat16()
    x, ids, weights = arguments(dtype=torch.bfloat16, device="cuda")
    by_hand = experts_of(rounded_by_hand(model.float(), format or "bf16"))[0]
    want = by_hand(x.float().cpu(), ids.cpu(), weights.float().cpu() * torch.tensor([1, 0]))
    ids[:, 1] = 4  # another rank's
    model = labkit.quantize_experts(model.bfloat16(), format) if format else with_labkit(model.bfloat16())
    module = experts_of(model.cuda())[0]
    for _ in range(2):
        module(x, ids, weights)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        got = module(x, ids, weights)
    assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::item", "aten::nonzero"}
    assert relative_error(got.cpu(), want) < 8e-3


@pytest.mark.parametrize("clamp", ["before", "after"])
def test_a_models_own_clamp_is_found(clamp):
    def apply_gate(both):
        gate, up = both.chunk(2, -1)
        silu = torch.nn.functional.silu
        return (silu(gate.clamp(max=0.3)) if clamp == "before" else silu(gate).clamp(max=0.3)) * up.clamp(-0.3, 0.3)

    module = experts_of(with_labkit(tiny_model()))[0]
    module.swiglu_limit, module._apply_gate = 0.3, apply_gate
    x, ids, weights = arguments()
    matrices = module.gate_up_proj, module.down_proj
    want = labkit.reference.fused_experts(x, *matrices, weights, ids, swiglu_limit=0.3, clamp=clamp)
    assert relative_error(module(x, ids, weights).detach(), want) < 1e-5


@torch.no_grad()
def test_another_ranks_expert_adds_nothing_and_edits_take_effect():
    module = experts_of(with_labkit(tiny_model()))[0]
    x, ids, weights = arguments()
    want = module(x, ids[:, :1], weights[:, :1])
    ids[:, 1] = 4
    module.down_proj *= 2
    assert relative_error(module(x, ids, weights), 2 * want) < 1e-6


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("has_gate", False, "has_gate"),
        ("has_post_expert_norm", True, "has_post_expert_norm"),
        ("act_fn", torch.nn.Mish(), "_apply_gate with Mish"),
        ("act_fn", torch.nn.Linear(3, 3), "_apply_gate is no plain function"),
        ("is_concatenated", False, "_apply_gate"),  # which still takes halves
    ],
)
def test_what_the_kernels_cannot_compute_is_refused_by_name(name, value, cause):
    model = with_labkit(tiny_model())
    setattr(experts_of(model)[-1], name, value)
    before = experts_of(model)
    for action in (logits, lambda model: labkit.quantize_experts(model, "int8")):
        with pytest.raises(labkit.LabkitError, match=f"Qwen3MoeExperts: .*{cause}"):
            action(model)
    assert experts_of(model) == before


def test_transformers_fp8_experts_are_refused_with_a_way_out():
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

    module = FP8Experts(tiny_model().config, block_size=(16, 16))
    with pytest.raises(labkit.LabkitError, match=r"float8_e4m3fn.*dequantize=True"):
        ALL_FP8_EXPERTS_FUNCTIONS["labkit"](module, *arguments())


def test_training_is_refused_rather_than_wrong():
    loss = with_labkit(tiny_model())(INPUT_IDS, labels=INPUT_IDS).loss
    with pytest.raises(labkit.LabkitError, match="inference only"):
        loss.backward()


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "mxfp4"), *(("qwen3_moe", each) for each in FORMATS)])
def test_quantized_experts_compute_with_the_formats_values(family, format):
    model = tiny_model(family)
    want = logits(rounded_by_hand(model, format))
    originals = [weakref.ref(module.gate_up_proj) for module in experts_of(model)]
    assert labkit.quantize_experts(model, format.upper(), activations="none") is model
    assert relative_error(logits(model), want) < 1e-5
    assert not any(original() for original in originals)


def test_fp8_rounds_the_activations_as_a_layer_does():
    model = tiny_model()
    module = experts_of(model)[0]
    layer = labkit.MoELayer(*module.gate_up_proj.chunk(2, 1), module.down_proj, torch.zeros(4, 64), 2, renormalize=True)
    x, ids, weights = arguments()
    got = experts_of(labkit.quantize_experts(model, "fp8-block", block=(32, 32)))[0](x, ids, weights)
    assert torch.equal(got, layer.quantize("fp8-block", block=(32, 32)).routed(x, weights, ids))


def test_each_layer_can_have_its_own_format_and_keeps_it(tmp_path):
    model = tiny_model("granitemoe")
    want = logits(rounded_by_hand(rounded_by_hand(model, "int4", [0], group_size=32), "nvfp4", [2]))
    labkit.quantize_experts(model, "int4", layers=range(1), group_size=32)
    labkit.quantize_experts(model, "nvfp4", layers=torch.tensor([2]))
    assert relative_error(logits(model), want) < 1e-5
    assert logits(model.bfloat16()).dtype == torch.bfloat16
    assert "nvfp4" in repr(model)
    with pytest.raises(labkit.LabkitError, match="is int4 already"):
        labkit.quantize_experts(model, "int8")
    with pytest.raises(labkit.LabkitError, match="save the original"):
        model.state_dict()
    with pytest.raises(labkit.LabkitError, match="save the original"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("model*"))


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("int3", {}, "unknown format"),
        ("int4", {"group": 32}, "no option 'group'"),
        ("int4", {"activations": "int3"}, "unknown activations"),
        ("int4", {"layers": [1, 0]}, r"layers has 0: .* 1\.\.2"),
        ("int4", {"layers": 1}, "expected layer numbers"),
        ("int4", {"layers": torch.tensor(1)}, "expected layer numbers"),
    ],
)
def test_bad_arguments_leave_the_model_alone(format, options, cause):
    model = tiny_model()
    before = experts_of(model)
    with pytest.raises(labkit.LabkitError, match=cause):
        labkit.quantize_experts(model, format, **options)
    assert experts_of(model) == before


@pytest.mark.parametrize(("model", "cause"), [("owner/name", "is a str"), (torch.nn.Linear(1, 1), "has no layers")])
def test_what_is_no_moe_model(model, cause):
    with pytest.raises(labkit.LabkitError, match=cause):
        labkit.quantize_experts(model, "int8")


def test_the_explicit_call_registers(monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    monkeypatch.delitem(ExpertsInterface._global_mapping, "labkit")
    labkit.register_experts()
    assert "labkit" in ExpertsInterface()
