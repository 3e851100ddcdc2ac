"""Every request to the Hugging Face hub, and its refusals in plain words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    HfFileMetadata,
    HfFileSystem,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from ..errors import LabkitError
from .config import CONFIG


class NoSuchFile(LabkitError):
    """The model is there, but without this file."""

    @classmethod
    def of(cls, location: str, name: str) -> "NoSuchFile":
        return cls(f"{location} on the hub has no file {name} (HTTP 404)")


class Unreachable(LabkitError):
    """The hub gave no answer, or offline mode kept it from being asked."""


class Remote:
    """A repository at the commit that its revision names now, so that files of two commits never mix."""

    def __init__(self, repository: str, revision: str, location: str) -> None:
        self.repository = repository
        self._location = location
        self._failures: dict[str, LabkitError] = {}
        try:
            self.snapshot = Path(hf_hub_download(repository, CONFIG, revision=revision)).parent
        except Exception as error:  # the HTTP client's errors share no base with the hub's or the disk's
            not_local = f"It was taken for a hub id because there is no folder {os.path.abspath(repository)}"
            raise self._refusal(CONFIG, f"{_cause(error)}. {not_local}") from error
        self.commit = self.snapshot.name

    def download(self, name: str) -> Path:
        """The whole file, into the hub's own cache."""
        with self._explained(name):
            return Path(hf_hub_download(self.repository, name, revision=self.commit))

    def describe(self, name: str) -> HfFileMetadata:
        with self._explained(name):
            return get_hf_file_metadata(self._url(name), retry_on_errors=True)

    def serves_ranges(self, name: str) -> bool:
        """Told by the status alone. The file system would first take all of the wrong answer into memory."""
        headers = build_hf_headers(headers={"Range": "bytes=0-0"})
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with self._explained(name):
            with http_stream_backoff("GET", self._url(name), headers=headers, timeout=timeout) as answer:
                hf_raise_for_status(answer)
            return answer.status_code == HTTPStatus.PARTIAL_CONTENT and self._is_listed(name)

    def read(self, name: str, wanted: range) -> bytes:
        with self._explained(name):
            data: bytes = self._files.cat_file(self._path(name), wanted.start, wanted.stop, cache_type="none")
        if len(data) != len(wanted):
            raise self._refusal(name, f"the server sent {len(data):,} bytes for a range of {len(wanted):,}. Try again")
        return data

    @cached_property
    def _files(self) -> HfFileSystem:
        return HfFileSystem(skip_instance_cache=True)  # a shared one would remember a refusal past a login

    def _url(self, name: str) -> str:
        return hf_hub_url(self.repository, name, revision=self.commit)

    def _path(self, name: str) -> str:
        return f"{self.repository}@{self.commit}/{name}"

    def _is_listed(self, name: str) -> bool:
        """A mirror may serve files without the listings that the file system needs, and keeps for later."""
        try:
            self._files.info(self._path(name))
        except Exception as error:
            if _status(error) in (401, 403, 404):
                return False
            raise
        return True

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        if name in self._failures:  # a check-up asks again for each tensor, and would sit through the retries each time
            raise self._failures[name].with_traceback(None)
        try:
            yield
        except Exception as error:
            # A mirror may not say what it did not find, but once the config has come it cannot be the model.
            if _status(error) == HTTPStatus.NOT_FOUND:
                self._failures[name] = NoSuchFile.of(self._location, name)
            else:
                kind = Unreachable if _status(error) is None else LabkitError
                self._failures[name] = kind(str(self._refusal(name, _cause(error))))
            raise self._failures[name] from error

    def _refusal(self, name: str, cause: str) -> LabkitError:
        return LabkitError(f"cannot get {name} of {self._location} from the hub: {cause}")


def _root(error: BaseException) -> BaseException:
    """The hub's client reports a refusal as a file not found locally, which reads like another fault."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    error = _root(error)
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    error = _root(error)
    status = _status(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on (HF_HUB_OFFLINE) and the cache does not hold it"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot use the cache at {constants.HF_HUB_CACHE} (HF_HUB_CACHE moves it): {error.strerror}"
    if status is None:
        return f"the connection or the download failed ({type(error).__name__}: {error})"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated (HTTP {status}). Accept its terms on its page, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"there is no such revision (HTTP {status}): expected a branch, a tag or a commit after the @"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the repository has no such file (HTTP {status}). labkit reads safetensors with a {CONFIG}, not GGUF"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        advice = "Check the spelling, also of any revision, or run `hf auth login` if it is private"
        return f"there is no such model (HTTP {status}). {advice}"
    if status in (401, 403):
        return f"access was refused (HTTP {status}). Check the spelling, your token's permissions and any proxy"
    return f"the server answered HTTP {status}"
