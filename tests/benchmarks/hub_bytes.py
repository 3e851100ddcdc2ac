"""The bytes that loading one layer from the hub transfers, with an empty cache and then again.

python tests/benchmarks/hub_bytes.py [MODEL [LAYER]]
"""

import os
import sys
import tempfile
import time

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LIMIT = 1.2


def main(model=GRANITE, index="12"):
    from huggingface_hub import get_session  # it reads its settings when imported

    import labkit

    answers = []
    get_session().event_hooks["response"].append(answers.append)
    ratios = []
    for cache in ("empty", "warm"):
        answers.clear()
        start = time.perf_counter()
        layer = labkit.load_moe(model, int(index))
        seconds = time.perf_counter() - start
        headers = sum(len(name) + len(value) + 4 for answer in answers for name, value in answer.headers.raw)
        transferred = headers + sum(answer.num_bytes_downloaded for answer in answers)
        ratios.append(transferred / layer.nbytes)
        share = f"{ratios[-1]:.4f} times the layer's {layer.nbytes:,}"
        print(f"{cache} cache: {transferred:,} bytes in {len(answers)} requests and {seconds:.1f} s, {share}")
    if not 1 <= ratios[0] < LIMIT:  # below 1, some bytes went uncounted
        sys.exit(f"expected 1 to {LIMIT} times the layer's bytes with an empty cache")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HUB_CACHE=f"{folder}/hub", HF_ASSETS_CACHE=f"{folder}/assets")
        main(*sys.argv[1:])
