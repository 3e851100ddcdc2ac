"""Refusing a model that was asked to run on labkit's experts, and would run some or all of its MoE layers without.

transformers accepts any registered `experts_implementation` for any model, and only the modules in its experts
interface ever read it.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from torch.nn import Module

from ..errors import LabkitError
from .experts import QuantizedExperts, current_layout, is_experts, matrices_of

# Outside the interface nothing marks routed experts but their names.
_CLASS_OF_EXPERTS = re.compile(r"(experts|moe|moeblock|moelayer)$", re.IGNORECASE)
_SHARED = re.compile(r"shared?_?expert", re.IGNORECASE)


def require_coverage(model: Module, asked: Collection[Module], implementation: str) -> None:
    """`asked` are the model, or those of its sub-models, for which `implementation` was named."""
    refusal = f'{type(model).__name__} cannot run with experts_implementation="{implementation}"'
    found = dict(pair for name, part in model.named_modules() if part in asked for pair in _routed_experts(name, part))
    if not found:
        raise LabkitError(f"{refusal}: it has no MoE layer in transformers' experts interface, so labkit would not run")
    causes = {name: cause for name, module in found.items() if (cause := _why_not_ours(module, implementation))}
    if causes:
        name, cause = next(iter(causes.items()))
        raise LabkitError(
            f"{refusal}: labkit would not run {len(causes)} of its {len(found)} experts modules. "
            f"{name} is a {type(found[name]).__name__}, {cause}"
        )
    for module in found.values():
        _prepare(module)


def _prepare(module: Any) -> None:
    """What a first call would do, since torch.compile cannot trace it. If it is refused, that call says why."""
    if is_experts(module):
        with suppress(LabkitError):
            current_layout(module)
            if not module.gate_up_proj.is_meta:
                matrices_of(module)


def _routed_experts(name: str, module: Module) -> Iterator[tuple[str, Module]]:
    """The innermost modules that hold routed experts, by their names in the model."""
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


def _why_not_ours(module: Any, implementation: str) -> str:
    if isinstance(module, QuantizedExperts):
        return ""
    if not is_experts(module):
        return "which is outside transformers' experts interface and always runs its own code"
    actual = module.config._experts_implementation
    advice = "Name the implementation when you load the model"
    return "" if actual == implementation else f"whose config transformers left at {actual!r}. {advice}"
