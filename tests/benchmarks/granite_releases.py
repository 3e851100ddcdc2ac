"""`labkit compare` and `labkit plan` against whole-model KL divergence, on releases of Granite by llm-compressor.

    python tests/benchmarks/granite_releases.py FOLDER --compressor OTHER_VENV/bin/python [compare] [plan]

llm-compressor pins an older transformers, so it runs in an environment of its own. Releases that FOLDER holds already
are kept. Making all five takes 20 minutes on one core, 8 GB of memory and 5 GB of disk.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[2]
METHODS = ("rtn", "gptq", "awq")
CALIBRATION = ("assignment", "calls", "class", "comparisons", "exceptions", "import", "naming", "types")
CALIBRATION_TOKENS, JUDGED_TOKENS = 256, 320  # of each text
BITS = 4.8


def make(recipe, folder):
    """Runs in llm-compressor's environment. `recipe` is one of the methods, or a YAML file."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier

    if not torch.accelerator.is_available():
        torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ pins its cache, which fails without an accelerator
    scheme = {"targets": "Linear", "scheme": "W4A16", "ignore": ["lm_head"]}
    mappings = [
        AWQMapping("re:.*input_layernorm$", ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"]),
        AWQMapping("re:.*post_attention_layernorm$", ["re:.*router$", "re:.*gate_proj$", "re:.*up_proj$"]),
        AWQMapping("re:.*up_proj$", ["re:.*down_proj$"]),
    ]
    modifiers, texts = {
        "rtn": ([QuantizationModifier(**scheme)], 0),
        "gptq": ([GPTQModifier(**scheme, batched_quantization=16, dampening_frac=0.1)], 8),
        "awq": ([AWQModifier(mappings=mappings, n_grid=6), QuantizationModifier(**scheme)], 2),
    }.get(recipe, (recipe, 0))
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype="auto")
    tokenizer, options = AutoTokenizer.from_pretrained(GRANITE), {}
    if texts:
        samples = [" ".join(topics[name].split()) for name in CALIBRATION[:texts]]
        dataset = Dataset.from_dict(dict(tokenizer(samples, truncation=True, max_length=CALIBRATION_TOKENS)))
        options = {"dataset": dataset, "num_calibration_samples": texts, "batch_size": texts}
    oneshot(model=model, processor=tokenizer, recipe=modifiers, shuffle_calibration_samples=False, **options)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def made(recipe, folder, compressor):
    if not (folder / "tokenizer.json").exists():  # which is written last
        subprocess.run([compressor, __file__, folder, "--make", recipe], check=True)
    return folder


def judged_tokens():
    """A story, a licence and a manual: none is calibrated on, and none is the text that `compare` and `plan` read."""
    cells = json.loads((ROOT / "notebooks/10_real_model.ipynb").read_text(encoding="utf-8"))["cells"]
    story = next(text for cell in cells if (text := "".join(cell["source"])).startswith("TEXT")).split('"""')[1]
    others = (ROOT / "LICENSE").read_text(), topics["debugger"]
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    rows = [tokenizer(text)["input_ids"] for text in (story[2:], *(" ".join(each.split()) for each in others))]
    return torch.tensor([row[: min(JUDGED_TOKENS, *map(len, rows))] for row in rows])


class ExpertsOf(torch.nn.Module):
    def __init__(self, source, index):
        super().__init__()
        self.source, self.index = source, index

    def forward(self, x, ids, weights):
        import labkit

        return labkit.load_moe(self.source, self.index).reference.routed(x, weights, ids)


