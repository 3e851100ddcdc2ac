"""The optional dependency on transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import LabkitError


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise LabkitError(f"{purpose} needs transformers: pip install 'labkit[transformers]' ({error})") from error
    return transformers


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Without progress bars, and without the report on the weights that were left out on purpose."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
