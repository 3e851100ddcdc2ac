"""What is raced: the layers' sizes and the formats."""

from typing import NamedTuple


class Model(NamedTuple):
    title: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    tokens: tuple[int, ...]


class Format(NamedTuple):
    bits: float  # for each weight, scales included
    worst_error: float  # relative L2 against the unquantized weights: it catches gross faults, not a kernel's rounding
    fp8_arithmetic: bool = False


MODELS = {
    "qwen3-30b": Model("Qwen3-30B-A3B", 128, 8, 2048, 768, (1, 16, 128, 704, 8192)),
    "mixtral": Model("Mixtral-8x7B", 8, 2, 4096, 14336, (1, 64, 512, 4096)),
    "dsv4-48": Model("DeepSeek-V4, 48 experts", 48, 6, 7168, 3072, (5, 128, 1024, 8192)),
}

FORMATS = {
    "bf16": Format(16, 0.01),
    "fp8-block": Format(8, 0.08, fp8_arithmetic=True),
    "int4": Format(4.125, 0.25),
    "nvfp4": Format(4.5, 0.2),
}


def title_of(model: str) -> str:
    """A file may name a model that this release does not race."""
    return MODELS[model].title if model in MODELS else model
