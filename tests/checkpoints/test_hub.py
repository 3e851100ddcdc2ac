"""Hub ids, against a stand-in for the hub on loopback."""

import errno
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import _http

import labkit
from labkit.checkpoints import describe_layer
from labkit.checkpoints import hub as hub_module
from labkit.checkpoints.hub import Hub
from tests.checkpoints.standin import StandIn, commit_of
from tests.golden.cases import GOLDEN, Case

SHARD = "model.safetensors"
MIXTRAL = Case("mixtral-bf16")
MODEL = "golden/mixtral-bf16"
CELL = 2**14  # so that a small layer takes many requests, as a real one does


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with StandIn() as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "my assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        yield server
        server.shutdown()


@pytest.fixture
def small_cells(monkeypatch):
    monkeypatch.setattr(hub_module, "CELL", CELL)


def assert_same(got, want):
    for role in ("gate", "up", "down"):
        assert torch.equal(getattr(got, role).dequantize(), getattr(want, role).dequantize())
    assert torch.equal(got.router, want.router)
    assert got.input_scales == want.input_scales


def entries():
    return sorted(Path(constants.HF_ASSETS_CACHE).glob("labkit/ranges-2/*/*/*/[0-9]*-[0-9]*"))


def assert_cache_is_true():
    data = (MIXTRAL.folder / SHARD).read_bytes()
    assert entries()
    for entry in entries():
        start, stop = map(int, entry.name.split("-")[:2])
        assert entry.read_bytes() == data[start:stop]


def header_bytes(folder, shards):
    return sum(8 + int.from_bytes((folder / shard).read_bytes()[:8], "little") for shard in shards)


def past_the_middle(fault):
    middle = (MIXTRAL.folder / SHARD).stat().st_size // 2
    return lambda part: fault if part.start > middle and len(part) == CELL else ""


@pytest.mark.parametrize(
    "name",  # many shards, fused, interleaved, a side file, a hash table, and many small tensors
    [
        "qwen3-bf16",
        "qwen3-bf16-fused",
        "gpt-oss-mxfp4",
        "qwen3-nvfp4-modelopt",
        "deepseek-v4-mxfp4-hash",
        "qwen2-int4-ct",
    ],
)
def test_only_the_layers_bytes_and_headers_come(name, hub):
    case = Case(name)
    index = case.facts["layer"]
    layer = labkit.load_moe(f"golden/{case}", index, activations="none")
    expected = case.expected()
    assert torch.equal(layer(expected["x"], expected["input_ids"]), case.load()(expected["x"], expected["input_ids"]))
    tensors = describe_layer(case.folder, index).tensors
    shards = {tensor.shard for tensor in tensors}
    assert {file for file, _ in hub.sent if file.endswith(".safetensors")} == shards
    assert hub.shard_bytes <= 1.01 * sum(tensor.nbytes for tensor in tensors) + header_bytes(case.folder, shards)
    assert len(hub.requests) <= 16 + 6 * len(shards)  # not one for each tensor


@pytest.mark.parametrize("name", ["qwen3-bf16-fused", "gpt-oss-mxfp4", "deepseek-v4-nvfp4"])
def test_a_shard_brings_its_own_experts_and_the_rest_comes_later(name, hub, small_cells):
    case, source = Case(name), f"golden/{name}"
    index = case.facts["layer"]
    shard = labkit.load_moe(source, index, experts=[1])
    assert_same(shard, labkit.load_moe(case.folder, index, experts=[1]))
    assert hub.shard_bytes < 1.2 * shard.nbytes + header_bytes(case.folder, [SHARD])
    assert_same(labkit.load_moe(source, index), labkit.load_moe(case.folder, index))
    sent = [at for file, part in hub.sent if file == SHARD and part != range(1) for at in part]
    assert len(sent) == len(set(sent))


def test_a_second_load_only_asks_where_the_branch_is(hub):
    labkit.load_moe(MODEL)
    hub.forget()
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert hub.requests == ["HEAD"]
    labkit.load_moe(f"{MODEL}@{commit_of(MIXTRAL.folder)}")
    assert hub.requests == ["HEAD"]


