"""Notebook 10's figures, against the same worked out with the public calls and torch's own losses."""

import pytest
import torch
from torch.nn.functional import kl_div

import labkit
from labkit import notebook
from tests.golden.cases import GOLDEN
from tests.integrations.tiny_models import INPUT_IDS, TEXT, save_model, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_model(tiny_model("granitemoe").bfloat16(), tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="module")
def reading(folder):
    return notebook.read_with_model(folder, "cpu", "", TEXT)


@torch.no_grad()
def output(layers):
    model = tiny_model("granitemoe")
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return labkit.quantize_experts(model, "mxfp4", layers=layers)(INPUT_IDS, labels=INPUT_IDS)


@pytest.mark.parametrize(
    ("measure", "layers"),
    [
        (lambda reading: reading.in_format("mxfp4"), [0, 1, 2]),
        (lambda reading: reading.in_format("mxfp4", spared=[1]), [0, 2]),
        (lambda reading: reading.alone_in_format("mxfp4", 1), [1]),
    ],
)
def test_predictions(measure, layers, reading):
    reading.in_format("int8")  # whose weights must not be taken for the next format's
    got, want, original = measure(reading), output(layers), output([])
    logs = [each.logits[0].double().log_softmax(1) for each in (want, original)]
    assert reading.original.perplexity == pytest.approx(original.loss.exp().item(), rel=1e-5)
    assert got.perplexity == pytest.approx(want.loss.exp().item(), rel=1e-5)
    assert got.kl == pytest.approx(kl_div(*logs, log_target=True, reduction="batchmean").item(), rel=1e-3)
    assert got.top1_agreement == pytest.approx((logs[0].argmax(1) == logs[1].argmax(1)).double().mean().item())


def test_a_layers_error_is_its_own(reading, folder):
    layer = labkit.load_moe(folder, 2)
    x, routing = reading.received_by(2)
    want = labkit.compare(layer.quantize("mxfp4").reference.routed(x, *routing), layer.reference.routed(x, *routing))
    assert reading.layer_errors("mxfp4")[2].median_row == pytest.approx(want.median_row, rel=1e-4)
    assert reading.bits_per_weight("mxfp4") == 4.25
    assert reading.beside_transformers().rel_l2 < 1e-5


def test_experts_with_no_gate_behind_latent_projections(tmp_path):
    sizes = {"moe_latent_size": 32, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 32}
    model = tiny_model("nemotron_h", layers_block_type=["attention", "moe", "moe"], n_routed_experts=4, **sizes)
    reading = notebook.read_with_model(folder := str(save_model(model, tmp_path)), "cpu", "", TEXT)
    assert reading.bits_per_weight("mxfp4") == 4.25
    reading.kernel_error(labkit.load_moe(folder).quantize("mxfp4")).check()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_users_text_is_cut_to_length(encoding, folder, tmp_path):
    (tmp_path / "my text.txt").write_text(TEXT, encoding=encoding, newline="\r\n")
    reading = notebook.read_with_model(folder, "cpu", str(tmp_path / "my text.txt"), "unused", most_tokens=60)
    assert torch.equal(reading.input_ids, INPUT_IDS[0, :60])
    assert f"the first 60 of {len(TEXT)} tokens of my text.txt" in reading.basis


@pytest.mark.parametrize(
    ("inputs", "text", "cause"),
    [("no-such.txt", TEXT, "cannot be read as text"), ("", " ", "text is empty"), ("", "a", "too short")],
)
def test_bad_texts(inputs, text, cause, folder):
    with pytest.raises(labkit.LabkitError, match=cause):
        notebook.read_with_model(folder, "cpu", inputs, text)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("sample:qwen3", "cannot read text"),
        ("random:4,2,64,32", "cannot read text"),
        (str(GOLDEN / "qwen3-awq-int4"), "comes quantized"),
    ],
)
def test_without_an_original_it_skips(model, reason, monkeypatch):
    skipped = []
    monkeypatch.setattr("labkit.notebook.whole_model.skip", skipped.append)
    assert notebook.read_with_model(model, "cpu", "", TEXT) is None
    assert reason in skipped[0]
