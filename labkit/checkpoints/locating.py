"""What the user typed, as a source."""

import os
import re
from pathlib import Path

import torch

from ..errors import LabkitError
from .config import CONFIG
from .samples import PREFIX, Sample
from .sources import SHARD_SUFFIX, Folder, Source, os_errors, refuse_unread_weights, stays_inside

Location = str | os.PathLike[str]

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_OF_THE_MODEL = re.compile(r"config\.json|README\.md|model(?:-[0-9]+-of-[0-9]+)?\.safetensors(?:\.index\.json)?")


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
    found = read_hub_id(source) if isinstance(source, str) else None
    if found is None:
        expected = f"a folder, a {SHARD_SUFFIX} file, a hub id such as owner/name, or {PREFIX}NAME"
        here = "" if path.is_absolute() else f" in {Path.cwd()}"
        message = f"{path} does not exist{here}: expected {expected}"
        if isinstance(source, str) and _is_hub_id(source.strip()):
            message += f". It was taken for a path because {path.parent} is a folder: the hub's is hf://{path}"
        raise LabkitError(message)
    from .hub import Hub  # its imports are slow, and a folder needs none of them

    return Hub(*found)


def read_hub_id(text: str) -> tuple[str, str] | None:
    """The repository and revision of `owner/name[@REVISION]` or of a hub URL. None for a path."""
    text = text.strip()
    if _URL.match(text):
        repository, revision = _read_url(text)
    else:
        repository, at, revision = (word.strip() for word in text.partition("@"))
        # A misspelt path must not be sent to the hub, where a stranger may have a model of that name.
        if not _is_hub_id(repository) or (not at and os.path.isdir(repository.partition("/")[0])):
            return None
        revision = revision if at else "main"
    if not stays_inside(revision):  # it becomes a file's name in the hub's cache
        expected = "a branch, a tag or a commit after the @"
        raise LabkitError(f"{repository}@{revision} names no revision: expected {expected}")
    return repository, revision


def _read_url(url: str) -> tuple[str, str]:
    from huggingface_hub import constants, parse_hf_uri

    address = re.sub(r"[?#].*|(?<=://)[^/]*@|(?<![^/])www\.", "", url)  # a query or a user's name may hold a token
    expected = "expected a model's page, such as https://huggingface.co/owner/name or its /tree/REVISION"
    try:
        uri = parse_hf_uri(address.removesuffix(".git").replace("/commit/", "/tree/"), constants.ENDPOINT)
    except ValueError:
        raise LabkitError(f"{address} is no model on the Hugging Face hub: {expected}") from None
    if uri.type != "model":
        raise LabkitError(f"{address} is a {uri.type}: {expected}")
    if uri.path_in_repo and not _OF_THE_MODEL.fullmatch(uri.path_in_repo):
        raise LabkitError(f"{address} names {uri.path_in_repo}, and only a repository's own model is read: {expected}")
    return uri.id, uri.revision or "main"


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
