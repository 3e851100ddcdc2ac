"""All that differs between the compilers and launchers of Triton 3.6, 3.7, 3.8 and 3.9.

A release is admitted in pyproject.toml once the kernels have run with it on a GPU.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from inspect import getclosurevars
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from zlib import crc32

import triton
import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend, ptx_get_version
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.language.nvidia import ampere
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

# Gluon's operations

barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
tma_load = tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared
cp_async = ampere.async_copy.async_load if RELEASE >= (3, 8) else ampere.async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret" if RELEASE >= (3, 9) else "_reinterpret")

_ARRIVE_WAITS_FOR_ALL = gl.constexpr(RELEASE >= (3, 8))


@gluon.jit
def arrive_for_warpgroup(empty: "Any") -> None:
    """One thread arrives, once all four warps are here. A second barrier for that cost about 1%."""
    if not _ARRIVE_WAITS_FOR_ALL:
        barrier()
    mbarrier.arrive(empty)


# Block scales that two dots read

_ONE_DOT_FOR_EACH_COPY = tl.constexpr(RELEASE < (3, 7))


@triton.jit
def own_copy(scales: tl.tensor) -> tl.tensor:
    """For sm_100, Triton 3.6 fails an assertion if it can tell that two dots have the same scales."""
    if _ONE_DOT_FOR_EACH_COPY:
        return tl.inline_asm_elementwise("", "=h,0", [scales.to(tl.uint16)], tl.uint16, is_pure=False, pack=1).to(
            tl.uint8
        )
    else:
        return scales


# A TMA load whose data is the first to leave L2

_TMA_LOAD = re.compile(r"(?P<instruction>@\S+ cp\.async\.bulk\.tensor\S+) (?P<operands>.*);")
_HINTED_LOAD = r"""{
    .reg .b64 policy;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    \g<instruction>.L2::cache_hint \g<operands>, policy;
}"""

# Triton's cache knows nothing of the rewriting, but it does notice when a mark changes.
_BEGIN = gl.constexpr(f"// labkit: evict first {crc32((_TMA_LOAD.pattern + _HINTED_LOAD).encode())}")
_END = gl.constexpr("// labkit: end")
_MARKED = re.compile(f"{_BEGIN.value}(?P<code>.*?){_END.value}", re.DOTALL)


if RELEASE >= (3, 9):
    _EVICT_FIRST = gl.constexpr(ampere.CachePolicy(l2=ampere.FractionalEvictionPolicy("evict_first", 1.0)))

    @gluon.jit
    def tma_load_evict_first(descriptor: "Any", corner: gl.tuple, full: "Any", buffer: "Any") -> None:
        tma_load(descriptor, corner, full, buffer, cache_policy=_EVICT_FIRST)

else:

    @gluon.jit
    def tma_load_evict_first(descriptor: "Any", corner: gl.tuple, full: "Any", buffer: "Any") -> None:
        """There is no argument for it, so comments mark the load and the hint is added to the PTX between them."""
        gl.inline_asm_elementwise(_BEGIN, "=r", [], gl.int32, is_pure=False, pack=1)
        tma_load(descriptor, corner, full, buffer)
        gl.inline_asm_elementwise(_END, "=r", [], gl.int32, is_pure=False, pack=1)


# Compiling the Gluon GEMMs


class _BackendWithHints(CUDABackend):
    def make_ptx(self, *arguments: Any) -> str:
        return _MARKED.sub(lambda marked: _TMA_LOAD.sub(_HINTED_LOAD, marked["code"]), super().make_ptx(*arguments))


class _BackendWithPtxas12(CUDABackend):
    """Triton 3.9 ships two assemblers. The one that it takes for Hopper, 13.4, copies the register operands of MMAs,
    and then waits after each of int4's. This takes the one that it keeps for older cards.
    """

    def parse_options(self, options: dict[str, Any]) -> Any:
        return super().parse_options(options | {"ptx_version": ptx_get_version(triton.knobs.nvidia.ptxas.version)})

    def make_cubin(self, *arguments: Any) -> bytes:
        """A back end's target picks the assembler, and the arguments say which card it assembles for."""
        return CUDABackend(replace(self.target, arch=89)).make_cubin(*arguments)


class _GluonKernel(GluonJITFunction):
    """Compiled by a copy of `triton.compile` that has our back end. Triton's own hook would see everyone's kernels."""

    def create_binder(self) -> Any:
        binder = super().create_binder()
        original: Any = triton.compile
        backend = _BackendWithPtxas12 if RELEASE >= (3, 9) else _BackendWithHints
        names = original.__globals__ | {"make_backend": backend}
        self.compile = FunctionType(original.__code__, names, argdefs=original.__defaults__)
        return binder


def gluon_kernel(*, do_not_specialize: list[str]) -> Callable[[Callable[..., None]], Any]:
    return lambda function: _GluonKernel(function, do_not_specialize=do_not_specialize)


# The C function under Triton's launcher

STREAM = 3  # its place among the arguments


class Launcher(NamedTuple):
    function: Callable[..., None]
    arguments: list
    kernel_arguments: list  # to which the kernel's own are to be added: `arguments` itself, or its last


def launcher_of(kernel: Any, grid: tuple[int, ...]) -> Launcher:
    """Of a compiled kernel. It takes pointers as integers, and each TMA descriptor as `descriptor_encoder` gives it."""
    wrapper = kernel.run
    function = wrapper.launch
    if isinstance(function, FunctionType):  # the Python that encodes descriptors
        function = getclosurevars(function).nonlocals["launcher"]
    where = [*(*grid, 1, 1)[:3], None, kernel.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl]
    scratch = [None, None]  # Triton's own, which no kernel here asks for
    metadata = [kernel.packed_metadata, None, None, None]  # then a profiler's, and its hooks before and after
    if RELEASE < (3, 7):
        arguments = [*where, *scratch, *metadata]
        return Launcher(function, arguments, arguments)
    own: list = []
    return Launcher(
        function, [*where, *metadata, *scratch, wrapper.arg_annotations, wrapper.kernel_signature, own], own
    )


def descriptor_encoder(descriptor: Any, metadata: Any) -> Callable[[int], list]:
    """From an address, the arguments that stand for such a TMA descriptor there. It keeps no tensor alive."""
    form = {name: value for name, value in vars(descriptor).items() if name != "base"}
    more = (None,) if RELEASE >= (3, 8) else ()

    def encode(address: int) -> list:
        moved = SimpleNamespace(base=SimpleNamespace(data_ptr=lambda: address), **form)
        return make_tensordesc_arg(moved, metadata, *more)

    return encode
