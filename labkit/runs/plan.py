"""From what the user typed to the jobs to run. Every usage error is found here, before a kernel starts."""

import ast
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, product
from pathlib import Path, PurePath
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from ..errors import LabkitError
from ..files import bundled
from .folder import place_copies
from .privacy import shareable
from .results import read_notebook, tagged

_MOST_RUNS = 10_000  # more is a slip of the finger, and planning it would look like a hang
_FORMS = "a list such as 1,16,64 or a range such as 0..47"
_LONGEST_LABEL = 32
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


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
        fixed = {name: _typed("-p", name, text, own[name]) for name, text in settings.items() if name in own}
        swept = {
            name: [_typed("--sweep", name, text, own[name]) for text in axes[name]] for name in axes if name in own
        }
        for values in product(*swept.values()):
            point = dict(zip(swept, values, strict=True))
            drafts.append((source, notebook, fixed | point, tuple(swept)))
            stems.append(_name_run(source.stem, shareable(point, fixed | point)))
    return [Job(*draft, output) for draft, output in zip(drafts, place_copies(stems, out, sources), strict=True)]


def bundled_notebooks() -> list[Path]:
    # In a checkout the folder also collects Untitled.ipynb and 02_fused_moe-Copy1.ipynb.
    return sorted(path for path in bundled("notebooks").glob("*.ipynb") if re.fullmatch(r"\d\d_\w+", path.stem))


def typed_name(source: Path) -> str:
    """What to type for it: a bundled notebook has its name on every machine."""
    return source.stem if source in bundled_notebooks() else str(source)


def find_notebooks(names: list[str]) -> list[Path]:
    """The files meant by paths, bundled names and prefixes, each once, in the order given."""
    paths = [path for name in names for path in _find(name)] if names else bundled_notebooks()
    if not paths:
        raise LabkitError(f"there are no notebooks in {bundled('notebooks')}")
    return list({path.resolve(): path for path in paths}.values())


def _find(name: str) -> list[Path]:
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return [path]
    known = bundled_notebooks()
    matches = [notebook for notebook in known if name and notebook.name.startswith(name.lower())]
    if matches:
        return matches
    if path.is_dir():
        raise LabkitError(f"{name!r} is a folder; name its notebooks, as in {path / '*.ipynb'}")
    choices = _suggest(name, [notebook.stem for notebook in known])
    raise LabkitError(f"{name!r} is neither a file nor a bundled notebook. {choices}")


def _suggest(typed: str, names: Iterable[str]) -> str:
    names = list(names)
    nearest = get_close_matches(typed.lower(), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(names) or 'none'}."


def _check_names(names: list[str], declared: list[dict[str, ast.expr]]) -> None:
    known = dict.fromkeys(chain(*declared))
    for name in names:
        if name not in known:
            advice = _suggest(name, known) if known else "Assign it in a cell tagged 'parameters'."
            raise LabkitError(f"no selected notebook has the parameter {name!r}. {advice}")


