"""Whatever is done to a header or a config, the checkpoint loads and runs, or LabkitError says why not."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import labkit
from labkit.checkpoints import describe_layer
from tests.checkpoints.handmade import join_shard, split_shard
from tests.golden.cases import ALL_CASES

FOLDERS = [case.folder for case in ALL_CASES] + [Path(__file__).parent / "saved-format-1"]
WORDS = ["", "BF16", "F32", "U8", "I32", "F8_E4M3", "F8_E8M0", "F4", "fp8", "gptq", "awq", "modelopt", "NVFP4",
         "mixtral", "gpt_oss", "deepseek_v4", "softmax", "sigmoid", "static", "channel", "int", "float", "re:(",
         "auto-round", "mx_fp", "mxfp8", "../x"]  # fmt: skip
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 4, 8, 32, 64, 128, 2**31 - 1, 2**63, 10**400]) | st.floats()
LEAVES = st.none() | st.booleans() | NUMBERS | st.sampled_from(WORDS)
VALUES = LEAVES | st.lists(LEAVES, max_size=3) | st.dictionaries(st.sampled_from(WORDS), LEAVES, max_size=2)
READ_FIELDS = (
    "expert",
    "quant",
    "size",
    "model_type",
    "group",
    "scor",
    "scal",
    "limit",
    "hash",
    "mlp",
    "norm_topk",
    "labkit",
)

seeded = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
pytestmark = pytest.mark.filterwarnings("ignore:.*held as float32", "ignore:.*but the config")


def mutate(data, container, keys):
    key = data.draw(st.sampled_from(keys))
    inner = container[key]
    if isinstance(inner, dict | list) and inner and data.draw(st.integers(0, 4)):
        mutate(data, inner, list(inner) if isinstance(inner, dict) else range(len(inner)))
    elif data.draw(st.integers(0, 4)):
        container[key] = data.draw(VALUES)
    else:
        del container[key]


def loads_or_is_refused(original, name, contents):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(original, Path(scratch) / "model")
        (folder / name).write_bytes(contents)
        with suppress(labkit.LabkitError):
            describe_layer(folder)
        try:
            layer = labkit.load_moe(folder)
        except labkit.LabkitError:
            return
        x = torch.ones(2, layer.hidden_size)
        assert layer.reference(x, torch.tensor([0, 1])).shape == x.shape
        with suppress(labkit.LabkitError):
            layer.with_activations("checkpoint")


@seeded
@given(st.sampled_from(FOLDERS), st.data())
def test_mutated_config(folder, data):
    config = json.loads((folder / "config.json").read_text())
    nested = [key for key in config if isinstance(config[key], dict) and key in ("quantization_config", "labkit")]
    mutate(data, config, nested * 8 + [key for key in config if any(word in key for word in READ_FIELDS)])
    loads_or_is_refused(folder, "config.json", json.dumps(config).encode())


@seeded
@given(st.sampled_from(FOLDERS), st.data())
def test_mutated_header(folder, data):
    shard = data.draw(st.sampled_from(sorted(folder.glob("model*.safetensors"))))
    header, body = split_shard(shard.read_bytes())
    keys = [key for key in header if "expert" in key or "gate" in key or "router" in key] or list(header)
    key = data.draw(st.sampled_from(keys))
    how = data.draw(st.sampled_from(["value", "shape", "dtype", "name", "swap"]))
    if how == "value" or key == "__metadata__":
        mutate(data, header, [key])
    elif how == "shape":  # the others keep the file well formed, so that they get past its own checks
        shape = header[key]["shape"]
        header[key]["shape"] = data.draw(
            st.sampled_from([shape[::-1], [*shape, 1], [1, *shape], [torch.Size(shape).numel()]])
        )
    elif how == "dtype":
        header[key]["dtype"] = data.draw(st.sampled_from(["F16", "I16", "F32", "I32", "U8", "I8", "F8_E4M3", "F4"]))
    elif how == "name":
        words = key.split(".")
        words[data.draw(st.integers(0, len(words) - 1))] = data.draw(st.sampled_from(["9", "w1", "bias", "scale", ""]))
        header[".".join(words)] = header.pop(key)
    else:
        other = data.draw(st.sampled_from(keys))
        header[key], header[other] = header[other], header[key]
    loads_or_is_refused(folder, shard.name, join_shard(header, body))
