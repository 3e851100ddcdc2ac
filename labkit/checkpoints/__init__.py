"""From a folder, the hub or a sample to an MoELayer, and back.

Bytes:    sources, hub and samples offer files; checkpoint turns them into named tensors.
Meaning:  config reads JSON; families, with family_options, says what a model computes; blocks which tensors make up
          a layer; quantization, schemes and act_quant what format each matrix and its input are in; declarations
          whether the config and the tensors agree on that.
Layers:   loading reads one, and is the place to start; saving writes one, through export; synthetic draws one from a
          config alone.
"""

from .loading import describe_layer, load_moe
from .saving import save_moe
from .synthetic import random_layer

__all__ = ["describe_layer", "load_moe", "random_layer", "save_moe"]
