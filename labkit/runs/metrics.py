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
from .ledger import MIME_TYPE, NO_METRIC, Ledger, Metric
from .machine import describe_machine
from .session import kernel_shell, session

# These read well on JupyterLab's light and dark themes alike.
_COLOURS = {"✓": "#1f9d55", "✗": "#e5484d", "○": "#c28410", "•": "#8b949e"}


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

    Bounds include their ends. NaN or an infinity fails, with or without a bound.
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
    session.keep(ledger)
    mark = "✗" if metric.failed else "✓" if metric.passed else "•"
    detail = metric.bound_text or (f"expected {metric.expectation}" if metric.failed else "")
    _show(ledger, mark, f"{name} = {metric.value_text}", detail)


def skip(reason: str) -> None:
    """Note a part of the notebook that cannot run here, and return."""
    if not isinstance(reason, str) or not reason.strip():
        raise LabkitError(f"skip: reason must be a non-empty string, got {reason!r}")
    ledger = Ledger(skipped=(reason,))
    session.keep(ledger)
    _show(ledger, "○", "Skipped", reason)


def finish() -> None:
    """The last cell. Raises unless the notebook passed or was skipped, so that plain papermill exits non-zero too.

    It has not passed if a metric failed, if it recorded nothing, if a cell raised and was not run again, or if a metric
    is left from an earlier pass.
    """
    recorded, doubts = session.conclude()
    # The whole ledger is shown again, because a cell may have cleared or captured its own output.
    ledger = replace(recorded, finished=not doubts, machine=describe_machine(), seeds=_seeds())

    if causes := [*filter(None, [ledger.failure]), *doubts]:
        _show(ledger, "✗", "Failed" if ledger.failure else "Not passed", "; ".join(doubts) or ledger.summary)
        raise LabkitError("; ".join(causes))
    if ledger.metrics:
        _show(ledger, "✓", "Passed", ledger.summary)
    elif ledger.skipped:
        _show(ledger, "○", "Skipped", ledger.summary)
    else:
        _show(ledger, "✗", "Not passed", NO_METRIC)
        raise LabkitError(NO_METRIC)


def _seeds() -> dict[str, int]:
    """The notebook's variables that are named as seeds, and what `torch.manual_seed` was given."""
    shell = kernel_shell()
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


def _show(ledger: Ledger, mark: str, headline: str, detail: str) -> None:
    bundle = _bundle(ledger, mark, headline, detail)
    if kernel_shell() is None:
        print(bundle["text/plain"])
        return
    from IPython.display import display

    shown = display(bundle, raw=True, display_id=ledger.finished or None)
    if ledger.finished:
        outdated = _bundle(Ledger(), "○", "Out of date", "other cells have run since: run this one again")
        session.on_change(lambda: shown.update(outdated, raw=True))


def _bundle(ledger: Ledger, mark: str, headline: str, detail: str) -> dict[str, Any]:
    text = f"{mark} {headline} ({detail})" if detail else f"{mark} {headline}"
    colour = _COLOURS[mark]
    html = (
        f'<div style="border-left: 3px solid {colour}; padding: 2px 10px; margin: 2px 0">'
        f'<span style="color: {colour}">{mark}</span> <b>{escape(headline)}</b>'
        f'<span style="opacity: 0.7; margin-left: 1em">{escape(detail)}</span></div>'
    )
    return {MIME_TYPE: ledger.to_json(), "text/html": html, "text/plain": text}
