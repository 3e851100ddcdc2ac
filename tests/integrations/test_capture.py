import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit.checkpoints import describe_layer
from tests.golden.cases import GOLDEN, relative_error

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "A router sends each token to a few experts.\nTheir answers are weighted and summed."


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A whole Qwen3 of three layers, of which the first is dense: its folder and the model."""
    folder = tmp_path_factory.mktemp("tiny")
    characters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(characters))
    config = transformers.Qwen3MoeConfig(
        vocab_size=128, hidden_size=32, intermediate_size=16, moe_intermediate_size=16, num_hidden_layers=3,
        num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2, mlp_only_layers=[0],
        max_position_embeddings=200,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize(("asked", "index"), [(None, 1), (2, 2)])
def test_it_is_what_the_block_receives_in_the_whole_model(asked, index, tiny, capfd):
    folder, model = tiny
    capfd.readouterr()
    x, input_ids = labkit.capture(folder, TEXT, asked)
    assert capfd.readouterr() == ("", "")
    seen = []
    with model.model.layers[index].mlp.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0][0])):
        model(input_ids[None])
    assert input_ids.tolist() == list(TEXT.encode())
    assert not x.requires_grad
    assert relative_error(x, seen[0].detach()) < 1e-5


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
    assert labkit.capture(folder, TEXT, 1)[0].shape == (len(TEXT), 32)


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
    x, input_ids = labkit.capture(GRANITE, TEXT, 5)
    assert (x.dtype, x.shape) == (torch.bfloat16, (len(input_ids), 1024))
    model = transformers.AutoModel.from_pretrained(GRANITE, num_hidden_layers=6, experts_implementation="eager")
    want = model.layers[5].block_sparse_moe.float()(x.float()[None])[0]
    got = labkit.load_moe(GRANITE, 5).reference(x)
    # Row by row, because the first token holds nearly all of this layer's energy.
    assert max(map(relative_error, got, want)) < 1e-5
