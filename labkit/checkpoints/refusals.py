"""Refusals that a caller tells apart, and how a checkpoint's own strings appear in any of them."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import LabkitError, printable


class TensorError(LabkitError):
    """Knows which tensor it is about, so that the check-up can list it and go on. `kind` is a finding's."""

    def __init__(self, message: str, key: str = "", kind: str = "") -> None:
        super().__init__(message)
        self.key = key
        self.kind = kind


class UnknownFormat(TensorError):
    """A family, a quantizer or a layout that labkit does not read. The checkpoint may be healthy."""


class UnusableRounding(LabkitError):
    """The weights can be read, but the activations cannot be rounded as the checkpoint asks."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem  # without the checkpoint's path or the way out


@contextmanager
def printable_errors() -> Iterator[None]:
    """For each way into a checkpoint. A traceback also prints an error's causes, so those are escaped too."""
    try:
        yield
    except LabkitError as error:
        link: BaseException | None = error
        while link is not None:
            link.args = tuple(printable(each) if isinstance(each, str) else each for each in link.args)
            link = link.__cause__ or link.__context__
        raise