@torch.no_grad()
def log_probabilities(source, input_ids):
    """Of the whole model in float32, with every one of the release's tensors."""
    import labkit

    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype="auto")
    for index, layer in enumerate(model.model.layers):
        layer.block_sparse_moe.experts = ExpertsOf(source, index)
    model.float()
    if source != GRANITE:
        with safe_open(source / "model.safetensors", "pt") as file:
            stored = set(file.keys())
            for name, parameter in model.named_parameters():
                key = name.replace("router.weight", "router.layer.weight")
                if key in stored:
                    parameter.copy_(file.get_tensor(key))
                else:
                    codes, scales = (file.get_tensor(f"{key}_{part}") for part in ("packed", "scale"))
                    parameter.copy_(labkit.QuantizedTensor.from_parts("int4", codes=codes, scales=scales).dequantize())
    return model(input_ids, use_cache=False).logits.log_softmax(-1)


def divergences(folders):
    input_ids = judged_tokens()
    want = log_probabilities(GRANITE, input_ids)
    by_text = {
        each.name: (want.exp() * (want - log_probabilities(each, input_ids))).sum(-1).mean(1) for each in folders
    }
    for name, values in by_text.items():
        print(f"{name}: KL {values.mean():.4f} nats over {input_ids.numel()} tokens; by text {values.numpy().round(4)}")
    return {name: values.mean().item() for name, values in by_text.items()}


def spent(start, usage):
    return (
        f"{time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 1e6:.2f} GB"
    )


def run_compare(*arguments):
    command, start = [sys.executable, "-m", "labkit", "compare", GRANITE, *arguments, "--json"], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        releases = json.load(process.stdout)["releases"]
        usage = os.wait4(process.pid, 0)[2]
    print(f"compare of {len(releases)} on {len(releases[0]['layers'])} layers: {spent(start, usage)}")
    for each in releases:
        figures = (
            f"{each['median_row']:.2%} at {each['bits_per_weight']:.3f} bits, routing {each['routing_agreement']:.1%}"
        )
        print(f"  {each['label']}: {figures}, end to end {each['end_to_end']}. {each['problem']}", flush=True)
    return releases


def check_compare(folder, compressor):
    rtn, gptq, awq = folders = [made(method, folder / method, compressor) for method in METHODS]
    run_compare(gptq, awq, "--layers", "0..2")
    releases = run_compare(gptq, awq) + run_compare(rtn)
    ranked = [each["label"] for each in sorted(releases, key=lambda each: each["end_to_end"])]
    kl = divergences(folders)
    return ranked == sorted(kl, key=kl.get) and not any(each["broken"] for each in releases)


def check_plan(folder, compressor):
    from labkit.planning import plan_formats

    start = time.monotonic()
    planned = plan_formats(GRANITE, BITS, formats=["nvfp4", "fp8-block"])
    print(f"plan: {spent(start, resource.getrusage(resource.RUSAGE_SELF))}\n{planned.table}", flush=True)
    # The same formats, with the larger one on the first layers.
    largest_first = sorted(planned.layers, key=lambda each: -each.bits_per_weight)
    in_order = replace(planned, layers=tuple(replace(each, layer=at) for at, each in enumerate(largest_first)))
    folders = []
    for name, plan in {"planned": planned, "in-order": in_order}.items():
        print(f"{name}: {plan.verdict}", flush=True)
        (folder / f"{name}.yaml").write_text(plan.recipe())
        folders.append(made(str(folder / f"{name}.yaml"), folder / name, compressor))
    (release,) = run_compare(folders[0])
    as_planned = [each["format"] for each in release["layers"]] == [each.format for each in planned.layers]
    kl = divergences(folders)
    return (
        as_planned and release["bits_per_weight"] <= BITS and not release["broken"] and kl["planned"] < kl["in-order"]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=["compare", "plan"])
    parser.add_argument("--compressor", default=sys.executable, help="a Python that has llmcompressor")
    parser.add_argument("--make", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if options.make:
        sys.exit(make(options.make, options.folder))
    options.folder.mkdir(parents=True, exist_ok=True)
    checks = {"compare": check_compare, "plan": check_plan}
    passed = {name: checks[name](options.folder, options.compressor) for name in options.checks}
    print(passed)
    sys.exit(not all(passed.values()))
