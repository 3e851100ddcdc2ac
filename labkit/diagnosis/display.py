"""One description of a result, shown as text in a terminal and as HTML in a notebook."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ..errors import printable

_MOST_NAMED = 8
_TEXT_WIDTH = 110
_COLOURS = {"good": "#0072b2", "doubtful": "#e69f00", "bad": "#d55e00"}  # the headline says the same in words
_CELL = "text-align: left; vertical-align: top"


@dataclass(frozen=True)
class Card:
    headline: str
    mood: str  # a key of _COLOURS
    facts: Sequence[tuple[str, str]]  # a label and its sentences; those without any are left out
    grid: Sequence[Sequence[str]] = ()  # the first row is its header

    def text(self) -> str:
        lines = [textwrap.fill(self.headline, _TEXT_WIDTH, break_on_hyphens=False)]
        widths = [max(map(len, column)) for column in zip(*self.grid, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in self.grid]
        width = max((len(label) for label, words in self.facts if words), default=0)
        for label, words in self.facts:
            lead = f"  {label:{width}}  "
            lines += textwrap.wrap(
                words,
                _TEXT_WIDTH,
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
                break_long_words=False,
                break_on_hyphens=False,
            )
        # A file's name or keys, or a kernel's message, may hold escape sequences, which a terminal would obey.
        return "\n".join(map(printable, "\n".join(lines).split("\n")))

    def html(self) -> str:
        grid = [_row(row, len(row) if index == 0 else 0) for index, row in enumerate(self.grid)]
        facts = [_row(fact, 1) for fact in self.facts if fact[1]]
        tables = "".join(f'<table style="margin: 6px 0">{"".join(rows)}</table>' for rows in (grid, facts) if rows)
        style = f"border-left: 4px solid {_COLOURS[self.mood]}; padding-left: 10px; max-width: 760px"
        return f'<div style="{style}"><b>{escape(self.headline)}</b>{tables}</div>'


def _row(cells: Sequence[str], headers: int) -> str:
    labels = "".join(f'<th style="{_CELL}; white-space: nowrap">{escape(cell)}</th>' for cell in cells[:headers])
    values = "".join(f'<td style="{_CELL}">{escape(cell)}</td>' for cell in cells[headers:])
    return f"<tr>{labels}{values}</tr>"


def named(noun: str, numbers: Sequence[int]) -> str:
    """Such as "token 3" or "tokens 0 to 4, 9". The numbers rise."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_NAMED]]
    rest = sum(map(len, runs[_MOST_NAMED:]))
    return f"{noun}{'s' * (len(numbers) != 1)} {', '.join(shown)}" + (f" and {rest:,} more" if rest else "")


def either(names: Sequence[str]) -> str:
    """Such as "a, b or c"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if 1 <= share < 1e4 else f"{100 * share:.3g}%"
