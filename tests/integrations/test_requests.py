"""`experts_implementation="labkit"` runs labkit on what the model holds now, or is refused."""

import copy
import weakref

import pytest
import torch
from torch.nn.functional import silu

import labkit
from tests.golden.cases import relative_error
from tests.integrations.tiny_models import INPUT_IDS, tiny_model, transformers

SIZES = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2,
}  # fmt: skip
OUTSIDE = {
    "llama4_text": ({"intermediate_size_mlp": 32, "head_dim": 16, "num_local_experts": 2}, "Llama4TextExperts"),
    "jetmoe": ({"kv_channels": 8, "num_local_experts": 2, "num_experts_per_tok": 1}, "JetMoeParallelExperts"),
    "doge": ({"is_moe": True, "num_experts": 4, "num_experts_per_tok": 2}, "DogeCDMoE"),
    "llama": ({}, "no MoE layer"),
}
AUTO = transformers.AutoModelForCausalLM


def first_experts(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def runs_labkit(model):
    try:
        model(INPUT_IDS).logits.sum().backward()
    except labkit.LabkitError as error:
        return "inference only" in str(error)
    return False


@pytest.mark.parametrize("family", OUTSIDE)
def test_a_model_outside_the_interface_is_refused_however_it_is_asked(family, tmp_path):
    options, reason = OUTSIDE[family]

    def config(**more):
        return transformers.AutoConfig.for_model(family, **SIZES, **options, **more)

    model = AUTO.from_config(config())
    model.save_pretrained(tmp_path)
    before = model.config._experts_implementation
    for ask in (
        lambda: AUTO.from_pretrained(tmp_path, experts_implementation="labkit"),
        lambda: AUTO.from_config(config(), experts_implementation="labkit"),
        lambda: type(model)(config(experts_implementation="labkit")),
        lambda: model.set_experts_implementation("labkit"),
        lambda: model.set_experts_implementation({"": "labkit"}),
    ):
        with pytest.raises(labkit.LabkitError, match=reason):
            ask()
    assert model.config._experts_implementation == before


def test_a_model_is_refused_and_left_as_it_was_if_one_layer_would_not_run():
    model = tiny_model()
    model.model.layers[2].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])
    with pytest.raises(labkit.LabkitError, match=r"1 of its 2 .* model\.layers\.2\.mlp\.experts is a ModuleList"):
        model.set_experts_implementation("labkit")
    assert model.config._experts_implementation == "eager"

    model = tiny_model()
    first_experts(model).config = copy.copy(model.config)  # which transformers then does not reach
    with pytest.raises(labkit.LabkitError, match="left at 'eager'"):
        model.set_experts_implementation("labkit")


def test_experts_that_are_replaced_while_loading_are_refused(tmp_path, monkeypatch):
    """As transformers' MXFP4 quantizer replaces gpt-oss's."""

    def replace_experts(model, *_, **__):
        model.model.layers[1].mlp.experts = torch.nn.Identity()

    model = tiny_model()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(type(model), "adjust_generation_fn", replace_experts)
    with pytest.raises(labkit.LabkitError, match="Identity"):
        AUTO.from_pretrained(tmp_path, experts_implementation="labkit", output_loading_info=True)


@pytest.mark.parametrize("request_", ["labkit", {"text_config": "labkit"}])
def test_a_vision_tower_and_a_shared_expert_are_no_reason_to_refuse(request_):
    text = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4}
    config = transformers.LlavaConfig(
        text_config={"model_type": "qwen2_moe", **SIZES, **text},
        vision_config={"model_type": "clip_vision_model", **SIZES, "image_size": 8, "patch_size": 4},
        experts_implementation=request_,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    assert runs_labkit(model)
    model.set_experts_implementation("eager")
    assert not runs_labkit(model)
    model.set_experts_implementation(request_)
    assert runs_labkit(model)


def test_quantized_experts_count_as_ours():
    model = labkit.quantize_experts(tiny_model(), "int8", layers=[1], group_size=32)
    model.set_experts_implementation("labkit")
    assert model.config._experts_implementation == "labkit"


def clamped(module, both):
    gate, up = both.chunk(2, -1)
    return silu(gate.clamp(max=module.bound)) * up.clamp(-module.bound, module.bound)


def edit_limit(module):
    module.limit = 0.5


def edit_limit_in_place(module):
    module.limit = torch.tensor(3.0)
    module(*arguments())
    module.limit.fill_(0.5)


def edit_gate(module):
    module.swiglu_limit = module.bound = 0.3
    module._apply_gate = clamped.__get__(module)


def edit_layout(module):
    module.is_concatenated = False
    module._apply_gate = lambda both: silu(both[..., ::2]) * both[..., 1::2]


def edit_biases(module):
    module.has_bias = False


def arguments():
    seeded = torch.Generator().manual_seed(0)
    return torch.randn(5, 64, generator=seeded), torch.tensor([[0, 2]] * 5), torch.rand(5, 2, generator=seeded)


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("gpt_oss", edit_limit),
        ("gpt_oss", edit_limit_in_place),
        ("gpt_oss", edit_biases),
        ("gpt_oss", lambda module: setattr(module, "alpha", 1.0)),
        ("qwen3_moe", lambda module: setattr(module, "act_fn", torch.nn.GELU())),
        ("qwen3_moe", edit_gate),
        ("qwen3_moe", edit_layout),
    ],
)
@torch.no_grad()
def test_a_setting_that_changes_after_a_call_takes_effect(family, edit):
    model = tiny_model(family)
    model.set_experts_implementation("labkit")
    module = first_experts(model)
    before = module(*arguments())
    edit(module)
    got = module(*arguments())
    model.set_experts_implementation("batched_mm")
    assert relative_error(got, module(*arguments())) < 1e-5 < relative_error(got, before)


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("qwen3_moe", lambda module: setattr(module, "act_fn", torch.nn.Mish()), "with Mish"),
        ("qwen3_moe", lambda module: setattr(module.act_fn, "forward", torch.relu), "none of labkit's activations"),
        ("qwen3_moe", lambda module: setattr(module, "has_gate", False), "has_gate"),
        ("qwen3_moe", lambda module: module.to(torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
@torch.no_grad()
def test_a_change_to_what_the_kernels_cannot_compute_is_refused(family, edit, cause):
    model = tiny_model(family)
    model.set_experts_implementation("labkit")
    module = first_experts(model)
    module(*arguments())
    edit(module)
    with pytest.raises(labkit.LabkitError, match=cause):
        module(*arguments())


@torch.no_grad()
def test_an_unchanged_module_is_not_probed_again_nor_kept_alive(monkeypatch):
    model = tiny_model()
    model.set_experts_implementation("labkit")
    monkeypatch.delattr(torch, "meshgrid")  # which only the probe of an activation calls
    model(INPUT_IDS)
    module = weakref.ref(first_experts(model))
    del model.model.layers[1].mlp.experts
    assert module() is None


@torch.no_grad()
def test_a_compiled_module_follows_a_change():
    model = tiny_model("gpt_oss")
    model.set_experts_implementation("labkit")
    module = first_experts(model)
    compiled = torch.compile(module, backend="eager")
    before = compiled(*arguments())
    for limit in (2.0, 3.0):
        module.limit = limit
        got = compiled(*arguments())
        assert torch.equal(got, module(*arguments()))
        assert not torch.equal(got, before)
        before = got