def _read_axes(sweeps: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, list[str]]:
    if both := sorted(sweeps.keys() & settings.keys()):
        raise LabkitError(f"{both[0]!r} is given to both -p and --sweep")
    axes = {name: _read_values(name, text) for name, text in sweeps.items()}
    if (count := math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise LabkitError(f"these sweeps make {count:,} runs of a notebook, and the most is {_MOST_RUNS:,}")
    return axes


def _read_values(name: str, text: str) -> list[str]:
    """From `1,16,64`, `0..47` or both mixed, or a value on each line. A comma in brackets belongs to its value."""
    items = [item.strip() for item in re.split(r"[,\n](?![^\[({]*[\])}])", text)]
    values = [value for item in items if item for value in _expand(name, item)]
    if not values:
        raise LabkitError(f"--sweep {name} has no values: expected {_FORMS}")
    return values


def _expand(name: str, item: str) -> list[str]:
    ends = re.fullmatch(r"(-?\d+) *\.\. *(-?\d+)", item)
    if ends is None:
        return [item]
    first, last = map(int, ends.groups())
    if not 0 <= last - first < _MOST_RUNS:
        raise LabkitError(f"--sweep {name} {item}: a range goes upwards, and holds at most {_MOST_RUNS:,} values")
    return [str(value) for value in range(first, last + 1)]


def _name_run(notebook: str, point: dict[str, Any]) -> str:
    """As in 03_error_histograms-layer-5: a file name on every system."""
    labels = {name: re.sub(r"[^A-Za-z0-9.-]+", "_", PurePath(str(value)).name) for name, value in point.items()}
    return "-".join([notebook, *(f"{name}-{label.strip('_')[:_LONGEST_LABEL]}" for name, label in labels.items())])


def _declared(source: Path, notebook: NotebookNode) -> dict[str, ast.expr]:
    """The parameters' types, from the first cell tagged `parameters`, where papermill injects. Nothing is run."""
    cells = tagged(notebook, "parameters")
    try:
        statements = ast.parse(TransformerManager().transform_cell(cells[0].source) if cells else "").body
    except SyntaxError as error:
        raise LabkitError(f"{source}: line {error.lineno} of the parameters cell: {error.msg}") from error
    types = {}
    for statement in statements:
        match statement:
            case ast.AnnAssign(target=ast.Name(name), annotation=annotation):
                types[name] = annotation
            case ast.Assign(targets=[ast.Name(name)], value=default):
                types[name] = _expression(_type_of(default))
    return types


def _typed(option: str, name: str, text: str, annotation: ast.expr) -> Any:
    """Papermill would guess a type from the text alone: "false" stays a true string and "007" becomes 7."""
    try:
        return _convert(text, [annotation])
    except ValueError:
        advice = f". A sweep is {_FORMS}" if option == "--sweep" else ""
        raise LabkitError(f"{option} {name} expects {ast.unparse(annotation)}, got {text!r}{advice}") from None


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


def _convert(text: str, annotations: list[ast.expr]) -> Any:
    """To the narrowest of these types that fits, since any text is a str and any int a float. Else a ValueError."""
    members = [member for annotation in annotations for member in _members(annotation)]
    if "str" in dict(members) and text != "None":  # "none" and "" are good strings
        members = [member for member in members if member[0] != "none"]
    for name, arguments in sorted(members, key=lambda member: {"float": 1, "str": 2, "path": 2}.get(member[0], 0)):
        with suppress(ValueError):
            if name == "literal":
                return _choose(text, {str(choice).lower(): choice for choice in map(ast.literal_eval, arguments)})
            if name in ("list", "tuple", "sequence"):
                item_types = [each for each in arguments if ast.unparse(each) != "..."] or [ast.Name("Any")]
                return [_convert(item, item_types) for item in _items(text)]
            return _SCALARS.get(name, _guess)(text)
    raise ValueError(text)


def _members(annotation: ast.expr) -> list[tuple[str, list[ast.expr]]]:
    """The types that it allows, each as a name and what stands in its brackets."""
    match annotation:
        case ast.Constant(str(quoted)):
            return _members(_expression(quoted))
        case ast.BinOp(left, ast.BitOr(), right):
            return _members(left) + _members(right)
        case ast.Subscript(generic, inside) if _name(generic) == "optional":
            return [*_members(inside), ("none", [])]
        case ast.Subscript(generic, inside):
            name, arguments = _name(generic), inside.elts if isinstance(inside, ast.Tuple) else [inside]
            return list(chain(*map(_members, arguments))) if name == "union" else [(name, arguments)]
    return [(_name(annotation), [])]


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
    "none": lambda text: _choose(text, {"none": None, "null": None, "": None}),
    "int": int,
    "float": float,
    "bool": lambda text: _choose(text, _BOOLEANS),
    "str": os.path.expanduser,  # a quoted ~ escapes the shell
    "path": os.path.expanduser,
    "dict": _dictionary,
}
