"""Checkpoints written from the formats' definitions, with none of labkit's code.

A writer takes (N, K) and gives one random matrix: its tensors by suffix, and the values that they stand for.
"""

import json
import shutil
from math import ceil

import torch
from safetensors.torch import load_file, save_file

from tests.golden.cases import GOLDEN

E4M3 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROLES = ("gate", "up", "down")
PROJ = ("gate_proj", "up_proj", "down_proj")
W123 = ("w1", "w3", "w2")
BLOCK = "model.layers.0.mlp"
EXPERTS, HIDDEN, WIDTH = 3, 320, 192  # neither size is a multiple of 128


def spread(scales, block, n, k):
    return scales.float()[torch.arange(n) // block[0]][:, torch.arange(k) // block[1]]


def pack(fields, bits):
    """Along the last axis, field 0 lowest, as unsigned words in int64."""
    per_word = 32 // bits
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % per_word))
    return (padded.unflatten(-1, (-1, per_word)) << bits * torch.arange(per_word)).sum(-1)


def plain(dtype=torch.bfloat16):
    def write(n, k):
        weight = (torch.randn(n, k) / k**0.5).to(dtype)
        return {"weight": weight}, weight.float()

    return write


def fp8(suffix, block, shape=None, dtype=torch.float32, **others):
    """A block's side of None is the whole axis. `shape` maps the grid's shape to the stored one."""

    def write(n, k):
        sides = (block[0] or n, block[1] or k)
        grid = (ceil(n / sides[0]), ceil(k / sides[1]))
        codes = torch.randn(n, k).to(E4M3)
        exponents = torch.randint(120, 125, grid, dtype=torch.uint8)
        scales = 2.0 ** (exponents.float() - 127)
        stored = exponents.view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
        tensors = {"weight": codes, suffix: stored.reshape(shape(*grid) if shape else grid)}
        tensors |= {name: torch.tensor(value) for name, value in others.items()}
        return tensors, codes.float() * spread(scales, sides, n, k)

    return write


def fp4_codes(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), FP4[codes]


def nvfp4(global_scale=0.01, input_scale=None, compressed_tensors=False):
    def write(n, k):
        codes, values = fp4_codes(n, k)
        scales = (torch.rand(n, k // 16) * 4).to(E4M3)
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(global_scale)}
        if compressed_tensors:
            divisor = torch.tensor([1 / global_scale])
            tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}
        if input_scale is not None:
            tensors["input_scale"] = torch.tensor(input_scale)
        return tensors, values * spread(scales, (1, 16), n, k) * global_scale

    return write


def mxfp4(dtype=torch.float8_e8m0fnu):
    def write(n, k):
        codes, values = fp4_codes(n, k)
        exponents = torch.randint(118, 123, (n, k // 32), dtype=torch.uint8)
        scales = spread(2.0 ** (exponents.float() - 127), (1, 32), n, k)
        return {"weight": codes.view(torch.int8), "scale": exponents.view(dtype)}, values * scales

    return write


def integers(n, k, bits, group_size, symmetric, act_order):
    """q [N, K], z and scales [N, G], g_idx [K], and the values."""
    g_idx = torch.arange(k) // (k if group_size == -1 else group_size)
    grid = (n, int(g_idx.max()) + 1)
    if act_order:
        g_idx = g_idx[torch.randperm(k)]
    q = torch.randint(2**bits, (n, k))
    z = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    if not symmetric:
        z[::3] = 0  # which GPTQ v1 stores by borrowing from the next field
    scales = ((1 + torch.rand(grid)) / 2**bits / 10).half()
    return q, z, scales, g_idx.int(), (q - z[:, g_idx]) * scales.float()[:, g_idx]


def gptq(bits, group_size, *, version=1, symmetric=False, act_order=False, with_g_idx=True):
    def write(n, k):
        q, z, scales, g_idx, values = integers(n, k, bits, group_size, symmetric, act_order)
        ones = pack(torch.ones(32 // bits, dtype=torch.int64), bits) if version == 1 else 0
        tensors = {"qweight": pack(q, bits).int().T, "qzeros": (pack(z.T, bits) - ones).int(), "scales": scales.T}
        return tensors | ({"g_idx": g_idx} if with_g_idx else {}), values

    return write


def awq(group_size):
    def shuffled(fields):
        return pack(fields.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4).int()

    def write(n, k):
        q, z, scales, _, values = integers(n, k, 4, group_size, False, False)
        return {"qweight": shuffled(q.T), "qzeros": shuffled(z.T), "scales": scales.T}, values

    return write


def packed(bits, group_size, *, symmetric=True, act_order=False):
    def write(n, k):
        q, z, scales, g_idx, values = integers(n, k, bits, group_size, symmetric, act_order)
        tensors = {"weight_packed": pack(q, bits).int(), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
        tensors |= {} if symmetric else {"weight_zero_point": pack(z.T, bits).int().T}
        return tensors | ({"weight_g_idx": g_idx} if act_order else {}), values

    return write


def unpacked(bits, group_size, *, symmetric=True, **others):
    """A signed byte for each code."""

    def write(n, k):
        q, z, scales, _, values = integers(n, k, bits, group_size, symmetric, False)
        tensors = {"weight": (q - 2 ** (bits - 1)).to(torch.int8), "weight_scale": scales}
        tensors |= {} if symmetric else {"weight_zero_point": (z - 2 ** (bits - 1)).to(torch.int8)}
        return tensors | {name: torch.tensor(value) for name, value in others.items()}, values

    return write


def int8_per_tensor(n, k):
    codes = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    return {"weight": codes, "weight_scale": torch.tensor([2**-9]), "input_scale": torch.tensor([0.5])}, codes / 2**9


def compressed_tensors(*groups):
    return {"quant_method": "compressed-tensors", "config_groups": {f"group_{i}": g for i, g in enumerate(groups)}}


def group(kind, bits, strategy, *, targets=("Linear",), inputs=None, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def qwen3_config(hidden=HIDDEN, width=WIDTH, **fields):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "intermediate_size": 7, "num_experts": EXPERTS}
    return {"model_type": "qwen3_moe", **sizes, "num_experts_per_tok": 2, **fields}


def make_block(writer_for, *, block=BLOCK, names=PROJ, hidden=HIDDEN, width=WIDTH):
    """The tensors of a layer, and each role's values [E, N, K]. `writer_for` takes the expert and the role."""
    tensors = {f"{block}.gate.weight": torch.randn(EXPERTS, hidden).bfloat16()}
    values = {role: [] for role in ROLES}
    for expert in range(EXPERTS):
        for role, name in zip(ROLES, names, strict=True):
            parts, matrix = writer_for(expert, role)(*((hidden, width) if role == "down" else (width, hidden)))
            tensors |= {f"{block}.experts.{expert}.{name}.{suffix}": part for suffix, part in parts.items()}
            values[role].append(matrix)
    return tensors, {role: torch.stack(matrices) for role, matrices in values.items()}


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_values(layer, values):
    for role in ROLES:
        torch.testing.assert_close(getattr(layer, role).dequantize(), values[role], rtol=1e-6, atol=0)


def copy_of(name, folder):
    return shutil.copytree(GOLDEN / name, folder / name)


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def split_shard(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join_shard(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body
