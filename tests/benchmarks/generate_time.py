"""Tokens per second of `generate` at batch 1, on a random Qwen3 MoE with a few layers of Qwen3-30B-A3B's size.

Each variant's logits are checked first, and a wrong one is not timed.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack

import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import labkit

PROMPT_TOKENS = 8
CHECKED_STEPS = 3  # the third is repeated from the second's recording
NEW_TOKENS = 32
REPEATS = 3
LOGITS_LIMIT = 2e-2  # relative L2. All else is bfloat16 too, and rounds differently once one value differs


def build(options):
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=options.layers, num_experts=options.experts, vocab_size=options.vocabulary, hidden_size=2048,
        moe_intermediate_size=768, num_experts_per_tok=8, norm_topk_prob=True, num_attention_heads=32,
        num_key_value_heads=4, head_dim=128,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(options.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def reference_output(experts, arguments, output):
    x, ids, weights = arguments
    if hasattr(experts, "gate_up_proj"):
        matrices = experts.gate_up_proj, experts.down_proj
    else:
        matrices = (experts.gate, experts.up), experts.down
    return labkit.reference.fused_experts(x, *matrices, weights, ids).to(x.dtype)


def read(model, input_ids, on_router, on_experts):
    """The logits of the prompt, and then of single steps."""
    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.gate.register_forward_hook(on_router))
            hooks.enter_context(layer.mlp.experts.register_forward_hook(on_experts))
        cache = transformers.DynamicCache(config=model.config)
        pieces = input_ids.split([PROMPT_TOKENS] + [1] * CHECKED_STEPS, 1)
        return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1)


def logits_error(model, input_ids):
    """Against the float32 reference's experts. The routing is held fixed, since a random router's choices are close."""
    routings = []
    want = read(model, input_ids, lambda router, arguments, output: routings.append(output), reference_output)
    got = read(model, input_ids, lambda *_: routings.pop(0), lambda *_: None)
    return labkit.compare(got, want).rel_l2


def tokens_per_second(model, prompt):
    def seconds():
        start = time.perf_counter()
        tokens = model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()
        assert tokens.shape[1] == PROMPT_TOKENS + NEW_TOKENS
        return time.perf_counter() - start

    seconds()
    return sorted(NEW_TOKENS / seconds() for _ in range(REPEATS))


@torch.no_grad()
def measure(name, model):
    seeded = torch.Generator().manual_seed(0)
    input_ids = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS + CHECKED_STEPS), generator=seeded)
    input_ids = input_ids.to(model.device)
    error = logits_error(model, input_ids)
    if not error <= LOGITS_LIMIT:
        print(f"{name:26} WRONG: the logits are {error:.2g} off, limit {LOGITS_LIMIT:g}", flush=True)
        return False
    rates = tokens_per_second(model, input_ids[:, :PROMPT_TOKENS])
    speed = f"{statistics.median(rates):6.1f} tokens/s ({rates[0]:.1f} to {rates[-1]:.1f})"
    memory = f", {torch.cuda.memory_allocated() / 2**30:.2f} GiB" if model.device.type == "cuda" else ""
    print(f"{name:26} {speed}, logits {error:.2g} off{memory}", flush=True)
    return True


def main(options):
    transformers.logging.set_verbosity_error()
    card = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{card}, transformers {transformers.__version__}, {options.layers} layers of {options.experts} experts")
    # Under its own name, some releases of `generate` swap grouped_mm for batched_mm after the prompt.
    ALL_EXPERTS_FUNCTIONS.register("grouped", ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    model = build(options)
    right = []
    for implementation in ("eager", "grouped", "batched_mm", "labkit"):
        model.set_experts_implementation(implementation)
        right.append(measure(f"{implementation}, bf16", model))
    right.append(measure(f"labkit, {options.format}", labkit.quantize_experts(model, options.format)))
    return all(right)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--device", default="cuda")
    sys.exit(not main(parser.parse_args()))
