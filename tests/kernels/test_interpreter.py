import subprocess
import sys

import pytest

FIRST_LAUNCH = """
import torch
import triton.language as tl

import labkit

before = dict(vars(tl)), dict(vars(tl.core))
labkit.matmul(torch.ones(4, 64), torch.ones(16, 64), backend="triton")

import triton.experimental.gluon.language as gl

for module, names in zip((tl, tl.core), before):
    assert [name for name, value in names.items() if getattr(module, name) is not value] == []
for module in (gl, gl._core):
    assert [name for name, value in vars(module).items() if "interpreter" in getattr(value, "__module__", "")] == []
"""


@pytest.mark.each_triton
def test_a_first_launch_in_the_interpreter_leaves_triton_and_gluon_fit_for_a_gpu():
    done = subprocess.run([sys.executable, "-c", FIRST_LAUNCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
