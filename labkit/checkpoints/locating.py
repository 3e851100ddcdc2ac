"""What the user typed, as a source."""

import os
from pathlib import Path

import torch

from ..errors import LabkitError
from .config import CONFIG
from .samples import PREFIX, Sample
from .sources import SHARD_SUFFIX, Folder, Source, os_errors, refuse_unread_weights, stays_inside

Location = str | os.PathLike[str]


def locate(source: Location, device: torch.device) -> Source:
    """The device matters only to a sample, whose size follows it."""
    if isinstance(source, str) and source.strip().lower().startswith(PREFIX):
        return Sample(source.strip()[len(PREFIX) :], device)
    path = read_path("source", source)
    with os_errors(f"cannot read {path}"):
        if path.is_dir():
            return Folder(path)
        if path.is_file():
            return _beside(path)
    repository, at, revision = (word.strip() for word in os.fspath(source).partition("@"))
    if isinstance(source, str) and _is_hub_id(repository):
        if at and not stays_inside(revision):  # it becomes a file's name in the hub's cache
            raise LabkitError(f"{source!r} names no revision: expected a branch, a tag or a commit after the @")
        from .hub import Hub  # its imports are slow, and a folder needs none of them

        return Hub(repository, revision or "main")
    expected = f"a folder, a {SHARD_SUFFIX} file, a hub id such as owner/name, or {PREFIX}NAME"
    raise LabkitError(f"{path} does not exist: expected {expected}")


def read_path(name: str, typed: object) -> Path:
    text = os.fspath(typed) if isinstance(typed, os.PathLike) else typed
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise LabkitError(f"{name} is {typed!r}: expected a path")
    return Path(os.path.expanduser(text if os.path.exists(text) else text.strip()))


def _beside(file: Path) -> Folder:
    refuse_unread_weights(file)
    if file.suffix.lower() != SHARD_SUFFIX:
        raise LabkitError(f"{file} is not a {SHARD_SUFFIX} file: give one, or the folder that holds {CONFIG}")
    return Folder(file.parent, file.name)


def _is_hub_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return "/" in text and not text.lower().endswith(SHARD_SUFFIX)
