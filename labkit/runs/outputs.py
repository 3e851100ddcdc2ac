"""What an executed notebook says, read from its cells and their outputs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from nbformat import NotebookNode
from nbformat.v4 import new_output

from .run_log import MIME_TYPE, Ledger
from .sources import tagged

# MERGED Printed text, which a kernel sends in pieces, as a terminal would have shown it.
#
# nbclient's `coalesce_streams` takes time quadratic in a line's length, during which no timeout or Ctrl-C is seen.
# It also moves a cell's later prints above its pictures.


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


# MERGED What an executed notebook says, read from its cells and their outputs.


def read_ledger(notebook: NotebookNode) -> Ledger:
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return Ledger.merge(Ledger.from_json(output.data[MIME_TYPE]) for output in outputs if _is_ledger(output))


def read_error(notebook: NotebookNode) -> str | None:
    """One line on the exception that stopped the notebook. Leaving with `sys.exit(0)` is not an error."""
    for cell in notebook.cells:
        errors = [output for output in cell.get("outputs", []) if output.output_type == "error"]
        # Papermill knows an error that was raised from one that was only shown. A notebook run by hand does not.
        if not cell.metadata.get("papermill", {"exception": errors}).get("exception"):
            continue
        if not errors:
            # IPython only prints some errors, such as an unknown magic.
            return _one_line(" ".join(output.get("text", "") for output in cell.outputs[-1:])) or "a cell failed"
        name, message = errors[-1].ename, _one_line(errors[-1].evalue)
        if name == "SystemExit" and message in ("", "0", "None"):
            return None
        return message if name == "LabkitError" else f"{name}: {message}".removesuffix(": ")
    return None


def read_unjudged_cell(notebook: NotebookNode) -> str | None:
    """One line on a cell above `finish()` that its verdict does not cover, in a notebook that was run by hand."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    ends = [index for index, cell in enumerate(cells) if any(map(_is_verdict, cell.get("outputs", [])))]
    if not ends or not (finished := cells[ends[-1]].get("execution_count")):
        return None
    for cell in cells[: ends[-1]]:
        count = cell.get("execution_count")
        if count and count > finished:
            return f"cell [{count}] was not run before labkit.finish(), which is [{finished}]"
        if not count and "skip-execution" not in cell.metadata.get("tags", []):
            return f"a cell above labkit.finish() was never run: {abridge(_one_line(cell.source), 80)}"
    return None


def read_title(notebook: NotebookNode) -> str | None:
    markdown = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^#{1,6} +(.+)", markdown, re.MULTILINE)
    return heading[1].strip() if heading else None


def read_text(notebook: NotebookNode, tag: str) -> str | None:
    """What the cells with this tag printed or displayed."""
    outputs = [output for cell in tagged(notebook, tag) for output in cell.outputs if not _is_ledger(output)]
    texts = [output.text if output.get("name") == "stdout" else _data(output).get("text/plain") for output in outputs]
    return "\n".join(text.strip() for text in texts if text) or None


def read_key_plots(notebook: NotebookNode) -> list[NotebookNode]:
    outputs = [output for cell in tagged(notebook, "key-plot") for output in cell.outputs]
    return [output for output in outputs if any(kind.startswith("image/") for kind in _data(output))]


def abridge(text: str, longest: int) -> str:
    """Both ends stay, since either may hold the point."""
    kept = longest // 2
    return (
        text if len(text) <= longest else f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"
    )


def _data(output: NotebookNode) -> dict[str, str]:
    return output.get("data", {})


def _is_ledger(output: NotebookNode) -> bool:
    return MIME_TYPE in _data(output)


def _is_verdict(output: NotebookNode) -> bool:
    return _is_ledger(output) and bool(output.data[MIME_TYPE].get("finished"))


def _one_line(text: str) -> str:
    return " ".join(text.split())