def test_the_hubs_own_cache_comes_first_even_from_an_earlier_commit(hub, tmp_path):
    hf_hub_download(MODEL, SHARD)
    hub.forget()
    labkit.load_moe(MODEL)
    hub.publish(MIXTRAL.name, shutil.copytree(MIXTRAL.folder, tmp_path / "new readme"))
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert hub.shard_bytes == 0


def test_a_commit_that_leaves_the_shard_alone_costs_nothing(hub, tmp_path):
    labkit.load_moe(MODEL)
    hub.publish(MIXTRAL.name, shutil.copytree(MIXTRAL.folder, tmp_path / "new readme"))
    hub.forget()
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert hub.shard_bytes == 0


@pytest.fixture
def versions(hub, tmp_path):
    """Two layers whose files have the same names, sizes and headers."""
    old = MIXTRAL.load().quantize("bf16")
    new = old.replace(down=-old.down.dequantize().bfloat16())
    for name, layer in (("old", old), ("new", new)):
        labkit.save_moe(layer, tmp_path / name)
    hub.publish("model", tmp_path / "old")
    return old, new.quantize("bf16")


@pytest.mark.parametrize("revision", ["v2", "refs/pr/7"])
def test_a_revision_follows_the_at_sign(revision, versions, hub, tmp_path):
    hub.publish("model", tmp_path / "new", revision)
    assert_same(labkit.load_moe("me/model"), versions[0])
    assert_same(labkit.load_moe(f" me/model@{revision}\r\n"), versions[1])
    assert describe_layer(f"me/model@{revision}").source == f"me/model@{revision}"


def test_a_branch_that_moves_during_a_load_is_followed_by_the_next(versions, hub, tmp_path, small_cells):
    hub.fault = lambda part: hub.publish("model", tmp_path / "new")
    assert_same(labkit.load_moe("me/model"), versions[0])
    assert_same(labkit.load_moe("me/model"), versions[1])


def test_a_capture_keeps_to_one_commit(hub, tmp_path):
    from tests.integrations.tiny_models import TEXT, save_model, tiny_model

    old = save_model(tiny_model(), tmp_path / "old")
    new = save_model(tiny_model(initializer_range=0.2, rms_norm_eps=0.1), tmp_path / "new")
    hub.publish("model", old)
    hub.fault = lambda part: hub.publish("model", new)
    assert torch.equal(labkit.capture("me/model", TEXT, 2)[0], labkit.capture(old, TEXT, 2)[0])


def test_the_token_goes_with_every_request(hub, monkeypatch):
    hub.token = "hf_made_up"
    with pytest.raises(labkit.LabkitError, match="hf auth login"):
        labkit.load_moe(MODEL)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert entries()


def test_offline_the_cache_serves_what_it_has(hub, monkeypatch):
    case = Case("qwen3-gptq-int4-actorder")
    labkit.load_moe(f"golden/{case}", experts=[0, 1])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.forget()
    assert_same(labkit.load_moe(f"golden/{case}", experts=[1]), labkit.load_moe(case.folder, experts=[1]))
    for source in (f"golden/{case}", MODEL):
        with pytest.raises(labkit.LabkitError, match="offline mode is on"):
            labkit.load_moe(source)
    assert not hub.requests


def test_with_the_hub_down_the_cache_serves_what_it_has(hub):
    labkit.load_moe(MODEL)
    hub.hangs_up = True
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    with pytest.raises(labkit.LabkitError, match="the connection or the download failed"):
        labkit.load_moe("golden/qwen3-bf16")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", r"gated \(HTTP 403\)"),
        ("anonymous", r"gated \(HTTP 401\)"),
        ("absent", r"no such model \(HTTP 404\).*spelling"),
        ("misspelt", r"no such model \(HTTP 401\).*spelling"),
        ("blocked", r"refused \(HTTP 403\)"),
        ("mixtral-bf16@mian", "no such revision"),
        ("without-a-config", "no such file"),
    ],
)
def test_a_refusal_names_its_cause(name, cause, hub):
    with pytest.raises(labkit.LabkitError, match=f"golden/{name} from the hub: .*{cause}"):
        labkit.load_moe(f"golden/{name}")


