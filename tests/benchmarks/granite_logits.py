"""Granite's float32 logits through labkit's experts, against transformers' own. On the CPU, in about 8 GB."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import labkit

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LIMIT = 1e-4
TEXT = (
    "A router sends each token to a few experts. Their answers are weighted and summed, so a model can hold many more "
    "weights than it uses for any one word. Rounding those weights to four bits saves memory, and costs some accuracy."
)

if __name__ == "__main__":
    input_ids = AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, experts_implementation="labkit")
    with torch.no_grad():
        got = model(input_ids).logits
        model.set_experts_implementation("eager")
        error = labkit.compare(got, model(input_ids).logits).rel_l2
    print(f"{input_ids.numel()} tokens: relative L2 {error:.2g}, limit {LIMIT:g}")
    sys.exit(not error <= LIMIT)
