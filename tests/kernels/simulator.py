"""Run the source of the two Gluon GEMMs on CPU tensors, in Triton's interpreter, with the config that Hopper selects.

It checks logic: indices, masks, scales, the dealing of jobs, and the counts and phases of barriers. It says nothing of
layouts, registers, fences, speed, or races between warps, programs and kernels. A warpgroup is one thread of control,
programs run one after another, a kernel ends before the next starts, and an MMA is a float32 matmul.

What is asynchronous happens as late as it may. A copy poisons its target, and lands when its barrier is waited for. An
MMA reads its operands when it is waited for. A producer runs as far ahead as its barriers let it.
"""

from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy
import torch
import triton.experimental.gluon.language as gl
import triton.language as tl
from greenlet import getcurrent, greenlet
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.core import _unwrap_if_constexpr
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from labkit.diagnosis.interpreter import _mended, _widened
from labkit.kernels import fused_moe, launch, operands, triton_compat
from labkit.kernels.sm90 import decode, dequant, overlap, pipeline, prefill, store

_POISON = 0xFF  # in every byte: NaN in each float format, and -1 as an integer

_numpy_dtype = interpreter._get_np_dtype


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _ints(values):
    return [each.handle.data.item() if isinstance(each, tl.tensor) else each.__index__() for each in values]


def _nothing(*arguments, **options):
    pass


# Shared memory


class _Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, data.shape

    def index(self, place):
        [place] = _ints([place])
        assert 0 <= place < len(self.data)
        return _Shared(self.data[place], self.dtype)

    def slice(self, start, length, dim=0):
        start, length = _ints([start, length])
        assert 0 <= start <= self.shape[dim] - length, "a slice reaches outside its buffer"
        return _Shared(self.data[(slice(None),) * dim + (slice(start, start + length),)], self.dtype)

    def permute(self, order):
        return _Shared(self.data.transpose(order), self.dtype)

    def reinterpret(self, dtype, shape, layout):
        assert self.data.flags.c_contiguous
        return _Shared(self.data.view(_numpy_dtype(dtype)).reshape(_ints(shape)), dtype)

    def load(self, layout):
        return _tensor(self.data.copy(), self.dtype)

    def store(self, values):
        assert (values.dtype, values.handle.data.shape) == (self.dtype, self.shape)
        self.data[...] = values.handle.data

    def poison(self):
        self.data.view(numpy.uint8)[...] = _POISON


class _Barrier:
    def init(self, count):
        [self.count] = _ints([count])
        self.missing, self.bytes, self.phase = self.count, 0, 0
        self.copies, self.complete = [], []  # those of this phase, and those of earlier ones that nobody has waited for

    def arrive(self, arrivals=1, bytes=0, copies=()):
        self.missing -= arrivals
        self.bytes += bytes
        self.copies += copies
        assert self.missing >= 0, "a barrier has more arrivals than its count"
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.count, self.phase + 1
            self.copies, self.complete = [], self.complete + self.copies
        _pause(lambda: True)

    def wait(self, parity):
        [parity] = _ints([parity])
        _pause(lambda: self.phase % 2 != parity)
        while self.complete:
            self.complete.pop(0)()

    def invalidate(self):
        assert not (self.copies or self.complete), "a copy is still in flight"
        vars(self).clear()


def _allocate(dtype, shape, layout, values=None):
    dtype, shape = _unwrap_if_constexpr(dtype), _ints(shape)
    if isinstance(layout, gl.nvidia.hopper.mbarrier.MBarrierLayout):
        barriers = [_Barrier() for _ in range(shape[0])]
        return SimpleNamespace(shape=shape, index=lambda place: barriers[_ints([place])[0]])
    buffer = _Shared(numpy.empty(shape, _numpy_dtype(dtype)), dtype)
    buffer.poison() if values is None else buffer.store(values)
    return buffer


# Copies into it


