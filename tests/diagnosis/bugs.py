"""A plain MoE layer that shares nothing with labkit's, and bugs as a kernel's author makes them, each in one value."""

from functools import cache
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, mish, silu

import labkit

T = 96


@cache
def layer_of(kind):
    """`kind` is a sample, then perhaps a format, then perhaps a rounding of the activations."""
    name, format, activations = [*kind.split(), None, None][:3]
    layer = labkit.load_moe(f"sample:{name}", device="cpu", activations="none")
    options = {"group_size": 32, "symmetric": False} if format == "int4" else {}
    options = {"block": (32, 32)} if format == "fp8-block" else options
    return (layer.quantize(format, **options) if format else layer).with_activations(activations or "none")


def values(weight):
    return weight.dequantize() if isinstance(weight, labkit.QuantizedTensor) else weight.float()


def noise(like, seed=1):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


def run(layer, x, /, **bugs):
    """Each keyword names a value, and gives a function that spoils it. It may take other values by their names."""
    seen = {"layer": layer}

    def made(name, value):
        seen[name] = value
        if bug := bugs.pop(name, None):
            others = bug.__code__.co_varnames[1 : bug.__code__.co_argcount]
            seen[name] = bug(value.clone() if torch.is_tensor(value) else value, *(seen[each] for each in others))
        return seen[name]

    def quantized(rows):
        if layer.activations == "none":
            return rows
        group = {"group_size": 32} if layer.activations == "fp8" else {}
        return labkit.quantize_activations(rows.flatten(0, 1), layer.activations, **group).dequantize().view_as(rows)

    def multiply(rows, role):
        matrices = made(f"w_{role}", values(made(f"q_{role}", getattr(layer, role))))
        out = torch.zeros(*ids.shape, matrices.shape[1])
        for expert, matrix in enumerate(matrices):
            out[ids == expert] = rows[ids == expert] @ matrix.T
        return made(role, out)

    weights, ids = layer.reference.route(made("router_input", x))
    ids = made("ids", ids)
    weights = made("weights", weights)
    rows = quantized(made("rows", made("x", x.float())[:, None].repeat(1, ids.shape[1], 1)))
    limit = layer.swiglu_limit or torch.inf
    gate, up = multiply(rows, "gate").clamp(max=limit), multiply(rows, "up").clamp(-limit, limit)
    results = multiply(quantized(made("hidden", silu(gate) * up)), "down")
    out = made("routed", made("shares", results * weights[..., None]).sum(1))
    if layer.shared_expert:
        out = out + made("shared", layer.shared_expert.reference(x))
    out = made("out", out)
    assert not bugs, f"there is no value {bugs}"
    return out.to(x.dtype)


def at(index, change):
    def bug(tensor):
        tensor[index] = change(tensor[index]) if callable(change) else change
        return tensor

    return bug


def part(name, change):
    def bug(weight):
        parts = weight.parts()
        bits = parts[name].view(torch.uint8) if parts[name].itemsize == 1 else parts[name]
        changed = change(bits).contiguous().view(parts[name].dtype)
        return labkit.QuantizedTensor.from_parts(weight.format, **parts | {name: changed})

    return bug


def everywhere(prefix, bug, roles=("gate", "up", "down")):
    return {f"{prefix}_{role}": bug for role in roles}


def first_gemm(prefix, bug):
    return everywhere(prefix, bug, ("gate", "up"))


def shuffled(axis):
    return lambda each: each.index_select(axis, noise(torch.empty(each.shape[axis])).argsort())


def misstrided(matrices):
    return matrices.mT.reshape(matrices.shape)


def among_its_experts_tokens(ids):
    return torch.nn.functional.one_hot(ids).sum(1).cumsum(0).gather(1, ids)


def by_expert(ids):
    return ids.flatten().argsort(stable=True)


class Bug(NamedTuple):
    name: str
    step: str | None
    fault: str
    where: dict
    layer: str = "qwen3"


S = torch.arange(T)
END = slice(-16, None)
DEEPSEEK, NVFP4, INT4 = "deepseek-v4-nvfp4", "qwen3 nvfp4", "qwen3 int4"
CHANNEL, W8A8, W4A4 = "qwen3 fp8-channel", "qwen3 fp8-block fp8", "qwen3 nvfp4 nvfp4"
WEIGHTS, SCALES, MISPLACED = "wrong-routing-weights", "wrong-scales", "misplaced-scales"

