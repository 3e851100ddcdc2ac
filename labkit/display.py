"""How results read: the one table, for a terminal and for a notebook, and counts and lists in words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from .errors import printable

_MOST_NAMED = 8  # runs of numbers
_CELL = "text-align: left; vertical-align: top"


@dataclass(frozen=True, repr=False)
class Table:
    """Its cells may hold any string, and stay text."""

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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[object], last: str = "and") -> str:
    """Such as "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(map(str, items[:-1])), str(items[-1])]))


def spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as "0..2, 5", which is how layers are typed."""
    return (
        ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in _runs(sorted(numbers))) or "none"
    )


def named(noun: str, numbers: Sequence[int]) -> str:
    """Such as "token 3" or "tokens 0 to 4, 9". The numbers rise."""
    runs = _runs(numbers)
    shown = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_NAMED]]
    rest = sum(map(len, runs[_MOST_NAMED:]))
    return f"{noun}{'s' * (len(numbers) != 1)} {', '.join(shown)}" + (f" and {rest:,} more" if rest else "")


def _runs(numbers: Iterable[int]) -> list[list[int]]:
    return [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
