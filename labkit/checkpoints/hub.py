"""A checkpoint on the Hugging Face hub. Files are downloaded one by one as they are asked for."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from ..errors import LabkitError
from .config import CONFIG
from .sources import Source


class Hub(Source):
    def __init__(self, repository: str) -> None:
        self.label = self.location = repository
        self._revision: str | None = None
        self._paths: dict[str, Path] = {}
        # A snapshot's folder is named after its commit. Holding on to it keeps cached and new files from two apart.
        self._revision = self.fetch(CONFIG).parent.name

    def first_of(self, *names: str) -> str | None:
        cached = next(filter(self.is_at_hand, names), None)
        return cached or next((name for name in names if self._find(name)), None)

    def fetch(self, name: str) -> Path:
        path = self._paths.get(name) or self._find(name)
        if path is None:
            raise LabkitError(f"{self.location} on the hub has no file {name} (HTTP 404)")
        self._paths[name] = path
        return path

    def is_at_hand(self, name: str) -> bool:
        return isinstance(try_to_load_from_cache(self.location, name, revision=self._revision), str)

    def _find(self, name: str) -> Path | None:
        cached = try_to_load_from_cache(self.location, name, revision=self._revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what does not exist
        try:
            return Path(hf_hub_download(self.location, name, revision=self._revision))
        except Exception as error:  # the HTTP client's errors share no base with the hub's or the disk's
            # A mirror may not say what it did not find, but once the config has come it cannot be the model.
            if isinstance(error, errors.RemoteEntryNotFoundError) or (self._revision and _status(error) == 404):
                return None
            raise LabkitError(f"cannot get {name} of {self.location} from the hub: {_cause(error)}") from error


def _status(error: BaseException) -> int | None:
    answers = [each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError)]
    return answers[0].response.status_code if answers else None


def _cause(error: BaseException) -> str:
    # The hub's client reports a refusal as "not found locally", which reads like a network fault.
    if isinstance(error, errors.LocalEntryNotFoundError):
        if error.__cause__ is None or isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            return "offline mode is on (HF_HUB_OFFLINE) and the file is not in the cache"
        error = error.__cause__
    status = _status(error)
    if status is None:
        return f"the connection or the download failed ({type(error).__name__}: {error})"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated (HTTP {status}). Accept its terms on its page, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        advice = "Check the spelling, or run `hf auth login` if it is private"
        return f"there is no such model (HTTP {status}), and no such folder here. {advice}"
    if status in (401, 403):
        return f"access was refused (HTTP {status}). Check the spelling, your token's permissions and any proxy"
    return f"the server answered HTTP {status}"
