import json
import linecache
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import labkit
from labkit import LabkitError
from tests.golden.cases import Case

REPLAY = Path(__file__).with_name("replay-format-1.safetensors")


@pytest.fixture(scope="module")
def layer():
    return Case("qwen3-bf16").load()


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where replays go


def statuses(check):
    return {name: case.status for name, case in check.cases.items() if case.status != "right"}


def swapped(x, w1, w2, weights, ids):
    gate, up = w1.chunk(2, 1)
    return labkit.fused_experts(x, (up, gate), w2, weights, ids)


def test_a_right_kernel_is_timed_and_the_cases_are_what_they_say(layer, tmp_path):
    loads = []

    def counting(x, w1, w2, weights, ids):
        loads.append(ids.flatten().bincount(minlength=layer.num_experts))
        return labkit.fused_experts(x, w1, w2, weights, ids)

    check = labkit.check_kernel(counting, layer)
    assert check.passed and check.fault is None and check.speedup > 0
    assert "gate-up-swapped" in check.diagnosis.caught
    assert check.replay is None and not list(tmp_path.iterdir())
    load = dict(zip(check.cases, loads, strict=False))
    assert load["typical"].all() and not load["an empty expert"].all()
    assert load["one token"].sum() == layer.top_k
    assert load["all on one expert"].max() == check.cases["all on one expert"].tokens


def test_a_quantized_shard_with_a_shared_expert():
    shard = Case("qwen2-int4-ct").load(experts=[0, 2, 3])
    assert labkit.check_kernel(labkit.fused_experts, shard).passed


def test_a_wrong_kernel_gets_a_name_and_a_replay_but_no_time(layer, tmp_path):
    check = labkit.check_kernel(swapped, layer)
    assert not check.passed and check.fault == "gate-up-swapped"
    assert check.timing is check.speedup is None
    assert check.replay.name in check.summary and str(check.replay.parent) not in check.summary
    assert check.replay.stat().st_size < 50_000
    assert labkit.check_kernel(check.replay, layer).fault == "gate-up-swapped"
    assert labkit.check_kernel(labkit.fused_experts, layer, inputs=check.replay).cases["your inputs"].status == "right"
    (tmp_path / "taken").touch()
    assert "Not written" in repr(labkit.check_kernel(swapped, layer, replays="taken"))


def test_an_exception_or_a_bad_result_costs_one_case(layer):
    def fragile(x, *others):
        if len(x) == 1:
            raise IndexError("<script>")
        if len(x) == 32:
            return x.to("meta")
        return None if len(x) == 67 else labkit.fused_experts(x, *others)

    check = labkit.check_kernel(fragile, layer)
    assert statuses(check) == {"one token": "raised", "an empty expert": "raised", "ragged sizes": "raised"}
    assert check.fault == "unknown" and check.speedup is None
    assert "IndexError: <script>" in repr(check) and "returned a NoneType" in repr(check)
    assert "<script>" not in check._repr_html_() and "&lt;script&gt;" in check._repr_html_()
    assert len(load_file(check.replay)["x"]) == 1
    with pytest.raises(LabkitError, match="gave no output"):
        labkit.check_kernel(check.replay, layer)


def test_an_exception_is_shown_once_with_its_line_and_the_end_of_its_message(layer):
    def verbose(*_):
        raise RuntimeError("source " * 100 + "the reason")

    check = labkit.check_kernel(verbose, layer, replays=None)
    assert "the reason (in verbose, line" in check.cases["typical"].problem
    assert check.summary.count("RuntimeError:") == 1


def test_a_kernel_that_goes_wrong_while_it_is_timed_gets_no_time(layer, monkeypatch):
    clock = Mock(wraps=labkit.time)
    monkeypatch.setattr("labkit.bench.timing.time", clock)

    def stale(*arguments):
        return (swapped if clock.called else labkit.fused_experts)(*arguments)

    check = labkit.check_kernel(stale, layer)
    assert statuses(check) == {"repeated calls": "wrong"} and check.timing is check.speedup is None
    assert labkit.check_kernel(check.replay, layer).fault == check.fault == "gate-up-swapped"


def test_a_file_says_which_tensors_were_read():
    layer = Case("deepseek-v4-mxfp4-hash").load()
    x = torch.randn(6, layer.hidden_size, generator=torch.Generator().manual_seed(0))
    input_ids = torch.arange(6)
    save_file({"input": x, "y": layer(x, input_ids), "input_ids": input_ids.view(2, 3), "<b>": 0 * x}, "a.safetensors")
    check = labkit.check_kernel("a.safetensors", layer)
    assert check.passed and "Read: input as x, y as output, input_ids. Not read: <b>." in repr(check)
    assert "Not read: &lt;b&gt;" in check._repr_html_()
    with pytest.raises(LabkitError, match="a file that holds x and input_ids"):
        labkit.check_kernel(swapped, layer, inputs=x)


