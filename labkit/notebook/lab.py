"""A notebook's setting: its device and tokens, and the words that say what a result rests on."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis import format_of
from ..checkpoints import load_moe, random_layer
from ..checkpoints.config import UnusableRounding, printable_errors
from ..checkpoints.loading import Device, read_hub_id
from ..display import listed
from ..errors import LabkitError, printable
from ..formats.checks import is_integer
from ..formats.plain import DTYPES
from ..integrations.capture import capture_first, read_captured
from ..integrations.pretrained import read_text
from ..kernels import backend_name, emulates_nvfp4, has_fp8_tensor_cores, why_not_triton
from ..layer import MoELayer, Routing, activation_format
from ..runs.metrics import skip, summarize

_RANDOM = "random:"

_TOKENS_ON_A_CPU = 256
_TOKENS_ELSEWHERE = 704  # a count that is also timed, so that its kernels are compiled once

# Trained models put a few huge values in their first token. These make it 8 times as long as the others.
_MASSIVE_CHANNELS = 4
_MASSIVE_LENGTH = 8


@dataclass(frozen=True, eq=False)
class Lab:
    x: Tensor  # [T, H], in 16 bits
    input_ids: Tensor | None
    routing: Routing  # the reference's, for x
    expert_x: Tensor  # what an expert's first GEMM takes: x, unless a norm or a latent projection comes before it
    expert_ids: Tensor  # the routing's ids as places in the layer's matrices, and -1 for an expert that is not there
    layer_index: int
    has_original: bool  # the checkpoint is not quantized
    weights: str  # in words, as is `inputs`
    inputs: str
    path: str  # a sentence on the kernels that the stored layer takes for x; empty without any

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def backend(self) -> str:
        """What `backend="auto"` means here: "triton" or "torch"."""
        return backend_name("auto", self.device)

    @property
    def kernels(self) -> str:
        """The back end for a check on a few tokens: "triton" wherever that runs, if only in the interpreter."""
        return "torch" if why_not_triton(self.device) else "triton"

    @property
    def execution(self) -> str:
        if self.backend != "triton":
            return f"PyTorch back end on {name_of_device(self.device)}"
        emulated = "" if has_fp8_tensor_cores(self.device) else ", where FP8 is emulated"
        return f"Triton {version('triton')} kernels on {name_of_device(self.device)}{emulated}"

    @property
    def w4a4(self) -> str:
        """How NVFP4 activations are multiplied here, as a sentence."""
        if emulates_nvfp4(self.device):
            return "NVFP4 activations are emulated."
        return "NVFP4 activations run on FP4 tensor cores with NVFP4 weights, and are emulated with others."

    @property
    def basis(self) -> str:
        """For a result of the layer itself."""
        return self.basis_with(self.path)

    def basis_with(self, path: str = "") -> str:
        """For a result of other layers or operations, which may take other kernels."""
        return f"Weights: {self.weights}. Inputs: {self.inputs}. Execution: {self.execution}. {path}".strip()

    @property
    def reference_basis(self) -> str:
        """For a result of the reference alone."""
        return f"Weights: {self.weights}. Inputs: {self.inputs}. Execution: float32 reference."

    @property
    def weights_basis(self) -> str:
        """For a result that involves no tokens."""
        return f"Weights: {self.weights}."

    def rows(self, tokens: int) -> Tensor:
        """That many places in x, going round if need be. The first token, which is often massive, comes last."""
        if not is_integer(tokens) or tokens < 1:
            raise LabkitError(f"a token count is {tokens!r}: expected a positive integer")
        return (torch.arange(tokens, device=self.device) + 1) % len(self.x)

    def batch(self, tokens: int) -> tuple[Tensor, Tensor | None]:
        """x and input_ids for a batch of any size."""
        rows = self.rows(tokens)
        return self.x[rows], None if self.input_ids is None else self.input_ids[rows]


def name_of_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "the CPU" if device.type == "cpu" else str(device)


def load_layer(
    model: str,
    layer: int | None = None,
    *,
    experts: Iterable[int] | None = None,
    device: Device = None,
    activations: str = "",
) -> MoELayer:
    """As `load_moe`, or for `random:MODEL` as `random_layer`.

    Where the file's own activation quantization cannot be used, the layer is weight-only, which is noted as a skip.
    """
    held = None if experts is None else list(experts)
    named = str(activations or "").strip() or None
    if (config := drawn_from(model)) is not None:
        drawn = random_layer(config, layer, experts=held, device=device)
        return drawn.with_activations(named) if named else drawn
    try:
        return load_moe(model, layer, experts=held, device=device, activations=named)
    except UnusableRounding as reason:
        if named:
            raise
        skip(f"The layer runs weight-only, which is not what its checkpoint asks for: {reason.problem}.")
        return load_moe(model, layer, experts=held, device=device, activations="none")


def drawn_from(model: str) -> str | None:
    """The MODEL of `random:MODEL`."""
    name = str(model).strip()
    return name[len(_RANDOM) :].strip() if name.lower().startswith(_RANDOM) else None


def setup(model: str, layer: MoELayer, inputs: str = "", *, most_tokens: int | None = None) -> Lab:
    """Gather the tokens for a layer that was loaded from `model`.

    `inputs` is a text file for the model to read, a safetensors file with `x` (and `input_ids`), or empty for seeded
    tokens. The first 256 are used on a CPU and the first 704 elsewhere, unless `most_tokens` says otherwise.
    """
    if most_tokens is None:
        most_tokens = _TOKENS_ON_A_CPU if layer.device.type == "cpu" else _TOKENS_ELSEWHERE
    if not is_integer(most_tokens) or most_tokens < 1:
        raise LabkitError(f"most_tokens is {most_tokens!r}: expected a positive integer")
    x, input_ids, description = _read_inputs(model, layer, str(inputs or ""), most_tokens)
    index = layer._origin.layer_index
    introduce(model, index, layer.device)
    routing = layer.reference.route(x, input_ids)
    return Lab(
        x=x,
        input_ids=input_ids,
        routing=routing,
        expert_x=layer._expert_inputs(x).to(x.dtype),
        expert_ids=layer._held_ids(routing[1]),
        layer_index=index,
        has_original=set(layer._formats) <= DTYPES.keys(),
        weights=f"{_name_of_model(model)}, layer {index}, {_describe_format(layer)}",
        inputs=description,
        path=describe_path({"the stored layer": layer}, [x]),
    )


def describe_path(layers: Mapping[str, MoELayer], batches: Sequence[Tensor]) -> str:
    """Which of these named layers take the GEMMs that are tuned for Hopper on these batches, as a sentence."""
    if not any(backend_name("auto", x.device) == "triton" for x in batches):
        return ""
    calls = [(name, x) for name in layers for x in batches]
    generic: dict[str, list[str]] = {}
    reasons = []
    for name, x in calls:
        if not (config := layers[name].config(len(x), dtype=x.dtype, backend="triton")).tuned:
            generic.setdefault(name, []).append(f"{len(x):,}")
            reasons.append(config.reason)
    whole = f"{calls[0][0]} at T = {len(batches[0]):,}" if len(calls) == 1 else "every point"
    because = " or ".join(dict.fromkeys(reasons))
    if not reasons:
        return f"The tuned path ran for {whole}."
    if len(reasons) == len(calls):
        return f"The generic GEMM ran for {whole}, not the tuned path, because {because}."
    which = "; ".join(name + f" at T = {listed(at)}" * (len(at) < len(batches)) for name, at in generic.items())
    return f"The generic GEMM ran for {which}, because {because}. The tuned path ran for the rest."


def introduce(model: str, layer: int | str | None, device: torch.device | None = None) -> None:
    """For the report's first screen."""
    card = None if device is None else name_of_device(device).removeprefix("the ")
    summarize(model=_name_of_model(model), layer=layer, device=card)


