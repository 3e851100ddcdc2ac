import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest

from labkit.runs import batch, metrics

CELLS = [
    """
import os, time
assert 'RANK' not in os.environ
labkit.record('gpu', int(os.environ['CUDA_VISIBLE_DEVICES']))
if n == fatal:
    while not os.path.exists('started-2'):
        time.sleep(0.02)
    open('kernel', 'w').write(str(os.getpid()))
    os.kill(os.getppid(), 9)
    time.sleep(600)
open(f'started-{n}', 'w').close()
while n == 2 and fatal and not os.path.exists('kernel'):
    time.sleep(0.02)
time.sleep(1 if n == 2 and fatal else 0)  # for torchrun's signal to arrive in the middle of this run
""",
    "labkit.finish()",
]


def torchrun(workspace, *arguments, launcher_options=()):
    source = workspace.notebook("a", *CELLS, parameters="n = 0\nfatal = 0")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return subprocess.run(
        [*launcher, *launcher_options, "--nproc-per-node", "2", "-m", "labkit", "run", source, *arguments],
        cwd=workspace.folder,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "4,6", "PATH": with_cards(workspace, 8)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def with_cards(workspace, count):
    """A PATH on which nvidia-smi lists so many."""
    program = workspace.folder / "nvidia-smi"
    program.write_text("#!/bin/sh\n" + "".join(f"echo '{n}, GPU-{n}, NVIDIA H100, 580'\n" for n in range(count)))
    program.chmod(0o755)
    return os.pathsep.join([str(workspace.folder), os.environ["PATH"]])


def outcomes(workspace):
    return [(run["status"], run["metrics"].get("gpu", {}).get("value")) for run in workspace.results["runs"]]


def test_two_ranks_share_a_sweep_on_a_gpu_each_and_merge_one_report(workspace):
    """With virtual local ranks. The next test has plain ones."""
    options = ["--baseline", "b.json", "--update-baseline"]
    done = torchrun(workspace, "--sweep", "n", "3..4", *options, launcher_options=["--virtual-local-rank"])

    assert done.returncode == 0, done.stdout
    assert outcomes(workspace) == [("passed", 4), ("passed", 6)]
    assert (done.stdout.count("Report:"), done.stdout.count("Baseline updated")) == (1, 1)
    assert len(workspace.page.select("#notebooks > details")) == 2
    assert not list(workspace.out.glob(".*"))


def test_a_killed_rank_leaves_its_runs_marked_and_every_other_result_whole(workspace):
    """Rank 0, which a simpler scheme would have merge, is killed in its second run while rank 1 is in its own."""
    stale = workspace.out / ".ranks" / "0" / "a-n-5.ipynb.saved"
    stale.parent.mkdir(parents=True)
    stale.touch()
    done = torchrun(workspace, "--sweep", "n", "1,3,4,2,5", "-p", "fatal", "4")

    assert done.returncode == 1
    assert "closing signal SIGTERM" in done.stdout
    assert outcomes(workspace) == [("passed", 4), ("passed", 6), ("crashed", None), ("passed", 6), ("crashed", None)]
    assert workspace.runs["a-n-4"]["message"] == "rank 0 died before this run ended"
    assert "3 passed, 2 crashed" in workspace.page.select_one(".tally").text
    assert has_ended(int((workspace.folder / "kernel").read_text()))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def as_a_rank(workspace, **environment):
    given = dict.fromkeys(batch._TORCHRUN_VARIABLES, "0") | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return workspace.run(workspace.notebook("a"), **given | environment)


@pytest.mark.parametrize(("local_rank", "visible"), [("1", "0"), ("0", "1")], ids=["plain", "virtual"])
def test_more_ranks_than_gpus_are_refused(workspace, request, local_rank, visible):
    metrics._cards.cache_clear()
    request.addfinalizer(metrics._cards.cache_clear)
    done = as_a_rank(
        workspace, RANK="1", LOCAL_RANK=local_rank, CUDA_VISIBLE_DEVICES=visible, PATH=with_cards(workspace, 1)
    )
    assert done.returncode == 2
    assert "--nproc-per-node can be at most 1" in done.stdout


def test_ranks_that_share_no_folder_say_so(workspace, monkeypatch):
    monkeypatch.setattr(batch, "_ARRIVAL_SECONDS", 0)
    done = as_a_rank(workspace, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "rank 1 did not arrive" in done.stdout


def test_rank_0_guards_the_folder_and_no_other_rank_writes_without_it(workspace, monkeypatch):
    workspace.out.mkdir(parents=True)
    (mine := workspace.out / "report.html").write_text("mine")
    assert "was not written by labkit" in as_a_rank(workspace, CUDA_VISIBLE_DEVICES="").stdout
    monkeypatch.setattr(batch, "catch_interrupts", lambda: nullcontext(lambda: "interrupted"))  # by torchrun
    assert "before rank 0 arrived" in as_a_rank(workspace, RANK="1", CUDA_VISIBLE_DEVICES="").stdout
    assert (list(workspace.out.glob("[!.]*")), mine.read_text()) == ([mine], "mine")


def test_a_survivor_stops_before_torchrun_would_kill_it(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(batch, "time", SimpleNamespace(monotonic=lambda: now))
    check = batch.Rank(1, 2, tmp_path).with_grace(lambda: "interrupted")
    assert check() == ""
    now = 20
    assert check() == "torchrun stopped this rank, because rank 0 died"
