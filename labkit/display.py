"""The one table, as text for a terminal and as HTML for a notebook. Its cells may hold any string, and stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from .errors import printable

_CELL = "text-align: left; vertical-align: top"


@dataclass(frozen=True, repr=False)
class Table:
    header: Sequence[str]  # without one, the first cell of each row is its label
    rows: Sequence[Sequence[str]]
    note: str = ""  # below the table, such as what its figures rest on

    def __repr__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, printable(self.note)] if self.note else lines)

    def _repr_html_(self) -> str:
        head = f"<thead>{_row(self.header, len(self.header))}</thead>" if self.header else ""
        body = "".join(_row(row, 0 if self.header else 1) for row in self.rows)
        note = f'<p style="opacity: 0.7; font-size: 85%">{escape(self.note)}</p>' if self.note else ""
        return f"<table>{head}<tbody>{body}</tbody></table>{note}"


def _row(cells: Sequence[str], labels: int) -> str:
    tags = ["th"] * labels + ["td"] * (len(cells) - labels)
    inside = (f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for tag, cell in zip(tags, cells, strict=True))
    return f"<tr>{''.join(inside)}</tr>"