def _name_of_model(model: str) -> str:
    if (config := drawn_from(model)) is not None:
        return f"random weights for {_name_of_model(config)}"
    name = str(model).strip()
    return f"synthetic {printable(name)}" if name.lower().startswith("sample:") else printable(_public_part(name))


def _public_part(model: str) -> str:
    path = Path(model).expanduser()
    if path.exists():
        return path.resolve().name  # a report is shared, and folders above it are private
    found = read_hub_id(model)  # and so is what a URL may hold beside the name
    return "@".join(found).removesuffix("@main") if found else path.name


def _describe_format(layer: MoELayer) -> str:
    held, inner, hidden = layer.up.shape
    stored = f"stored as {format_of(layer)} (E {held}, k {layer.top_k}, H {hidden}, I {inner})"
    if (format := activation_format(layer)) is None:
        return stored
    scales = "static" if layer.input_scales else "dynamic"
    emulated = format == "nvfp4" and (layer._formats != ["nvfp4"] or emulates_nvfp4(layer.device))
    return f"{stored}, with activations in {format} ({scales} scales{', emulated' * emulated})"


# The tokens that a layer is studied on: seeded, saved, or captured while the model reads a text.


class _Inputs(NamedTuple):
    x: Tensor  # [T, H]
    input_ids: Tensor | None  # [T]
    description: str


