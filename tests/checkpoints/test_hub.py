"""Hub ids, against a stand-in for the hub on loopback that serves the golden checkpoints."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

import labkit
from tests.golden.cases import GOLDEN, Case

REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "blocked": (403, "")}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.server.downloads.append(self.path.rpartition("/")[2])
        self.wfile.write(self.answer())

    def answer(self):
        self.server.requests += 1
        name, *_, file = self.path.split("/")[2:]
        path = GOLDEN / name / file
        status, code = REFUSALS.get(name, (200, "") if path.is_file() else (404, self.server.no_file))
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, server.requests, server.no_file = [], 0, "EntryNotFound"
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_layers_shards_are_downloaded_and_only_once(hub):
    case = Case("qwen3-bf16")
    layer = labkit.load_moe("golden/qwen3-bf16", 1)
    assert torch.equal(layer.down.dequantize(), case.load().down.dequantize())
    weight_map = json.loads((case.folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for key, shard in weight_map.items() if "layers.1.mlp" in key}
    assert needed < set(weight_map.values())
    assert sorted(hub.downloads) == sorted({"config.json", "model.safetensors.index.json", *needed})
    hub.requests = 0
    labkit.load_moe("golden/qwen3-bf16", 1)
    assert hub.requests == 0


def test_a_mirror_that_gives_no_reason_for_a_404(hub):
    hub.no_file = ""
    assert labkit.load_moe("golden/mixtral-bf16").num_experts == 4


def test_offline_the_cache_serves_what_it_has(hub, monkeypatch):
    labkit.load_moe("golden/qwen3-nvfp4-ct")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert labkit.load_moe("golden/qwen3-nvfp4-ct").gate.format == "nvfp4"
    with pytest.raises(labkit.LabkitError, match="offline mode is on"):
        labkit.load_moe("golden/mixtral-bf16")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gated", "gated"), ("absent", r"no such model \(HTTP 404\)"), ("blocked", r"refused \(HTTP 403\)")],
)
def test_a_refusal_names_its_cause(name, cause, hub):
    with pytest.raises(labkit.LabkitError, match=f"golden/{name} from the hub: .*{cause}"):
        labkit.load_moe(f"golden/{name}")
