"""report.html, one file that needs no script and no network, and junit.xml for a CI system to show.

The first screen's sentence and table are a notebook's own, which it gives to `labkit.summarize`.
"""

import re
from base64 import b64encode
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote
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

from ...display import counted
from ..metrics import MIME_TYPE, SELF_TEST, RunLog
from ..results import (
    Results,
    Run,
    Status,
    Verdict,
    abridge,
    as_sweeps,
    cell_error,
    cell_logs,
    is_self_test,
    tagged,
    tally,
)

_MOST_BYTES = 9_500_000  # mail takes 10 MB
_MOST_VERDICT_BYTES = 7_000_000  # beyond this only what failed is detailed, which leaves room for notebooks
_LONGEST_TEXT = 4000  # characters of a run's message, conclusion or basis
_MOST_PLOTS = 150  # of sweeps' metrics, at about 15 kB each
_SHORT_SWEEP = 4
_MOST_FAILURES = 4  # that a list spells out
_WIDEST_PLOT = 640  # pixels. Shrunk to a phone, the text of a wider one could not be read, so it scrolls
_LONGEST_OUTPUT = 40_000  # characters. One long log must not crowd its notebook out of the report
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/svg+xml", "image/gif")
_ACTIVE_TAGS = ("script", "iframe", "object", "embed", "link", "meta", "base")
# XML 1.0 cannot hold these even when escaped, and an exception's text may have them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class _Group:
    """A sweep, or a run that stands alone."""

    runs: list[Run]
    plots: list[tuple[str, str]]  # a description, and a PNG in base64
    unplotted: int


@dataclass(frozen=True)
class _Failure:
    run: Run
    text: str
    cell: int | None  # the index of the cell that shows it

    @property
    def self_test(self) -> bool:
        return self.text.startswith(SELF_TEST)


def render_report(results: Results) -> str:
    results = results.replace(runs=as_sweeps(results.runs))
    failures = sorted(
        (each for run in results.runs for each in _failures(results, run)), key=lambda each: each.self_test
    )
    groups = sorted(_group(results.runs), key=lambda group: not any(map(results.objection, group.runs)))
    # The run whose table and conclusion stand on the first screen.
    lead = next((run for run in results.runs if run.summary.table), results.runs[0] if len(results.runs) == 1 else None)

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
        subject=_subject([lead, *results.runs] if lead else results.runs),
        checks_model=any(not metric.self_test for run in results.runs for metric in run.metrics.values()),
        lead=lead,
        failures=failures,
        most_failures=_MOST_FAILURES,
        metric_cells=_metric_cells,
        is_self_test=is_self_test,
        is_blank=_is_blank,
        key_plots=_key_plots,
        markup={"image": _image, "markdown": _markdown, "code": _code, "output": _output},
        tally=tally,
    )
    environment.filters["abridged"] = lambda text, longest=_LONGEST_TEXT: abridge(text, longest)
    environment.filters["bounds"] = Run.bounds_held
    environment.tests["objected_to"] = lambda run: results.objection(run) is not None
    page = environment.get_template("page.html.j2")
    parts = environment.get_template("notebook.html.j2").make_module()

    brief = _size(page.render(groups=groups, shown={}, brief=False)) > _MOST_VERDICT_BYTES
    room = _MOST_BYTES - _size(page.render(groups=groups, shown={}, brief=brief))
    shown = {}
    for run in _worth_showing(failures, groups):
        pieces = {"plots": parts.plots(run), "notebook": parts.notebook(run)}  # type: ignore[attr-defined]
        if (size := sum(map(_size, pieces.values()))) <= room:
            shown[run.output] = pieces
            room -= size
    return page.render(groups=groups, shown=shown, brief=brief)


def _size(html: str) -> int:
    return len(html.encode(errors="backslashreplace"))


def _subject(runs: list[Run]) -> str:
    """Models, layers and card. Without `labkit.summarize`, a run's basis or its parameters may still name them."""
    layers: dict[str, list[str]] = {}
    for run in runs:
        stated = re.match(r"Weights: (.+?), layer (\d+)", run.basis or "")
        model, layer = stated.groups() if stated else (run.parameters.get("model"), run.parameters.get("layer"))
        model, layer = run.summary.model or model, run.summary.layer or layer
        if model or layer is not None:
            name = re.sub("^sample:", "synthetic sample:", str(model or ""))  # as a basis has it
            layers.setdefault(name, []).extend([] if layer is None else [str(layer)])
    models = [", ".join(filter(None, [model, _layers(own)])) for model, own in layers.items()]
    devices = [run.summary.device for run in runs if run.summary.device]
    devices = devices or [run.machine.get("card", "CPU") for run in runs if run.machine]
    others = [counted(len(models) - 2, "more model")] if models[2:] else []
    return abridge(" · ".join([*models[:2], *others, *dict.fromkeys(devices)]), 400)


