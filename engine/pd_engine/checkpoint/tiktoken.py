"""Rewrites Kimi's tiktoken vocabulary as a `tokenizer.json`, which the rest of the engine reads."""

import json
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

VOCABULARY_FILE = "tiktoken.model"
TOKENIZER_CLASS = "TikTokenTokenizer"
"""The file does not say how text is split. This name in the tokenizer's config means Kimi's way."""
MOST_BYTES = 32 * 2**20
MOST_TOKEN_BYTES = 1024

_RESERVED_TOKENS = 256
_MOST_ADDED_TOKENS = 4096
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_PIECES = (
    r"\p{Han}+",
    *(
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    ),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
SPLIT_PATTERN = "|".join(_PIECES)

# A byte-level vocabulary spells each byte that is not a visible Latin-1 character from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLINGS = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE)}


def tokenizer_json(vocabulary: bytes, tokenizer_config: Mapping[str, Any]) -> bytes:
    """Raises ValueError with the reason."""
    ranks = _ranks(vocabulary)
    # tiktoken joins the two neighbours that make the token of the lowest rank, wherever it is cut.
    merges = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    split = {"pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated", "invert": False}
    as_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    tokenizer = {
        "version": "1.0",
        "added_tokens": _added_tokens(tokenizer_config.get("added_tokens_decoder", {}), len(ranks)),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Split"} | split, as_bytes],
        },
        "decoder": as_bytes,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": merges},
    }
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")).encode()


def _ranks(vocabulary: bytes) -> dict[str, int]:
    if len(vocabulary) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES} bytes")
    ranks: dict[str, int] = {}
    for rank, line in enumerate(filter(None, vocabulary.splitlines())):
        encoded, _, number = line.partition(b" ")
        token = b64decode(encoded).decode("latin-1").translate(_SPELLINGS)
        if number != b"%d" % rank or token in ranks or not 0 < len(token) <= MOST_TOKEN_BYTES:
            wanted = f"a new token of up to {MOST_TOKEN_BYTES} bytes in base64, and then {rank}"
            raise ValueError(f"entry {rank + 1} must be {wanted}")
        ranks[token] = rank
    return ranks


def _added_tokens(named: object, first: int) -> list[dict[str, object]]:
    """The ids after the vocabulary are reserved, and only some have names. None may be left out."""
    tokens = {first + offset: _reserved(first + offset) for offset in range(_RESERVED_TOKENS)}
    for key, entry in named.items() if isinstance(named, dict) else ():
        number = int(key)
        has_text = isinstance(entry, dict) and isinstance(entry.get("content"), str)
        if not (has_text and first <= number < first + _MOST_ADDED_TOKENS):
            raise ValueError(f"added token {number} needs a content, and an id just after the last")
        tokens[number] = {"content": entry["content"], "special": bool(entry.get("special"))}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": number, **tokens.get(number, _reserved(number)), **exact}
        for number in range(first, max(tokens) + 1)
    ]


def _reserved(number: int) -> dict[str, object]:
    return {"content": f"<|reserved_token_{number}|>", "special": True}
