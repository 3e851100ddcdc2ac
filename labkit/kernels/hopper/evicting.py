"""Weights that are read only once are the first to leave L2, so that the tokens and results stay there.

The copy engine takes that as a hint, for which Triton 3.6 has no argument. So a kernel marks those copies with
comments, and a hook in Triton's compiler adds the hint to the PTX between the marks. Without it, only time is lost.
"""

import re
from typing import Any
from zlib import crc32

import triton.experimental.gluon.language as gl
from triton import knobs
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

_COPY = re.compile(r"(?P<instruction>@\S+ cp\.async\.bulk\.tensor\S+) (?P<operands>.*);")
_HINTED_COPY = r"""{
    .reg .b64 policy;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    \g<instruction>.L2::cache_hint \g<operands>, policy;
}"""

# Triton's cache knows nothing of the hook, but it does notice when a mark changes.
_BEGIN = gl.constexpr(f"// labkit: read once {crc32((_COPY.pattern + _HINTED_COPY).encode())}")
_END = gl.constexpr("// labkit: end")
_MARKED = re.compile(f"{_BEGIN.value}(?P<code>.*?){_END.value}", re.DOTALL)


@gluon.jit
def copy_once(boxes: "Any", corner: gl.tuple, barrier: "Any", buffer: "Any") -> None:
    gl.inline_asm_elementwise(_BEGIN, "=r", [], gl.int32, is_pure=False, pack=1)
    tma.async_copy_global_to_shared(boxes, corner, barrier, buffer)
    gl.inline_asm_elementwise(_END, "=r", [], gl.int32, is_pure=False, pack=1)


def _with_hints(ptx: str) -> str:
    """The marks go, since this runs twice if someone else's hook has come between two of ours."""
    return _MARKED.sub(lambda marked: _COPY.sub(_HINTED_COPY, marked["code"]), ptx)


class _Hook:
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, backend: Any, stages: dict[str, Any], *others: Any) -> None:
        if self._earlier is not None:
            self._earlier(backend, stages, *others)
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *arguments: _with_hints(make_ptx(*arguments))


def install_hook() -> None:
    """Around any that is already there. It leaves other people's kernels as they are."""
    if not isinstance(knobs.runtime.add_stages_inspection_hook, _Hook):
        knobs.runtime.add_stages_inspection_hook = _Hook(knobs.runtime.add_stages_inspection_hook)
