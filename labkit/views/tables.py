"""Small tables, as HTML in a notebook and as text elsewhere."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape

from .style import number


@dataclass(frozen=True, repr=False)
class Table:
    header: list[str]
    rows: list[list[str]]
    basis: str

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (self.header, *self.rows)]
        return "\n".join([*lines, self.basis])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(c)}</{tag}>' for c in cells) + "</tr>"

        body = "".join(line("td", row) for row in self.rows)
        note = f'<p style="opacity: 0.7; font-size: 85%">{escape(self.basis)}</p>'
        return f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>{note}"


def table(rows: Iterable[Mapping[str, object]], *, basis: str) -> Table:
    """One mapping of column to value for each row."""
    rows = list(rows)
    header = list(dict.fromkeys(name for row in rows for name in row))
    return Table(header, [[_text(row.get(name, "")) for name in header] for row in rows], basis)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return number(value) if isinstance(value, float) else str(value)
