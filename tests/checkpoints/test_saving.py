import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit.checkpoints import saving
from labkit.formats import FORMATS
from labkit.formats.tensor import as_quantized
from tests.checkpoints.handmade import ROLES, copy_of, edit_json, qwen3_config
from tests.golden.cases import CASES, Case, relative_error

FORMAT_1 = Path(__file__).parent / "saved-format-1"


def matrices(experts=4, hidden=160, width=96):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return [(torch.randn(experts, *shape) / 8).bfloat16() for shape in shapes]


def hand_built(**options):
    return labkit.MoELayer(*matrices(), torch.randn(4, 160), 2, **{"renormalize": False, **options})


def without_router():
    return labkit.MoELayer(*matrices(1), None, 1, renormalize=False)


def assert_same(got, want):
    for role in ROLES:
        new, old = (as_quantized(role, getattr(layer, role)) for layer in (got, want))
        assert new.shape == old.shape
        if len(old):
            assert (new.format, new.parts().keys()) == (old.format, old.parts().keys())
            assert torch.equal(new.dequantize(), old.dequantize())
    for name in ("top_k", "renormalize", "swiglu_limit", "clamp"):
        assert getattr(got, name) == getattr(want, name)
    assert torch.equal(got.router, want.router)
    x, input_ids = torch.randn(9, want.hidden_size), torch.arange(9)
    assert torch.equal(got.reference(x, input_ids), want.reference(x, input_ids))
    assert (got.shared_expert is None) == (want.shared_expert is None)
    if want.shared_expert is not None:
        assert_same(got.shared_expert, want.shared_expert)


def round_trip(layer, folder):
    labkit.save_moe(layer, folder, overwrite=True)
    loaded = labkit.load_moe(folder)
    assert_same(loaded, layer)
    return loaded


@pytest.mark.parametrize("case", CASES, ids=str)
def test_golden_layers(case, tmp_path):
    loaded = round_trip(case.load(activations=None), tmp_path)
    assert (loaded._origin.layer_index, loaded._origin.model_type) == (case.facts["layer"], case.facts["family"])
    assert_same(loaded, case.load(activations="checkpoint"))
    round_trip(case.load(activations="auto"), tmp_path)
    round_trip(case.load(activations="none"), tmp_path)
    round_trip(case.load(experts=[2, 0], activations="checkpoint"), tmp_path)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        ("fp8-block", {"block": (64, 32)}),
        ("int4", {"group_size": -1, "symmetric": False}),
        ("int8", {"group_size": 32, "symmetric": False}),
    ],
)
def test_formats_also_in_their_real_layout_without_our_additions(format, options, tmp_path):
    layer = hand_built().quantize(format, **options)
    round_trip(layer, tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.pop("labkit"))
    assert_same(labkit.load_moe(tmp_path, activations="auto"), layer)


