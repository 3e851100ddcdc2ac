"""Printed text, which a kernel sends in pieces, as a terminal would have shown it.

nbclient's `coalesce_streams` takes time quadratic in a line's length, during which no timeout or Ctrl-C is seen.
It also moves a cell's later prints above its pictures.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from nbformat import NotebookNode
from nbformat.v4 import new_output


def join_streams(notebook: NotebookNode) -> None:
    for cell in notebook.cells:
        if cell.cell_type == "code":
            stretches = groupby(cell.outputs, lambda output: output.output_type == "stream")
            cell.outputs = [each for printed, outputs in stretches for each in (_join(outputs) if printed else outputs)]


def _join(outputs: Iterable[NotebookNode]) -> list[NotebookNode]:
    pieces = defaultdict(list)
    for output in outputs:
        pieces[output.name].append(output.text)
    return [new_output("stream", name=name, text=_overwritten("".join(texts))) for name, texts in pieces.items()]


def _overwritten(text: str) -> str:
    """A progress bar leaves only its last state."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
