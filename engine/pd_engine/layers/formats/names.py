"""Matches a matrix's name against the lists in which a config says what is quantized."""

import fnmatch
import re
from collections.abc import Iterable

from pd_engine.checkpoint.options import Options
from pd_engine.layers.formats.interface import Matrix

_WRAPPER = "language_model."


class Modules:
    """A config's list of modules, whose entries are runs of whole parts of a name, with wildcards.

    So `mlp.gate` matches `model.layers.0.mlp.gate` but not `gate_proj`, and `layers.*.self_attn`
    matches all that is inside any attention.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        entries = [entry.strip(".") for entry in entries]
        self._literal = {entry for entry in entries if "*" not in entry}
        wild = [fnmatch.translate(f"*.{entry}.*") for entry in entries if "*" in entry]
        self._wild = re.compile("|".join(wild)) if wild else None

    @classmethod
    def listed(cls, options: Options, *keys: str) -> "Modules":
        return cls(entry for key in keys for entry in options.get(key, list[str], []))

    def __contains__(self, matrix: Matrix) -> bool:
        return any(map(self._matches, spellings(matrix)))

    def _matches(self, name: str) -> bool:
        if self._wild and self._wild.match(f".{name}."):
            return True
        if not self._literal:
            return False
        parts = name.split(".")
        runs = (parts[start:end] for end in range(len(parts) + 1) for start in range(end))
        return not self._literal.isdisjoint(map(".".join, runs))


def spellings(matrix: Matrix) -> list[str]:
    """A multimodal model's lists may name modules as the checkpoint does, or as `transformers` does."""
    name = matrix.name
    if not name.startswith(_WRAPPER):
        return [name]
    inner = name.removeprefix(_WRAPPER)
    return [name, inner, inner.replace("model.", f"model.{_WRAPPER}", 1)]


def is_head(matrix: Matrix) -> bool:
    """A head that is tied reads the embedding."""
    return matrix.name.endswith(("lm_head", "embed_tokens"))


def expression(options: Options, key: str, pattern: str) -> re.Pattern[str]:
    """`key` is where the config has the pattern."""
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise options.refusal(key, f"has an invalid regular expression: {error}") from None
