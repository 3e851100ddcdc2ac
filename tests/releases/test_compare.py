"""`labkit compare`, and `labkit inspect --original` coming to the same verdict."""

import copy
import gc
import json
import re
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import labkit
from labkit import releases
from labkit.cli import app
from labkit.releases import compare_releases
from tests.golden.cases import CASES, GOLDEN
from tests.integrations.tiny_models import INPUT_IDS, TEXT, save_model, tiny_model
from tests.releases.releases import FAULTS, GROUP, edit_config, release


def cli(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Inputs for the tests that need no text read."""
    path = tmp_path_factory.mktemp("inputs") / "x.safetensors"
    save_file({"x": torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(0))}, path)
    return path


@torch.no_grad()
def test_the_figures_are_those_of_transformers_blocks_on_the_originals_activations(model, original, tmp_path):
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    folders = release(original, tmp_path / "four"), release(original, tmp_path / "eight", bits=8)
    done = cli(original, *folders, "--inputs", tmp_path / "text.txt", "--json")
    assert done.exit_code == 0
    assert "layer 2 (2 of 2)" in done.stderr
    document = json.loads(done.stdout)
    four, eight = document["releases"]
    assert (document["format"], four["source"], eight["source"]) == (1, *map(str, folders))
    assert (four["bits_per_weight"], eight["bits_per_weight"]) == (4 + 32 / GROUP, 8 + 32 / GROUP)
    assert f"real activations, from {len(TEXT)} tokens of text.txt" in document["basis"]

    seen, errors = [], []
    blocks = [layer.mlp for layer in model.model.layers[1:]]
    hooks = [block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])) for block in blocks]
    model(INPUT_IDS)
    for hook in hooks:
        hook.remove()
    for block, x, reported in zip(blocks, seen, four["layers"], strict=True):
        rounded = copy.deepcopy(block)
        for matrix in (rounded.experts.gate_up_proj, rounded.experts.down_proj):
            matrix.copy_(labkit.quantize(matrix, "int4", group_size=GROUP).dequantize())
        error = labkit.compare(rounded(x), block(x))
        errors.append(error.row_errors)
        assert (reported["median_row"], reported["rel_l2"]) == pytest.approx((error.median_row, error.rel_l2), 1e-4)
        assert reported["routing_agreement"] == 1
    assert four["median_row"] == pytest.approx(torch.cat(errors).quantile(0.5).item(), 1e-4)
    assert [each["layer"] for each in four["layers"]] == [1, 2]


@torch.no_grad()
def test_damage_in_attention_shows_end_to_end_and_decides_the_ranking(model, original, tmp_path):
    key = "model.layers.1.self_attn.o_proj.weight"
    damaged = release(original, tmp_path / "damaged", bits=0, edit=lambda tensors: tensors[key].mul_(2))
    (tmp_path / "text.txt").write_text(TEXT)
    result = compare_releases(
        original, [damaged, release(original, tmp_path / "eight", bits=8)], inputs=tmp_path / "text.txt"
    )
    assert result.releases[0].median_row == 0 < result.releases[1].median_row
    assert result.verdict.startswith("eight is the closest")
    models = [copy.deepcopy(model) for _ in range(2)]
    models[0].get_parameter(key).mul_(2)
    for each in models:
        each.model.norm = torch.nn.Identity()
    want = labkit.compare(*(each.model(INPUT_IDS).last_hidden_state for each in models)).median_row
    assert result.releases[0].end_to_end == pytest.approx(want, 1e-4)


def test_a_release_further_in_its_weights_ranks_first_if_its_outputs_are_closer(original, tmp_path):
    """As GPTQ's is. Here the inputs leave some channels unused, and the weights are off only in those."""
    x = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    x[:, :2] = 0
    save_file({"x": x}, tmp_path / "x.safetensors")

    def move(tensors):
        for key in [key for key in tensors if ".experts." in key and "down" not in key]:
            tensors[key][:, :2] = 0

    plain, moved = release(original, tmp_path / "plain"), release(original, tmp_path / "moved", edit=move)
    distances = [labkit.checkup(each, original, 1).experts[0].distance for each in (plain, moved)]
    result = compare_releases(original, [plain, moved], inputs=tmp_path / "x.safetensors")
    assert distances[0] < distances[1]
    assert [(each.label, each.broken) for each in result.ranked] == [("moved", False), ("plain", False)]


@pytest.mark.parametrize(("spread", "bits"), [(0.25, 4), (0.8, 4), (0.8, 8), (0.5, 0)])
def test_consistent_rescaling_is_right_for_both_commands(spread, bits, original, saved, tmp_path):
    folder = release(original, tmp_path / "awq", spread=spread, bits=bits)
    (result,) = compare_releases(original, [folder], inputs=saved).releases
    assert (result.broken, result.rescaled, result.routing_agreement) == (False, True, 1)
    assert bits or result.median_row < 1e-5
    found = labkit.checkup(folder, original).findings
    assert [(each.severity, each.kind, each.layer) for each in found] == [
        ("note", "channels-rescaled", at) for at in (1, 2)
    ]


@pytest.mark.parametrize(("spread", "bits"), [(0.25, 4), (0.05, 8), (0.5, 0)])
@pytest.mark.parametrize("fault", FAULTS)
def test_inconsistent_rescaling_is_broken_for_both_commands(fault, spread, bits, original, saved, tmp_path):
    folder = release(original, tmp_path / "awq", spread=spread, bits=bits, but=FAULTS[fault])
    result = compare_releases(original, [folder], inputs=saved, layers=1)
    assert not result
    assert "rescaled-inconsistently" in result.verdict
    checkup = labkit.checkup(folder, original, 1)
    assert checkup.broken
    assert "rescaled-inconsistently" in {each.kind for each in checkup.findings}


@pytest.mark.parametrize(("offset", "is_right"), [(1, True), (0, False)])
def test_a_norm_that_stores_its_gain_minus_one(offset, is_right, saved, tmp_path):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4, "head_dim": 16}
    model = tiny_model("qwen3_next", **sizes, num_hidden_layers=1, layer_types=["full_attention"])
    torch.nn.init.uniform_(model.model.layers[0].post_attention_layernorm.weight, -0.3, 0.3)
    original = save_model(model, tmp_path / "original")
    folder = release(original, tmp_path / "awq", spread=0.5, bits=8, offset=offset)
    assert bool(compare_releases(original, [folder], inputs=saved)) == labkit.checkup(folder, original).ok == is_right


