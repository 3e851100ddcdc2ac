"""report.html: one file that opens offline. The verdict, then the key plots, then the notebooks."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..outputs import read_key_plots
from ..results import Results
from . import markup


def write_report(results: Results, path: Path) -> None:
    # Every string is escaped, unless `markup` has made it into HTML.
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.j2").render(
        results=results,
        verdicts=[metric.passed for run in results.runs for metric in run.ledger.metrics.values()],
        skipped_parts=sum(len(run.ledger.skipped) for run in results.runs),
        key_plots=[read_key_plots(run.executed) for run in results.runs],
        markup=markup,
    )
    path.write_text(page, encoding="utf-8", errors="replace")
