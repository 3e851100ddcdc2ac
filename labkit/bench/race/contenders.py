"""Who can race, in which formats, and what each needs installed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from . import humming_layers, vllm_layers
from .course import FORMATS
from .layers import Run, Weights, ours, transformers_experts
from .results import OURS

_DISTRIBUTIONS = {"transformers": "transformers", "vllm": "vllm", "humming": "humming-kernels"}  # by module
PACKAGES = tuple(_DISTRIBUTIONS.values())


class Contender(NamedTuple):
    build: Callable[[Weights, str], Run]
    formats: tuple[str, ...]
    modules: tuple[str, ...] = ()

    def missing(self) -> list[str]:
        """As pip names them."""
        return [_DISTRIBUTIONS[module] for module in self.modules if find_spec(module) is None]


CONTENDERS = {
    OURS: Contender(ours, tuple(FORMATS)),
    "hf-eager": Contender(partial(transformers_experts, "eager"), ("bf16",), ("transformers",)),
    "hf-grouped": Contender(partial(transformers_experts, "grouped_mm"), ("bf16",), ("transformers",)),
    "vllm-triton": Contender(vllm_layers.triton, ("bf16", "fp8-block"), ("vllm",)),
    "openai-triton": Contender(vllm_layers.openai_triton, ("bf16",), ("vllm",)),
    "deepgemm": Contender(vllm_layers.deepgemm, ("fp8-block",), ("vllm",)),
    "marlin": Contender(vllm_layers.marlin, ("int4", "nvfp4"), ("vllm",)),
    "humming": Contender(humming_layers.indexed, ("fp8-block", "int4", "nvfp4"), ("vllm", "humming")),
    "humming-grouped": Contender(humming_layers.grouped, ("fp8-block", "int4", "nvfp4"), ("vllm", "humming")),
}
