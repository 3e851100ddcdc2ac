"""Sends a function and its tensors to another process of the same user, also if it was defined in a notebook."""

import functools
import importlib
import linecache
import pickle
import sys
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch._ops import OpOverload, OpOverloadPacket


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if _is_kernel(obj):
            return _reduce_kernel(obj)
        if isinstance(obj, OpOverload | OpOverloadPacket):
            return _find_operator, (str(obj),)
        if isinstance(obj, type(torch.ops.aten)):
            return _find_operator, (obj.name,)
        # cloudpickle knows only plain modules, and torch.ops and torch.backends are of subclasses.
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)
        # It would be looked up by name, and the other process has not run the notebook.
        if isinstance(obj, functools._lru_cache_wrapper) and obj.__module__ == "__main__":
            return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _find_operator(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def _cache_again(function: FunctionType, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _is_kernel(obj: object) -> bool:
    triton = sys.modules.get("triton")
    return triton is not None and isinstance(obj, triton.runtime.jit.JITCallable)


def _reduce_kernel(kernel: Any) -> tuple[Any, ...]:
    """A kernel holds locks and compiled code, so it is imported there, or else made again from its source."""
    function = kernel.fn
    module = sys.modules.get(function.__module__)
    if function.__module__ != "__main__" and getattr(module, function.__name__, None) is kernel:
        return getattr, (module, function.__name__)
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = {name: getattr(kernel, name) for name in names if hasattr(kernel, name)}
    return _jit_again, (type(kernel), function, linecache.getlines(function.__code__.co_filename), options)


def _jit_again(kind: type, function: FunctionType, source: list[str], options: dict[str, Any]) -> Any:
    """Triton reads a kernel's source, and a notebook's cell is in no file."""
    filename = function.__code__.co_filename
    linecache.cache[filename] = (sum(map(len, source)), None, source, filename)
    return kind(function, **options)


def write(value: object, path: Path) -> None:
    """Through torch, since plain pickle cannot load FP8 tensors. The file appears whole, or not at all."""
    pickler: Any = SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler, dump=pickle.dump)
    partial = path.with_suffix(".partial")
    torch.save(value, partial, pickle_module=pickler, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    partial.replace(path)


def read(path: Path) -> Any:
    """Only for what `write` has just put in a private folder."""
    return torch.load(path, weights_only=False)
