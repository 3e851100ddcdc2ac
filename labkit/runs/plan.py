"""From what the user typed to the jobs to run. Every usage error is found here, before a kernel starts."""

import ast
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path, PurePath
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from ..errors import LabkitError
from .copies import place_copies
from .privacy import shareable
from .sources import find_notebooks, read_notebook, suggest, tagged

# MERGED The values of `--sweep`, and the names of the runs that they make.


MOST_RUNS = 10_000  # more is a slip of the finger, and planning it would look like a hang
FORMS = "a list such as 1,16,64 or a range such as 0..47"
_LONGEST_LABEL = 32


def read_values(name: str, text: str) -> list[str]:
    """From `1,16,64`, `0..47` or both mixed, or a value on each line. A comma in brackets belongs to its value."""
    items = [item.strip() for item in re.split(r"[,\n](?![^\[({]*[\])}])", text)]
    values = [value for item in items if item for value in _expand(name, item)]
    if not values:
        raise LabkitError(f"--sweep {name} has no values: expected {FORMS}")
    return values


def _expand(name: str, item: str) -> list[str]:
    ends = re.fullmatch(r"(-?\d+) *\.\. *(-?\d+)", item)
    if ends is None:
        return [item]
    first, last = map(int, ends.groups())
    if not 0 <= last - first < MOST_RUNS:
        raise LabkitError(f"--sweep {name} {item}: a range goes upwards, and holds at most {MOST_RUNS:,} values")
    return [str(value) for value in range(first, last + 1)]


def name_run(notebook: str, point: dict[str, Any]) -> str:
    """As in 03_error_histograms-layer-5: a file name on every system."""
    labels = {name: re.sub(r"[^A-Za-z0-9.-]+", "_", PurePath(str(value)).name) for name, value in point.items()}
    return "-".join([notebook, *(f"{name}-{label.strip('_')[:_LONGEST_LABEL]}" for name, label in labels.items())])


# MERGED A notebook's parameters, and typed text converted to their types.
#
# Papermill guesses a type from the text alone: "false" stays a true string and "007" becomes 7.


_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: ast.expr  # as written, or else the default's type

    def convert(self, text: str, option: str) -> Any:
        try:
            return _convert(text, self.annotation)
        except ValueError:
            expected = ast.unparse(self.annotation)
            advice = f". A sweep is {FORMS}" if option == "--sweep" else ""
            raise LabkitError(f"{option} {self.name} expects {expected}, got {text!r}{advice}") from None


def read_parameters(notebook: NotebookNode) -> dict[str, Parameter]:
    """The assignments of the first cell tagged `parameters`, which is where papermill injects. Nothing is run."""
    cells = tagged(notebook, "parameters")
    python = TransformerManager().transform_cell(cells[0].source) if cells else ""  # magics become calls
    parameters = {}
    for statement in ast.parse(python).body:
        match statement:
            case ast.AnnAssign(target=ast.Name(name), annotation=annotation):
                parameters[name] = Parameter(name, annotation)
            case ast.Assign(targets=[ast.Name(name)], value=default):
                parameters[name] = Parameter(name, _expression(_type_of(default)))
    return parameters


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _type_of(default: ast.expr) -> str:
    try:
        value = ast.literal_eval(default)
    except ValueError:
        return "Any"
    if isinstance(value, list | tuple):
        return f"list[{' | '.join(sorted({type(item).__name__ for item in value})) or 'Any'}]"
    return "Any" if value is None else type(value).__name__


def _convert(text: str, annotation: ast.expr) -> Any:
    """Raises ValueError if the text is not of this type."""
    match annotation:
        case ast.Constant(None):
            return _choose(text, {"none": None, "null": None, "": None})
        case ast.Constant(str(quoted)):
            return _convert(text, _expression(quoted))
        case ast.BinOp(left, ast.BitOr(), right):
            return _convert_union(text, [left, right])
        case ast.Subscript(generic, ast.Tuple(arguments)):
            return _convert_generic(text, _name(generic), arguments)
        case ast.Subscript(generic, argument):
            return _convert_generic(text, _name(generic), [argument])
    return _convert_generic(text, _name(annotation), [])


def _convert_generic(text: str, name: str, arguments: list[ast.expr]) -> Any:
    if name == "optional":
        return _convert_union(text, [*arguments, ast.Constant(None)])
    if name == "union":
        return _convert_union(text, arguments)
    if name == "literal":
        choices = [ast.literal_eval(argument) for argument in arguments]
        return _choose(text, {str(choice).lower(): choice for choice in choices})
    if name in ("list", "tuple", "sequence"):
        item_types = [argument for argument in arguments if ast.unparse(argument) != "..."] or [ast.Name("Any")]
        return [_convert_union(item, item_types) for item in _items(text)]
    return _SCALARS.get(name, _guess)(text)


