"""The fast paths: Triton kernels, and a short PyTorch back end for every other device."""

from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

import torch
from torch import Tensor

from ..arguments import Experts, Logits, Projection, Routing
from ..errors import LabkitError
from ..formats.act_quant import ActQuant
from ..formats.checks import choose
from ..formats.encoding import Encoding

_OLDEST_CAPABILITY = (8, 0)  # the first with BF16 tensor cores
FIRST_WITH_FP8 = 89  # compute capability 8.9


class Backend(Protocol):
    """What `triton_backend` and `torch_backend` offer. Arguments are already checked, and tokens are [T, K]."""

    def router_logits(self, x: Tensor, router: Tensor) -> Tensor: ...
    def route(self, logits: Logits) -> Routing: ...
    def run_experts(
        self,
        x: Tensor,
        experts: Experts,
        routing: Logits | Routing,
        places: Tensor | None = None,  # of a shard, as `held_ids` takes them
        addend: Tensor | None = None,  # float32 [T, H], added before the result is rounded
        dtype: torch.dtype | None = None,  # of the result, if it is not x's
    ) -> Tensor: ...
    def routed_product(self, x: Tensor, projection: Projection, ids: Tensor) -> Tensor: ...
    def dense_product(self, x: Tensor | Encoding, projection: Projection, dtype: torch.dtype) -> Tensor: ...
    def encode_tokens(self, x: Tensor, act_quant: ActQuant) -> Encoding: ...


def why_not_triton(device: torch.device) -> str:
    """Empty if the kernels can run for tensors on this device, natively or in the interpreter."""
    if find_spec("triton") is None:
        return "Triton is not installed (it exists for Linux only)"
    if device.type == "cpu":
        return ""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the kernels are written for NVIDIA GPUs, and {device} is not one"
    if torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    return ""


def has_fp8_tensor_cores(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return torch.cuda.get_device_capability(device) >= divmod(FIRST_WITH_FP8, 10)


def backend_name(backend: str, device: torch.device) -> str:
    """Which back end serves a call: "triton" or "torch"."""
    backend = choose("backend", backend, ("auto", "triton", "torch"))
    if backend == "auto":
        return "triton" if device.type == "cuda" and not why_not_triton(device) else "torch"
    if backend == "triton" and (obstacle := why_not_triton(device)):
        raise LabkitError(f'backend="triton" cannot run here: {obstacle}')
    return backend


def pick_backend(backend: str, device: torch.device) -> Backend:
    return cast(Backend, import_module(f".{backend_name(backend, device)}_backend", __name__))


def should_check_ids(backend: str, device: torch.device, asked: bool) -> bool:
    """Looking at the ids waits for the device. Only the kernels on a GPU have something to lose by that."""
    return asked or device.type == "cpu" or backend_name(backend, device) == "torch"
