"""Checks of the model that the config describes against the one in the files. Engines build it before they load."""

import re
from collections.abc import Iterable, Mapping

from ...checkpoints.blocks import Block
from ...checkpoints.config import CONFIG, Config
from ...checkpoints.families import find_family
from ...checkpoints.schemes import Detected
from ...errors import LabkitError
from .findings import Findings
from .inventory import Slot

_DENSE_MLP = re.compile(r"(?:model\.|language_model\.)*layers\.([0-9]{1,6})\.mlp\.down_proj\.q?weight(?:_packed)?")


def check_block(block: Block, matrices: Mapping[Slot, Detected], findings: Findings) -> None:
    with findings.catching("config-mismatch", "", shard=CONFIG):
        block.require_declared()
    with findings.catching("config-mismatch", "", shard=CONFIG):
        block.require_biases_declared(each.matrix for slot, each in matrices.items() if slot.role)
    with findings.catching("config-mismatch", "", shard=CONFIG):
        if Slot("shared expert", None, "gate") in matrices:
            block.require_shared_width_declared()
    try:
        block.require_built()
    except LabkitError as error:  # the rest of the model runs without it
        findings.add("config-mismatch", block.keys[0], f"{error}.", "warning")


def check_dense_layers(config: Config, keys: Iterable[str], findings: Findings) -> None:
    """`keys` are those outside the MoE blocks."""
    family = find_family(config)
    for match in filter(None, map(_DENSE_MLP.fullmatch, keys)):
        findings.layer = layer = int(match[1])
        if layer < config.integer("num_hidden_layers", layer + 1, least=0) and not family.why_dense(config, layer):
            findings.add("config-mismatch", match[0], f"Layer {layer} is dense, but the config gives it experts.")
