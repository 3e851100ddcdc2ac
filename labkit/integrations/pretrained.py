"""Having transformers, an optional dependency, load from one of labkit's sources and tokenize a text."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoints.checkpoint import Source
from ..checkpoints.hub import Hub
from ..errors import LabkitError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_BYTES_PER_TOKEN = 512  # more than any takes
_SPARE_BYTES = 2**18
_FIRST_CHARACTERS = 2**16
_UNSETTLED_TOKENS = 256  # those before a cut, which what follows might have changed


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise LabkitError(f"{purpose} needs transformers: pip install 'labkit[transformers]' ({error})") from error
    return transformers


def from_pretrained(loader: Any, source: Source, **options: Any) -> Any:
    """`loader` is one of transformers' Auto classes. A checkpoint's own code never runs."""
    name, _, revision = source.pinned.partition("@") if isinstance(source, Hub) else (source.location, "", "")
    return loader.from_pretrained(name, revision=revision or "main", trust_remote_code=False, **options)


def refuse_missing(source: Source, names: Iterable[str]) -> None:
    """transformers fills what it does not find with random numbers."""
    if missing := sorted(names):
        raise LabkitError(f"transformers found no {missing[0]} in {source.location}: reading text takes a whole model")


def read_text(path: Path, tokens: int) -> tuple[str, bool]:
    """Ample for that many tokens, and whether it is all of the file."""
    from webencodings import IncrementalDecoder

    size, expected = _SPARE_BYTES + tokens * _BYTES_PER_TOKEN, "expected UTF-8, or UTF-16 with a byte order mark"
    try:
        with path.open("rb") as file:
            data = file.read(min(size, path.stat().st_size))  # since read allocates all that it is asked for
        text = IncrementalDecoder("utf-8", "strict").decode(data, final=len(data) < size)
    except (UnicodeError, OSError) as error:
        raise LabkitError(f"inputs: {path} cannot be read as text ({error}): {expected}") from None
    if "\0" in text:
        raise LabkitError(f"inputs: {path} cannot be read as text (it has NUL bytes): {expected}")
    return clean_text(text), len(data) < size


def clean_text(text: object) -> str:
    if not isinstance(text, str):
        raise LabkitError(f"text is a {type(text).__name__}: expected a string, such as a file's contents")
    cleaned = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))  # how the file was saved is no part of what it says
    if not cleaned.strip():
        raise LabkitError("the text is empty: the model needs something to read")
    return cleaned


class Tokens(NamedTuple):
    ids: Tensor  # [T]
    total: int | None  # in the whole text; None if it goes on past what was looked at


def has_tokenizer(source: Source) -> bool:
    """Without these files transformers makes up one that knows no words."""
    return source.first_of(*_TOKENIZER_FILES) is not None


def tokenize(transformers: Any, source: Source, text: str, most: int) -> Tokens:
    """The first `most` tokens. A tokenizer takes some 200 bytes for each character, so it sees little beyond them."""
    if not has_tokenizer(source):
        raise LabkitError(f"{source.location} has no tokenizer to read text with: expected {_TOKENIZER_FILES[0]} in it")
    with blamed_on_transformers(source, "load the tokenizer of"):
        tokenizer = from_pretrained(transformers.AutoTokenizer, source)
    length = _FIRST_CHARACTERS
    while True:
        with blamed_on_transformers(source, "tokenize the text for"):
            ids = tokenizer(text[:length])["input_ids"]
        if length >= len(text) or len(ids) > most + _UNSETTLED_TOKENS:
            return Tokens(torch.tensor(ids[:most], dtype=torch.int64), len(ids) if length >= len(text) else None)
        length *= 2


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Without progress bars, and without the report on the weights that were left out on purpose."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def blamed_on_transformers(source: Source, verb: str) -> Iterator[None]:
    try:
        yield
    except LabkitError:
        raise
    except Exception as error:  # it has no error class of its own
        raise LabkitError(f"transformers cannot {verb} {source.location}: {type(error).__name__}: {error}") from error
