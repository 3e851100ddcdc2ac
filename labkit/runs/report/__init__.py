"""report.html, one file that needs no script and no network, and junit.xml for a CI system to show."""

import re
from base64 import b64encode
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from bs4 import BeautifulSoup
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from nbconvert.filters import ansi2html
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from ..results import Results, Run, Status, abridge, as_sweeps, tagged, tally
from .plots import Plot, plot_metric

_MOST_BYTES = 9_500_000  # mail takes 10 MB
_MOST_VERDICT_BYTES = 7_000_000  # beyond this only what failed is detailed, which leaves room for notebooks
_LONGEST_TEXT = 4000  # characters of a run's message, conclusion or basis
_MOST_PLOTS = 150  # of sweeps' metrics, at about 15 kB each
_SHORT_SWEEP = 4
_LONGEST_OUTPUT = 40_000  # characters. One long log must not crowd its notebook out of the report
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/svg+xml", "image/gif")
_ACTIVE_TAGS = ("script", "iframe", "object", "embed", "link", "meta", "base")
# XML 1.0 cannot hold these even when escaped, and an exception's text may have them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class _Group:
    """A sweep, or a run that stands alone."""

    runs: list[Run]
    plots: list[Plot]
    unplotted: int


def render_report(results: Results) -> str:
    results = results.replace(runs=as_sweeps(results.runs))
    # Every string is escaped, unless `markup` has made it into HTML.
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        results=results,
        machine=results.machine,
        number={run.output: number for number, run in enumerate(results.runs, 1)},
        key_plots=_key_plots,
        markup={"image": _image, "markdown": _markdown, "code": _code, "output": _output},
        tally=tally,
    )
    environment.filters["abridged"] = lambda text: abridge(text, _LONGEST_TEXT)
    environment.tests["objected_to"] = lambda run: results.objection(run) is not None
    groups = _group(results.runs)
    page = environment.get_template("page.html.j2")
    parts = environment.get_template("notebook.html.j2").make_module()

    brief = _size(page.render(groups=groups, shown={}, brief=False)) > _MOST_VERDICT_BYTES
    room = _MOST_BYTES - _size(page.render(groups=groups, shown={}, brief=brief))
    shown = {}
    for run in _worth_showing(results, groups):
        pieces = {"plots": parts.plots(run), "notebook": parts.notebook(run)}  # type: ignore[attr-defined]
        if (size := sum(map(_size, pieces.values()))) <= room:
            shown[run.output] = pieces
            room -= size
    return page.render(groups=groups, shown=shown, brief=brief)


def _size(html: str) -> int:
    return len(html.encode(errors="backslashreplace"))


def _group(runs: list[Run]) -> list[_Group]:
    members: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        members.setdefault(("sweep", run.notebook) if run.swept else ("run", run.output), []).append(run)
    sweeps = sum(len(each) > 1 for each in members.values())
    return [_sweep(each, _MOST_PLOTS // sweeps) if len(each) > 1 else _Group(each, [], 0) for each in members.values()]


def _sweep(runs: list[Run], most_plots: int) -> _Group:
    # What failed comes first. Metrics that are named after the swept value have one point each, and come last.
    counts = Counter(name for run in runs for name in run.metrics)
    metrics = sorted(counts, key=lambda name: (not any(run.fails_on(name) for run in runs), -counts[name]))
    return _Group(runs, [plot_metric(runs, name) for name in metrics[:most_plots]], len(metrics[most_plots:]))


def _worth_showing(results: Results, groups: list[_Group]) -> list[Run]:
    """The most wanted first: each group's first run, then the runs that did not pass, then the rest of short sweeps."""
    firsts = [group.runs[0] for group in groups]
    failures = [run for run in results.runs if results.objection(run)]
    others = [run for group in groups if len(group.runs) <= _SHORT_SWEEP for run in group.runs]
    wanted = {run.output: run for run in [*firsts, *failures, *others]}
    return [run for run in wanted.values() if any(cell.get("execution_count") for cell in run.executed.cells)]


def _key_plots(notebook: NotebookNode) -> list[NotebookNode]:
    outputs = [output for cell in tagged(notebook, "key-plot") for output in cell.outputs]
    return [output for output in outputs if any(kind in output.get("data", {}) for kind in _IMAGE_TYPES)]


def _code(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)).rstrip())


