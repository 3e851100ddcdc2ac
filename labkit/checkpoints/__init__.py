"""From a folder, the hub or a sample to an MoELayer, and back.

Bytes:    sources, hub and samples offer files; headers and checkpoint turn them into named tensors.
          The hub asks through remote, and keeps what came in ranges.
Meaning:  families says how a model routes; blocks and matrices which tensors make up a layer;
          quantization and schemes what format each matrix is in.
Layers:   loading reads one, through stacks and input_scales; saving writes one, through writers.
"""

from .loading import describe_layer, load_moe
from .saving import save_moe

__all__ = ["describe_layer", "load_moe", "save_moe"]
