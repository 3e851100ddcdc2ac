"""The definition of every operation, in plain float32 PyTorch. It shares no arithmetic with the kernels.

Each function takes the arguments of its namesake in `labkit`, so one can stand in for the other, and returns float32.
`backend` and `check_ids` therefore change nothing here. The two MoE functions add `intermediate`: a dtype to which
gate, up, SiLU and their product are each rounded, as kernels that do not fuse the activation round them.
"""

from ._operations import fused_experts, fused_moe, matmul, quantize_activations, route, routed_matmul

__all__ = ["fused_experts", "fused_moe", "matmul", "quantize_activations", "route", "routed_matmul"]