def test_a_file_from_an_engine():
    case = Case("deepseek-v4-mxfp4-hash")
    layer, expected = case.load(), case.expected()
    assert labkit.check_kernel(case.folder / "expected.safetensors", layer).passed
    x, input_ids = expected["x"], expected["input_ids"]
    output = layer.replace(shared_expert=None)(x, input_ids)
    save_file({"hidden_states": x, "input_ids": input_ids, "out": output, "shared_out": 0 * x}, "my dump.safetensors")
    check = labkit.check_kernel("my dump.safetensors", layer)
    assert (check.fault, check.diagnosis.stage) == ("shared-expert-missing", "shared_out")


def test_a_replay_of_format_1_still_reads(layer):
    assert labkit.check_kernel(REPLAY, layer).fault == "gate-up-swapped"
    with pytest.raises(LabkitError, match="layer whose formats"):
        labkit.check_kernel(REPLAY, layer.quantize("int8"))
    with safe_open(REPLAY, "pt") as file:
        header = json.loads(file.metadata()["labkit_replay"])
    newer = json.dumps(header | {"format": 2})
    for text, message in ((newer, "upgrade labkit"), ("{", "damaged"), ("[" * 100_000, "damaged")):
        save_file(load_file(REPLAY), "other.safetensors", {"labkit_replay": text})
        with pytest.raises(LabkitError, match=message):
            labkit.check_kernel("other.safetensors", layer)


def test_bad_input(layer):
    Path("text.safetensors").write_text("not tensors")
    save_file({"x": torch.zeros(1, layer.hidden_size)}, "only-x.safetensors")
    save_file({"\x1b[2J": torch.zeros(1)}, "escape.safetensors")
    unsendable = (each for each in ())
    for fn, options, message in [
        (3, {}, "expected a function"),
        ("absent.safetensors", {}, "no file"),
        ("text.safetensors", {}, "cannot be read"),
        ("only-x.safetensors", {}, "no tensor named output"),
        ("escape.safetensors", {}, r"it has \\x1b\[2J"),
        (swapped, {"timeout": 0}, "positive number"),
        (swapped, {"inputs": torch.zeros(2, 3)}, "x has shape"),
        (lambda *_: unsendable, {"isolate": True}, "cannot be sent"),
    ]:
        with pytest.raises(LabkitError, match=message):
            labkit.check_kernel(fn, layer, **options)


def test_what_the_five_arguments_do_not_carry_is_mentioned():
    summary = labkit.check_kernel(lambda *_: None, Case("gpt-oss-mxfp4").load(), replays=None).summary
    assert "biases" in summary and "gpt-oss's" in summary


CELL = """
import functools, os, signal, time
import torch, triton, triton.language as tl

aten, multiply = torch.ops.aten, torch.ops.aten.mul.Scalar

@functools.cache
def factor():
    return 2 if torch.backends.cpu else 0

@triton.jit
def halve(values):
    return values * 0.5

@triton.autotune([triton.Config({"STEP": 4096}), triton.Config({"STEP": 8192})], key=[])
@triton.jit
def halving(out, count, STEP: tl.constexpr):
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(out + at, halve(tl.load(out + at, at < count)), at < count)

def kernel(x, w1, w2, weights, ids):
    if len(x) == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    if len(x) == 67:
        time.sleep(1000)
    out = labkit.fused_experts(x, w1, w2, multiply(weights, factor()), ids)
    out = torch.ops.aten.neg(aten.neg(out))
    halving[lambda meta: (triton.cdiv(out.numel(), meta["STEP"]),)](out, out.numel())
    return out
"""


@pytest.mark.newest_triton
def test_isolated_a_crash_and_a_hang_each_cost_one_case_of_a_notebooks_triton_kernel(monkeypatch):
    pytest.importorskip("triton")
    # As IPython runs a cell: in __main__, with its source in no file.
    monkeypatch.setitem(linecache.cache, "/cell/1.py", (len(CELL), None, CELL.splitlines(True), "/cell/1.py"))
    cell = {"__name__": "__main__", "labkit": labkit}
    exec(compile(CELL, "/cell/1.py", "exec"), cell)
    layer = Case("qwen3-fp8-channel-ct").load(activations="auto")
    with labkit.interpret():
        check = labkit.check_kernel(cell["kernel"], layer, isolate=True, timeout=10)
    assert statuses(check) == {"one token": "crashed", "ragged sizes": "timed-out"}
    assert "Segmentation fault" in check.cases["one token"].problem and "in kernel" in check.cases["one token"].problem
    assert "/" not in check.cases["one token"].problem


@pytest.mark.gpu
def test_isolated_an_error_on_the_gpu_costs_one_case_and_a_right_kernel_is_timed(layer):
    def stray(x, *others):
        if len(x) == 1:
            return x[torch.tensor([5], device=x.device)]  # a device-side assert, which ends the context
        return labkit.fused_experts(x, *others)

    on_gpu = layer.to("cuda")
    assert statuses(labkit.check_kernel(stray, on_gpu, isolate=True)) == {"one token": "crashed"}
    check = labkit.check_kernel(labkit.fused_experts, on_gpu)
    assert check.timing.method == "cuda-graph"
    assert labkit.check_kernel(swapped, on_gpu).fault == "gate-up-swapped"
