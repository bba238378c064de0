"""Finds a model's files, in a folder or on the Hugging Face Hub, and fetches only those it needs.

The small files come first, so that a model which cannot run is refused before its weights download.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pd_engine.checkpoint import hub, tiktoken
from pd_engine.checkpoint.options import Options, load_failed
from pd_engine.checkpoint.quantization import QUANTIZATION_FILES, names_a_method
from pd_engine.protocol.errors import FatalError

CONFIG_NAMES = ("config.json", *QUANTIZATION_FILES)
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
_SMALL_FILES = (*ASSET_NAMES, *QUANTIZATION_FILES, _INDEX, tiktoken.VOCABULARY_FILE)
_SAFETENSORS_ONLY = "weights must be in the safetensors format"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str
    """Empty for a model that was given as a folder."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """They count as part of `config.json`, and so enter the fingerprint."""
    config_name: str = "config.json"

    def assets(self) -> dict[str, bytes]:
        converted = {}
        try:
            self._require("tokenizer.json", "only that format and Kimi's tiktoken are supported")
        except FatalError:
            if not self._has_tiktoken():
                raise
            converted["tokenizer.json"] = self._tokenizer_from_tiktoken()
        assets = {name: self._read(name) for name in ASSET_NAMES if (self.folder / name).exists()}
        assets |= converted
        if self.overrides:
            assets["config.json"] = json.dumps(self.config(), sort_keys=True).encode()
        return assets

    def config(self) -> dict[str, Any]:
        """A file beside the config that states a quantization is under a key of its own name."""
        self._require(self.config_name, "is it a model in the format of `transformers`?")
        fields = self._object(self.config_name)
        for name in QUANTIZATION_FILES:
            beside = self._object(name) if (self.folder / name).exists() else {}
            if names_a_method(Options(beside, file=name)):
                fields[name] = beside
        return _merged(fields, self.overrides)

    def end_tokens(self) -> list[int]:
        """The end-of-sequence tokens of `generation_config.json` or, without it, `config.json`."""
        generation = "generation_config.json"
        config = (self.folder / generation).exists() and self._object(generation)
        tokens = (config or self.config()).get("eos_token_id")
        return [t for t in (tokens if isinstance(tokens, list) else [tokens]) if type(t) is int]

    def weights(self, downloaded: Callable[[float], None] = lambda _: None) -> list[Path]:
        """The files that `transformers` would load. Downloads those that the cache lacks.

        While it does, it tells `downloaded` the share of the files that is there.
        """

        def report(done: int, share: float) -> None:
            downloaded((done + share) / len(names))

        self._remove_abandoned_downloads()  # before, to make room
        first = self._first_weight_file()
        names = [first]
        if first.endswith(".index.json"):
            self._fetch(first, first, lambda _: None)
            names = self._indexed_files(first)
        for number, name in enumerate(names, 1):
            self._fetch(name, f"{name} ({number} of {len(names)})", partial(report, number - 1))
        self._remove_abandoned_downloads()
        return [self.folder / name for name in names]

    def _has_tiktoken(self) -> bool:
        try:
            named = self._object("tokenizer_config.json").get("tokenizer_class")
        except FatalError:
            return False
        return named == tiktoken.TOKENIZER_CLASS

    def _tokenizer_from_tiktoken(self) -> bytes:
        name, config = tiktoken.VOCABULARY_FILE, self._object("tokenizer_config.json")
        try:
            return tiktoken.tokenizer_json(self._read(name), config)
        except ValueError as error:
            raise load_failed(f"{self.name}: {name} cannot be used: {error}") from None

    def _first_weight_file(self) -> str:
        """The file that the config names, or else the single file, or else the index."""
        options = Options(self.config())
        if name := options.get("transformers_weights", str, ""):
            if not name.endswith((".safetensors", ".safetensors.index.json")):
                raise options.refusal("transformers_weights", f"is invalid: {_SAFETENSORS_ONLY}")
            return self._inside(name, "transformers_weights in config.json")
        if (self.folder / _SINGLE_FILE).exists() or not (self.folder / _INDEX).exists():
            return _SINGLE_FILE
        return _SINGLE_FILE if self.commit and self._hub_has_single_file() else _INDEX

    def _hub_has_single_file(self) -> bool:
        """If the index's files are all in the cache, they serve when the Hub does not answer."""
        cached = all((self.folder / name).exists() for name in self._indexed_files(_INDEX))
        try:
            return hub.has_file(self.name, self.commit, _SINGLE_FILE, retry=not cached)
        except FatalError:
            if cached:
                return False
            raise

    def _indexed_files(self, index: str) -> list[str]:
        weight_map = self._object(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise load_failed(f"{self.name}: {index} has no weight_map")
        return [self._inside(name, index) for name in sorted(set(map(str, weight_map.values())))]

    def _inside(self, name: str, source: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise load_failed(f"{self.name}: {source} names {name}, outside the model's folder")
        return name

    def _fetch(self, name: str, label: str, progress: Callable[[float], None]) -> None:
        if self.commit and not (self.folder / name).exists():
            progress(0)
            hub.download(self.name, self.commit, name, label, progress)
        self._require(name, _SAFETENSORS_ONLY)

    def _remove_abandoned_downloads(self) -> None:
        if self.commit:
            hub.remove_abandoned_downloads(self.folder)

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
        except (ValueError, RecursionError) as error:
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


def locate(model: str, revision: str = "", names: Sequence[str] = _SMALL_FILES) -> ModelFiles:
    """Fetches `names`. When the Hub cannot be reached, a model in the cache is used as it is."""
    try:
        if (folder := Path(model).expanduser()).is_dir():
            return ModelFiles(model, folder, commit="")
    except (OSError, RuntimeError) as error:  # not permitted, too long, or an unknown ~user
        raise load_failed(f"spec.model.name: cannot look at {model}: {error}") from None
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise load_failed(f"spec.model.name: there is no folder {model}")
    folder = hub.snapshot(model, revision, names)
    return ModelFiles(model, folder, commit=folder.name)
