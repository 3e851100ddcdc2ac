"""From a folder, the hub or a sample to an MoELayer, and back.

Bytes:    checkpoint turns a source's files into named tensors. hub and samples are the sources beside a folder.
Meaning:  config reads JSON; families, with family_options, says what a model computes; blocks which tensors make up
          a layer; quantization and schemes what format each matrix is in; declarations whether the config and the
          tensors agree on that.
Layers:   loading reads one, and is the place to start; saving writes one; synthetic draws one from a config alone.
"""

from .loading import describe_layer, load_moe
from .saving import save_moe
from .synthetic import random_layer

__all__ = ["describe_layer", "load_moe", "random_layer", "save_moe"]
