"""The expert-parallel layer. One launch of torchrun, with two gloo ranks, serves most of these."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import labkit
from labkit.checkpoints.loading import load_share
from tests.golden.cases import CASES, GOLDEN, Case, relative_error
from tests.integrations.expert_parallel_ranks import DEEPSEEK, MIXTRAL

CPU = torch.device("cpu")


def first_experts(count):
    """With a shared expert."""
    layer = MIXTRAL.load()
    stacks = [each.dequantize() for each in (layer.gate, layer.up, layer.down)]
    shared = labkit.MoELayer(*(stack[3] for stack in stacks), None, 1, renormalize=False)
    routed = [each[:count] for each in (*stacks, layer.router)]
    return labkit.MoELayer(*routed, min(count, 2), renormalize=True, shared_expert=shared)


def launch(folder):
    for name in ("1 expert", "3 experts"):
        labkit.save_moe(first_experts(int(name[0])), folder / name)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "tests.integrations.expert_parallel_ranks", folder]
    done = subprocess.run(command, cwd=GOLDEN.parents[1], capture_output=True, text=True, timeout=600)
    assert (folder / "0.pt").exists(), done.stderr
    return SimpleNamespace(status=done.returncode, ranks=[torch.load(folder / f"{rank}.pt") for rank in range(2)])


def check_outputs(ranks):
    def check(name, want, limit=1e-6):
        first, second = (notes[name]["out"] for notes in ranks)
        assert torch.equal(first, second), name
        assert (first.dtype, first.shape) == (want.dtype, want.shape), name
        assert relative_error(first, want) < limit, name

    for case in CASES:
        given = case.expected()
        check(case.name, case.load()(given["x"].float(), given["input_ids"]))
    given = DEEPSEEK.expected()
    check("checkpoint", DEEPSEEK.load(activations="checkpoint")(given["x"].float(), given["input_ids"]))
    check("bfloat16", DEEPSEEK.load()(given["x"].bfloat16(), given["input_ids"]), limit=2**-8)
    x = MIXTRAL.expected()["x"].float()
    check("1 expert", first_experts(1)(x[None]))
    check("3 experts", first_experts(3)(x[None]))
    assert ranks[0]["no tokens"]["out"].shape == x[:0].shape


def check_shares(ranks):
    assert [notes["1 expert"]["experts"] for notes in ranks] == [(0,), ()]
    assert [notes["3 experts"]["experts"] for notes in ranks] == [(0, 1), (2,)]
    assert "rank 0 of 2, with experts 0..1: MoELayer(2 of 3 experts and a shared one," in ranks[0]["3 experts"]["repr"]
    assert "rank 1 of 2, with experts 2: MoELayer(1 of 3 experts," in ranks[1]["3 experts"]["repr"]
    assert "expected a process group that this rank belongs to" in ranks[0]["subgroup"]
    assert torch.equal(ranks[1]["subgroup"]["out"], MIXTRAL.load()(MIXTRAL.expected()["x"].float()))


def check_mistakes(ranks):
    first, second = ranks
    assert "has no layer 99" in second["no such layer"]
    for name in ("no such layer", "wrong width"):
        assert first[name] == f"rank 1 failed, so rank 0 stops too. LabkitError: {second[name]}"
    assert relative_error(first["after mistakes"], MIXTRAL.load()(MIXTRAL.expected()["x"].float())) < 1e-6
    culprits = {"layer": "layer", "model": "the router", "order": "x", "count": "x", "ids": "input_ids"}
    for name, culprit in culprits.items():
        assert first[f"other {name}"] == second[f"other {name}"]
        assert first[f"other {name}"].startswith(f"{culprit} is ")


def test_two_gloo_ranks_under_torchrun_of_which_one_is_killed_at_last(tmp_path):
    """One test, so that parallel workers do not each pay for a launch."""
    job = launch(tmp_path)
    check_outputs(job.ranks)
    check_shares(job.ranks)
    check_mistakes(job.ranks)
    assert job.status != 0
    for moment in ("killed in the sum", "killed before"):
        assert job.ranks[0][moment].startswith("rank 0 cannot reach the other ranks. One may have died")


@pytest.mark.parametrize("ranks", [3, 11])
@pytest.mark.parametrize("name", ["deepseek-v4-nvfp4", "qwen2-int4-ct", "gpt-oss-mxfp4", "mixtral-fp8-static"])
def test_any_number_of_shares_sums_to_the_layer(name, ranks):
    case = Case(name)
    activations = "checkpoint" if name in ("deepseek-v4-nvfp4", "mixtral-fp8-static") else "auto"
    given = case.expected()
    arguments = given["x"].float(), given["input_ids"]
    shares = [load_share(case.folder, case.facts["layer"], rank, ranks, CPU, activations) for rank in range(ranks)]
    whole = case.load(activations=activations)
    assert relative_error(sum(share(*arguments) for share in shares), whole(*arguments)) < 1e-6
    sizes = [share.gate.shape[0] for share in shares]
    assert sum(sizes) == whole.num_experts
    assert max(sizes) - min(sizes) <= 1


def test_without_a_process_group():
    with pytest.raises(labkit.LabkitError, match=r"no process group.*torchrun.*init_process_group"):
        labkit.load_expert_parallel(MIXTRAL.folder)