def test_one_saved_layer_of_a_rescaled_release_has_no_norm_and_is_still_right(original, saved, tmp_path):
    labkit.save_moe(labkit.load_moe(release(original, tmp_path / "awq", spread=0.5), 2), tmp_path / "layer")
    result = compare_releases(original, [tmp_path / "awq", tmp_path / "layer"], inputs=saved)
    assert result.layers == (2,)
    assert result.releases[0].median_row == pytest.approx(result.releases[1].median_row, 1e-4)
    assert result and labkit.checkup(tmp_path / "layer", original).ok
    labkit.save_moe(labkit.load_moe(original, 2), tmp_path / "original's")
    assert compare_releases(tmp_path / "original's", tmp_path / "awq", inputs=saved)


def swap_one_experts_gate_and_up(tensors):
    gate, up = (f"model.layers.2.mlp.experts.5.{role}_proj.weight" for role in ("gate", "up"))
    tensors[gate], tensors[up] = tensors[up], tensors[gate]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors["model.layers.2.mlp.experts.5.down_proj.weight"].neg_(), "expert 5's tokens is"),
        (swap_one_experts_gate_and_up, "gate-up-swapped"),
        (lambda tensors: tensors["model.layers.2.post_attention_layernorm.weight"].zero_(), "zeroes channels"),
        (lambda tensors: tensors["model.layers.2.post_attention_layernorm.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_a_fault_is_placed_in_its_layer_and_explained(edit, words, original, saved, tmp_path):
    broken, sound = release(original, tmp_path / "broken", edit=edit), release(original, tmp_path / "sound")
    done = cli(original, broken, sound, "--inputs", saved)
    assert done.exit_code == 1
    assert re.search(
        f"sound has the error that its format explains.*\nbroken is broken: in layer 2, .*{words}", done.stdout
    )
    assert re.search(r"\n1 +[\d.%]+ +[\d.%]+\n2 +\S+ broken +[\d.%]+\n", done.stdout)
    assert labkit.checkup(broken, original).broken


def test_a_release_that_cannot_be_loaded_is_broken_and_the_others_are_still_measured(original, saved, tmp_path):
    sound, broken = release(original, tmp_path / "sound"), release(original, tmp_path / "<b>")
    tensors = load_file(sound / "model.safetensors")
    tensors["model.layers.1.mlp.experts.0.up_proj.weight_scale"][0, 0] = torch.nan
    save_file(tensors, broken / "model.safetensors")
    assert cli(original, broken, sound, "--inputs", saved, "--out", tmp_path / "out").exit_code == 1
    results = json.loads((tmp_path / "out/compare.json").read_text())["releases"]
    assert [(each["broken"], each["median_row"] is None) for each in results] == [(True, True), (False, False)]
    page = (tmp_path / "out/compare.html").read_text()
    assert "&lt;b&gt; is broken: in layer 1" in page and "nan" in results[0]["problem"].lower()
    assert "<b>" not in page and str(tmp_path) not in page


def test_an_original_that_is_given_last_is_pointed_out(original, saved, tmp_path):
    result = compare_releases(release(original, tmp_path / "four"), original, inputs=saved, layers=1)
    assert not result and "more bits than four, which was given first" in result.verdict


def test_biases_do_not_count_as_bits_of_the_weights(saved, tmp_path):
    save_model(tiny_model("gpt_oss", num_hidden_layers=1), tmp_path)
    assert compare_releases(tmp_path, tmp_path, inputs=saved).releases[0].bits_per_weight == 32


def test_a_text_in_utf_16_is_read_if_it_is_marked_and_else_refused(original, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-16")
    assert f"from {len(TEXT)} tokens" in compare_releases(original, original, inputs=path, layers=1).basis
    for content in (TEXT.encode("utf-16-le"), "Grüße".encode("cp1252")):
        path.write_bytes(content)
        with pytest.raises(labkit.LabkitError, match="expected UTF-8, or UTF-16 with a byte order mark"):
            compare_releases(original, original, inputs=path)


def test_a_config_that_routes_otherwise_is_broken(original, saved, tmp_path):
    edit_config(release(original, tmp_path / "release"), num_experts_per_tok=3)
    (result,) = compare_releases(original, [tmp_path / "release"], inputs=saved).releases
    assert (result.broken, result.routing_agreement) == (True, 0)


def test_without_inputs_a_whole_model_reads_a_text_and_layers_alone_get_random_tokens(original, tmp_path):
    folder = release(original, tmp_path / "release")
    assert "real activations, from the first 200 tokens of a built-in text" in compare_releases(original, folder).basis
    result = compare_releases("sample:qwen3", ["sample:qwen3-nvfp4", "sample:qwen3-fp8", "sample:qwen3"], layers=1)
    assert result and "synthetic sample:qwen3" in result.basis and "512 seeded random tokens" in result.basis
    assert [(each.format, round(each.bits_per_weight, 1)) for each in result.ranked] == [
        ("bf16", 16),
        ("fp8-block", 8),
        ("nvfp4", 4.5),
    ]
    assert result.ranked[0].median_row == 0
    unreadable = shutil.copytree(original, tmp_path / "unreadable")
    (unreadable / "tokenizer.json").write_text("{")
    assert "random tokens, which can" in (basis := compare_releases(unreadable, folder).basis)
    assert "cannot load the tokenizer of unreadable" in basis


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_writers_file_is_a_sound_release_of_its_own_values(case):
    result = compare_releases(
        case.folder, case.folder, inputs=case.folder / "expected.safetensors", layers=case.facts["layer"]
    )
    assert result and result.releases[0].median_row == 0


def test_no_layer_outlives_its_turn(original, tmp_path, monkeypatch):
    loaded, alive = [], []

    def load(*arguments, **options):
        alive.append(sum(each() is not None for each in loaded))
        loaded.append(weakref.ref(layer := labkit.load_moe(*arguments, **options)))
        return layer

    monkeypatch.setattr(releases, "load_moe", load)
    folders = [release(original, tmp_path / name) for name in "ab"]
    gc.disable()
    try:
        compare_releases(original, folders)
    finally:
        gc.enable()
    assert alive == [0, 1, 1, 0, 1, 1]  # the original's, while a release's is read


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"releases": []}, "no release"),
        ({"releases": [GOLDEN / "mixtral-bf16"]}, "expected a release of it|has no MoE layer"),
        ({"layers": "7"}, "has no MoE layer 7"),
        ({"inputs": "nowhere.txt"}, "there is no file"),
        ({"inputs": GOLDEN / "mixtral-bf16/model.safetensors"}, "has no tensor x"),
        ({"inputs": GOLDEN / "deepseek-v4-nvfp4/expected.safetensors"}, r"expected \[T, 64\]"),
        ({"most_tokens": 0}, "positive integer"),
    ],
)
def test_bad_usage(options, cause, original):
    with pytest.raises(labkit.LabkitError, match=cause):
        compare_releases(original, **{"releases": [original]} | options)


@pytest.mark.gpu
def test_on_a_gpu_each_release_is_timed():
    result = compare_releases("sample:qwen3", ["sample:qwen3-nvfp4", "sample:qwen3-fp8"], layers=0)
    assert result and result.device != "CPU"
    assert all(each > 0 for each in (result.original_time_us, *(release.time_us for release in result.releases)))
    assert "µs" in repr(result)
