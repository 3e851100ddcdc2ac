"""Is this quantized Mixture-of-Experts layer right, and how fast is it?

The names in `__all__` are the public interface. So are the submodules `reference`, `notebook` and `views`;
all others are private.

Shapes use one legend: T tokens, E experts, H hidden, I intermediate, k experts per token.
A matrix is [N, K] = [out, in].
"""

import sys
from importlib import import_module
from typing import Any

from .integrations.registration import register_on_import as _register_on_import

# Names resolve on first use, so that `import labkit` loads neither torch nor Jupyter.
_HOMES = {
    "LabkitError": "errors",
    "QuantizedTensor": "formats",
    "quantize": "formats",
    "route": "ops",
    "fused_moe": "ops",
    "fused_experts": "ops",
    "routed_matmul": "ops",
    "quantize_activations": "ops",
    "matmul": "ops",
    "MoESpec": "spec",
    "MoEConfig": "kernels.config",
    "MoELayer": "layer",
    "load_moe": "checkpoints",
    "random_layer": "checkpoints",
    "save_moe": "checkpoints",
    "capture": "integrations.capture",
    "dump": "diagnosis.dumps",
    "register_experts": "integrations.registration",
    "quantize_experts": "integrations.experts",
    "load_expert_parallel": "integrations.distributed",
    "compare": "analysis",
    "time": "bench.timing",
    "checkup": "diagnosis.checkup",
    "compare_releases": "releases",
    "plan_formats": "planning",
    "diagnose": "diagnosis.diagnose",
    "check_kernel": "diagnosis.check_kernel",
    "interpret": "diagnosis.interpreter",
    "record": "runs.metrics",
    "skip": "runs.metrics",
    "summarize": "runs.metrics",
    "finish": "runs.metrics",
}

__all__ = [*_HOMES, "reference"]

_register_on_import()

if "ipykernel" in sys.modules:  # `finish()` must know of a cell that failed before the first `record`
    from .runs.metrics import session as _session

    _session.watch()


def __getattr__(name: str) -> Any:
    if name in ("reference", "notebook", "views"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
