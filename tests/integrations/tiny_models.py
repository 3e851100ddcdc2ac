"""Whole random models that are small enough to build in a test."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "A router sends each token to a few experts.\nTheir answers are weighted and summed."
INPUT_IDS = torch.tensor([list(TEXT.encode())])

_COMMON = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts_per_tok": 2, "max_position_embeddings": 200, "initializer_range": 0.1,
}  # fmt: skip
_SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 4, "mlp_only_layers": [0]},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {
        "num_local_experts": 4,
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default"},
    },
}


def tiny_model(family="qwen3_moe", **changes):
    """Three layers, in float32. Qwen3's first is dense."""
    config = transformers.AutoConfig.for_model(family, **_COMMON | _SIZES.get(family, {}) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # they start as zeros, and should reach gpt-oss's clamp at 7
            torch.nn.init.normal_(parameter, std=5)
    return model.eval()


def save_tokenizer(folder):
    """One token for each ASCII character."""
    characters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(characters)).save_pretrained(folder)


def save_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder
