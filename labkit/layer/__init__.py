"""MoELayer, with its argument checks, its forward pass and its calibration each in a file beside it."""

from ..specs.routing import Routing
from .moe import MoELayer

__all__ = ["MoELayer", "Routing"]