# fmt: off
BUGS = [
    Bug("ids off by one", "routing", "wrong-experts", {"ids": lambda ids: (ids + 1) % 16}),
    Bug("ids wrap at 8", "routing", "wrong-experts", {"ids": lambda ids: ids % 8}, W8A8),
    Bug("stale ids", "routing", "wrong-experts", {"ids": lambda ids: ids.roll(1, 0)}, DEEPSEEK),
    Bug("the router reads half of x", "routing", "wrong-experts", {"router_input": at((S, slice(128, None)), 0)}),
    Bug("a temperature in the softmax", "routing", WEIGHTS, {"router_input": lambda x: 2 * x}),
    Bug("weights sorted apart from ids", "routing", WEIGHTS, {"weights": lambda w: w.flip(1)}, W4A4),
    Bug("rows beyond a capacity", "routing", "rows-dropped",
        {"weights": lambda w, ids: w * (among_its_experts_tokens(ids) <= 16)}, DEEPSEEK),
    Bug("one rank's experts", "routing", "expert-missing", {"weights": lambda w, ids: w * (ids >= 8)}),

    Bug("K's last tile is skipped", "gate-up", "unknown", {"x": at((S, END), 0)}),
    Bug("the gather is off by one", "gate-up", "wrong-tokens", {"x": lambda x: x.roll(1, 0)}),
    Bug("up comes from the next expert", "gate-up", "unknown", {"w_up": lambda w: w.roll(1, 0)}),
    Bug("one expert's gate is garbled", "gate-up", "unknown", {"w_gate": at(3, misstrided)}),
    Bug("w1's strides are swapped", "gate-up", "unknown", first_gemm("w", misstrided), DEEPSEEK),
    Bug("an input scale is applied twice", "gate-up", SCALES, {"x": lambda x: 0.6 * x}),
    Bug("gate's scale is off", "gate-up", SCALES, {"gate": lambda gate: 3 * gate}, NVFP4),
    Bug("tokens' scales are mixed up", "gate-up", SCALES, {"x": lambda x: x * (noise(x)[:, :1] / 2).exp()}),
    Bug("up's row scales are shuffled", "gate-up", SCALES, {"q_up": part("scales", shuffled(1))}, CHANNEL),
    Bug("w1's scales are shuffled", "gate-up", MISPLACED, first_gemm("q", part("scales", shuffled(1))), NVFP4),
    Bug("all scales are shuffled", "gate-up", MISPLACED, everywhere("q", part("scales", shuffled(2))), INT4),
    Bug("all scales are transposed", "gate-up", "misplaced-scales", everywhere("q", part("scales", misstrided)), W8A8),
    Bug("all columns are packed otherwise", "gate-up", "unknown", everywhere("w", shuffled(2)), INT4),
    Bug("w1's zero points are shuffled", "gate-up", "unknown", first_gemm("q", part("zeros", shuffled(1))), INT4),
    Bug("up has gate's scales", "gate-up", MISPLACED,
        {"q_up": lambda w, q_gate: part("scales", lambda _: q_gate.parts()["scales"])(w)}, W8A8),
    Bug("up's offset is forgotten", "gate-up", "gate-up-mixed", {"up": lambda _, gate: gate}),
    Bug("the accumulator is not cleared", "gate-up", "gate-up-mixed", {"up": lambda up, gate: up + gate}),
    Bug("swapped, and doubled", "gate-up", "unknown", {"hidden": lambda _, gate, up: 2 * silu(up) * gate}),

    Bug("GELU", "activation", "wrong-activation", {"hidden": lambda _, gate, up: gelu(gate) * up}, W4A4),
    Bug("Mish", "activation", "wrong-activation", {"hidden": lambda _, gate, up: mish(gate) * up}),
    Bug("exp2 for exp", "activation", "wrong-activation",
        {"hidden": lambda _, gate, up: gate / (1 + (-gate).exp2()) * up}),
    Bug("up + 1", "activation", "wrong-activation", {"hidden": lambda _, gate, up: silu(gate) * (up + 1)}, W8A8),
    Bug("SiLU on both", "activation", "wrong-activation", {"hidden": lambda _, gate, up: silu(gate) * silu(up)}),
    Bug("a sum for the product", "activation", "wrong-activation", {"hidden": lambda _, gate, up: silu(gate) + up}),
    Bug("a clamp on up", "activation", "wrong-activation", {"up": lambda up: up.clamp(-1, 1)}),
    Bug("the activation saturates", "activation", "wrong-activation", {"hidden": lambda h: h.clamp(-1, 1)}),

    Bug("down's last K tile is skipped", "down", "channels-dropped", {"hidden": at((..., END), 0)}, W8A8),
    Bug("down's first K tile counts twice", "down", "unknown", {"hidden": at((..., slice(32)), lambda h: 2 * h)}),
    Bug("down's groups are twice as wide", "down", MISPLACED,
        {"q_down": part("scales", lambda s: s[..., torch.arange(s.shape[2]) // 2])}, INT4),
    Bug("down's last N tile is skipped", "down", "unknown", {"down": at((..., END), 0)}, DEEPSEEK),
    Bug("down comes from the next expert", "down", "unknown", {"w_down": lambda w: w.roll(1, 0)}),
    Bug("one expert's down is garbled", "down", "unknown", {"w_down": at(3, misstrided)}),
    Bug("down's columns are packed otherwise", "down", "unknown", {"w_down": shuffled(2)}, INT4),
    Bug("down's scales are shuffled", "down", MISPLACED, {"q_down": part("scales", shuffled(1))}, NVFP4),
    Bug("down's row scales are shuffled", "down", SCALES, {"q_down": part("scales", shuffled(1))}, CHANNEL),
    Bug("down's block scales are reversed", "down", MISPLACED, {"q_down": part("scales", lambda s: s.flip(2))}, W8A8),
    Bug("down has the next expert's scales", "down", "misplaced-scales",
        {"q_down": part("scales", lambda s: s.roll(-1, 0))}, NVFP4),
    Bug("down's global scales are shuffled", "down", SCALES, {"q_down": part("global_scale", shuffled(0))}, NVFP4),
    Bug("down's zero points are shuffled", "down", "unknown", {"q_down": part("zeros", shuffled(1))}, INT4),

    Bug("no weights", "combine", WEIGHTS, {"weights": lambda w: torch.ones_like(w)}),
    Bug("weights twice", "combine", WEIGHTS, {"weights": lambda w: w * w}, DEEPSEEK),
    Bug("weights by sorted place", "combine", WEIGHTS,
        {"weights": lambda w, ids: w.flatten()[by_expert(ids)].view_as(w)}),
    Bug("the last slot is skipped", "combine", "slots-dropped", {"shares": at((S, -1), 0)}),
    Bug("a store for an add", "combine", "slots-dropped",
        {"weights": lambda w, ids: w * (ids == ids.amax(1, keepdim=True))}),
    Bug("padding adds token 0 again", "combine", WEIGHTS, {"shares": at((0, slice(2)), lambda rows: 3 * rows)}),
    Bug("the sort is not undone", "combine", "wrong-tokens",
        {"down": lambda down, ids: down.flatten(0, 1)[by_expert(ids)].view_as(down)}),
    Bug("rows are shifted", "combine", "wrong-tokens", {"out": lambda out: out.roll(1, 0)}, DEEPSEEK),
    Bug("the output is not cleared", "combine", "unknown", {"out": lambda out: out + out.std() * noise(out)}),
    Bug("the output starts as x", "combine", "input-added", {"out": lambda out, x: out + x}),
    Bug("no all-reduce", "combine", "partial-sum", {"hidden": at((..., slice(32, None)), 0)}),
    Bug("a gate on the shared expert", "combine", WEIGHTS, {"shared": lambda y, x: y * x[:, :1].sigmoid()}, DEEPSEEK),

    Bug("noise", None, "unknown", {"out": lambda out: out * (1 + 0.03 * noise(out))}),
    Bug("nothing but noise", None, "unknown", {"out": lambda out: out.std() * noise(out)}),
]
# fmt: on


def diagnosed(bug, seed=0):
    layer = layer_of(bug.layer)
    x = noise(torch.empty(T, layer.hidden_size), seed + 100).bfloat16()
    return labkit.diagnose(layer, x, run(layer, x, **bug.where))
