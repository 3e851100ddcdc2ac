"""Looking at a layer's weights, and regrouping them."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from ..checkpoints import describe_layer
from ..errors import printable
from ..formats.tensor import as_quantized, quantize
from ..layer import MoELayer
from ..specs.experts import Weight


def describe_files(
    model: str, layer: int | None = None, *, device: torch.device | None = None
) -> list[dict[str, object]]:
    """Table rows for a layer's tensors, from the files' headers. The experts' tensors of one kind share a row."""
    kinds = defaultdict(list)
    for tensor in describe_layer(model, layer, device=device).tensors:
        kinds[re.sub(r"(?<=experts\.)\d+", "*", tensor.key), tensor.dtype, tensor.shape].append(tensor)
    return [
        {
            "tensor": printable(key),
            "count": len(tensors),
            "dtype": printable(dtype),
            "shape": list(shape),
            "bytes in all": sum(tensor.nbytes for tensor in tensors),
            "file": printable(", ".join(dict.fromkeys(tensor.shard for tensor in tensors))),
        }
        for (key, dtype, shape), tensors in kinds.items()
    ]


def values(weight: Weight) -> Tensor:
    """A plain or quantized weight as float32. Index a large stack first: `values(layer.gate[0])`."""
    return as_quantized("the weight", weight).dequantize()


def with_act_order(layer: MoELayer, format: str, *, group_size: int) -> MoELayer:
    """The layer as integers, with each matrix's columns grouped by their size and not by their place."""

    def regrouped(stack: Weight) -> Weight:
        sizes = torch.stack([values(stack[expert]).norm(dim=0) for expert in range(len(stack))])
        ranks = sizes.argsort(descending=True, stable=True).argsort()
        return quantize(stack, format, group_size=group_size, g_idx=ranks // group_size)

    shared = layer.shared_expert and with_act_order(layer.shared_expert, format, group_size=group_size)
    matrices = {role: regrouped(getattr(layer, role)) for role in ("gate", "up", "down")}
    return layer.replace(**matrices, shared_expert=shared)
