"""Making `experts_implementation="labkit"` known to transformers, and refusing a model that would run without it.

transformers accepts any registered name for any model, and only the modules in its experts interface ever read it.
`import labkit` runs this file, so it imports neither transformers nor torch until a model asks.
"""

import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ..errors import LabkitError

_NAME = "labkit"

# Quantized experts have a registry of their own. We are in it so that they are refused with a reason.
_REGISTRIES = {
    "transformers.integrations.moe": "ExpertsInterface",
    "transformers.integrations.finegrained_fp8": "FP8ExpertsInterface",
}
_MODELS = "transformers.modeling_utils"
_EXTENDED = (*_REGISTRIES, _MODELS)

# Outside the interface nothing marks routed experts but their names.
_CLASS_OF_EXPERTS = re.compile(r"(experts|moe|moeblock|moelayer)$", re.IGNORECASE)
_SHARED = re.compile(r"shared?_?expert", re.IGNORECASE)


def register_experts() -> None:
    """Make `experts_implementation="labkit"` known to transformers now.

    `import labkit` already arranges that, in either order. This call also fails if transformers is missing.
    """
    from .pretrained import import_transformers

    import_transformers(f'experts_implementation="{_NAME}"')
    for name in _EXTENDED:
        _register_in(import_module(name))


def register_on_import() -> None:
    """In the modules that are loaded, and in the others when they are."""
    for name in _EXTENDED:
        if module := sys.modules.get(name):
            _register_in(module)
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Finds a module that we extend where Python would, and registers once it has run. It leaves all others alone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _EXTENDED else None
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _then_register(spec.loader.exec_module)  # type: ignore[method-assign, assignment]
        return spec


def _then_register(execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    def execute_and_register(module: ModuleType) -> None:
        execute(module)
        if module.__name__ in _EXTENDED:  # a zip file's loader serves all of its modules
            _register_in(module)

    return execute_and_register


def _register_in(module: ModuleType) -> None:
    # Whoever has a transformers too old for this must still be able to import it.
    if module.__name__ == _MODELS:
        if hasattr(base := getattr(module, "PreTrainedModel", None), "set_experts_implementation"):
            _check_each_request(base)
    elif registry := getattr(module, _REGISTRIES[module.__name__], None):
        registry.register(_NAME, _forward)


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    from .experts import forward

    return forward(module, *arguments, **keywords)


@cache
def _check_each_request(base: Any) -> None:
    """The interface has no hook for an implementation to turn a model down, so each way of asking is wrapped."""
    post_init, load, switch = base.post_init, base.from_pretrained.__func__, base.set_experts_implementation

    def check(model: Any) -> None:
        asked = [part for part in model.modules() if isinstance(part, base) and _names_us(part.config)]
        if asked and not _is_under_construction_in_another(model, base):
            _require_coverage(model, asked)

    @wraps(post_init)
    def checked_post_init(self: Any) -> None:
        post_init(self)
        check(self)

    @wraps(load)
    def checked_load(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        loaded = load(cls, *arguments, **keywords)
        # Once more, because a quantizer replaces experts after the model is built.
        check(loaded[0] if isinstance(loaded, tuple) else loaded)  # a tuple with output_loading_info
        return loaded

    @wraps(switch)
    def checked_switch(self: Any, experts_implementation: str | dict[str, str]) -> None:
        parts = [part for part in self.modules() if isinstance(part, base)]
        before = [part.config._experts_implementation for part in parts]
        switch(self, experts_implementation)
        # The request is read, not the configs: transformers drops it in silence for a model outside the interface.
        request = experts_implementation if isinstance(experts_implementation, dict) else {"": experts_implementation}
        named = [getattr(self.config, key, None) if key else self.config for key in request if request[key] == _NAME]
        try:
            if named:
                _require_coverage(self, [part for part in parts if any(part.config is each for each in named)])
        except LabkitError:
            for part, implementation in zip(parts, before, strict=True):
                part.config._experts_implementation_internal = implementation
            raise

    base.post_init = checked_post_init
    base.from_pretrained = classmethod(checked_load)
    base.set_experts_implementation = checked_switch


def _names_us(config: Any) -> bool:
    return getattr(config, "_experts_implementation", None) == _NAME


def _is_under_construction_in_another(model: Any, base: type) -> bool:
    """A vision tower is handed the request too, and has no experts. Only the whole model can be judged."""
    constructors = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    builders = (frame.f_locals.get("self") for frame in constructors)
    return any(isinstance(builder, base) and builder is not model for builder in builders)


def _require_coverage(model: Any, asked: Collection[Any]) -> None:
    """`asked` are the model, or those of its sub-models, for which labkit was named."""
    from .experts import is_experts, prepare

    refusal = f'{type(model).__name__} cannot run with experts_implementation="{_NAME}"'
    found = dict(pair for name, part in model.named_modules() if part in asked for pair in _routed_experts(name, part))
    if not found:
        raise LabkitError(f"{refusal}: it has no MoE layer in transformers' experts interface, so labkit would not run")
    causes = {name: cause for name, module in found.items() if (cause := _why_not_ours(module))}
    if causes:
        name, cause = next(iter(causes.items()))
        raise LabkitError(
            f"{refusal}: labkit would not run {len(causes)} of its {len(found)} experts modules. "
            f"{name} is a {type(found[name]).__name__}, {cause}"
        )
    for module in filter(is_experts, found.values()):
        prepare(module)


def _routed_experts(name: str, module: Any) -> Iterator[tuple[str, Any]]:
    """The innermost modules that hold routed experts, by their names in the model."""
    from .experts import QuantizedExperts, is_experts

    if is_experts(module) or isinstance(module, QuantizedExperts):
        yield name, module
        return
    field, kind = name.rpartition(".")[2], type(module).__name__
    if _SHARED.search(f"{field} {kind}"):
        return
    children = ((f"{name}.{key}".lstrip("."), child) for key, child in module.named_children())
    if inner := [pair for child in children for pair in _routed_experts(*child)]:
        yield from inner
    elif field == "experts" or _CLASS_OF_EXPERTS.search(kind):
        yield name, module


def _why_not_ours(module: Any) -> str:
    from .experts import QuantizedExperts, is_experts

    if isinstance(module, QuantizedExperts):
        return ""
    if not is_experts(module):
        return "which is outside transformers' experts interface and always runs its own code"
    actual = module.config._experts_implementation
    advice = "Name the implementation when you load the model"
    return "" if actual == _NAME else f"whose config transformers left at {actual!r}. {advice}"
