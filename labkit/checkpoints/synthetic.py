"""random_layer: the layer that a config describes, with seeded weights."""

import math
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..display import spans
from ..errors import LabkitError
from ..formats import QuantizedTensor, quantize
from ..formats.checks import as_python, is_integer
from ..formats.encoding import Encoding, by_runs
from ..formats.plain import DTYPES, Plain
from ..formats.tensor import read_device
from ..layer import SCALE_FOR, MoELayer, Origin, StoredActivations
from ..reference import activate
from ..spec import MoESpec
from .blocks import with_sinks_first
from .checkpoint import Checkpoint
from .config import ADDITIONS, CONFIG, Config, printable_errors
from .families import find_family, is_hash_layer
from .family_options import PROJ_NAMES, W_NAMES, Family
from .loading import Device, Location, choose_held, locate, read_path, require_room
from .quantization import Declared, Quantization

_MEANT_AS_SIZES = re.compile(r"[\s(\[]*[0-9,+-][\s0-9,.x+-]*[\s)\]]*")
_ABOVE_THE_LAYERS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_PLAIN_FORMATS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_MOST_LAYERS = 1024  # that are looked through, where a config does not count its own
_AMAX = 6.0  # of tokens with an RMS of 1, and of gate and up on those, as a large calibration batch would find it
_TAIL = 0.5  # weights are sinh(_TAIL z) for Gaussian z, which has heavy tails, as trained ones do


@printable_errors()
def random_layer(
    model: Location,
    layer: int | None = None,
    *,
    format: str | None = None,
    experts: Iterable[int] | None = None,
    device: Device = None,
    seed: int = 0,
) -> MoELayer:
    """A model's MoE layer with random weights, to time it or to test a kernel on it without downloading it.

    `model` is "E,k,H,I", or a folder or hub id of which only the config is read. The layer has that model's sizes,
    routing, activation, shared expert and declared formats. By default it is the first that needs no token ids.
    `format` overrides the declared ones, as `quantize` would. `experts` gives a shard, as in `load_moe`.

    An expert's weights depend on the seed, the layer and the kind of device alone, so shards are parts of one whole.
    """
    target = read_device("cpu" if device is None else device)
    if target.type == "meta":
        raise LabkitError("device is meta, which holds no weights: experts=range(1) gives a model's sizes cheaply")
    if not is_integer(as_python(seed)):
        raise LabkitError(f"seed is {seed!r}: expected an integer")
    typed = ",".join(map(str, model)) if isinstance(model, tuple | list) else model
    if isinstance(typed, str) and _MEANT_AS_SIZES.fullmatch(typed) and not os.path.isdir(typed):
        config, quantization = _config_of_sizes(typed), None
    else:
        path = read_path("model", model)
        checkpoint = Checkpoint(locate(path.parent if path.name == CONFIG and path.is_file() else model, target))
        config, quantization = checkpoint.config, checkpoint.quantization if format is None else None
    family = find_family(config)
    if config.has(ADDITIONS):
        raise LabkitError(f"{config.where} is of a layer that save_moe wrote, and no model's: read it with load_moe")
    index = _choose_layer(family, config, layer)
    drawing = _Drawing(family, family.at(config, index), index, format, quantization, target, int(seed))
    return drawing.whole(*family.specs(config, index), experts)


def _config_of_sizes(text: str) -> Config:
    sizes = [word.strip() for word in text.strip(" ()[]").split(",")]
    if len(sizes) != 4 or not all(size.isdigit() and int(size) for size in sizes):
        raise LabkitError(f'model is {text!r}: expected four positive integers "E,k,H,I", such as "128,8,2048,768"')
    names = ("num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size")
    values = dict(zip(names, map(int, sizes), strict=True))
    return Config(f"model {text!r}", {"model_type": "qwen3_moe", "norm_topk_prob": True, **values})


def _choose_layer(family: Family, config: Config, layer: object) -> int:
    first = family.at(config, 0)
    count = first.integer("num_hidden_layers", len(first.strings("layers_block_type")) or _MOST_LAYERS)
    sparse = [index for index in range(min(count, _MOST_LAYERS)) if not family.why_dense(first, index)]
    if not sparse:
        raise LabkitError(f"{config.where} describes no MoE layer: it has {family.why_dense(first, 0)}")
    if layer is None:
        return next((index for index in sparse if not is_hash_layer(config, index)), sparse[0])
    if not is_integer(index := as_python(layer)) or index not in sparse:
        raise LabkitError(f"layer is {layer!r}: expected one of the MoE layers {spans(sparse)} of {config.where}")
    return int(index)