def _layers(names: list[str]) -> str:
    """Where some runs took one layer and others all or a range, the one is named: it is what was asked for."""
    names = sorted(set(filter(str.isdigit, names)) or set(names), key=lambda name: name.zfill(10))
    if names == ["all"]:
        return "all layers"
    if len(names) > _SHORT_SWEEP:
        return f"{len(names)} layers from {names[0]} to {names[-1]}"
    return f"layer{'s' * (not names[0].isdigit() or len(names) > 1)} {', '.join(names)}" if names else ""


def _failures(results: Results, run: Run) -> list[_Failure]:
    """Each cause of the objection to a run, with its cell."""
    if (objection := results.objection(run)) is None:
        return []
    cells, recorded_in = run.executed.cells, _metric_cells(run)
    found = [_Failure(run, error, index) for index, cell in enumerate(cells) if (error := cell_error(cell))]
    found += [_Failure(run, _fault(run, name), recorded_in.get(name)) for name in filter(run.fails_on, run.metrics)]
    if not any(objection.startswith(each.text[:100]) for each in found):  # a crash, say, or the notebook is lost
        begun = [index for index, cell in enumerate(cells) if cell.metadata.get("papermill", {}).get("start_time")]
        found.insert(0, _Failure(run, objection, begun[-1] if begun and run.own_ending.gave_no_verdict else None))
    elif run.baseline and (missing := run.baseline.named(Verdict.MISSING)) and run.own_ending.status != Status.FAILED:
        found.append(_Failure(run, f"missing since the baseline: {', '.join(missing)}", None))
    return found


def _fault(run: Run, name: str) -> str:
    metric = run.metrics[name]
    return metric.fault(name, run.baseline.metrics[name].detail if run.baseline and not metric.failed else None)


def _metric_cells(run: Run) -> dict[str, int]:
    """Where each metric got the value that counts. If that cell's output was cleared, the cell of `finish()`."""
    cells: dict[str, int] = {}
    for index, cell in enumerate(run.executed.cells):
        for log in cell_logs(cell):
            cells |= {name: index for name in _counting(log, run) if not (log.is_verdict and name in cells)}
    return cells


def _counting(log: RunLog, run: Run) -> list[str]:
    """A name may be recorded many times. As text, NaN equals itself."""
    return [
        name
        for name, each in log.metrics.items()
        if name in run.metrics and str(each.value) == str(run.metrics[name].value)
    ]


def _group(runs: list[Run]) -> list[_Group]:
    members: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        members.setdefault(("sweep", run.notebook) if run.swept else ("run", run.output), []).append(run)
    sweeps = sum(len(each) > 1 for each in members.values())
    return [_sweep(each, _MOST_PLOTS // sweeps) if len(each) > 1 else _Group(each, [], 0) for each in members.values()]


def _sweep(runs: list[Run], most_plots: int) -> _Group:
    from .plots import plot_metric  # matplotlib takes half a second to import

    # What failed comes first. Metrics that are named after the swept value have one point each, and come last.
    failed = {name for run in runs for name in run.metrics if run.fails_on(name)}
    counts = Counter(name for run in runs for name, each in run.metrics.items() if name in failed or not each.self_test)
    metrics = sorted(counts, key=lambda name: (name not in failed, -counts[name]))
    return _Group(runs, [plot_metric(runs, name) for name in metrics[:most_plots]], len(metrics[most_plots:]))


def _worth_showing(failures: list[_Failure], groups: list[_Group]) -> list[Run]:
    """The most wanted first: what the first screen links to, each group's first run, other failures, short sweeps."""
    failed = [failure.run for failure in failures]
    firsts = [group.runs[0] for group in groups]
    others = [run for group in groups if len(group.runs) <= _SHORT_SWEEP for run in group.runs]
    wanted = {run.output: run for run in [*failed[:_MOST_FAILURES], *firsts, *failed, *others]}
    return [run for run in wanted.values() if any(cell.get("execution_count") for cell in run.executed.cells)]


def _key_plots(notebook: NotebookNode) -> list[NotebookNode]:
    outputs = [output for cell in tagged(notebook, "key-plot") if not is_self_test(cell) for output in cell.outputs]
    return [output for output in outputs if any(kind in output.get("data", {}) for kind in _IMAGE_TYPES)]


def _code(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)).rstrip())


