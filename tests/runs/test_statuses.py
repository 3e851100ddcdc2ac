import asyncio
import json
import os
import signal
import time
from contextlib import redirect_stdout
from xml.etree import ElementTree

import nbformat
import psutil
import pytest

from labkit.runs.batch import Terminal, catch_interrupts
from labkit.runs.execution import unstarted
from labkit.runs.folder import save_run
from labkit.runs.plan import plan_jobs
from labkit.runs.results import Ending, Status

FINISH = "labkit.finish()"
PASS = "labkit.record('error', 0.1 + 0.2, at_most=1, unit='%', better='lower', tolerance=0.1)"
SKIP = "labkit.skip('needs a GPU')"

# name: (cells, status, part of the message)
CASES = {
    "bound": (
        ["labkit.record('error', float('nan'), at_most=1)", FINISH],
        "failed",
        "error is nan, expected at most 1",
    ),
    "captured": (["%%capture\nlabkit.record('e', 2, at_most=1)", FINISH], "failed", "e is 2"),
    "bound_then_exit": (["labkit.record('e', 2, at_most=1)", "raise SystemExit"], "failed", "e is 2"),
    "raises": ([PASS, "raise labkit.LabkitError('shard 2\\nis \\x1b[truncated]')", FINISH], "failed", "shard 2 is"),
    "after_finish": ([PASS, FINISH, "1 / 0"], "failed", "ZeroDivisionError: division by zero"),
    "magic": (["%no_such_magic", FINISH], "failed", "no_such_magic"),
    "bad_output": (["display({'text/plain': 3}, raw=True)", FINISH], "failed", "cannot be stored"),
    "exits": ([PASS, "raise SystemExit(0)", FINISH], "incomplete", "finish()"),
    "crashes": ([PASS, "import os; os.kill(os.getpid(), 9)", FINISH], "crashed", "signal 9"),
    "empty": ([FINISH], "incomplete", "no metric was recorded"),
    "skips": ([SKIP, FINISH], "skipped", "needs a GPU"),
}


