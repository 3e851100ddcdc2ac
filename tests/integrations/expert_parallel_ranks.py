"""What each rank does in test_expert_parallel.py. It notes what happened, and the tests judge that.

torchrun --standalone --nproc-per-node 2 -m tests.integrations.expert_parallel_ranks FOLDER
"""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import labkit
from tests.golden.cases import CASES, Case

DEEPSEEK = Case("deepseek-v4-nvfp4")  # a shared expert and static input scales
HASHED = Case("deepseek-v4-mxfp4-hash")
MIXTRAL = Case("mixtral-bf16")


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except labkit.LabkitError as error:
        return str(error)


def run(source, index, x, input_ids=None, **options):
    layer = labkit.load_expert_parallel(source, index, **options)
    return {"out": layer(x, input_ids), "experts": layer.experts, "repr": repr(layer)}


def run_case(case, dtype=torch.float32, activations="none", **options):
    given = case.expected()
    x = given["x"].to(dtype)
    return run(case.folder, case.facts["layer"], x, given["input_ids"], activations=activations, **options)


def mistakes(rank):
    """Of rank 1 alone."""
    layer = labkit.load_expert_parallel(MIXTRAL.folder)
    x = MIXTRAL.expected()["x"].float()
    return {
        "no such layer": outcome(labkit.load_expert_parallel, MIXTRAL.folder, 99 if rank else None),
        "wrong width": outcome(layer, x[:, 1:] if rank else x),
        "after mistakes": layer(x),
    }


def disagreements(rank):
    layer = labkit.load_expert_parallel(MIXTRAL.folder)
    x = MIXTRAL.expected()["x"]
    hashed = labkit.load_expert_parallel(HASHED.folder, HASHED.facts["layer"])
    given = HASHED.expected()
    return {
        "other layer": outcome(labkit.load_expert_parallel, Case("qwen3-bf16").folder, rank),
        "other model": outcome(labkit.load_expert_parallel, (MIXTRAL, Case("qwen3-bf16"))[rank].folder, 0),
        "other order": outcome(layer, x.roll(rank, 0)),
        "other count": outcome(layer, x[rank:]),
        "other ids": outcome(hashed, given["x"], given["input_ids"].roll(rank)),
    }


def main(rank, folder):
    notes = {case.name: run_case(case) for case in CASES}
    notes["bfloat16"] = run_case(DEEPSEEK, torch.bfloat16)
    notes["checkpoint"] = run_case(DEEPSEEK, activations="checkpoint")
    x = MIXTRAL.expected()["x"].float()
    notes |= {name: run(folder / name, None, x[None]) for name in ("1 expert", "3 experts")}
    notes["no tokens"] = run(MIXTRAL.folder, None, x[:0])
    notes["subgroup"] = outcome(run_case, MIXTRAL, group=dist.new_group([1]))
    notes |= mistakes(rank) | disagreements(rank)

    # torchrun would end the survivor at once, and what it does by itself is the question.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    layer = labkit.load_expert_parallel(MIXTRAL.folder)
    if rank == 1:
        torch.save(notes, folder / "1.pt")
        dist.all_reduce = lambda *arguments, **options: os.kill(os.getpid(), signal.SIGKILL)
    notes["killed in the sum"] = outcome(layer, x)
    notes["killed before"] = outcome(layer, x)
    return notes


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.save(main(dist.get_rank(), folder), folder / f"{dist.get_rank()}.pt")
