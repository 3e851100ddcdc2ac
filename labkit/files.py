"""labkit's own files: read with errors that name the file, and written so that one is either whole or as it was."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal, TypeVar
from uuid import uuid4

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from .errors import LabkitError

_DEEPEST = 100  # levels of JSON. What copies, cleans or writes a document recurses, a few frames for each

Document = TypeVar("Document")


def bundled(name: Literal["notebooks", "data"]) -> Path:
    """A wheel holds these folders inside the package; a checkout holds them beside it."""
    package = Path(__file__).resolve().parent
    inside = package / name
    return inside if inside.is_dir() else package.parent / name


@contextmanager
def os_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabkitError(f"{failure}: {error.strerror or error}") from error


def read_model(path: Path, model: type[Document], kind: str) -> Document:
    """A JSON file as a pydantic model or a dataclass. `kind` names it in errors, as in "results file"."""
    return as_model(read_json(path, kind), model, path, kind)


def as_model(document: Any, model: type[Document], path: Path, kind: str) -> Document:
    """For JSON that has been read from `path`. A model names the formats that it reads as `format: Literal[1]`."""
    try:
        return TypeAdapter(model).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        if (first["loc"], first["type"]) == (("format",), "literal_error"):
            found, known = first["input"], first["ctx"]["expected"]
            raise LabkitError(f"{path} has format {found!r}, and this labkit reads format {known}") from None
        place = ".".join(map(str, first["loc"])) or "the document"
        raise LabkitError(f"{path} is not a {kind}: {place}: {first['msg']}") from None


def read_json(path: Path, kind: str) -> Any:
    with os_errors(f"cannot read {path}"):
        data = path.read_bytes()
    try:
        document = json.loads(data)  # from bytes, json reads past a BOM
    except ValueError as error:
        raise LabkitError(f"{path} is not a {kind}: it is not JSON ({error})") from error
    except RecursionError:
        raise _too_deep(path, kind) from None
    level = [document]
    for _ in range(_DEEPEST):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = list(chain.from_iterable(containers))
    if level:
        raise _too_deep(path, kind)
    return document


def _too_deep(path: Path, kind: str) -> LabkitError:
    return LabkitError(f"{path} is not a {kind}: it is nested more than {_DEEPEST} levels deep")


def make_folder(folder: Path) -> None:
    """Also proves that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except FileExistsError as error:
        raise LabkitError(f"{folder} is a file, expected a folder") from error
    except OSError as error:
        raise LabkitError(f"cannot write to {folder}: {error.strerror}") from error


@contextmanager
def writing_alone(target: Path, lock: Path) -> Iterator[None]:
    """Refuses while another process holds the lock, which the system releases if that process is killed."""
    held = FileLock(lock, timeout=0)
    try:
        held.acquire()
    except Timeout:
        raise LabkitError(f"another labkit is writing to {target}: wait for it, or choose another --out") from None
    except OSError as error:
        raise LabkitError(f"cannot lock {lock}: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            lock.unlink()  # while it is held: filelock rejects a lock that it wins on a deleted file
        held.release()


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_whole(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    with os_errors(f"cannot write {path}"):
        write_bytes(path.resolve(), text.encode(errors="backslashreplace"))  # resolved, so that a link stays a link


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which then takes the place of `path` in one step. No reader ever sees half of it."""
    draft = path.with_name(f".{uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
