"""What notebooks need beside labkit's public functions and `labkit.views`.

People keep copies of the notebooks, so every name in `__all__` keeps working from one release to the next.
"""

from ..analysis import (
    clipped_shares,
    drift,
    error_budget,
    format_of,
    histogram,
    limits_of,
    median_by_expert,
    rerouted_share,
    stored_bytes,
    whole_layer_limits,
    whole_layer_reference,
)
from ..formats.tensor import pick_device
from .checks import check_files, check_in_interpreter, record_error, record_times, transformers_output
from .examples import (
    damaged_sample,
    describe_files,
    in_formats,
    lone_expert,
    new_kernels,
    planted_faults,
    values,
    with_act_order,
)
from .lab import load_layer, setup
from .latency import (
    recorded,
    recorded_breakdowns,
    roofline,
    routings,
    time_beside_transformers,
    time_by_kernel,
    time_fp8_quantizer,
    time_layers,
    time_matmul,
    time_routed_matmul,
    time_routings,
    weigh_formats,
)
from .whole_model import read_with_model

__all__ = [
    "check_files",
    "check_in_interpreter",
    "clipped_shares",
    "damaged_sample",
    "describe_files",
    "drift",
    "error_budget",
    "format_of",
    "histogram",
    "in_formats",
    "limits_of",
    "load_layer",
    "lone_expert",
    "median_by_expert",
    "new_kernels",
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
    "stored_bytes",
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
    "whole_layer_limits",
    "whole_layer_reference",
    "with_act_order",
]
