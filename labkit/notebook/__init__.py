"""What notebooks need beside labkit's public functions and `labkit.views`.

People keep copies of the notebooks, so every name in `__all__` keeps working from one release to the next.
"""

from ..analysis.budget import error_budget
from ..analysis.layers import clipped_shares, format_of, limits_of
from ..analysis.stacking import drift
from ..analysis.statistics import histogram, median_by_expert, rerouted_share
from ..studies.breakdowns import roofline, routings, time_routings
from ..studies.choices import weigh_formats
from ..studies.damage import damaged_sample
from ..studies.faults import planted_faults
from ..studies.lab import pick_device, setup
from ..studies.latency import time_fp8_quantizer, time_layers, time_matmul, time_routed_matmul
from ..studies.weights import describe_files, values, with_act_order
from .breakdowns import recorded_breakdowns, time_by_kernel
from .models import load_layer, read_with_model
from .optional import check_in_interpreter, recorded, time_beside_transformers, transformers_output
from .verdicts import record_error, record_times

__all__ = [
    "check_in_interpreter",
    "clipped_shares",
    "damaged_sample",
    "describe_files",
    "drift",
    "error_budget",
    "format_of",
    "histogram",
    "limits_of",
    "load_layer",
    "median_by_expert",
    "pick_device",
    "planted_faults",
    "read_with_model",
    "record_error",
    "record_times",
    "recorded",
    "recorded_breakdowns",
    "rerouted_share",
    "roofline",
    "routings",
    "setup",
    "time_beside_transformers",
    "time_by_kernel",
    "time_fp8_quantizer",
    "time_layers",
    "time_matmul",
    "time_routed_matmul",
    "time_routings",
    "transformers_output",
    "values",
    "weigh_formats",
    "with_act_order",
]
