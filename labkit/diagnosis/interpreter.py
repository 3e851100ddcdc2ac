"""`interpret`: the user's Triton kernels on CPU tensors, kept inside their arguments, with the arithmetic mended."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import Tensor

from ..errors import LabkitError
from ..kernels import why_not_triton

if not (_OBSTACLE := why_not_triton(torch.device("cpu"))):
    import triton
    import triton.language as tl
    from triton._C.libtriton import interpreter as memory
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder, ReduceScanOpInterface, TensorHandle

    from ..kernels.interpreter import interpreter_lock, run_interpreted

_MASK_POSITIONS = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}

depth = 0  # of nested contexts


@contextmanager
def interpret() -> Iterator[None]:
    """Within this context, a `@triton.jit` kernel that is launched on CPU tensors runs in Triton's interpreter.

    bfloat16 and FP8 compute and round as on a GPU, and a load or store outside the arguments raises. An autotuned
    kernel takes its first configuration. Launches on GPU tensors are left alone.
    """
    global depth
    if _OBSTACLE:
        raise LabkitError(f"interpret() cannot run here: {_OBSTACLE}")
    launch, tune = triton.JITFunction.run, Autotuner.run

    def run(kernel: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not _on_cpu(args, kwargs):
            return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            _interpret(kernel, grid, args, kwargs)
        return None

    def run_untuned(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        if _on_cpu(args, kwargs):
            tuner = copy.copy(tuner)  # so that a later launch on a GPU is still tuned
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            tuner.configs = list(tuner.prune_configs(kwargs))[:1]
        return tune(tuner, *args, **kwargs)

    with patch.object(triton.JITFunction, "run", run), patch.object(Autotuner, "run", run_untuned):
        depth += 1
        try:
            yield
        finally:
            depth -= 1


def _interpret(kernel: triton.JITFunction, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # The other keywords, such as num_warps, are for the compiler.
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    sizes = tuple(map(int, grid(arguments) if callable(grid) else grid))
    with interpreter_lock, _mended(), _fenced(list(_tensors(list(arguments.values())))):
        run_interpreted(kernel, sizes, arguments)


def _tensors(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from _tensors(item)
    tensor = argument if isinstance(argument, Tensor) else getattr(argument, "base", None)  # a descriptor's
    if isinstance(tensor, Tensor):
        yield tensor


def _on_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return {tensor.device.type for tensor in _tensors([*args, *kwargs.values()])} == {"cpu"}


@contextmanager
def _fenced(tensors: list[Tensor]) -> Iterator[None]:
    """The interpreter follows raw pointers, so a stray one would corrupt or end the user's process."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    def checking(access: Callable[..., Any], pointers: int, mask: int) -> Callable[..., Any]:
        def checked(builder: InterpreterBuilder, *args: Any, **kwargs: Any) -> Any:
            stray = args[pointers].data[numpy.broadcast_to(args[mask].data, args[pointers].data.shape).astype(bool)]
            for start, end in spans:
                stray = stray[(stray < start) | (stray >= end)]
            if stray.size:
                raise IndexError(f"program {builder.grid_idx} reaches outside its tensors: is a mask missing?")
            return access(builder, *args, **kwargs)

        return checked

    from_integer = InterpreterBuilder.create_int_to_ptr

    def unfenced(*args: Any) -> Any:
        spans.append((1, 2**63))  # a table of addresses may point at any tensor
        return from_integer(*args)

    with ExitStack() as stack:
        stack.enter_context(patch.object(InterpreterBuilder, "create_int_to_ptr", unfenced))
        for name, positions in _MASK_POSITIONS.items():
            access = checking(getattr(InterpreterBuilder, name), *positions)
            stack.enter_context(patch.object(InterpreterBuilder, name, access))
        yield


# numpy has neither bfloat16 nor FP8, so the interpreter holds them as integers, computes on those raw bits, and
# misrounds when it converts. Here every such operation widens to float32, and torch rounds the result.


Method = Callable[..., Any]

_HELD_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_NARROW = {**_HELD_AS_BITS, "fp16": torch.float16}
_BITS = {1: (torch.uint8, numpy.uint8), 2: (torch.int16, numpy.uint16)}

# Most arithmetic goes through the first two. Releases differ in which of the others they have.
_ARITHMETIC = ("binary_op", "unary_op", "create_clampf", "create_fma", "create_fneg", "create_erf", "create_rsqrt")


@contextmanager
def _mended() -> Iterator[None]:
    mends: list[tuple[Any, str, Callable[[Method], Method]]] = [
        *((InterpreterBuilder, name, _in_float32) for name in _ARITHMETIC if hasattr(InterpreterBuilder, name)),
        (InterpreterBuilder, "create_dot", _in_float32),
        (InterpreterBuilder, "cast_impl", _converting),
        (InterpreterBuilder, "create_fp_to_fp", _converting),
        (InterpreterBuilder, "create_atomic_rmw", _adding_atomically),
        (ReduceScanOpInterface, "apply", _reducing),
        (interpreter, "_patch_lang_tensor", _allowing_loop_bounds),
        (interpreter, "_implicit_cvt", _allowing_flags),
    ]
    with ExitStack() as stack:
        for owner, name, mend in mends:
            stack.enter_context(patch.object(owner, name, mend(getattr(owner, name))))
        for name, method in (("get_bf16", _bfloat16_constant), ("create_dot_scaled", _refuse_dot_scaled)):
            stack.enter_context(patch.object(InterpreterBuilder, name, method, create=True))
        yield