class _Descriptor:
    def __init__(self, given):
        base = given.base
        self.dtype = interpreter._implicit_cvt(base).dtype.element_ty
        self.block_shape, self.layout = tuple(given.block_shape), given.layout
        self.block_type = SimpleNamespace(nbytes=int(numpy.prod(self.block_shape)) * base.itemsize)
        as_integers = base.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[base.itemsize])
        self.data = as_integers.as_strided(given.shape, given.strides).numpy().view(_numpy_dtype(self.dtype))


def _start_copy(target, values):
    target.poison()
    return partial(target.store, values)


def _tma_load(descriptor, corner, barrier, target, cache_policy=None):
    corner = _ints(corner)
    assert min(corner) >= 0 and corner[-1] * descriptor.data.itemsize % 16 == 0
    inside = descriptor.data[tuple(map(slice, corner, numpy.add(corner, descriptor.block_shape)))]
    box = numpy.zeros(descriptor.block_shape, inside.dtype)
    box[tuple(map(slice, inside.shape))] = inside
    barrier.arrive(0, -box.nbytes, [_start_copy(target, _tensor(box, descriptor.dtype))])


def _cp_async(target, pointers, mask=None):
    """Zeros where it is masked."""
    vars(getcurrent()).setdefault("copies", []).append(_start_copy(target, tl.load(pointers, mask)))


def _arrive_after_cp_async(barrier, increment_count):
    assert not increment_count
    barrier.arrive(pipeline.THREADS.value, copies=vars(getcurrent()).pop("copies", []))


# MMAs


def _float32(data, dtype):
    return _widened(TensorHandle(data, dtype)).data.astype(numpy.float32)


def _start_mma(left, right, sums, use_acc=True, *, is_async):
    assert is_async and left.dtype.primitive_bitwidth <= 16
    assert left.dtype == right.dtype or (left.dtype.is_fp8() and right.dtype.is_fp8())

    def finish():
        a, b = (_float32(getattr(each, "handle", each).data, each.dtype) for each in (left, right))
        earlier = sums() if callable(sums) else sums.handle.data
        assert earlier.shape == (len(a), b.shape[1])
        return a @ b + earlier if use_acc else a @ b

    return finish


def _wait_for_mmas(outstanding, deps):
    sums = tuple(_tensor(finish(), tl.float32) for finish in deps)
    return sums[0] if len(sums) == 1 else sums


# Warpgroups


def _pause(until):
    if hasattr(getcurrent(), "is_warpgroup"):
        getcurrent().parent.switch(until)
    assert until(), "the warpgroup waits on a barrier that can never complete"


def _warp_specialize(partitions, **registers_and_warps):
    """The first that can go on does, until it next meets a barrier."""
    waiting, results = {}, {}
    for function, arguments in partitions:
        warpgroup = greenlet(partial(function, *arguments))
        warpgroup.gr_context, warpgroup.is_warpgroup = copy_context(), True
        waiting[warpgroup] = lambda: True
    first = next(iter(waiting))
    while waiting:
        warpgroup = next((each for each, until in waiting.items() if until()), None)
        assert warpgroup is not None, "every warpgroup waits on a barrier that can never complete"
        waiting[warpgroup] = warpgroup.switch()
        if warpgroup.dead:
            results[warpgroup] = waiting.pop(warpgroup)
    return results[first]


# The language


def _inline_asm(code, constraints, arguments, *types, **options):
    """Prefetches and fences do nothing. The first GEMM has ended, so the second must find its count full."""
    if code is overlap._ACQUIRE_OR_WAIT:
        assert tl.load(arguments[0]) == overlap._ALL_ARRIVED, "not every program has arrived exactly once"
    else:
        assert code.startswith(("prefetch.", "fence.", "pmevent", "//"))


def _range(*bounds):
    """In compiled code a loop's counter is a tensor."""
    return map(interpreter.interpreter_semantic.to_tensor, range(*_ints(bounds)))


