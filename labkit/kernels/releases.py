"""The Triton releases on which labkit may use what Triton does not promise to keep: its launcher, and Gluon."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

_TRIED_ON_A_GPU = ("3.6.",)


@cache
def triton_was_tried() -> bool:
    try:
        return version("triton").startswith(_TRIED_ON_A_GPU)
    except PackageNotFoundError:
        return False
