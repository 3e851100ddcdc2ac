"""Checks of the model that the config describes against the one in the files. Engines build it before they load."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...checkpoints.blocks import Block
from ...checkpoints.config import CONFIG, Config
from ...checkpoints.families import find_family
from ...checkpoints.schemes import Detected
from .findings import Findings, codes_of
from .inventory import Slot

_DENSE_MLP = re.compile(r"(?:model\.|language_model\.)*layers\.([0-9]{1,6})\.mlp\.down_proj\.q?weight(?:_packed)?")


def check_block(block: Block, matrices: Mapping[Slot, Detected], findings: Findings) -> None:
    with findings.catching("config-mismatch", "", shard=CONFIG):
        block.require_declared()
    with findings.catching("config-mismatch", "", shard=CONFIG):
        block.require_biases_declared(each.matrix for slot, each in matrices.items() if slot.role)
    checkpoint, first = block.checkpoint, block.family.first_dense
    if (
        block.layer < first
        and "first_k_dense_replace" not in checkpoint.config.values
        and not checkpoint.additions.values
    ):
        cause = f"first_k_dense_replace is {first} where the config leaves it out"
        findings.add(
            "config-mismatch", block.keys[0], f"Layer {block.layer} has experts, but engines make it dense: {cause}."
        )
    if gate := matrices.get(Slot("shared expert", None, "gate")):
        _check_shared_width(block, gate, findings)


def check_dense_layers(config: Config, keys: Iterable[str], findings: Findings) -> None:
    """`keys` are those outside the MoE blocks."""
    family = find_family(config)
    config = replace(config, values={"first_k_dense_replace": family.first_dense, **config.values})
    for match in filter(None, map(_DENSE_MLP.fullmatch, keys)):
        findings.layer = layer = int(match[1])
        if layer < config.integer("num_hidden_layers", layer + 1, least=0) and not family.why_dense(config, layer):
            findings.add("config-mismatch", match[0], f"Layer {layer} is dense, but the config gives it experts.")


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
