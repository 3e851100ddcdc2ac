"""The fast paths: Triton kernels, and a short PyTorch fallback for every other device."""

from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

import torch
from torch import Tensor

from ..arguments import Experts, Logits, Projection, Routing
from ..errors import LabkitError
from ..formats.act_quant import ActQuant
from ..formats.checks import FLOATS, as_python, choose, is_integer
from ..formats.encoding import Encoding
from .config import FIRST_WITH_FP8, GEMMS, Configuring, MoEConfig

_BACKENDS = ("auto", "triton", "torch")
_OLDEST_CAPABILITY = (8, 0)  # the first with BF16 tensor cores


class Backend(Protocol):
    """What `fused_moe` and `torch_fallback` offer. Arguments are already checked, and tokens are [T, K]."""

    def router_logits(self, x: Tensor, router: Tensor, config: Configuring = None) -> Tensor: ...
    def route(self, logits: Logits) -> Routing: ...
    def run_experts(
        self,
        x: Tensor,
        experts: Experts,
        routing: Logits | Routing,
        places: Tensor | None = None,  # of a shard, as `held_ids` takes them
        addend: Tensor | None = None,  # float32 [T, H], added before the result is rounded
        dtype: torch.dtype | None = None,  # of the result, if it is not x's
        config: Configuring = None,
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


def emulates_nvfp4(device: torch.device) -> bool:
    """Whether W4A4 runs on 16-bit arithmetic there."""
    if backend_name("auto", device) != "triton":
        return True
    from .native_fp4 import has_trusted_cores  # which needs Triton

    return not has_trusted_cores(device)


def backend_name(backend: str, device: torch.device) -> str:
    """Which back end serves a call: "triton" or "torch"."""
    backend = choose("backend", backend, _BACKENDS)
    if backend == "auto":
        return "triton" if device.type == "cuda" and not why_not_triton(device) else "torch"
    if backend == "triton" and (obstacle := why_not_triton(device)):
        raise LabkitError(f'backend="triton" cannot run here: {obstacle}')
    return backend


def backend_for(config: Configuring, backend: str) -> str:
    """A config says which back end it is for."""
    if config is None or (isinstance(config, str) and choose("config", config, ("batch-invariant",))):
        return backend
    if not isinstance(config, MoEConfig):
        raise LabkitError(f"config is {config!r}: expected what layer.config(tokens) gives")
    own = "torch" if config.gemm == "torch" else "triton"
    if choose("backend", backend, _BACKENDS) not in ("auto", own):
        raise LabkitError(f'config is for backend="{own}", and backend is {backend!r}')
    return own


def pick_backend(backend: str, device: torch.device) -> Backend:
    module = ".fused_moe" if backend_name(backend, device) == "triton" else ".torch_fallback"
    return cast(Backend, import_module(module, __name__))


def config_for(
    tokens: int,
    dtype: torch.dtype,
    experts: Experts,
    logits: Logits,
    places: Tensor | None,
    shared: Experts | None,
    backend: str,
    gemm: str | None,
) -> MoEConfig:
    """What a call with these experts and this router would select."""
    if not is_integer(count := as_python(tokens)) or count < 1:
        raise LabkitError(f"tokens is {tokens!r}: expected their number, a positive integer")
    if dtype not in FLOATS:
        raise LabkitError(f"dtype is {dtype!r}: expected torch.bfloat16, torch.float16 or torch.float32")
    device = experts.down.stack.device
    if gemm is not None:
        gemm = choose("gemm", gemm, GEMMS)
        backend = backend_for(MoEConfig(gemm), backend)
    if experts.down.experts == 0:
        return MoEConfig("torch", reason="the layer holds no routed expert")
    if backend_name(backend, device) == "torch":
        on_cpu = "the layer is on the CPU" if device.type == "cpu" else why_not_triton(device)
        return MoEConfig("torch", reason=on_cpu if backend == "auto" else "it was asked for")
    from . import fused_moe  # which needs Triton

    return fused_moe.config_for(count, dtype, experts, logits, places, shared, gemm)


def should_check_ids(backend: str, device: torch.device, asked: bool) -> bool:
    """Looking at the ids waits for the device. Only the kernels on a GPU have something to lose by that."""
    return asked or device.type == "cpu" or backend_name(backend, device) == "torch"
