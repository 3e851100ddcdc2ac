"""The grids of sizes that the GPU tests cover, and a seeded sample of each that has every pair of values."""

import random
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations, product
from typing import NamedTuple


class Grid(NamedTuple):
    axes: dict[str, list]  # each with its largest, or most demanding, value last
    is_valid: Callable[[dict], bool] = lambda case: True

    def cases(self):
        every = (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))
        return [case for case in every if self.is_valid(case)]

    def sample(self):
        """The largest case, then for each pair still missing, the best of a few cases that have it."""
        cases = self.cases()
        having = defaultdict(list)
        for case in cases:
            for pair in pairs_of(case):
                having[pair].append(case)
        chance = random.Random(0)
        chosen = [cases[-1]]
        missing = set(having) - set(pairs_of(cases[-1]))
        for pair, candidates in having.items():
            if pair in missing:
                few = chance.sample(candidates, min(100, len(candidates)))
                chosen.append(max(few, key=lambda case: len(missing.intersection(pairs_of(case)))))
                missing.difference_update(pairs_of(chosen[-1]))
        return chosen


def pairs_of(case):
    return combinations(case.items(), 2)


def _integer_case_is_valid(case):
    several_groups = 0 < case["group"] < max(case["hidden"], case["inner"])
    return case["top_k"] <= case["experts"] and (several_groups or not case["act_order"])


_INTEGERS = Grid(
    {
        "tokens": [1, 33, 64, 222, 512],
        "inner": [128, 256, 1024, 2048],
        "hidden": [128, 512, 1024],
        "experts": [4, 8, 64],
        "top_k": [2, 6],
        "bits": [4, 8],
        "group": [-1, 32, 64, 128],
        "act_order": [False, True],
        "symmetric": [True, False],
    },
    _integer_case_is_valid,
)
_DENSE_ROWS = [1, 7, 64, 83, 128, 512, 1024, 2048, 4096]
_DTYPES = ["float16", "bfloat16", "float32"]

GRIDS = {
    "moe_16_bit": Grid(
        {
            "tokens": [1, 33, 222, 512, 131072],
            "inner": [256, 1024, 2048],
            "hidden": [128, 511, 1024],
            "experts": [8, 64],
            "top_k": [2, 6],
            "dtype": _DTYPES[:2],
        }
    ),
    "mixtral_block": Grid({"dtype": _DTYPES}),
    "moe_integer": _INTEGERS,
    "routed_integer": _INTEGERS,
    "fp8_quantizer": Grid(
        {"tokens": [7, 83, 2048], "width": [512, 4096, 5120, 13824], "group": [64, 128, 256, 512], "dtype": _DTYPES}
    ),
    "fp8_matmul_deepseek": Grid(
        {
            "tokens": _DENSE_ROWS,
            "shape": [
                (4096, 512),
                (512, 7168),
                (7168, 512),
                (3072, 1536),
                (1536, 7168),
                (7168, 2048),
                (7168, 2304),
                (4608, 7168),
                (24576, 7168),
            ],
            "dtype": _DTYPES,
        }
    ),
    "fp8_matmul_ragged": Grid(
        {
            "tokens": _DENSE_ROWS,
            "rows": [128, 512, 1024, 4096, 7748, 13824],
            "columns": [256, 3884, 4096, 5120, 13824],
            "dtype": _DTYPES,
        }
    ),
    "moe_fp8": Grid(
        {
            "tokens": [1, 33, 64, 222, 131072],
            "inner": [128, 1024, 2048],
            "hidden": [256, 4096, 5120],
            "experts": [8, 24],
            "top_k": [2, 6],
            "block": [(64, 64), (64, 128), (128, 64), (128, 128)],
            "dtype": _DTYPES,
        }
    ),
}
