from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import labkit
from labkit.checkpoints import describe_layer
from labkit.checkpoints.samples import SAMPLES
from tests.golden.cases import relative_error


def shards(tmp_path):
    return sorted(tmp_path.glob("cache/labkit/*/*/*.safetensors"))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_behaves_like_a_trained_layer(name, tmp_path):
    layer = labkit.load_moe(f"sample:{name}", activations="checkpoint")
    x = torch.randn(512, layer.hidden_size)
    assert 0.05 < layer.reference(x).std() < 2
    load = layer.route(x)[1].flatten().bincount().float()
    assert load.max() > 1.3 * load.mean()
    weights = layer.gate.dequantize()
    assert (weights / weights.std()).pow(4).mean() > 4  # a Gaussian's is 3
    # The folder is an ordinary checkpoint, whose index lists just what the shard holds.
    on_disk = describe_layer(shards(tmp_path)[0].parent)
    assert sum(tensor.nbytes for tensor in on_disk.tensors) > 0.9 * shards(tmp_path)[0].stat().st_size
    assert describe_layer(f" Sample:{name.upper()}").is_sample and not on_disk.is_sample


def test_layers_are_generated_when_asked_for_and_differ(tmp_path):
    third = labkit.load_moe("sample:deepseek-v4-nvfp4", 3)
    assert [shard.name for shard in shards(tmp_path)] == ["model-00004-of-00008.safetensors"]
    assert not torch.equal(third.router, labkit.load_moe("sample:deepseek-v4-nvfp4", 4).router)


def test_deepseek_has_what_its_notebooks_study():
    layer = labkit.load_moe("sample:deepseek-v4-nvfp4", activations="checkpoint")
    shared = layer.shared_expert
    assert layer.swiglu_limit == shared.swiglu_limit == 10
    assert shared.gate.parts()["global_scale"] != shared.up.parts()["global_scale"]
    x = 2 * torch.randn(64, layer.hidden_size)
    assert 0.02 < relative_error(layer.reference(x), layer.with_activations("none").reference(x)) < 0.25


def test_a_quantized_sample_has_the_plain_one_as_its_original():
    want = labkit.load_moe("sample:qwen3").quantize("nvfp4")
    assert torch.equal(labkit.load_moe("sample:qwen3-nvfp4").down.dequantize(), want.down.dequantize())


def test_generating_at_once_or_again_gives_the_same_bytes_and_leaves_the_seed_alone(tmp_path):
    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(labkit.load_moe, ["sample:qwen3"] * 4))
    assert torch.equal(torch.get_rng_state(), state)
    (shard,) = shards(tmp_path)
    first = shard.read_bytes()
    shard.unlink()
    torch.manual_seed(1)
    labkit.load_moe("sample:qwen3")
    assert shard.read_bytes() == first
    assert len(list(shard.parent.iterdir())) == 3


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(labkit.LabkitError, match="XDG_CACHE_HOME"):
        labkit.load_moe("sample:qwen3")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu_a_sample_has_the_models_own_size():
    layer = labkit.load_moe("sample:qwen3-nvfp4", device="cuda")
    assert (tuple(layer.gate.shape), layer.top_k, layer.device.type) == ((128, 768, 2048), 8, "cuda")
    assert 0.05 < layer.reference(torch.randn(16, 2048, device="cuda")).std() < 2
