import json
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit import notebook
from labkit.checkpoints import describe_layer
from tests.checkpoints import handmade
from tests.golden.cases import CASES, GOLDEN, relative_error
from tests.integrations.tiny_models import INPUT_IDS, TEXT, save_model, save_tokenizer, tiny_model, transformers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def received(model, layer):
    seen = []
    with model.model.layers[layer].mlp.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0][0])):
        model(INPUT_IDS)
    return seen[0]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A whole Qwen3 of three layers, of which the first is dense: its folder and the model."""
    model = tiny_model()
    return save_model(model, tmp_path_factory.mktemp("tiny")), model


@pytest.mark.parametrize(("asked", "index"), [(None, 1), (2, 2)])
def test_it_is_what_the_block_receives_in_the_whole_model(asked, index, tiny, capfd):
    folder, model = tiny
    capfd.readouterr()
    x, input_ids = labkit.capture(folder, TEXT, asked)
    assert capfd.readouterr() == ("", "")
    assert input_ids.tolist() == list(TEXT.encode())
    assert not x.requires_grad
    assert relative_error(x, received(model, index)) < 1e-5


def test_biases_and_transposed_experts(tmp_path):
    model = tiny_model("gpt_oss")
    assert relative_error(labkit.capture(save_model(model, tmp_path), TEXT, 2)[0], received(model, 2)) < 1e-5


def _unpacked_int8(rows, columns):
    codes, scales = torch.randint(-127, 128, (rows, columns), dtype=torch.int8), torch.rand(rows, 1) / 500
    return {"weight": codes, "weight_scale": scales}, codes * scales


def _compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (handmade.fp8("weight_scale_inv", (16, 16)), {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        (handmade.nvfp4(input_scale=1.0), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        (handmade.nvfp4(compressed_tensors=True), _compressed(type="float", num_bits=4, group_size=16)),
        (handmade.packed(8, 16, symmetric=False), _compressed(num_bits=8, group_size=16)),
        (handmade.gptq(8, 16, act_order=True), {"quant_method": "gptq", "bits": 8, "group_size": 16}),
        (handmade.awq(16), {"quant_method": "awq", "bits": 4, "group_size": 16}),
        (
            handmade.awq(16),
            {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4, "group_size": 16},
        ),
        (_unpacked_int8, _compressed(num_bits=8, strategy="channel") | {"format": "int-quantized"}),
    ],
    ids=["fp8", "modelopt", "nvfp4", "packed", "gptq", "awq", "auto-round", "w8a8"],
)
def test_a_quantized_checkpoint_reads_as_its_values_do(write, settings, tiny, tmp_path):
    """Attention and the dense layer are quantized too, as they are in published checkpoints."""
    torch.manual_seed(0)
    quantized, decoded = (shutil.copytree(tiny[0], tmp_path / name) for name in ("quantized", "decoded"))
    values = load_file(tiny[0] / "model.safetensors")
    stored = dict(values)
    for key in [key for key in values if key.endswith("_proj.weight")]:
        tensors, values[key] = write(*stored.pop(key).shape)
        stored |= {key.removesuffix("weight") + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}
    save_file(stored, quantized / "model.safetensors")
    save_file(values, decoded / "model.safetensors")
    config = json.loads((quantized / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    want = received(transformers.AutoModelForCausalLM.from_pretrained(decoded), 2)
    assert relative_error(labkit.capture(quantized, TEXT, 2)[0], want) < 1e-5


@pytest.mark.parametrize("case", [case for case in CASES if not case.name.startswith("qwen3-")], ids=str)
def test_each_familys_own_names_reach_transformers(case, tmp_path):
    """Or `capture` would refuse, for a tensor that is missing or has the wrong shape."""
    folder = shutil.copytree(case.folder, tmp_path / "model")
    save_tokenizer(folder)
    x, _ = labkit.capture(folder, "\x01\x02\x03", case.facts["layer"])
    assert x.shape == (3, case.expected()["x"].shape[-1])
    assert x.isfinite().all()


def test_shards_of_later_layers_and_of_its_own_experts_are_never_opened(tiny, tmp_path):
    save_model(tiny[1], tmp_path, max_shard_size="8KB")
    shard_of = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    before = re.compile(r"model\.(embed_tokens|layers\.0|layers\.1\.(?!mlp\.experts))")
    needless = set(shard_of.values()) - {shard for key, shard in shard_of.items() if before.match(key)}
    assert {shard_of["lm_head.weight"], shard_of["model.layers.1.mlp.experts.2.up_proj.weight"]} <= needless
    for shard in needless:
        (tmp_path / shard).unlink()
    assert relative_error(labkit.capture(tmp_path, TEXT, 1)[0], received(tiny[1], 1)) < 1e-5


def test_text_saved_on_windows_reads_the_same(tiny):
    _, input_ids = labkit.capture(tiny[0], "\ufeff" + TEXT.replace("\n", "\r\n"), 1)
    assert input_ids.tolist() == list(TEXT.encode())


@pytest.mark.parametrize(
    ("source", "text", "layer", "cause"),
    [
        (None, " \n", 1, "text is empty"),
        (None, b"bytes", 1, "expected a string"),
        (None, "a" * 201, 1, "201 tokens long"),
        (None, TEXT, 0, "is dense"),
        ("sample:qwen3", TEXT, 0, "cannot read text"),
        (GOLDEN / "mixtral-bf16", TEXT, 0, "has no tokenizer"),
    ],
)
def test_refusals(source, text, layer, cause, tiny):
    with pytest.raises(labkit.LabkitError, match=cause):
        labkit.capture(source or tiny[0], text, layer)


def test_only_the_layers_up_to_it_are_needed_and_none_of_them_is_made_up(tiny, tmp_path):
    folder = shutil.copytree(tiny[0], tmp_path / "model")
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.2.self_attn.q_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert torch.equal(labkit.capture(folder, TEXT, 1)[0], labkit.capture(tiny[0], TEXT, 1)[0])
    with pytest.raises(labkit.LabkitError, match=r"no layers\.2\.self_attn\.q_proj\.weight"):
        labkit.capture(folder, TEXT, 2)


def test_a_checkpoints_own_code_never_runs(tiny, tmp_path):
    folder = shutil.copytree(tiny[0], tmp_path / "model")
    (folder / "custom.py").write_text("raise SystemExit('remote code ran')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert labkit.capture(folder, TEXT, 1)[0].shape == (len(TEXT), 64)


def test_without_transformers(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(labkit.LabkitError, match=r"pip install 'labkit\[transformers\]'"):
        labkit.capture(tiny[0], TEXT, 1)


@torch.no_grad()
def test_granite_on_its_own_activations():
    try:
        describe_layer(GRANITE)
    except labkit.LabkitError as error:
        if "from the hub" not in str(error):
            raise
        pytest.skip(str(error))
    x, input_ids = labkit.capture(GRANITE, TEXT, 1)
    assert (x.dtype, x.shape) == (torch.bfloat16, (len(input_ids), 1024))
    model = transformers.AutoModel.from_pretrained(GRANITE, num_hidden_layers=2, experts_implementation="eager")
    block, seen = model.layers[1].block_sparse_moe, []
    with block.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0][0])):
        model(input_ids[None])
    assert labkit.compare(x, seen[0]).median_row < 2**-6  # both ran a layer in bfloat16, and summed in other orders
    got, want = labkit.load_moe(GRANITE, 1).reference(x), block.float()(x.float()[None])[0]
    assert max(map(relative_error, got, want)) < 1e-5  # row by row, because a few tokens can hold all the energy


def test_of_a_huge_prompt_little_more_is_tokenized_than_is_used(tiny, tmp_path, monkeypatch):
    lengths = []
    tokenize = transformers.PreTrainedTokenizerBase.__call__
    monkeypatch.setattr(
        transformers.PreTrainedTokenizerBase,
        "__call__",
        lambda self, text: lengths.append(len(text)) or tokenize(self, text),
    )
    text = TEXT * (10**7 // len(TEXT))
    (tmp_path / "huge.txt").write_text(text)
    lab = notebook.setup(str(tiny[0]), labkit.load_moe(tiny[0], 2), str(tmp_path / "huge.txt"), most_tokens=20)
    assert lab.input_ids.tolist() == list(text.encode()[:20])
    assert relative_error(lab.x, received(tiny[1], 2)[:20]) < 2**-8  # one rounding to bfloat16
    assert "the first 20 real activations" in lab.basis
    with pytest.raises(labkit.LabkitError, match="over 200 tokens long"):
        labkit.capture(tiny[0], text, 2)
    assert "the first 20 tokens" in notebook.read_with_model(str(tiny[0]), "cpu", "", text, most_tokens=20).basis
    assert max(lengths) < 10**5