def test_mixed_formats_and_a_shared_expert_with_its_own_options(tmp_path):
    gate, up, down = matrices()
    g_idx = torch.stack([torch.randperm(160) // 32 for _ in range(4)])
    shared = labkit.MoELayer(*matrices(1, width=64), None, 1, renormalize=True, swiglu_limit=0.25)
    layer = labkit.MoELayer(
        labkit.quantize(gate, "int4", group_size=32, g_idx=g_idx),
        labkit.quantize(up, "int4", group_size=128),
        labkit.quantize(down, "fp8-block", block=(32, 64)),
        torch.randn(4, 160),
        3,
        renormalize=True,
        shared_expert=shared.quantize("nvfp4").replace(activations="nvfp4", input_scales=(0.01, 0.02)),
        swiglu_limit=0.5,
        clamp="after",
    )
    assert round_trip(layer, tmp_path).shared_expert.input_scales == (0.01, 0.02)


@pytest.mark.parametrize("activations", ["auto", "none", "fp8", "fp8-ue8m0", "nvfp4"])
@pytest.mark.parametrize("format", FORMATS)
def test_rounding_of_activations(format, activations, tmp_path):
    shared = labkit.MoELayer(*matrices(1, width=64), None, 1, renormalize=False)
    layer = hand_built(shared_expert=shared).quantize(format)
    assert round_trip(layer.with_activations(activations), tmp_path).activations == activations
    if activations != "none" and (activations != "auto" or format.startswith("fp8")):
        calibrated = layer.with_activations(activations, calibrate=torch.randn(20, 160))
        assert round_trip(calibrated, tmp_path).input_scales == calibrated.input_scales


@pytest.mark.parametrize("name", ["deepseek-v4-mxfp4-hash", "deepseek-v3-bf16", "qwen2-int4-ct"])
def test_parts_of_a_layer(name, tmp_path):
    case = Case(name)
    for layer in (case.load(experts=()), case.load(experts=[1]), case.load().shared_expert):
        round_trip(layer, tmp_path)


@pytest.mark.parametrize("name", ["mixtral-bf16", "gpt-oss-mxfp4", "deepseek-v4-nvfp4"])
def test_options_that_the_family_does_not_have(name, tmp_path):
    layer = Case(name).load()
    shared = labkit.MoELayer(*matrices(1, layer.hidden_size), torch.randn(1, layer.hidden_size), 1, renormalize=False)
    round_trip(layer.replace(renormalize=False, swiglu_limit=None, top_k=1, shared_expert=shared), tmp_path)
    round_trip(layer.replace(swiglu_limit=0.5, clamp="after"), tmp_path)


@pytest.mark.parametrize(
    ("changes", "format"),
    [
        ({"clamp": "after", "score": "sigmoid"}, 1),
        ({"act_fn": "geglu"}, 2),
        ({"groups": 2}, 2),
        ({"logit_softcap": 2}, 2),
    ],
)
def test_only_what_format_1_cannot_say_is_saved_in_format_2(changes, format, tmp_path):
    layer = hand_built(shared_expert=without_router(), swiglu_limit=1).replace(**changes)
    assert round_trip(layer, tmp_path).spec == layer.spec
    assert json.loads((tmp_path / "config.json").read_text())["labkit"]["format"] == format


def test_a_checkpoint_saved_in_format_1_still_loads():
    """Never regenerate this fixture: users keep such files."""
    want = load_file(FORMAT_1 / "expected.safetensors")
    layer = labkit.load_moe(FORMAT_1, 3)
    assert [layer.gate.format, layer.up.format, layer.down.format] == ["nvfp4", "int4", "fp8-block"]
    assert (layer.swiglu_limit, layer.clamp, layer.activations, layer.input_scales) == (
        2,
        "after",
        "nvfp4",
        (0.01, 0.02),
    )
    assert (len(layer.gate), layer.num_experts, layer.shared_expert.gate.format) == (2, 3, "mxfp4")
    assert relative_error(layer.with_activations("none").reference(want["x"]), want["y"]) < 1e-5


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("kept", ["*", "config.json", "model.safetensors"])
def test_someone_elses_checkpoint_is_left_alone(kept, tmp_path):
    folder = copy_of("mixtral-bf16", tmp_path)
    for file in list(folder.iterdir()):
        if not file.match(kept):
            file.unlink()
    before = contents(folder)
    with pytest.raises(labkit.LabkitError, match="which save_moe did not write"):
        labkit.save_moe(hand_built(), folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("notes", [{"runs": 3}, {"format": 1}, {"format": 3, "matrices": {}}, "mine"])
def test_a_config_is_not_ours_for_having_our_name_in_it(notes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(qwen3_config(labkit=notes)))
    with pytest.raises(labkit.LabkitError, match="which save_moe did not write"):
        labkit.save_moe(hand_built(), tmp_path, overwrite=True)


def test_tensors_that_were_added_to_a_saved_layer_are_kept(tmp_path):
    layer, shard = hand_built(), tmp_path / "model.safetensors"
    labkit.save_moe(layer, tmp_path)
    save_file(
        {key: each.clone() for key, each in load_file(shard).items()} | {"x": torch.ones(1)}, shard, {"labkit": "1"}
    )
    with pytest.raises(labkit.LabkitError, match="which save_moe did not write"):
        labkit.save_moe(layer, tmp_path)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [labkit.load_moe(Case("qwen3-bf16").folder, index) for index in (0, 1)],
        lambda: [Case("mixtral-bf16").load(experts=held) for held in ([0, 1], [2, 3])],
        lambda: [Case("mixtral-bf16").load(experts=held) for held in (None, [0])],
        lambda: [Case(name).load() for name in ("qwen3-awq-int4", "qwen3-nvfp4-ct")],
        lambda: [hand_built(), hand_built()],
        lambda: [without_router(), without_router()],
        lambda: [without_router().quantize(format) for format in ("int4", "mxfp4")],
        lambda: [layer := hand_built(), layer.replace(down=layer.down * 1.01)],
        lambda: [layer := hand_built(shared_expert=without_router()), layer.replace(shared_expert=without_router())],
        lambda: [layer := hand_built(shared_expert=without_router()), layer.replace(shared_expert=None)],
    ],
    ids=[
        "layers",
        "shards",
        "a part over the whole",
        "models",
        "built by hand",
        "no router",
        "two formats",
        "one router",
        "another shared expert",
        "no shared expert",
    ],
)  # fmt: skip
def test_a_loop_that_saves_into_one_folder_loses_nothing(layers, tmp_path):
    first, second = layers()
    labkit.save_moe(first, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(labkit.LabkitError, match="a folder of its own, or pass overwrite=True"):
        labkit.save_moe(second, tmp_path)
    assert contents(tmp_path) == before
    round_trip(second, tmp_path)


def test_the_same_layer_in_another_format_replaces_its_earlier_save(tmp_path):
    layer = hand_built(shared_expert=without_router())
    formats = [layer.quantize(format) for format in FORMATS]
    for each in (layer, layer, *formats, *(layer.quantize("int4", group_size=size) for size in (32, -1, -1))):
        labkit.save_moe(each, tmp_path)
        assert_same(labkit.load_moe(tmp_path), each)


def test_of_saves_at_the_same_moment_one_is_kept_and_the_others_are_told(tmp_path):
    layers = [hand_built() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(labkit.save_moe, layer, tmp_path) for layer in layers]
    (kept,) = [layer for layer, save in zip(layers, saves, strict=True) if save.exception() is None]
    assert_same(labkit.load_moe(tmp_path), kept)


def test_other_files_survive_and_ours_are_as_readable(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save_file({"x": torch.ones(1)}, tmp_path / "inputs.safetensors")
    round_trip(hand_built(), tmp_path)
    assert contents(tmp_path).keys() == {"notes.txt", "inputs.safetensors", "config.json", "model.safetensors"}
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "notes.txt").stat().st_mode
    assert json.loads((tmp_path / "config.json").read_text())["labkit"]["format"] == 1
    with pytest.raises(labkit.LabkitError, match="cannot save to"):
        labkit.save_moe(hand_built(), tmp_path / "notes.txt")


def test_a_save_that_fails_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    def disk_fills(path, *arguments):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    labkit.save_moe(hand_built(), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(saving, "write_shard", disk_fills)
    with pytest.raises(labkit.LabkitError, match="No space left"):
        labkit.save_moe(hand_built(renormalize=True), tmp_path, overwrite=True)
    assert contents(tmp_path) == before