@printable_errors()
def _read_inputs(model: str, layer: MoELayer, inputs: str, most: int) -> _Inputs:
    """At most `most` tokens, in 16 bits on the layer's device. `inputs` is a file's path, or empty."""
    path = Path(inputs.strip()).expanduser()
    if not inputs.strip():
        x, input_ids, description = _seeded(layer, most)
    elif not path.is_file():
        expected = "a text file, a .safetensors file, or nothing"
        raise LabkitError(f"inputs: there is no file {path.absolute()}: expected {expected}")
    elif path.suffix.lower() == ".safetensors":
        x, input_ids, description = _saved(path, layer, most)
    else:
        x, input_ids, description = _captured(path, model, layer, most)
    dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    input_ids = None if input_ids is None else input_ids.to(layer.device)
    return _Inputs(x.to(layer.device, dtype), input_ids, printable(description))


def _seeded(layer: MoELayer, count: int) -> _Inputs:
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(count, layer.hidden_size, generator=seeded)
    channels = torch.randperm(layer.hidden_size, generator=seeded)[:_MASSIVE_CHANNELS]
    x[0, channels] = x[0, channels].sign() * _MASSIVE_LENGTH * math.sqrt(layer.hidden_size / _MASSIVE_CHANNELS)
    table = layer._router().hash_table
    input_ids = None if table is None else torch.randint(len(table), (count,), generator=seeded)
    return _Inputs(x, input_ids, f"{count:,} seeded random tokens, the first one massive")


def _saved(path: Path, layer: MoELayer, most: int) -> _Inputs:
    x, input_ids = read_captured(path, layer.hidden_size)
    description = f"{first_of(min(most, len(x)), len(x))} tokens saved in {path.name}"
    return _Inputs(x[:most], None if input_ids is None else input_ids[:most], description)


def _captured(path: Path, model: str, layer: MoELayer, most: int) -> _Inputs:
    if drawn_from(model) is not None:
        raise LabkitError("inputs: a random layer cannot read text: expected a .safetensors file, or nothing")
    text, is_whole = read_text(path, most)
    x, (input_ids, total) = capture_first(model, text, layer._origin.layer_index, most)
    count = first_of(len(input_ids), total if is_whole else None)
    return _Inputs(x, input_ids, f"{count} real activations, from reading {path.name}")


def first_of(used: int, total: int | None) -> str:
    if used == total:
        return f"{used:,}"
    return f"the first {used:,}" + ("" if total is None else f" of {total:,}")
