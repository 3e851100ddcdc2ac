"""A checkpoint in a notebook: one layer of it, or the whole model."""

from collections.abc import Iterable

from ..checkpoints import load_moe
from ..checkpoints.loading import Device
from ..checkpoints.refusals import UnusableRounding
from ..layer import MoELayer
from ..runs.metrics import skip
from ..studies.lab import pick_device
from ..studies.reading import Reading
from ..studies.whole_models import NoOriginal, start_reading


def load_layer(
    model: str,
    layer: int | None = None,
    *,
    experts: Iterable[int] | None = None,
    device: Device = None,
    activations: str = "",
) -> MoELayer:
    """As `load_moe`. Where the file's own rounding of activations cannot be used, weight-only and noted as a skip."""
    held = None if experts is None else list(experts)
    named = str(activations or "").strip() or None
    try:
        return load_moe(model, layer, experts=held, device=device, activations=named)
    except UnusableRounding as reason:
        if named:
            raise
        skip(f"The layer runs weight-only, which is not what its checkpoint asks for: {reason.problem}.")
        return load_moe(model, layer, experts=held, device=device, activations="none")


def read_with_model(model: str, device: str, inputs: str, text: str, *, most_tokens: int = 512) -> Reading | None:
    """Load the whole model and have it read the text file `inputs`, or `text` if that is empty.

    A sample or a quantized checkpoint has no original to compare with, which is noted as a skip.
    """
    try:
        return start_reading(model, pick_device(device), str(inputs or ""), text, most_tokens)
    except NoOriginal as reason:
        skip(str(reason))
        return None