@pytest.mark.parametrize("revision", ["", "../main", "/main"])
def test_what_cannot_be_a_revision(revision, hub):
    with pytest.raises(labkit.LabkitError, match="names no revision"):
        labkit.load_moe(f"{MODEL}@{revision}")


def test_a_mirror_that_gives_no_reason_for_a_404(hub):
    hub.no_file = ""
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())


@pytest.mark.parametrize("mirror", [{"fault": lambda part: "ignore"}, {"has_listings": False}], ids=["Range", "API"])
def test_without_ranges_the_shard_comes_whole(mirror, hub):
    vars(hub).update(mirror)
    with pytest.warns(UserWarning, match=f"all of {MODEL}/{SHARD} is downloaded"):
        assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert not entries()
    assert len([file for file, _ in hub.sent if file == SHARD]) == 2  # one of them hung up on


@pytest.mark.parametrize("fault", ["drop", 429, 503])
def test_a_passing_fault_is_ridden_out(fault, hub, small_cells):
    faults = iter([fault] * 3)
    hub.fault = lambda part: next(faults, "") if len(part) == CELL else ""
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert not list(faults)
    assert_cache_is_true()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("drop", "the connection or the download failed"),
        ("short", "sent 16,383 bytes for a range of 16,384"),
        ("ignore", "bytes for a range of 16,384"),
        (401, r"refused \(HTTP 401\)"),
        (403, r"refused \(HTTP 403\)"),
        (404, f"has no file {SHARD}"),
        (500, "answered HTTP 500"),
    ],
)
def test_a_lasting_fault_fails_cleanly_and_the_next_load_resumes(fault, cause, hub, small_cells):
    hub.fault = past_the_middle(fault)
    with pytest.raises(labkit.LabkitError, match=cause):
        labkit.load_moe(MODEL)
    assert_cache_is_true()
    kept = sum(entry.stat().st_size for entry in entries())
    assert kept > CELL
    hub.fault = lambda part: ""
    hub.forget()
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert hub.shard_bytes <= (MIXTRAL.folder / SHARD).stat().st_size - kept + 1


@pytest.mark.parametrize("rest", [b"", bytes(CELL - 100)], ids=["cut short", "zeros"])
def test_a_damaged_cache_mends_itself(rest, hub, small_cells):
    labkit.load_moe(MODEL)
    largest = max(entries(), key=lambda entry: entry.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100] + rest)
    next(Path(constants.HF_ASSETS_CACHE).rglob("*.json")).write_text("[" * 100_000 if rest else "{")
    hub.forget()
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())
    assert hub.shard_bytes == CELL + 1
    assert_cache_is_true()


def test_ctrl_c_does_not_wait_for_a_stalled_request(tmp_path):
    stalled, released, ended = threading.Event(), threading.Event(), threading.Event()

    def download(wanted):
        if wanted.start:
            stalled.wait(60)
            raise KeyboardInterrupt
        stalled.set()
        released.wait(60)
        ended.set()
        raise ConnectionError

    kept = hub_module.Ranges(tmp_path, 2 * hub_module.CELL)
    with pytest.raises(KeyboardInterrupt):
        hub_module.fill_all("model", [(kept, range(at, at + 1), download) for at in (0, hub_module.CELL)])
    assert not ended.is_set()
    released.set()


def failing(number):
    def fail(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_cache_without_room_is_refused_before_the_download(hub, monkeypatch):
    usage = shutil.disk_usage(GOLDEN)._replace(free=2 * CELL)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(labkit.LabkitError, match=r"MB more, and the cache at .* MB free \(HF_ASSETS_CACHE"):
        labkit.load_moe(MODEL)
    assert hub.shard_bytes < usage.free


def test_a_cache_that_fills_up_meanwhile(hub, small_cells, monkeypatch):
    writes = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: next(writes) > 5 and failing(errno.ENOSPC)())
        with pytest.raises(labkit.LabkitError, match=r"my assets.*HF_ASSETS_CACHE.*No space left"):
            labkit.load_moe(MODEL)
    assert_cache_is_true()
    assert not list(Path(constants.HF_ASSETS_CACHE).rglob(".*-*"))
    assert_same(labkit.load_moe(MODEL), MIXTRAL.load())