@dataclass(frozen=True)
class _Drawing:
    family: Family
    config: Config  # of this layer
    layer: int
    format: str | None
    quantization: Quantization | None
    device: torch.device
    seed: int

    def whole(self, spec: MoESpec, shared_spec: MoESpec, experts: Iterable[int] | None) -> MoELayer:
        family, config = self.family, self.config
        count = family.num_experts(config)
        hidden, width = config.integer("hidden_size"), config.integer(family.width_field)
        latent, rows = family.latent_size(config) or hidden, count + spec.zero_experts
        with config.blamed():
            spec.check_routing(rows)
        family.require_shared_stated(config)
        shared_width = family.shared_width(config, width)
        self._require_room(rows * hidden, 0, 0)  # the router refutes an absurd count before anything lists the experts
        held = choose_held(experts, range(count), config.where)
        self._require_room(rows * hidden, len(held), len(spec.roles) * latent * width)
        if not held and not shared_width:
            raise LabkitError(f"no experts were asked for, and {config.where} describes no shared expert")

        shared = None
        if shared_width and (0 in held or not held):
            gate = self._normal("shared gate", 1, hidden) * hidden**-0.5 if family.gated_shared_expert else None
            biased = bool(family.shared_bias_field) and config.flag(family.shared_bias_field, False)
            extras = self._extras("shared.", [0], 1, hidden, hidden)
            shared = self._part("shared.", shared_spec, [0], (shared_width, hidden), gate, extras, biased)
        router = self._normal("router", rows, hidden) * (hidden**-0.5 / spec.logit_scale)
        extras = self._extras("", held, rows, hidden, latent) | self._routing_extras(spec, rows)
        shard = None if held == tuple(range(count)) else held
        return self._part("", spec, held, (width, latent), router, extras, family.biases, shard, shared)

    def _part(
        self,
        part: str,
        spec: MoESpec,
        held: Sequence[int],
        shape: tuple[int, int],
        router: Tensor | None,
        extras: dict[str, Tensor],
        biased: bool,
        shard: tuple[int, ...] | None = None,
        shared: MoELayer | None = None,
    ) -> MoELayer:
        """The routed experts (""), or the shared one ("shared."). `shape` is that of up."""
        declared = {role: self._declared(part, role) for role in spec.roles}
        shapes = {role: shape[::-1] if role == "down" else shape for role in spec.roles}
        stacks = {role: self._stack(part + role, held, shapes[role], declared[role]) for role in spec.roles}
        for role in spec.roles if biased else ():
            extras[f"{role}_bias"] = self._rows(f"{part}{role}_bias", held, shapes[role][0]).mul(0.1).to(self._dtype)
        stored = _stored_activations(list(declared.values()), spec)
        options: dict[str, Any] = vars(spec) | {"activations": "auto" if self.format else "checkpoint"}
        return MoELayer(
            stacks.get("gate"),
            stacks["up"],
            stacks["down"],
            None if router is None else router.to(self._dtype),
            **options,
            shared_expert=shared,
            extras=extras,
            _origin=Origin(shard, stored, not self.format, self.config.word("model_type"), self.layer),
        )

    def _routing_extras(self, spec: MoESpec, rows: int) -> dict[str, Tensor]:
        if is_hash_layer(self.config, self.layer):
            draws = self._normal("hash table", self.config.integer("vocab_size"), rows)
            return {"hash_table": draws.topk(spec.top_k).indices}
        extras = {"logit_bias": 0.1 * self._normal("logit bias", rows)} if self.family.biases else {}
        if self.family.has_selection_bias(self.config):
            sinks = self.family.sinks(self.config)
            size = 0.1 / rows if spec.score == "softmax" else 0.005  # small beside the best scores' spread
            extras["selection_bias"] = with_sinks_first(size * self._normal("selection bias", rows - sinks), sinks)
        return extras

    def _extras(self, part: str, held: Sequence[int], rows: int, hidden: int, latent: int) -> dict[str, Tensor]:
        names = [name for name in self.family.extras_in(self.config) if name.startswith("shared.") == bool(part)]
        extras = {}
        for name in names:
            match kind := name.removeprefix(part):
                case "latent_down":
                    values = self._normal(name, latent, hidden) * hidden**-0.5
                case "latent_up":
                    values = self._normal(name, hidden, latent) * latent**-0.5
                case "down_bias":
                    values = 0.1 * self._normal(name, latent).expand(len(held), -1)
                case "expert_norm":
                    values = 1 + 0.1 * self._rows(name, held, latent)
                case _:
                    size = {"expert_scale": rows, "router_norm": hidden, "final_norm": hidden}.get(kind, latent)
                    values = 1 + 0.1 * self._normal(name, size)
            extras[kind] = values.to(self._dtype)
        return extras

    def _declared(self, part: str, role: str) -> Declared:
        if self.quantization is None:
            return Declared(self.format, {})
        family = self.family
        owner = family.shared_name if part else "experts.0"
        holder = f"{family.block}.{owner}" if family.block and owner not in family.beside else owner
        spellings = product(_ABOVE_THE_LAYERS, (PROJ_NAMES[role], W_NAMES[role]))
        names = (f"{above}layers.{self.layer}.{holder}.{name}" for above, name in spellings)
        return self.quantization.declared(self.quantization.likeliest(names), routed=not part)

    def _stack(self, name: str, held: Sequence[int], shape: tuple[int, ...], declared: Declared) -> QuantizedTensor:
        """A few experts at a time, so that only the quantized stack is ever whole. Each matrix keeps an RMS."""
        gain = (2 / shape[1] / math.expm1(2 * _TAIL**2)) ** 0.5

        def draw(run: slice) -> Encoding:
            values = torch.empty(len(held[run]), *shape, dtype=self._dtype, device=self.device)
            for matrix, expert in zip(values, held[run], strict=True):
                matrix.copy_(self._normal(f"{name} {expert}", *shape).mul_(_TAIL).sinh_().mul_(gain))
            if not declared.act_order:
                return self._quantize(values, declared)._encoding
            g_idx = self._rows(f"{name} order", held[run], shape[1]).argsort() // declared.options["group_size"]
            return self._quantize(values, declared, g_idx=g_idx)._encoding

        whole = Plain(torch.empty((), dtype=self._dtype, device=self.device).expand(len(held), *shape))
        return QuantizedTensor(self._quantize(whole.codes[:0], declared).format, by_runs(whole, draw), True)

    def _quantize(self, values: Tensor, declared: Declared, **options: Any) -> QuantizedTensor:
        return quantize(values, declared.format or self._plain_format, **declared.options, **options)

    def _require_room(self, router_weights: int, experts: int, weights_each: int) -> None:
        probe = self._quantize(torch.zeros(256, 256, device="cpu"), self._declared("", "down"))
        nbytes = 4 * router_weights + experts * weights_each * probe.nbytes // 256**2
        require_room(f"layer {self.layer} of {self.config.where}", nbytes, experts, self.device)

    @property
    def _plain_format(self) -> str:
        return _PLAIN_FORMATS.get(self.config.word(self.config.spelling("dtype", "torch_dtype"), ""), "bf16")

    @property
    def _dtype(self) -> torch.dtype:
        return DTYPES[self._plain_format]

    def _rows(self, name: str, held: Sequence[int], size: int) -> Tensor:
        """One for each expert."""
        return self._normal(name, self.family.num_experts(self.config), size)[list(held)]

    def _normal(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.seed} {self.layer} {name}".encode()))
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=self.device)


def _stored_activations(declared: Sequence[Declared], spec: MoESpec) -> StoredActivations:
    requests = {(each.activations, each.static) for each in declared}
    if len(requests) > 1:
        return StoredActivations(problem="the config quantizes the inputs of an expert's matrices in different ways")
    activations, static = requests.pop()
    if not static:
        return StoredActivations(activations)
    amax = torch.tensor(_AMAX, device="cpu")
    peaks = amax, activate(amax if spec.gated else None, amax, spec)
    first, second = (float(SCALE_FOR[activations](peak)) for peak in peaks)
    return StoredActivations(activations, (first, second))
