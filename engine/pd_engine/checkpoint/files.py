"""Finds a model's files, in a folder or on the Hugging Face Hub, and fetches only those it needs.

The small files come first, so that a model which cannot run is refused before its weights download.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from pd_engine.checkpoint.options import load_failed

log = logging.getLogger(__name__)

ASSET_NAMES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str
    """Empty for a model that was given as a folder."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """They count as part of `config.json`, and so enter the fingerprint."""

    def assets(self) -> dict[str, bytes]:
        self._require("tokenizer.json", "only tokenizers in that format are supported")
        assets = {name: self._read(name) for name in ASSET_NAMES if (self.folder / name).exists()}
        if self.overrides:
            assets["config.json"] = json.dumps(self.config(), sort_keys=True).encode()
        return assets

    def config(self) -> dict[str, Any]:
        self._require("config.json", "is it a model in the format of `transformers`?")
        return _merged(self._object("config.json"), self.overrides)

    def end_tokens(self) -> list[int]:
        """The end-of-sequence tokens of `generation_config.json` or, without it, `config.json`."""
        generation = "generation_config.json"
        config = (self.folder / generation).exists() and self._object(generation)
        tokens = (config or self.config()).get("eos_token_id")
        return [t for t in (tokens if isinstance(tokens, list) else [tokens]) if type(t) is int]

    def weights(self) -> list[Path]:
        """Downloads those that the cache lacks."""
        names = [_SINGLE_FILE]
        if (self.folder / _INDEX).exists():
            weight_map = self._object(_INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise load_failed(f"{self.name}: {_INDEX} has no weight_map")
            names = sorted({str(name) for name in weight_map.values()})
        for number, name in enumerate(names, 1):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise load_failed(f"{self.name}: {_INDEX} names {name}, outside the model's folder")
            if self.commit and not (self.folder / name).exists():
                self._download(name, f"{name} ({number} of {len(names)})")
            self._require(name, "weights must be in the safetensors format")
        return [self.folder / name for name in names]

    def _download(self, name: str, label: str) -> None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        log.info("Downloading %s of %s", label, self.name)
        with _explained(self.name, self.commit), contextlib.suppress(RemoteEntryNotFoundError):
            hf_hub_download(self.name, name, revision=self.commit, tqdm_class=_progress_bar(label))

    def _require(self, name: str, hint: str) -> None:
        try:
            (self.folder / name).stat()
        except FileNotFoundError:
            raise load_failed(f"{self.name} has no {name}; {hint}") from None
        except OSError as error:
            raise load_failed(f"{self.name}: cannot read {name}: {error.strerror}") from None

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise load_failed(f"{self.name}: cannot read {name}: {error.strerror}") from None

    def _object(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self._read(name))
        except ValueError as error:
            raise load_failed(f"{self.name}: {name} is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise load_failed(f"{self.name}: {name} is not a JSON object")
        return value


def _merged(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Two objects merge key by key. Any other value, `null` included, replaces what is there."""
    merged = dict(fields)
    for key, value in overrides.items():
        both_objects = isinstance(value, dict) and isinstance(fields.get(key), dict)
        merged[key] = _merged(fields[key], value) if both_objects else value
    return merged


def locate(model: str, revision: str = "") -> ModelFiles:
    """When the Hub cannot be reached, a model that is in the cache is used as it is."""
    try:
        if (folder := Path(model).expanduser()).is_dir():
            return ModelFiles(model, folder, commit="")
    except (OSError, RuntimeError) as error:  # not permitted, too long, or an unknown ~user
        raise load_failed(f"spec.model.name: cannot look at {model}: {error}") from None
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise load_failed(f"spec.model.name: there is no folder {model}")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    with _explained(model, revision):
        patterns = [*ASSET_NAMES, _INDEX]
        folder = Path(snapshot_download(model, revision=revision or None, allow_patterns=patterns))
    return ModelFiles(model, folder, commit=folder.name)


@contextlib.contextmanager
def _explained(model: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    token = "give a token that can read it, in spec.model.tokenSecretRef or HF_TOKEN"
    try:
        yield
    except errors.HFValidationError:
        message = f"spec.model.name: {model} is neither a folder nor a Hugging Face id"
    except errors.GatedRepoError:
        message = f"{model} is gated: accept its terms on Hugging Face, and {token}"
    except errors.RevisionNotFoundError:
        message = f"spec.model.revision: {model} has no revision {revision}"
    except Exception as error:  # the Hub's client raises from httpx, xet and the file system alike
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        response = getattr(cause or error, "response", None)
        status = getattr(response, "status_code", None)
        if status in (401, 403, 404):
            message = (
                f"spec.model.name: {model} is no folder, and Hugging Face has no such model or "
                f"refuses it (HTTP {status}); check the name or, if it is private, {token}"
            )
        else:
            reason = " ".join(str(cause or error).split()) or type(cause or error).__name__
            message = f"{model} is not in the cache, and its download failed: {reason}"
    else:
        return
    raise load_failed(message)


def _progress_bar(label: str) -> Any:
    """Writes log lines: a rank shares its terminal with others, and a pod has none."""
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self._logged_at = monotonic()

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total and monotonic() - self._logged_at >= 2:
                self._logged_at = monotonic()
                percent, megabytes = 100 * self.n / self.total, self.total / 1e6
                log.info("Downloading %s: %.0f%% of %.0f MB", label, percent, megabytes)

    return Progress
