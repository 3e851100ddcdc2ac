"""junit.xml: one test case per run, for a CI system to show."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .results import Results, Run, Status

# XML 1.0 cannot hold these even when escaped, and an exception's text may have them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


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
        tag = "error" if run.ending.gave_no_verdict else "failure"
        SubElement(case, tag, type=run.status, message=objection).text = objection
    elif run.status == Status.SKIPPED:
        SubElement(case, "skipped", message=run.message or "")

    lines = [f"parameter {name} = {value!r}" for name, value in run.parameters.items()]
    lines += [f"{name} = {metric.value_text}" for name, metric in run.ledger.metrics.items()]
    lines += [f"skipped: {reason}" for reason in run.ledger.skipped]
    if run.comparison:
        lines += [f"changed since the baseline: {change}" for change in run.comparison.changes]
        lines += [f"{name}: {each.verdict} ({each.detail})" for name, each in run.comparison.findings.items()]
    lines.append(f"to run it again: {run.command}")
    SubElement(case, "system-out").text = "\n".join(lines)
    return case
