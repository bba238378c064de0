"""Downloads from the Hugging Face Hub into its cache, and explains why a download failed.

The Hub's client is imported late, since a model in a folder does not need it.
"""

import contextlib
import fcntl
import logging
import time
from collections.abc import Callable, Sequence
from email.utils import parsedate_to_datetime
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from pd_engine.checkpoint.options import load_failed

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 600
"""The longest that one call waits in all, while the Hub asks it to come back later."""
_ABANDONED_SECONDS = 60
"""Some network file systems do not share locks, so a download that wrote this recently may be live."""


def snapshot(model: str, revision: str, names: Sequence[str]) -> Path:
    """Fetches those of `names` that the model has. The folder's name is the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch() -> str:
        return snapshot_download(model, revision=revision or None, allow_patterns=list(names))

    disable_progress_bars()
    return Path(_call(fetch, model, revision))


def has_file(model: str, commit: str, name: str, *, retry: bool) -> bool:
    from huggingface_hub import file_exists
    from huggingface_hub.errors import HfHubHTTPError

    def ask() -> bool:
        try:
            return file_exists(model, name, revision=commit)
        except HfHubHTTPError as error:
            # The client knows a missing file by a header of the Hub's, which a mirror may not send.
            if error.response.status_code in (403, 404):
                return False
            raise

    return _call(ask, model, commit, retry)


def download(
    model: str, commit: str, name: str, label: str, progress: Callable[[float], None]
) -> None:
    """Does nothing if the model has no such file. `progress` is told the share that has arrived."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch() -> None:
        with contextlib.suppress(RemoteEntryNotFoundError):
            hf_hub_download(model, name, revision=commit, tqdm_class=_progress_bar(label, progress))

    log.info("Downloading %s of %s", label, model)
    _call(fetch, model, commit)


def remove_abandoned_downloads(snapshot_folder: Path) -> None:
    """The client writes to `<blob>.<random>.incomplete`, which a killed process leaves behind."""
    repository = snapshot_folder.parent.parent
    for partial in repository.glob("blobs/*.*.incomplete"):
        blob = partial.with_name(partial.name.partition(".")[0])
        lock = repository.parent / ".locks" / repository.name / f"{blob.name}.lock"
        # A live download holds the lock, another rank may be first, and a cache may be read-only.
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if lock.exists():
                fcntl.flock(held.enter_context(lock.open()), fcntl.LOCK_SH | fcntl.LOCK_NB)
            status = partial.stat()
            if blob.exists() or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
                log.info("Removed %.0f MB of an interrupted download", status.st_size / 1e6)


def _call(request: Callable[[], T], model: str, revision: str, retry: bool = True) -> T:
    waited = 0.0
    while True:
        try:
            return request()
        except Exception as error:  # the client raises from httpx, Xet and the file system alike
            wait = _seconds_to_wait(_response(error), waited) if retry else None
            if wait is None:
                raise load_failed(_explain(error, model, revision)) from None
            if waited + wait > _RETRY_SECONDS:
                raise load_failed(
                    f"{model} is not in the cache, and Hugging Face asks for a wait of more than "
                    f"{_RETRY_SECONDS} s in all (HTTP {_response(error).status_code}); a token, in "
                    "spec.model.tokenSecretRef or HF_TOKEN, raises its rate limit"
                ) from None
        log.warning("Hugging Face is busy or limits our rate; asking again in %.0f s", wait)
        time.sleep(wait)
        waited += wait


def _cause(error: Exception) -> BaseException:
    """When the Hub fails it, the client looks in the cache, and raises only that it found nothing."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error


def _response(error: Exception) -> Any:
    return getattr(_cause(error), "response", None)


def _seconds_to_wait(response: Any, waited: float) -> float | None:
    """What `Retry-After` says, as seconds or as a date. A 429 without it doubles the wait so far."""
    status = getattr(response, "status_code", None)
    if status not in (429, 503):
        return None
    told = response.headers.get("Retry-After", "").strip()
    with contextlib.suppress(ValueError):
        if told.isdecimal():
            return max(1, float(told))
        return max(1, parsedate_to_datetime(told).timestamp() - time.time())
    return min(max(1, waited), 60) if status == 429 else None


def _explain(error: Exception, model: str, revision: str) -> str:
    from huggingface_hub import errors

    token = "give a token that can read it, in spec.model.tokenSecretRef or HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"spec.model.name: {model} is neither a folder nor a Hugging Face id"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated: accept its terms on Hugging Face, and {token}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"spec.model.revision: {model} has no revision {revision}"
    if (status := getattr(_response(error), "status_code", None)) in (401, 403, 404):
        return (
            f"spec.model.name: {model} is no folder, and Hugging Face has no such model or "
            f"refuses it (HTTP {status}); check the name or, if it is private, {token}"
        )
    reason = " ".join(str(_cause(error)).split()) or type(_cause(error)).__name__
    return f"{model} is not in the cache, and its download failed: {reason}"


def _progress_bar(label: str, progress: Callable[[float], None]) -> Any:
    """Writes log lines: a rank shares its terminal with others, and a pod has none.

    For one file, Xet makes a bar of the bytes received and another of those written. The log
    follows whichever is further.
    """
    from tqdm import tqdm

    logged_at, furthest = monotonic(), 0.0

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self._file_bytes = self.total  # Xet changes `total` as it goes.

        def update(self, n: float | None = 1) -> None:
            nonlocal logged_at, furthest
            self.n += n or 0
            furthest = max(furthest, self.n)
            if (size := self._file_bytes) and monotonic() - logged_at >= 2:
                logged_at, share = monotonic(), min(1, furthest / size)
                log.info("Downloading %s: %.0f%% of %.0f MB", label, 100 * share, size / 1e6)
                progress(share)

    return Progress
