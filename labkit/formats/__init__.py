"""Number formats, one to a file: codes, scales, quantize, dequantize, and the kernels' packed order."""

from .tensor import FORMATS, QuantizedTensor, quantize

__all__ = ["FORMATS", "QuantizedTensor", "quantize"]