def test_every_ending_has_its_status_and_costs_only_its_own_run(workspace, monkeypatch):
    loops, new_event_loop = [], asyncio.new_event_loop
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: loops.append(new_event_loop()) or loops[-1])
    done = workspace.run(*[workspace.notebook(name, *cells) for name, (cells, _, _) in CASES.items()])
    runs = workspace.runs

    assert done.returncode == 1
    assert [(name, run["status"]) for name, run in runs.items()] == [(name, case[1]) for name, case in CASES.items()]
    for name, (_, _, cause) in CASES.items():
        assert cause in runs[name]["message"] and cause in done.stdout
        nbformat.validate(nbformat.read(workspace.out / runs[name]["output"], 4))
    assert "Traceback" not in done.stdout
    assert {loop.is_closed() for loop in loops} == {True}
    assert "is \\x1b[truncated]" in done.stdout
    assert runs["bound"]["metrics"]["error"]["value"] == "nan"
    marked = [cell.select_one(".code").text for cell in workspace.page.select(".failing")]
    assert {"1 / 0", "%no_such_magic", CASES["crashes"][0][1], CASES["bound"][0][0]} <= set(marked)
    assert runs["crashes"]["metrics"]["error"]["passed"] is True

    suite = ElementTree.parse(workspace.out / "junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["11", "7", "3", "1"]

    # Each copy knows its own ending, without results.json.
    workspace.labkit("report", *[workspace.out / run["output"] for run in runs.values()], "--out", "again")
    assert json.loads((workspace.folder / "again" / "results.json").read_text())["runs"] == list(runs.values())


def test_format_1_of_results_json(workspace):
    """Users store these files. A key may be added here, but never removed or changed."""
    source = workspace.notebook(
        "a",
        ("markdown", "# Is it right?\nText"),
        ("basis", "print('sample weights')"),
        ("conclusion", "display({'text/plain': 'It is.'}, raw=True)"),
        *[PASS, SKIP, FINISH],
        parameters="layer = 1\nother = 2",
    )
    done = workspace.run(source, "-p", "layer", "0")
    results = workspace.results
    [run] = results.pop("runs")

    assert done.returncode == 0
    assert f"Report: {workspace.out / 'report.html'}" in done.stdout
    assert "\x1b" not in done.stdout
    assert set(results) == {"format", "passed", "strict", "started", "platform", "versions", "command"}
    assert (results["format"], results["passed"], results["strict"]) == (1, True, False)
    assert isinstance(run.pop("seconds"), float)
    assert run.pop("machine").items() >= results["versions"].items()
    metric = {"at_most": 1, "at_least": None, "unit": "%", "better": "lower", "tolerance": 0.1, "passed": True}
    assert run == {
        "notebook": "a",
        "title": "Is it right?",
        "parameters": {"layer": 0},
        "status": "passed",
        "message": None,
        "metrics": {"error": {"value": 0.1 + 0.2, **metric}},
        "skipped": ["needs a GPU"],
        "basis": "sample weights",
        "conclusion": "It is.",
        "output": "a.ipynb",
        "swept": [],
        "seeds": {},
        "command": f"labkit run {source} -p layer 0",
    }


def test_skips_and_the_exit_code(workspace):
    """`labkit run` and `labkit report` exit by one rule."""
    for name, metrics in {"passes": {"error": 0}, "skips": {}, "both": {"error": 0}}.items():
        workspace.executed(name, metrics, skipped=[] if name == "passes" else ["needs a GPU"])

    for names, options, code in [
        (["passes", "skips"], [], 0),
        (["skips"], [], 1),
        (["passes"], ["--strict"], 0),
        (["passes", "skips"], ["--strict"], 1),
        (["both"], ["--strict"], 1),
    ]:
        copies = [f"{name}.ipynb" for name in names]
        done = workspace.labkit("report", *copies, *options, "--out", workspace.out)
        assert (done.returncode, workspace.results["passed"]) == (code, code == 0), (names, options)


def test_the_timeout_covers_a_whole_run_and_starts_again_for_the_next(workspace):
    slow = workspace.notebook("slow", *["import time; time.sleep(2)"] * 10, FINISH)
    done = workspace.run(slow, workspace.notebook("quick", PASS, FINISH), "--timeout", "10")
    assert done.returncode == 1
    assert [run["status"] for run in workspace.runs.values()] == ["timed-out", "passed"]


def test_a_kernel_that_cannot_start_is_a_crash_with_its_cause(workspace):
    (workspace.folder / "ipykernel_launcher.py").write_text("raise SystemExit('broken install')")
    done = workspace.run(workspace.notebook("a", FINISH))
    assert workspace.runs["a"]["status"] == "crashed"
    assert "the kernel exited with code 1: broken install" in done.stdout


def test_an_interrupt_leaves_a_report_and_no_process(workspace):
    jobs = 2
    hang = "import subprocess; child = subprocess.Popen(['sleep', '600']); open(f'ready{n}', 'w').close(); child.wait()"
    source = workspace.notebook("a", PASS, hang, parameters="n = 0")
    process = workspace.start("run", source, "--sweep", "n", f"0..{jobs}", "--jobs", jobs, CUDA_VISIBLE_DEVICES="")
    while process.poll() is None and len(list(workspace.folder.glob("ready*"))) < jobs:
        time.sleep(0.05)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate(timeout=120)

    assert len(descendants) == 2 * jobs
    assert not any(map(is_alive, descendants))
    assert process.returncode == 1
    assert "Traceback" not in output
    assert [(run["status"], list(run["metrics"])) for run in workspace.runs.values()] == [
        *[("incomplete", ["error"])] * jobs,
        ("incomplete", []),
    ]
    assert "Not passed" in workspace.page.h1.text


def test_what_a_killed_batch_leaves_is_no_pass(workspace):
    source = workspace.notebook(
        "a",
        "import os\nif n == fatal: os.kill(os.getppid(), 9); os._exit(0)",
        PASS,
        FINISH,
        parameters="n = 0\nfatal = 0",
    )
    workspace.out.mkdir(parents=True)
    for earlier in plan_jobs([str(source)], {}, {"n": "2,3"}, workspace.out):
        save_run(unstarted(earlier, Ending(status=Status.PASSED)), workspace.out, print)
    workspace.start("run", source, "--sweep", "n", "1..2", "-p", "fatal", 2).communicate(timeout=120)

    assert workspace.labkit("report", workspace.out, "--out", workspace.out).returncode == 1
    outcomes = [(run["parameters"], run["status"]) for run in workspace.results["runs"]]
    assert outcomes == [({"n": 1, "fatal": 2}, "passed"), ({"n": 2, "fatal": 2}, "incomplete")]
    assert not list(workspace.out.glob(".*"))
    assert len(list(workspace.out.glob("earlier/*/.roster.json"))) == 1


@pytest.mark.parametrize(
    ("number", "handler", "reason"),
    [
        (signal.SIGTERM, signal.SIG_DFL, "interrupted"),
        (signal.SIGHUP, signal.SIG_DFL, "interrupted"),
        (signal.SIGHUP, signal.SIG_IGN, ""),
    ],
)
def test_other_signals_interrupt_too_but_no_hangup_under_nohup(number, handler, reason):
    previous = signal.signal(number, handler)
    try:
        with catch_interrupts() as interruption:
            assert signal.getsignal(number) != signal.SIG_DFL
            signal.raise_signal(number)
            assert interruption() == reason
    finally:
        signal.signal(number, previous)


def test_a_narrow_encoding_or_a_closed_pipe_raises_nothing():
    reading, writing = os.pipe()
    with open(writing, "w", encoding="ascii") as pipe, redirect_stdout(pipe):
        terminal = Terminal(["a"])
        terminal.note("5 µs")
        assert os.read(reading, 99) == b"5 \\xb5s\n"
        os.close(reading)
        terminal.note("unread")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_printed_text_keeps_its_place_and_a_long_line_holds_nothing_up(workspace):
    pieces = "for text in ['0%', '\\r100%', '\\r\\n', 'x' * 10**6]: print(text, end='', flush=True)"
    workspace.run(workspace.notebook("a", f"{pieces}\ndisplay(1)\nprint('after')", FINISH))
    outputs = nbformat.read(workspace.out / "a.ipynb", 4).cells[1].outputs
    assert [output.get("text") for output in outputs] == ["100%\n" + "x" * 10**6, None, "after\n"]
