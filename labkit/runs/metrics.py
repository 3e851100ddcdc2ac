"""`record`, `skip` and `finish`: how a notebook states its verdict.

Each call leaves a ledger in its cell's output, so an executed notebook holds all that a report needs.
"""

import math
import numbers
import re
import sys
from dataclasses import replace
from html import escape
from typing import Any, Literal, SupportsFloat

from ..errors import LabkitError
from ..records import Timing
from .ledger import MIME_TYPE, Ledger, Metric
from .machine import describe_machine

# Keyed by the cell that made them. Only an editor names its cells: under papermill and in a script the key is None.
_ledgers: dict[str | None, Ledger] = {}

# These read well on JupyterLab's light and dark themes alike.
_COLOURS = {"✓": "#1f9d55", "✗": "#e5484d", "○": "#c28410", "•": "#8b949e"}
_MARKS = {True: "✓", False: "✗", None: "•"}


def record(
    name: str,
    value: SupportsFloat | Timing,
    *,
    at_most: SupportsFloat | None = None,
    at_least: SupportsFloat | None = None,
    unit: str | None = None,
    better: Literal["lower", "higher"] | None = None,
    tolerance: SupportsFloat | None = None,
) -> None:
    """Show a number and keep it for the report. A bound that fails raises at `finish()`, so the notebook goes on.

    Bounds include their ends, and NaN or an infinity fails any bound.
    Against a baseline, `better` says which way is better, and `tolerance` what share of its value is noise.
    What `labkit.time` returns is kept in µs with its spread and its method, which make that comparison sounder.
    """
    if not isinstance(name, str) or not name.strip():
        raise LabkitError(f"record: name must be a non-empty string, got {name!r}")
    if unit is not None and not isinstance(unit, str):
        raise LabkitError(f"record({name!r}): unit must be a string, got {unit!r}")
    if better not in (None, "lower", "higher"):
        raise LabkitError(f"record({name!r}): better must be 'lower' or 'higher', got {better!r}")
    metric = Metric(
        value=_number(value.median_us if isinstance(value, Timing) else value, f"record({name!r}): value"),
        at_most=_limit(at_most, f"record({name!r}): at_most"),
        at_least=_limit(at_least, f"record({name!r}): at_least"),
        tolerance=_limit(tolerance, f"record({name!r}): tolerance"),
        unit=unit,
        better=better,
    )
    if isinstance(value, Timing):
        if unit not in (None, "µs", "μs", "us"):
            raise LabkitError(f"record({name!r}): a timing is kept in µs, so unit cannot be {unit!r}")
        metric = replace(metric, unit="µs", better=better or "lower", spread=value.spread_us, method=value.method)
    if metric.tolerance is not None and metric.tolerance < 0:
        raise LabkitError(f"record({name!r}): tolerance must not be negative, got {metric.tolerance}")

    ledger = Ledger(metrics={name: metric})
    _keep(ledger)
    _show(ledger, _MARKS[metric.passed], f"{name} = {metric.value_text}", metric.bound_text)


def skip(reason: str) -> None:
    """Note a part of the notebook that cannot run here, and return."""
    if not isinstance(reason, str) or not reason.strip():
        raise LabkitError(f"skip: reason must be a non-empty string, got {reason!r}")
    ledger = Ledger(skipped=(reason,))
    _keep(ledger)
    _show(ledger, "○", "Skipped", reason)


def finish() -> None:
    """The last cell. Raises if a bound failed, so that plain papermill exits non-zero too."""
    # The whole ledger is shown again, because a cell may have cleared or captured its own output.
    ledger = Ledger.merge([*_ledgers.values(), Ledger(finished=True, machine=describe_machine(), seeds=_seeds())])
    # A script starts afresh. In an editor a result stands for as long as its cell shows it.
    _ledgers.pop(None, None)

    if ledger.failure:
        _show(ledger, "✗", "Failed", ledger.summary)
        raise LabkitError(ledger.failure)
    if ledger.skipped and not ledger.metrics:
        _show(ledger, "○", "Skipped", ledger.summary)
    else:
        _show(ledger, "✓", "Passed", ledger.summary)


def _seeds() -> dict[str, int]:
    """The notebook's variables that are named as seeds, and what `torch.manual_seed` was given."""
    shell = _kernel_shell()
    variables = shell.user_ns.items() if shell else ()
    seeds = {name: value for name, value in variables if type(value) is int and re.search("seed$", name, re.IGNORECASE)}
    if "torch" in sys.modules and (seed := sys.modules["torch"].initial_seed()) < 2**32:  # unasked, it takes a long one
        seeds["torch.manual_seed"] = seed
    return seeds


def _number(value: Any, what: str) -> float:
    # NumPy's and torch's scalars are known by their methods, so that neither is imported.
    is_single_element = hasattr(value, "item") and math.prod(value.shape) == 1
    number = value.item() if is_single_element else value
    if isinstance(number, numbers.Integral):
        return int(number)
    if isinstance(number, numbers.Real):
        return float(number)
    found = f"shape {list(number.shape)}" if hasattr(number, "shape") else repr(number)
    raise LabkitError(f"{what} must be one real number, got {found}")


def _limit(value: Any, what: str) -> float | None:
    if value is None:
        return None
    number = _number(value, what)
    if math.isnan(number):
        raise LabkitError(f"{what} must not be NaN")
    return number


def _kernel_shell() -> Any:
    """IPython's shell inside a Jupyter kernel, else None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def _request() -> dict[str, Any]:
    """What the editor sent along with the running cell."""
    shell = _kernel_shell()
    return shell.get_parent().get("metadata", {}) if shell else {}


def _keep(ledger: Ledger) -> None:
    cell = _request().get("cellId")
    _ledgers[cell] = Ledger.merge([_ledgers.get(cell, Ledger()), ledger])
    if cell is not None:
        _kernel_shell().events.register("pre_run_cell", _forget_stale_cells)  # IPython ignores a repeat


def _forget_stale_cells(_info: object) -> None:
    """Running a cell again, or deleting it, withdraws what it recorded."""
    request = _request()
    for cell in {request.get("cellId"), *request.get("deletedCells", [])} - {None}:
        _ledgers.pop(cell, None)


def _show(ledger: Ledger, mark: str, headline: str, detail: str) -> None:
    text = f"{mark} {headline} ({detail})" if detail else f"{mark} {headline}"
    shell = _kernel_shell()
    if shell is None:
        print(text)
        return
    colour = _COLOURS[mark]
    html = (
        f'<div style="border-left: 3px solid {colour}; padding: 2px 10px; margin: 2px 0">'
        f'<span style="color: {colour}">{mark}</span> <b>{escape(headline)}</b>'
        f'<span style="opacity: 0.7; margin-left: 1em">{escape(detail)}</span></div>'
    )
    from IPython.display import display

    display({MIME_TYPE: ledger.to_json(), "text/html": html, "text/plain": text}, raw=True)
