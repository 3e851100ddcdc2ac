"""A whole model in a notebook."""

from ..runs.metrics import skip
from ..studies.lab import pick_device
from ..studies.reading import Reading
from ..studies.whole_models import NoOriginal, start_reading


def read_with_model(model: str, device: str, inputs: str, text: str, *, most_tokens: int = 512) -> Reading | None:
    """Load the whole model and have it read the text file `inputs`, or `text` if that is empty.

    A sample or a quantized checkpoint has no original to compare with, which is noted as a skip.
    """
    try:
        return start_reading(model, pick_device(device), str(inputs or ""), text, most_tokens)
    except NoOriginal as reason:
        skip(str(reason))
        return None
