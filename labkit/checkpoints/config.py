"""A checkpoint's JSON, read so that a wrong value is named together with its file, and the kinds of refusal."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import LabkitError, printable
from ..formats.checks import is_integer

CONFIG = "config.json"
LARGEST_JSON = 100_000_000  # bytes; safetensors' own limit for a header

# What save_moe has to say that no model's config has a field for goes under this key.
ADDITIONS = "labkit"
ADDITIONS_FORMAT = 2  # the newest

_LARGEST_NUMBER = 2**31
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Config:
    """A JSON object. A field that is null counts as absent, and one without a default must be present."""

    where: str
    values: Mapping[str, Any]

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def is_null(self, name: str) -> bool:
        return name in self.values and self.values[name] is None

    def not_null(self, *names: str) -> None:
        """For fields whose default stands in only where they are left out, and which no model runs with as null."""
        for name in filter(self.is_null, names):
            raise LabkitError(f"{self.where}: {name} is null: expected a value, or no such field")

    def spelling(self, *names: str) -> str:
        """The one of several names for a field that this file uses."""
        return next(filter(self.has, names), names[0])

    def agreed(self, *names: str) -> str:
        """As `spelling`, where a wrong pick would not show in the tensors. Which name wins depends on the reader."""
        first = self.spelling(*names)
        for other in filter(self.has, names):
            if self.values[other] != self.values[first]:
                raise self.refusal(other, f"the same as {first}, {reprlib.repr(self.values[first])}, or no such field")
        return first

    def integer(self, name: str, default: Any = _REQUIRED, *, least: int = 1) -> int:
        return self._read(name, default, f"an integer of at least {least}", lambda value: _counts(value, least))

    def integers(self, name: str, default: Any = _REQUIRED) -> tuple[int, ...]:
        return self._list(name, default, "a list of integers", lambda value: _counts(value, 0))

    def block(self, name: str, default: Any = _REQUIRED) -> tuple[int, int]:
        return self._list(name, default, "two positive integers", lambda value: _counts(value, 1), length=2)

    def number(self, name: str, default: Any = _REQUIRED) -> float:
        return self._read(name, default, "a number that is not negative", _is_number)

    def scales(self, name: str, default: Any = _REQUIRED) -> tuple[float, float]:
        return self._list(name, default, "two numbers", _is_number, length=2)

    def flag(self, name: str, default: Any = _REQUIRED) -> bool:
        return bool(self._read(name, default, "true or false", lambda value: value in (True, False)))

    def word(self, name: str, default: Any = _REQUIRED) -> str:
        """A string whose letter case does not matter, in lower case."""
        return self._read(name, default, "a string", lambda value: isinstance(value, str)).strip().lower()

    def strings(self, name: str) -> tuple[str, ...]:
        return self._list(name, (), "a list of strings", lambda value: isinstance(value, str))

    def section(self, name: str) -> "Config":
        """A nested object, which is empty if absent."""
        values = self._read(name, {}, "an object", lambda value: isinstance(value, dict))
        return Config(f"{self.where}, {name}", values)

    def sections(self, name: str) -> dict[str, "Config"]:
        outer = self.section(name)
        return {key: outer.section(key) for key in outer.values}

    def refusal(self, name: str, expected: str) -> LabkitError:
        return LabkitError(f"{self.where}: {name} is {reprlib.repr(self.values.get(name))}: expected {expected}")

    def unknown(self, name: str, expected: str) -> "UnknownFormat":
        """For a value that other readers may know."""
        return UnknownFormat(str(self.refusal(name, expected)))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this file in the refusal of values that came from it."""
        try:
            yield
        except LabkitError as error:
            raise LabkitError(f"{self.where}: {error}") from None

    def _read(self, name: str, default: Any, expected: str, good: Callable[[Any], bool]) -> Any:
        if not self.has(name):
            if default is _REQUIRED:
                raise LabkitError(f"{self.where} has no {name}: expected {expected}")
            return default
        if not good(self.values[name]):
            raise self.refusal(name, expected)
        return self.values[name]

    def _list(self, name: str, default: Any, expected: str, good: Callable[[Any], bool], length: int = 0) -> Any:
        def all_good(value: object) -> bool:
            return isinstance(value, list) and length in (0, len(value)) and all(map(good, value))

        items = self._read(name, default, expected, all_good)
        return None if items is None else tuple(items)


def parse_config(where: str, data: bytes) -> Config:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise LabkitError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise LabkitError(f"{where} holds a {type(values).__name__}: expected a JSON object")
    return Config(where, values)


def read_additions(config: Config) -> Config:
    additions = config.section(ADDITIONS)
    if config.has(ADDITIONS) and additions.integer("format") > ADDITIONS_FORMAT:
        raise additions.unknown("format", f"at most {ADDITIONS_FORMAT}. A newer labkit saved this checkpoint: upgrade")
    return additions


def _counts(value: Any, least: int) -> bool:
    return is_integer(value) and least <= value < _LARGEST_NUMBER


def _is_number(value: Any) -> bool:
    return (is_integer(value) or isinstance(value, float)) and 0 <= value < _LARGEST_NUMBER


class TensorError(LabkitError):
    """Knows which tensor it is about, so that the check-up can list it and go on. `kind` is a finding's."""

    def __init__(self, message: str, key: str = "", kind: str = "") -> None:
        super().__init__(message)
        self.key = key
        self.kind = kind


class UnknownFormat(TensorError):
    """A family, a quantizer or a layout that labkit does not read. The checkpoint may be healthy."""


class UnusableRounding(LabkitError):
    """The weights can be read, but the activations cannot be quantized as the checkpoint asks."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem  # without the checkpoint's path or the way out


@contextmanager
def printable_errors() -> Iterator[None]:
    """For each way into a checkpoint. A traceback also prints an error's causes, so those are escaped too."""
    try:
        yield
    except LabkitError as error:
        link: BaseException | None = error
        while link is not None:
            link.args = tuple(printable(each) if isinstance(each, str) else each for each in link.args)
            link = link.__cause__ or link.__context__
        raise