class _Language:
    """Stands in for `gl`. Its operations are Triton's, without their layouts."""

    allocate_shared_memory = staticmethod(_allocate)
    inline_asm_elementwise = staticmethod(_inline_asm)
    warp_specialize = staticmethod(_warp_specialize)

    def __init__(self):
        self.stored = []  # the addresses, since the launch began

    def __getattr__(self, name):
        return getattr(gl if name.endswith("Layout") else tl, name)

    def to_tensor(self, value):
        return interpreter.interpreter_semantic.to_tensor(value)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def full_like(self, like, value, dtype):
        return tl.full(like.shape, value, dtype)

    def zeros(self, shape, dtype, layout):
        return tl.full(shape, 0, dtype)

    def convert_layout(self, values, layout, assert_trivial=False):
        return values

    def store(self, pointers, values, mask):
        self.stored.append(pointers.handle.data[mask.handle.data])
        tl.store(pointers, values, mask)


_STAND_INS = {
    "mbarrier": SimpleNamespace(
        MBarrierLayout=gl.nvidia.hopper.mbarrier.MBarrierLayout,
        init=_Barrier.init,
        expect=lambda barrier, bytes: barrier.arrive(bytes=bytes),
        arrive=_Barrier.arrive,
        wait=_Barrier.wait,
        invalidate=_Barrier.invalidate,
    ),
    "async_copy": SimpleNamespace(mbarrier_arrive=_arrive_after_cp_async),
    "cp_async": _cp_async,
    "tma_load": _tma_load,
    "reinterpret": _Shared.reinterpret,
    "warpgroup_mma": _start_mma,
    "warpgroup_mma_wait": _wait_for_mmas,
    "range": _range,
    "len": lambda items: len(_unwrap_if_constexpr(items)),
    "settled": lambda sums: sums,
    **dict.fromkeys(["barrier", "fence_async_shared", "gdc_wait", "gdc_launch_dependents"], _nothing),
}


@contextmanager
def simulating_hopper(sms=132):
    """Calls on CPU tensors take the tuned GEMMs. Yields a list that gets the name and arguments of each launch.

    The other kernels run as they always do in the interpreter. With few `sms`, small problems fill the card.
    """
    launches, language = [], _Language()
    interpret, convert, why_not_sm90 = launch._interpret, interpreter._implicit_cvt, operands._why_not_sm90

    def run(kernel, grid, arguments):
        launches.append((kernel.__name__, arguments))
        language.stored = [numpy.empty(0, numpy.uint64)]
        if isinstance(kernel, GluonJITFunction):  # the interpreter does not know `gl.constexpr` as an annotation
            constants = [each.name for each in kernel.params if each.is_constexpr]
            arguments = arguments | {name: tl.constexpr(arguments[name]) for name in constants}
        interpret(kernel, grid, arguments)
        addresses = numpy.sort(numpy.concatenate(language.stored))
        assert numpy.diff(addresses).all(), "an address is stored twice, and on a GPU either store could win"

    def as_argument(value):
        return _Descriptor(value) if isinstance(value, TensorDescriptor) else convert(value)

    def as_if_compiled(*arguments):
        return why_not_sm90(*arguments[:-1], arguments[-1]._replace(interpreted=False))

    patches = [
        (launch, "INTERPRETER", launch.INTERPRETER._replace(sms=sms)),
        (launch, "_interpret", run),
        (operands, "_why_not_sm90", as_if_compiled),
        (fused_moe, "compile_side_by_side", _nothing),
        (fused_moe, "_compiled", set()),
        (interpreter, "_implicit_cvt", as_argument),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(patch.object(*each))
        stack.enter_context(_mended())  # BF16 and FP8 then compute and round as on a GPU
        stack.enter_context(patch.object(tl.block_type, "layout", None, create=True))
        stack.enter_context(
            patch.object(tl.constexpr, "__getattr__", lambda self, name: getattr(self.value, name), create=True)
        )
        for module in (decode, dequant, overlap, pipeline, prefill, store, triton_compat):
            for name, stand_in in (_STAND_INS | {"gl": language}).items():
                stack.enter_context(patch.object(module, name, stand_in, create=True))
        launch.card_of.cache_clear()
        stack.callback(launch.card_of.cache_clear)
        yield launches
