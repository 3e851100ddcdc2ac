"""Judges right outputs across families, formats and other people's rounding, and counts the alarms.

python -m tests.benchmarks.false_alarms [--count 1000] [--first 0] [--device cuda]
"""

import argparse
import random
from collections import Counter
from functools import cache

import torch

import labkit
from labkit.reference import activate
from tests.diagnosis.planting import Engine
from tests.golden.cases import CASES
from tests.kernels.test_specs import ACTIVATIONS, ROUTERS, STRUCTURES, make_layer

KINDS = ACTIVATIONS | ROUTERS | STRUCTURES
SOURCES = (*CASES, *KINDS)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FORMATS = ("fp16", "fp32", "fp8-block", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4", "int8")


def by_hand(layer, x, weights, ids, *, operands, steps, accumulator):
    """The routed experts, with each of `steps` stored in x's dtype."""
    experts, out = layer._experts(), torch.zeros_like(x, dtype=accumulator)

    def stored(step, values):
        return values.to(x.dtype).float() if step in steps else values

    def linear(projection, expert, rows):
        rows, matrix = (
            each.to(operands).float() for each in (projection.act_quant.apply(rows), projection.matrix(expert))
        )
        return rows @ matrix.T + (0 if projection.bias is None else projection.bias[expert].float())

    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = (each and stored("first", linear(each, expert, x[tokens])) for each in (experts.gate, experts.up))
        hidden = stored("hidden", activate(gate, up, layer.spec, x.dtype if "silu" in steps else torch.float32))
        result = stored("down", linear(experts.down, expert, hidden))
        out.index_add_(
            0, tokens, stored("share", result * stored("weight", weights[tokens, slots, None])).to(accumulator)
        )
    return out.to(x.dtype)


class HandWritten(Engine):
    def __init__(self, layer, x, input_ids, sloppy, **rounding):
        self.rounding = rounding
        super().__init__(layer, x, input_ids, sloppy)

    def experts(self, layer, weights, ids):
        return by_hand(layer, self.x, weights, ids, **self.rounding)


def rounding_like(style, dtype):
    every_step = ("first", "silu", "hidden", "down", "weight", "share")
    operands, steps, accumulator = {
        "an eager loop": (dtype, every_step, dtype),
        "two GEMMs and a sum": (torch.float32, ("first", "silu", "hidden", "share"), torch.float32),
        "weights dequantized to 16 bits": (dtype, ("first", "hidden", "down"), torch.float32),
        "a fused epilogue with atomic adds": (torch.float32, ("hidden", "share"), dtype),
    }[style]
    return {"operands": operands, "steps": steps, "accumulator": accumulator}


STYLES = (
    "labkit",
    "the reference in 16 bits",
    "an eager loop",
    "two GEMMs and a sum",
    "weights dequantized to 16 bits",
    "a fused epilogue with atomic adds",
)


@cache
def load(case, activations, device):
    return case.load(activations=activations, device=device)


@cache
def of_kind(name):
    torch.manual_seed(0)
    return make_layer(KINDS[name], dtype=torch.bfloat16)


def judged(seed, device="cpu"):
    """The style of one seeded right output, and its diagnosis."""
    draw = random.Random(seed)
    case = SOURCES[seed % len(SOURCES)]
    layer = load(case, draw.choice(["none", "checkpoint"]), device) if case in CASES else of_kind(case).to(device)
    if layer._formats == ["bf16"] and draw.random() < 0.75:
        layer = layer.quantize(draw.choice(FORMATS)).with_activations(draw.choice(["auto", "fp8", "nvfp4"]))
    tokens = draw.choice([1, 3, 16, 40, 100])
    x = torch.randn(tokens, layer.hidden_size, generator=torch.Generator().manual_seed(seed))
    x[0, :4] *= draw.choice([1, 30])
    x = x.to(device, draw.choice(DTYPES))
    input_ids = case.expected(device)["input_ids"] if case in CASES else None
    input_ids = None if input_ids is None else input_ids.flatten()[torch.arange(tokens) % input_ids.numel()]
    by_hand_too = not (layer._wraps_experts or layer._experts().works_on_pairs or layer.spec.zero_experts)
    style = draw.choice(STYLES if by_hand_too else STYLES[:2])
    if style == "labkit":
        output = layer(x, input_ids)
    elif style == "the reference in 16 bits":
        output = Engine(layer, x, input_ids, sloppy=True).right
    else:
        output = HandWritten(layer, x, input_ids, draw.random() < 0.5, **rounding_like(style, x.dtype)).right
    return style, labkit.diagnose(layer, x, output, input_ids=input_ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    runs, alarms, rerouted = Counter(), Counter(), 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        style, found = judged(seed, arguments.device)
        runs[style] += 1
        rerouted += len(found.flips + found.ties)
        if not found:
            alarms[style] += 1
            print(f"seed {seed}, {SOURCES[seed % len(SOURCES)]}, {style}: {found}", flush=True)
    for style in STYLES:
        print(f"{style:36}{alarms[style]} alarms in {runs[style]}")
    print(f"{alarms.total()} alarms in {runs.total()} outputs of {len(SOURCES)} layers on {arguments.device}.")
    print(f"{rerouted} tokens took other experts over a near tie.")
    raise SystemExit(bool(alarms))


if __name__ == "__main__":
    main()