def _is_bits(value: object) -> bool:
    """A comparison's result keeps its operands' dtype, though it holds booleans."""
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _HELD_AS_BITS and value.data.dtype != bool


def _widened(value: Any) -> Any:
    if not _is_bits(value):
        return value
    bits = torch.from_numpy(numpy.array(value.data).view(numpy.int16 if value.data.itemsize == 2 else numpy.uint8))
    return TensorHandle(bits.view(_HELD_AS_BITS[value.dtype.scalar.name]).float().numpy(), tl.float32)


def _narrowed(data: numpy.ndarray, dtype: tl.dtype, towards_zero: bool = False) -> TensorHandle:
    target = _NARROW[dtype.name]
    values = torch.from_numpy(numpy.array(data, dtype=numpy.float32))
    if target.itemsize == 1:  # a GPU saturates
        values = values.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    rounded = values.to(target)
    torch_bits, numpy_bits = _BITS[target.itemsize]
    bits = rounded.view(torch_bits)
    if towards_zero:
        bits = bits - (rounded.float().abs() > values.abs()).to(torch_bits)
    return TensorHandle(bits.numpy().view(numpy.float16 if target == torch.float16 else numpy_bits), dtype)


def _in_float32(operation: Method) -> Method:
    def mend(builder: InterpreterBuilder, *args: Any, **kwargs: Any) -> TensorHandle:
        if not any(map(_is_bits, args)):
            return operation(builder, *args, **kwargs)
        result = operation(builder, *map(_widened, args), **kwargs)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        last = [each for each in args if isinstance(each, TensorHandle)][-1]  # for a dot, its accumulator
        return _narrowed(result.data, last.dtype.scalar) if _is_bits(last) else result

    return mend


def _converting(convert: Method) -> Method:
    def mend(builder: InterpreterBuilder, source: TensorHandle, to: tl.dtype, *rounding: Any) -> TensorHandle:
        towards_zero = any(getattr(mode, "name", "") == "RTZ" for mode in rounding)
        if to.scalar.name in _NARROW:
            return _narrowed(_widened(source).data, to.scalar, towards_zero)
        if _is_bits(source):
            return TensorHandle(_widened(source).data.astype(interpreter._get_np_dtype(to.scalar)), to.scalar)
        return convert(builder, source, to, *rounding)

    return mend


def _reducing(apply: Method) -> Method:
    """Sums, extremes and scans are done by numpy, not through the builder."""

    def mend(reduction: ReduceScanOpInterface, inputs: Any) -> Any:
        if not isinstance(inputs, tuple) or not any(_is_bits(each.handle) for each in inputs):
            return apply(reduction, inputs)  # a lone tensor comes back here as a tuple
        wide = [_retyped(each, _widened(each.handle)) if _is_bits(each.handle) else each for each in inputs]
        return tuple(
            _retyped(result, _narrowed(result.handle.data, given.dtype)) if _is_bits(given.handle) else result
            for given, result in zip(inputs, apply(reduction, tuple(wide)), strict=False)
        )

    return mend


def _retyped(tensor: tl.tensor, handle: TensorHandle) -> tl.tensor:
    return tl.tensor(handle, tl.block_type(handle.dtype, tensor.type.shape) if tensor.type.is_block() else handle.dtype)


def _adding_atomically(update: Method) -> Method:
    def mend(builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> TensorHandle:
        if not _is_bits(values) or operation.name != "FADD":
            return update(builder, operation, pointers, values, mask, *order)
        old = numpy.zeros(values.data.shape, values.data.dtype)
        waiting = numpy.array(numpy.broadcast_to(mask.data, old.shape), dtype=bool, order="C")
        while waiting.any():  # lanes with the same address take turns
            lanes = numpy.flatnonzero(waiting)
            turn = numpy.zeros(old.shape, bool)
            turn.flat[lanes[numpy.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
            old = memory.load(pointers.data, turn, old, old.dtype)  # the other lanes keep what they found
            memory.store(pointers.data, builder.create_fadd(TensorHandle(old, values.dtype), values).data, turn)
            waiting &= ~turn
        return TensorHandle(old, values.dtype)

    return mend


def _allowing_loop_bounds(patch_tensor: Method) -> Method:
    """A scalar is an array of one element, which numpy no longer turns into an integer."""

    def mend(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    return mend


def _allowing_flags(convert: Method) -> Method:
    """Triton 3.6 takes a bool argument for an integer, and then finds it too wide."""

    def mend(argument: Any) -> Any:
        if isinstance(argument, bool):
            return tl.tensor(TensorHandle(numpy.array([argument]), tl.int1), tl.int1)
        return convert(argument)

    return mend


def _bfloat16_constant(_builder: InterpreterBuilder, value: float) -> TensorHandle:
    return _narrowed(numpy.array([value]), tl.bfloat16)


def _refuse_dot_scaled(*_args: Any, **_kwargs: Any) -> None:
    raise NotImplementedError("tl.dot_scaled needs a GPU: the interpreter lacks it, or misreads NVFP4's scales")