def test_a_read_only_cache_serves_what_it_has(hub, monkeypatch):
    """Permissions would not stop root, as whom CI may run."""
    labkit.load_moe(MODEL, experts=[0])
    for name in ("mkdir", "replace", "open"):
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    monkeypatch.setattr(Path, "mkdir", failing(errno.EROFS))
    assert_same(labkit.load_moe(MODEL, experts=[0]), MIXTRAL.load(experts=[0]))
    with pytest.raises(labkit.LabkitError, match=r"HF_ASSETS_CACHE moves it.*Read-only"):
        labkit.load_moe(MODEL)
    with pytest.raises(labkit.LabkitError, match=r"HF_HUB_CACHE moves it.*Read-only"):
        labkit.load_moe("golden/qwen3-bf16")


TWO_LOADS = f"""
import os, sys
import labkit.checkpoints.hub
labkit.checkpoints.hub.CELL = {CELL}
child = os.fork()  # spares a second import of torch
got, want = (labkit.load_moe(source).down.dequantize() for source in sys.argv[1:])
assert got.equal(want)
os._exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_two_processes_share_one_download(hub):
    probes = threading.Barrier(2, timeout=60)  # each process asks for one byte first, so they start together

    def slowly(part):
        if part == range(1):
            probes.wait()
        time.sleep(0.02)
        return ""

    hub.fault = slowly
    settings = {name: getattr(constants, name) for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE")}
    settings |= {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", TWO_LOADS, MODEL, MIXTRAL.folder]
    subprocess.run(command, env=os.environ | settings, cwd=GOLDEN.parents[1], check=True, timeout=300)
    assert_cache_is_true()
    assert hub.shard_bytes == sum(entry.stat().st_size for entry in entries()) + 2


def test_reading_tensor_by_tensor_takes_few_requests(hub, small_cells):
    source, data = Hub(MODEL), (MIXTRAL.folder / SHARD).read_bytes()
    pieces = [source.read(SHARD, start, min(300, len(data) - start)) for start in range(0, len(data), 300)]
    assert b"".join(pieces) == data
    assert len(hub.sent) < 20 + len(data) / CELL
    with pytest.raises(labkit.LabkitError, match="truncated"):
        source.read(SHARD, len(data) - 1, 2)


def test_progress_counts_the_bytes_on_a_terminal(hub, small_cells, capsys, monkeypatch):
    labkit.load_moe(MODEL, experts=[0])
    assert MODEL not in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    labkit.load_moe(MODEL)
    assert re.search(rf"{MODEL}: .*0\.00/[0-9.]+k", capsys.readouterr().err)


def test_a_checkup_finds_the_same_as_in_a_folder(hub):
    case = Case("qwen3-bf16")
    got = labkit.checkup(f"golden/{case}", original=f"golden/{case}", layers=1)
    want = labkit.checkup(case.folder, original=case.folder, layers=1)
    assert (got.findings, got.experts) == (want.findings, want.experts)
    tensors = describe_layer(case.folder, 1).tensors
    shards = {tensor.shard for tensor in tensors}
    assert hub.shard_bytes <= 1.01 * sum(tensor.nbytes for tensor in tensors) + header_bytes(case.folder, shards)


def test_a_whole_checkup_reads_every_tensor_by_range(hub, small_cells):
    got, want = labkit.checkup(MODEL), labkit.checkup(MIXTRAL.folder)
    assert (got.findings, got.experts, got.not_read) == (want.findings, want.experts, want.not_read)
    assert_cache_is_true()


def test_a_checkup_does_not_call_a_refused_file_broken(hub):
    hub.fault = lambda part: 403 if len(part) > CELL else ""
    with pytest.raises(labkit.LabkitError, match=r"refused \(HTTP 403\)"):
        labkit.checkup(MODEL)


def test_what_was_refused_is_not_asked_for_again(hub):
    source = Hub(MODEL)
    hub.fault = lambda part: 403
    for _ in range(2):
        hub.forget()
        with pytest.raises(labkit.LabkitError, match="refused"):
            source.read(SHARD, 0, 8)
    assert not hub.requests


@pytest.mark.parametrize(
    "address",
    [
        "https://huggingface.co/golden/mixtral-bf16",
        " huggingface.co/golden/mixtral-bf16/ ",
        "https://www.huggingface.co/golden/mixtral-bf16.git",
        "https://hf.co/golden/mixtral-bf16/tree/main?library=transformers",
        "https://huggingface.co/golden/mixtral-bf16/resolve/main/model.safetensors?download=true",
        "hf://golden/mixtral-bf16",
    ],
)
def test_a_pasted_url_names_its_model(address, hub):
    assert describe_layer(address).source == MODEL


def test_a_pasted_url_keeps_its_revision(hub):
    hub.publish("mixtral-bf16", GOLDEN / "qwen3-bf16", "v2")
    assert describe_layer(f"https://huggingface.co/{MODEL}/tree/v2").model_type == "qwen3_moe"


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("https://me:secret@example.invalid/a/b?token=secret", "^https://example.invalid/a/b is no model on the"),
        ("https://huggingface.co/datasets/a/b", "is a dataset"),
        ("https://huggingface.co/a/b/tree/main/int4", "names int4"),
    ],
)
def test_any_other_url_is_refused_unasked(address, cause, hub):
    with pytest.raises(labkit.LabkitError, match=cause):
        labkit.load_moe(address)
    assert not hub.requests


def test_a_misspelt_path_with_one_slash_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(labkit.LabkitError, match=f"there is no folder {re.escape(str(tmp_path))}/golden/absent"):
        labkit.load_moe("golden/absent")
    hub.forget()
    (tmp_path / "golden").mkdir()
    with pytest.raises(labkit.LabkitError, match=f"does not exist in {re.escape(str(tmp_path))}.*hf://{MODEL}"):
        labkit.load_moe(MODEL)
    assert not hub.requests
    assert_same(labkit.load_moe(f"hf://{MODEL}"), MIXTRAL.load())


def test_one_shard_wins_over_a_stale_index_even_if_that_is_cached(hub, tmp_path):
    folder = shutil.copytree(MIXTRAL.folder, tmp_path / "stale")
    shutil.copy(GOLDEN / "qwen3-bf16" / f"{SHARD}.index.json", folder)
    hub.publish("stale", folder)
    hf_hub_download("golden/stale", f"{SHARD}.index.json")
    assert_same(labkit.load_moe("golden/stale"), MIXTRAL.load())


def test_shards_that_were_cached_without_asking_for_a_single_one_load_offline(hub, monkeypatch):
    want = labkit.load_moe("golden/qwen3-bf16")
    (marker,) = Path(constants.HF_ASSETS_CACHE).rglob("*.absent")
    marker.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(labkit.load_moe("golden/qwen3-bf16"), want)


def test_a_cached_model_is_checked_offline_though_nobody_asked_for_its_side_files(hub, monkeypatch):
    want = labkit.checkup("golden/qwen3-bf16")
    caches = constants.HF_ASSETS_CACHE, constants.HF_HUB_CACHE
    markers = [marker for cache in caches for marker in Path(cache).rglob("*quant*config.json*")]
    assert markers
    for marker in markers:
        marker.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    got = labkit.checkup("golden/qwen3-bf16")
    assert got.ok and got.findings == want.findings


def test_safetensors_judges_a_shard_that_comes_in_ranges(hub, tmp_path):
    folder = shutil.copytree(MIXTRAL.folder, tmp_path / "padded")
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes() + bytes(64))
    hub.publish("padded", folder)
    with pytest.raises(labkit.LabkitError, match="safetensors refuses it"):
        labkit.load_moe("golden/padded")
