"""quantize_experts: a loaded transformers model with its routed experts in one of our formats."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor

from ..checkpoints.blocks import spans
from ..errors import LabkitError
from ..formats import quantize
from ..formats.checks import as_python, is_integer
from .experts import describe, run
from .layouts import biases_of, halves, is_experts, read_layout

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_experts(
    model: Model, format: str, *, layers: Iterable[int] | None = None, activations: str = "auto", **format_options: Any
) -> Model:
    """Round the routed experts of a transformers model to a format, in place, and return the model.

    They then run on labkit's kernels, whatever the model's `experts_implementation`. The originals are freed layer by
    layer. `layers` picks some by index; `activations` and the format's options are as for a layer.
    """
    names = _choose_layers(model, layers)
    for name in names:  # so that a refusal leaves the whole model as it was
        module = model.get_submodule(name)
        if isinstance(module, QuantizedExperts):
            raise LabkitError(f"{name} is {module.down.format} already, and its original is gone: load the model again")
        read_layout(module)
    for name in names:
        try:
            model.set_submodule(name, QuantizedExperts(model.get_submodule(name), format, activations, format_options))
        except LabkitError as error:
            state = "" if name == names[0] else ". The layers before it are quantized now"
            raise LabkitError(f"quantizing {name}: {error}{state}") from None
    return model


def find_experts(model: torch.nn.Module) -> dict[str, int]:
    """The name of each experts module, with its layer's index."""
    if not isinstance(model, torch.nn.Module):
        raise LabkitError(f"model is a {type(model).__name__}: expected a loaded transformers model")
    found = {
        name: int(match[1])
        for name, module in model.named_modules()
        if (is_experts(module) or isinstance(module, QuantizedExperts)) and (match := re.search(r"(\d+)\.", name))
    }
    if not found:
        raise LabkitError(f"{type(model).__name__} has no layers whose experts use transformers' experts interface")
    return found


def _choose_layers(model: torch.nn.Module, layers: Any) -> list[str]:
    found = find_experts(model)
    if layers is None:
        return list(found)
    if isinstance(layers, str) or not isinstance(layers, Iterable) or getattr(layers, "ndim", 1) == 0:
        raise LabkitError(f"layers is {layers!r}: expected layer numbers, such as range(4) or [5]")
    wanted = [as_python(layer) for layer in layers]
    for layer in wanted:
        if not is_integer(layer) or layer not in found.values():
            raise LabkitError(f"layers has {layer!r}: expected MoE layers, which are {spans(set(found.values()))}")
    return [name for name, layer in found.items() if layer in wanted]


class QuantizedExperts(torch.nn.Module):
    """Stands in for one of transformers' experts modules. Gate and up are rounded apart, as in `MoELayer.quantize`."""

    def __init__(self, module: Any, format: str, activations: str, format_options: dict[str, Any]) -> None:
        super().__init__()
        self.layout = read_layout(module)
        self.activations = activations
        gate_up, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
        if down.is_meta:
            raise LabkitError("its weights are offloaded or not loaded: expected them in memory")
        matrices = (*halves(gate_up, self.layout.interleaved), down)
        self.gate, self.up, self.down = (quantize(matrix, format, **format_options) for matrix in matrices)
        self.biases = tuple(bias.detach() for bias in biases_of(module))
        describe(*self._description())  # refuses now what the first call would
        self.register_state_dict_pre_hook(_refuse_saving)

    @property
    def nbytes(self) -> int:
        return self.gate.nbytes + self.up.nbytes + self.down.nbytes

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run(hidden_states, top_k_index, top_k_weights, *self._description())

    def extra_repr(self) -> str:
        experts, inner, hidden = self.gate.shape
        return f"{experts} experts, H {hidden}, I {inner}, {self.down.format}, {self.nbytes:,} bytes"

    def _description(self) -> tuple[Any, ...]:
        return (self.gate, self.up), self.down, self.biases, self.activations, *self.layout

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """How `model.to` reaches a module. The weights follow it to a device, and keep their format."""
        device = fn(torch.empty(0, device=self.down.device)).device
        self.gate, self.up, self.down = (matrix.to(device) for matrix in (self.gate, self.up, self.down))
        self.biases = tuple(map(fn, self.biases))
        return self


def _refuse_saving(*_: object) -> NoReturn:
    """Or `save_pretrained` would quietly write a model without experts."""
    raise LabkitError("a model with labkit's quantized experts has no state_dict: save the original, and quantize it")