def _markdown(source: str, folder: Path, anchor: str, attachments: dict | None = None) -> Markup:
    """Pictures that are attached, or lie in `folder`, are embedded."""
    renderer = IPythonRenderer(
        escape=False, embed_images=True, exclude_anchor_links=True, path=str(folder), attachments=attachments
    )
    try:
        fragment = _inert(MarkdownWithMath(renderer).render(source))
    except (InvalidNotebook, OSError):  # a picture that cannot be read must not cost the report
        return _preformatted(source)

    def place(name: object) -> str:
        """Within this notebook's part of the page. Jupyter's #My-heading? and GitHub's #my-heading are the same."""
        return f"{anchor}--" + re.sub(r"\W", "", unquote(str(name)).casefold())

    for target in fragment.select("h1, h2, h3, h4, h5, h6, [id], a[name]"):
        target["id"] = place(target.get("id") or target.get("name") or target.text)
    for link in fragment.select("a[href]"):
        if (address := str(link["href"])).startswith("#"):
            link["href"] = f"#{place(address)}"
        elif not address.lower().startswith(("http://", "https://", "mailto:")):
            del link["href"]  # the files beside a notebook do not travel with the report
    return Markup(str(fragment))


def _is_blank(item: NotebookNode) -> bool:
    data = item.get("data", {})
    return MIME_TYPE in data and not data.get("text/plain")


def _output(item: NotebookNode, run: Run, anchor: str) -> Markup:
    if item.output_type == "stream":
        return _preformatted(item.text, item.name)
    if item.output_type == "error":
        return _preformatted("\n".join(item.traceback), "error")
    if MIME_TYPE in item.data and (correction := _overruled(RunLog.model_validate(item.data[MIME_TYPE]), run)):
        return Markup('<p class="overruled">✗ {}</p>').format(abridge(correction, _LONGEST_TEXT))
    if any(kind in item.data for kind in _IMAGE_TYPES):
        return _image(item)
    if "text/html" in item.data:
        return Markup(str(_inert(item.data["text/html"])))
    if "text/markdown" in item.data:
        return _markdown(item.data["text/markdown"], run.folder, anchor)
    return _preformatted(item.data.get("text/plain", ""))


def _overruled(log: RunLog, run: Run) -> str | None:
    """The kernel knew no baseline, so what it showed in green may have failed since."""
    if log.is_verdict:
        return f"Not passed: {run.message}" if run.status != run.own_ending.status else None
    return (
        "; ".join(_fault(run, name) for name in _counting(log, run) if run.fails_on(name) and not log.failure) or None
    )


def _image(item: NotebookNode) -> Markup:
    kind = next(kind for kind in _IMAGE_TYPES if kind in item.data)
    # A notebook holds SVG as text, and the other types in base64.
    encoded = b64encode(item.data[kind].encode()).decode() if kind == "image/svg+xml" else item.data[kind]
    metadata = item.metadata.get(kind, {})
    # A width is set where there are more pixels than points.
    width, caption = metadata.get("width"), metadata.get("caption")
    return Markup('<figure{}><div><img src="data:{};base64,{}" alt="{}"{}></div>{}</figure>').format(
        Markup(' class="wide"') if isinstance(width, int) and width > _WIDEST_PLOT else "",
        kind,
        "".join(encoded.split()),
        item.data.get("text/plain", ""),
        Markup(' width="{}"').format(width) if width else "",
        Markup("<figcaption>{}</figcaption>").format(caption) if caption else "",
    )


def _preformatted(text: str, kind: str = "") -> Markup:
    html = Markup(ansi2html(abridge(text.rstrip(), _LONGEST_OUTPUT)))  # ansi2html escapes
    return Markup('<pre class="{}">{}</pre>').format(kind, html)


def _inert(html: str) -> BeautifulSoup:
    """Parsing closes the tags that a fragment leaves open. The page's policy blocks whatever else could run or load."""
    fragment = BeautifulSoup(f"<div>{html}</div>", "html.parser")
    for tag in fragment.find_all(_ACTIVE_TAGS):
        tag.extract()
    for picture in fragment.select('img:not([src^="data:"])'):
        picture.replace_with(f"[{picture.get('alt') or 'picture'}]")
    return fragment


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