def _convert_union(text: str, members: list[ast.expr]) -> Any:
    # Narrow types go first, since any text is a str and any int a float.
    members = sorted(_flatten(members), key=lambda member: {"float": 1, "str": 2, "path": 2}.get(_name(member), 0))
    names = [_name(member) for member in members]
    if "str" in names and text != "None":  # "none" and "" are good strings
        members = [member for member in members if _name(member) != "none"]
    for member in members:
        with suppress(ValueError):
            return _convert(text, member)
    raise ValueError(text)


def _flatten(members: list[ast.expr]) -> list[ast.expr]:
    return [
        leaf
        for member in members
        for leaf in (_flatten([member.left, member.right]) if isinstance(member, ast.BinOp) else [member])
    ]


def _name(annotation: ast.expr) -> str:
    """`typing.List` and `list` have the same name."""
    return ast.unparse(annotation).rpartition(".")[2].lower()


def _choose(text: str, choices: dict[str, Any]) -> Any:
    key = text.strip().lower()
    if key not in choices:
        raise ValueError(text)
    return choices[key]


def _items(text: str) -> list[str]:
    """From `1,16,64`, `[bf16, nvfp4]` or a Python list."""
    value = _guess(text)
    if isinstance(value, list):
        return [str(item) for item in value]
    return [item.strip() for item in text.strip().strip("[]()").split(",") if item.strip()]


def _guess(text: str) -> Any:
    """With no type to go by: a Python literal that JSON can hold, or else the text."""
    with suppress(ValueError):
        return _choose(text, {"true": True, "false": False})
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two if it nests deeply
        return json.loads(json.dumps(ast.literal_eval(text)))
    return os.path.expanduser(text)


def _dictionary(text: str) -> dict[str, Any]:
    value = _guess(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value


_SCALARS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: _choose(text, _BOOLEANS),
    "str": os.path.expanduser,  # a quoted ~ escapes the shell
    "path": os.path.expanduser,
    "dict": _dictionary,
}


# MERGED From what the user typed to the jobs to run. Every usage error is found here, before a kernel starts.


@dataclass(frozen=True)
class Job:
    source: Path
    notebook: NotebookNode
    parameters: dict[str, Any]
    swept: tuple[str, ...]  # the names of those parameters that come from a sweep
    output: Path  # the executed copy. Its stem tells this job from every other


def plan_jobs(names: list[str], settings: Mapping[str, str], sweeps: Mapping[str, str], out: Path) -> list[Job]:
    """Notebook by notebook, and within each in sweep order: the last sweep changes fastest."""
    sources = find_notebooks(names)
    notebooks = [read_notebook(source) for source in sources]
    declared = [_declared(*pair) if settings or sweeps else {} for pair in zip(sources, notebooks, strict=True)]
    _check_names([*settings, *sweeps], declared)
    axes = _read_axes(sweeps, settings)

    drafts, stems = [], []
    for source, notebook, own in zip(sources, notebooks, declared, strict=True):
        fixed = {name: own[name].convert(text, "-p") for name, text in settings.items() if name in own}
        swept = {name: [own[name].convert(text, "--sweep") for text in axes[name]] for name in axes if name in own}
        for values in product(*swept.values()):
            point = dict(zip(swept, values, strict=True))
            drafts.append((source, notebook, fixed | point, tuple(swept)))
            stems.append(name_run(source.stem, shareable(point, fixed | point)))
    return [Job(*draft, output) for draft, output in zip(drafts, place_copies(stems, out, sources), strict=True)]


def _declared(source: Path, notebook: NotebookNode) -> dict[str, Parameter]:
    try:
        return read_parameters(notebook)
    except SyntaxError as error:
        raise LabkitError(f"{source}: line {error.lineno} of the parameters cell: {error.msg}") from error


def _check_names(names: list[str], declared: list[dict[str, Parameter]]) -> None:
    known = dict.fromkeys(chain(*declared))
    for name in names:
        if name not in known:
            advice = suggest(name, known) if known else "Assign it in a cell tagged 'parameters'."
            raise LabkitError(f"no selected notebook has the parameter {name!r}. {advice}")


def _read_axes(sweeps: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, list[str]]:
    if both := sorted(sweeps.keys() & settings.keys()):
        raise LabkitError(f"{both[0]!r} is given to both -p and --sweep")
    axes = {name: read_values(name, text) for name, text in sweeps.items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise LabkitError(f"these sweeps make {count:,} runs of a notebook, and the most is {MOST_RUNS:,}")
    return axes
