"""A check-up as text for a terminal, and as HTML for a notebook."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING

from ...errors import printable

if TYPE_CHECKING:
    from .results import Checkup, Finding

_SHOWN_OF_A_KIND = 3  # a wrong config is found in every matrix, and must not bury the one NaN
_LABEL_WIDTH = 15
_LEFT = 'style="text-align: left; vertical-align: top"'


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def as_text(checkup: "Checkup") -> str:
    lines = [_title(checkup), *(f"{name:<{_LABEL_WIDTH}}{fact}" for name, fact in checkup.detected.items())]
    for severity, kind, place, message in _rows(checkup):
        lines += ["", f"{severity}: {kind}", f"  {place}", f"  {message}"] if kind else [f"  {message}"]
    lines += ["", *(f"{name:<{_LABEL_WIDTH}}{caveat}" for name, caveat in _caveats(checkup)), "", _verdict(checkup)]
    # A key or a config may hold escape sequences, which a terminal would obey.
    return "\n".join(map(printable, lines))


def as_html(checkup: "Checkup") -> str:
    def table(rows: list[tuple[str, ...]], *header: str) -> str:
        head = "".join(f"<th {_LEFT}>{name}</th>" for name in header)
        body = "".join("<tr>" + "".join(f"<td {_LEFT}>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if rows else ""

    return (
        f"<p><b>{escape(_title(checkup))}.</b> {_verdict(checkup)}</p>"
        + table(list(_rows(checkup)), "severity", "kind", "where", "what")
        + table([*checkup.detected.items(), *_caveats(checkup)])
    )


def _title(checkup: "Checkup") -> str:
    return f"Check-up of {checkup.source}" + (f" against {checkup.original}" if checkup.original else "")


def _verdict(checkup: "Checkup") -> str:
    counts = Counter(finding.severity for finding in checkup.findings)
    found = ", ".join(counted(count, severity) for severity, count in counts.items()) or "no findings"
    if checkup.broken:
        return f"This would break a run: {found}."
    if checkup.not_checked:
        return f"Part of it was not checked, as labkit does not know its format. The rest has {found}."
    return f"Nothing found that would break a run: {found}."


def _rows(checkup: "Checkup") -> Iterator[tuple[str, str, str, str]]:
    kinds: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in checkup.findings:
        kinds[finding.severity, finding.kind].append(finding)
    for (severity, kind), findings in kinds.items():
        for finding in findings[:_SHOWN_OF_A_KIND]:
            yield severity, kind, place_of(finding), finding.message
        if rest := findings[_SHOWN_OF_A_KIND:]:
            yield "", "", "", f"... and {len(rest):,} more {kind}: .findings and --json have them all."


def place_of(finding: "Finding") -> str:
    tensor = f"{finding.tensor}{list(finding.position) or ''}"
    return " in ".join(filter(None, (tensor, finding.shard)))


def _caveats(checkup: "Checkup") -> list[tuple[str, str]]:
    unchecked = list(checkup.not_checked[:_SHOWN_OF_A_KIND])
    if rest := checkup.not_checked[_SHOWN_OF_A_KIND:]:
        unchecked.append(f"... and {len(rest):,} more: .not_checked and --json have them all")
    lists = {"not checked": unchecked, "not read": checkup.not_read, "not ruled out": checkup.not_ruled_out}
    return [(name, each) for name, caveats in lists.items() for each in caveats]
