"""Reading JSON with errors that name the file, and writing so that a file is either whole or as it was."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from uuid import uuid4

from ..errors import LabkitError


def read_json(path: Path, kind: str) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, json reads past a BOM
    except OSError as error:
        raise LabkitError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LabkitError(f"{path} is not a {kind}: it is not JSON ({error})") from error


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Whatever is wrong with the shape of a document becomes one error that names its file."""
    try:
        yield
    except LabkitError:
        raise
    except KeyError as error:
        raise LabkitError(f"{path} is not a {kind}: it lacks the key {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise LabkitError(f"{path} is not a {kind}: {error}") from error


def require_format(path: Path, document: dict[str, Any], known: int) -> None:
    if document["format"] != known:
        raise LabkitError(f"{path} has format {document['format']!r}, and this labkit reads format {known}")


def make_folder(folder: Path) -> None:
    """Also proves that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except FileExistsError as error:
        raise LabkitError(f"{folder} is a file, expected a folder") from error
    except OSError as error:
        raise LabkitError(f"cannot write to {folder}: {error.strerror}") from error


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_whole(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".{uuid4().hex}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise LabkitError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
