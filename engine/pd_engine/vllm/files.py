"""What the adapter reads of the model's files. vLLM loads the weights by itself."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pd_engine.checkpoint.files import locate
from pd_engine.checkpoint.options import Options, load_failed
from pd_engine.protocol.assets import Assets
from pd_engine.settings import WorkerSettings

_WEIGHTS = ".safetensors", ".bin", ".pt", ".gguf"
_HASHING_THREADS = 8
_OVERRIDES = "spec.model.configOverrides"
_ROPE_FIELDS = "rope_theta", "partial_rotary_factor"
_ROPE_OBJECTS = "rope_scaling", "rope_parameters"


class ServedFiles(NamedTuple):
    assets: Assets
    """The coordinator tokenizes, so it needs these whichever engine has the weights."""
    commit: str
    digest: str
    """Covers the weights too. vLLM would read the KV of other weights with no error."""


def read_files(settings: WorkerSettings) -> ServedFiles:
    overrides = json.loads(settings.config_overrides or "{}")
    files = locate(settings.model, settings.model_revision)
    _check_overrides(files.config(), overrides)
    files = replace(files, overrides=overrides)
    config, contents = files.config(), files.assets()
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    if not files.commit:
        weights = [path for path in files.folder.iterdir() if path.suffix in _WEIGHTS]
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            hashes |= zip((path.name for path in weights), threads.map(_hash, weights), strict=True)
    digest = hashlib.sha256(repr((files.commit, sorted(hashes.items()))).encode()).hexdigest()
    vocabulary = Options(config.get("text_config") or config).positive("vocab_size", int)
    return ServedFiles(Assets(vocabulary, contents), files.commit, digest)


def _check_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    """vLLM keeps all of RoPE's settings in one object, and an override replaces an object whole."""
    if loose := [key for key in _ROPE_FIELDS if key in overrides]:
        raise load_failed(f"{_OVERRIDES}.{loose[0]}: vLLM ignores it; put it in rope_parameters")
    rope = {key: config[key] for key in _ROPE_FIELDS if key in config}
    for name in _ROPE_OBJECTS:
        rope |= config.get(name) or {}
    for name, value in overrides.items():
        old = rope if name in _ROPE_OBJECTS else config.get(name)
        is_merged = name.endswith("_config") and name != "quantization_config"
        if isinstance(old, dict) and not is_merged and (value is not None or old is rope):
            given = value if isinstance(value, dict) else {}
            if lost := {key: old[key] for key in old if key not in given}:
                raise load_failed(
                    f"{_OVERRIDES}.{name}: vLLM does not merge it with the file's, so it must "
                    f"also give {json.dumps(lost)[:300]}"
                )


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise load_failed(f"cannot read {path}: {error.strerror}") from None
