"""Reads the model that a worker's settings name, with `spec.model.configOverrides` applied."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pd_engine.checkpoint.files import ModelFiles, locate
from pd_engine.checkpoint.options import load_failed
from pd_engine.models.config import ModelConfig, parse_config
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings

MAX_OVERRIDES_BYTES = 16_384


def read_model(settings: WorkerSettings) -> tuple[ModelFiles, ModelConfig]:
    """An override that nothing reads is refused, so that a misspelt key cannot pass unnoticed."""
    overrides = _decoded(settings.config_overrides)
    files = replace(locate(settings.model, settings.model_revision), overrides=overrides)

    def parse(files: ModelFiles) -> ModelConfig:
        return parse_config(
            files.config(),
            settings.dtype,
            settings.max_context_tokens,
            settings.kv_cache_dtype,
            settings.quantize,
        )

    config = parse(files)
    # The parser refuses nonsense in any key that it reads, so a key that may hold it is not read.
    for key, spoiled in _with_one_key_spoiled(overrides):
        try:
            parse(replace(files, overrides=spoiled))
        except FatalError:
            continue
        raise load_failed(
            f"spec.model.configOverrides: {key} has no effect on this model; check its spelling, "
            "and where the model's config.json keeps that option"
        )
    return files, config


def _decoded(text: str) -> dict[str, Any]:
    try:
        overrides = json.loads(text or "{}") if len(text) <= MAX_OVERRIDES_BYTES else None
    except (ValueError, RecursionError):
        overrides = None
    if not isinstance(overrides, dict):
        expected = f"a JSON object of at most {MAX_OVERRIDES_BYTES} bytes"
        raise FatalError(Cause.INVALID_SETTINGS, f"PDCLUSTER_CONFIG_OVERRIDES must be {expected}")
    return overrides


def _with_one_key_spoiled(
    overrides: Mapping[str, Any], depth: int = 3
) -> Iterator[tuple[str, dict[str, Any]]]:
    """No option lies deeper than `text_config.rope_parameters.factor`."""
    for key, value in overrides.items():
        if isinstance(value, dict) and depth > 1:
            for path, spoiled in _with_one_key_spoiled(value, depth - 1):
                yield f"{key}.{path}", {**overrides, key: spoiled}
        else:
            yield key, {**overrides, key: "nonsense"}
