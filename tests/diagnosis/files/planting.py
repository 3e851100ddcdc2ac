"""Planting defects in copies of the golden checkpoints, with none of labkit's code."""

import torch
from safetensors.torch import load_file, save_file

import labkit
from tests.checkpoints.handmade import copy_of


def damaged(name, folder, ending, change):
    """A copy in which `change(tensors, key)` has been applied to the last key with that ending; its key and shard."""
    copy = copy_of(name, folder)
    key, shard = max(
        (key, path) for path in copy.glob("model*.safetensors") for key in load_file(path) if key.endswith(ending)
    )
    tensors = {each: tensor.clone() for each, tensor in load_file(shard).items()}
    change(tensors, key)
    save_file(tensors, shard)
    return copy, key, shard.name


def setting(position, value):
    """An integer is a byte, and a float a value."""

    def change(tensors, key):
        (tensors[key].view(torch.uint8) if isinstance(value, int) else tensors[key])[position] = value

    return change


def times(factor):
    return lambda tensors, key: tensors[key].mul_(factor)


def removed(tensors, key):
    del tensors[key]


def grave(folder, **options):
    """The errors and warnings."""
    return [finding for finding in labkit.checkup(folder, **options).findings if finding.severity != "note"]


def errors(folder, **options):
    return [finding for finding in labkit.checkup(folder, **options).findings if finding.severity == "error"]
