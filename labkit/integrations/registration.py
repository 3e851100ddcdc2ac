"""Making `experts_implementation="labkit"` known to transformers. It imports neither that nor torch."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .extra import import_transformers

NAME = "labkit"

# Quantized experts have a registry of their own. We are in it so that they are refused with a reason.
_REGISTRIES = {
    "transformers.integrations.moe": "ExpertsInterface",
    "transformers.integrations.finegrained_fp8": "FP8ExpertsInterface",
}


def register_experts() -> None:
    """Make `experts_implementation="labkit"` known to transformers now.

    `import labkit` already arranges that, in either order. This call also fails if transformers is missing.
    """
    import_transformers(f'experts_implementation="{NAME}"')
    for name in _REGISTRIES:
        _register_in(import_module(name))


def register_on_import() -> None:
    """In the registries that are loaded, and in the others when they are."""
    for name in _REGISTRIES:
        if module := sys.modules.get(name):
            _register_in(module)
    sys.meta_path.insert(0, _Finder())


def _register_in(module: ModuleType) -> None:
    # Whoever has a transformers too old for this must still be able to import it.
    if registry := getattr(module, _REGISTRIES[module.__name__], None):
        registry.register(NAME, _forward)


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    from .experts import forward

    return forward(module, *arguments, **keywords)


class _Finder:
    """Finds a registry's module where Python would, and registers once it has run. It leaves all others alone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _REGISTRIES else None
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _then_register(spec.loader.exec_module)  # type: ignore[method-assign, assignment]
        return spec


def _then_register(execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    def execute_and_register(module: ModuleType) -> None:
        execute(module)
        if module.__name__ in _REGISTRIES:  # a zip file's loader serves all of its modules
            _register_in(module)

    return execute_and_register