def _markdown(source: str, folder: Path, attachments: dict | None = None) -> Markup:
    """Pictures that are attached, or lie in `folder`, are embedded."""
    renderer = IPythonRenderer(
        escape=False, embed_images=True, exclude_anchor_links=True, path=str(folder), attachments=attachments
    )
    try:
        return _inert(MarkdownWithMath(renderer).render(source))
    except (InvalidNotebook, OSError):  # a picture that cannot be read must not cost the report
        return _preformatted(source)


def _output(item: NotebookNode, folder: Path) -> Markup:
    if item.output_type == "stream":
        return _preformatted(item.text, item.name)
    if item.output_type == "error":
        return _preformatted("\n".join(item.traceback), "error")
    if any(kind in item.data for kind in _IMAGE_TYPES):
        return _image(item)
    if "text/html" in item.data:
        return _inert(item.data["text/html"])
    if "text/markdown" in item.data:
        return _markdown(item.data["text/markdown"], folder)
    return _preformatted(item.data.get("text/plain", ""))


def _image(item: NotebookNode) -> Markup:
    kind = next(kind for kind in _IMAGE_TYPES if kind in item.data)
    # A notebook holds SVG as text, and the other types in base64.
    encoded = b64encode(item.data[kind].encode()).decode() if kind == "image/svg+xml" else item.data[kind]
    width = item.metadata.get(kind, {}).get("width")  # set when the picture has two pixels per point
    return Markup('<img src="data:{};base64,{}" alt="{}"{}>').format(
        kind,
        "".join(encoded.split()),
        item.data.get("text/plain", ""),
        Markup(' width="{}"').format(width) if width else "",
    )


def _preformatted(text: str, kind: str = "") -> Markup:
    html = Markup(ansi2html(abridge(text.rstrip(), _LONGEST_OUTPUT)))  # ansi2html escapes
    return Markup('<pre class="{}">{}</pre>').format(kind, html)


def _inert(html: str) -> Markup:
    """Parsing closes the tags that a fragment leaves open. The page's policy blocks whatever else could run or load."""
    fragment = BeautifulSoup(f"<div>{html}</div>", "html.parser")
    for tag in fragment.find_all(_ACTIVE_TAGS):
        tag.extract()
    for picture in fragment.select('img:not([src^="data:"])'):
        picture.replace_with(f"[{picture.get('alt') or 'picture'}]")
    return Markup(str(fragment))


def render_junit(results: Results) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="labkit", timestamp=f"{results.started:%Y-%m-%dT%H:%M:%S}")
    suite.extend([_test_case(run, results.objection(run)) for run in results.runs])
    suite.set("time", f"{results.seconds:.3f}")
    suite.set("tests", str(len(results.runs)))
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))

    indent(root)
    xml = _FORBIDDEN.sub("\ufffd", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'


def _test_case(run: Run, objection: str | None) -> Element:
    case = Element("testcase", classname="labkit", name=run.name, time=f"{run.seconds:.3f}")
    if objection is not None:
        tag = "error" if run.gave_no_verdict else "failure"
        SubElement(case, tag, type=run.status, message=objection).text = objection
    elif run.status == Status.SKIPPED:
        SubElement(case, "skipped", message=run.message or "")

    lines = [f"parameter {name} = {value!r}" for name, value in run.parameters.items()]
    lines += [f"{name} = {metric.value_text}" for name, metric in run.metrics.items()]
    lines += [f"skipped: {reason}" for reason in run.skipped]
    if run.baseline:
        lines += [f"changed since the baseline: {change}" for change in run.baseline.changes]
        lines += [f"{name}: {each.verdict} ({each.detail})" for name, each in run.baseline.metrics.items()]
    lines.append(f"to run it again: {run.command}")
    SubElement(case, "system-out").text = "\n".join(lines)
    return case
