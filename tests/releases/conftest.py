import pytest
import torch


@pytest.fixture(scope="session")
def model():
    """A Qwen3 whose layers 1 and 2 have 16 experts."""
    from tests.integrations.tiny_models import tiny_model

    model = tiny_model(num_experts=16, norm_topk_prob=True)
    for layer in model.model.layers:
        torch.nn.init.uniform_(layer.post_attention_layernorm.weight, 0.5, 1.5)
    return model


@pytest.fixture(scope="session")
def original(model, tmp_path_factory):
    from tests.integrations.tiny_models import save_model

    return save_model(model, tmp_path_factory.mktemp("models") / "original")
