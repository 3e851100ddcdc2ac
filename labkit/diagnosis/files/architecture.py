"""Checks of the model that the config describes against the one in the files. Engines build it before they load."""

import math
import re
from collections.abc import Iterable, Mapping

from ...checkpoints.blocks import Block
from ...checkpoints.config import Config
from ...checkpoints.schemes import Detected
from .findings import Findings, codes_of
from .inventory import Slot

_DENSE_FIRST = ("deepseek_v3", "glm4_moe")
_DENSE_BY_LIST = ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe")
_DENSE_MLP = re.compile(r"(?:model\.|language_model\.)*layers\.([0-9]{1,6})\.mlp\.down_proj\.q?weight(?:_packed)?")


def check_block(block: Block, matrices: Mapping[Slot, Detected], findings: Findings) -> None:
    if reason := _why_dense(block.checkpoint.config, block.layer):
        message = f"Layer {block.layer} has experts, but the config makes it dense: it has {reason}."
        findings.add("config-mismatch", block.keys[0], message)
    if gate := matrices.get(Slot("shared expert", None, "gate")):
        _check_shared_width(block, gate, findings)


def check_dense_layers(config: Config, keys: Iterable[str], findings: Findings) -> None:
    """`keys` are those outside the MoE blocks."""
    if _family(config) in _DENSE_FIRST and not config.has("first_k_dense_replace"):
        return  # the engine's default decides
    for match in filter(None, map(_DENSE_MLP.fullmatch, keys)):
        findings.layer = layer = int(match[1])
        if layer < config.integer("num_hidden_layers", layer + 1, least=0) and not _why_dense(config, layer):
            findings.add("config-mismatch", match[0], f"Layer {layer} is dense, but the config gives it experts.")


def _family(config: Config) -> str:
    return config.word("model_type").removesuffix("_text")


def _why_dense(config: Config, layer: int) -> str | None:
    if _family(config) in _DENSE_FIRST:
        first = config.integer("first_k_dense_replace", 0, least=0)
        return f"first_k_dense_replace {first}" if layer < first else None
    if _family(config) not in _DENSE_BY_LIST:
        return None
    if layer in config.integers("mlp_only_layers", ()):
        return f"{layer} in mlp_only_layers"
    step = config.integer("decoder_sparse_step", 1)
    return f"decoder_sparse_step {step}" if (layer + 1) % step else None


def _check_shared_width(block: Block, gate: Detected, findings: Findings) -> None:
    """The loader takes this width from the tensors, so it never meets the contradiction."""
    config, field = block.checkpoint.config, block.family.shared_field
    if not field or not config.has(field):
        return
    stated = config.integer(field, least=0)
    unit = 1 if block.family.gated_shared_expert else block.width  # DeepSeek counts it in routed experts
    rows = gate.matrix.rows
    # save_moe rounds up a width that the family's field cannot express.
    held = math.ceil(rows / unit) * unit if block.checkpoint.additions.values else rows
    if held != stated * unit:
        message = f"The shared expert is {rows:,} wide, but the config has {field} {stated}"
        message += "." if unit == 1 else f", which makes it {stated * unit:,}."
        findings.about(gate.matrix, codes_of(gate.matrix), "config-mismatch", message)
