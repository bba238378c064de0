"""Text to tokens and back.

Decoding goes through each token's bytes rather than the library's `decode`, which needs a token's
neighbours to know its text. So a streamed token costs one lookup, however long the answer is.
"""

import codecs
import re
from collections.abc import Container

import tokenizers

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SLICE_CHARACTERS = 32 * 1024
_PLAUSIBLE_CHARACTERS_PER_TOKEN = 6
_TOKENS_ADDED_BY_A_CUT = 32
"""Text cut in the middle of a word can take more tokens than it would whole, but not this many."""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable Latin-1 bytes as themselves, and the rest from U+0100 on."""
    printable = {byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")}
    moved = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + n): b for n, b in enumerate(moved)}


_BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    """Is safe to share between threads. Call `encode` in one: it is slow, and releases the GIL."""

    def __init__(self, tokenizer_json: bytes) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self._byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self._bytes: dict[int, bytes] = {}
        # Decoders treat a text's first token differently, so each token is decoded after this one.
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self.decode(self._anchor))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Detects a text that is far too long. It tokenizes only until it has counted `tokens`."""
        if len(text) <= max(_SLICE_CHARACTERS, tokens * _PLAUSIBLE_CHARACTERS_PER_TOKEN):
            return False
        at_least = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            part = self.encode(text[start : start + _SLICE_CHARACTERS], add_special_tokens=False)
            at_least += max(0, len(part) - _TOKENS_ADDED_BY_A_CUT)
            if at_least > tokens:
                return True
        return False

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def find(self, spelling: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(spelling)
        return token

    def spelling(self, token: int) -> str:
        """The token as tokenizer.json writes it. It is empty for ids that only pad the embedding."""
        return self._tokenizer.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        """The bytes that the token adds in the middle of a text, which may be part of a character."""
        try:
            return self._bytes[token]
        except KeyError:
            return self._bytes.setdefault(token, self._work_out_bytes(token))

    def label(self, token: int) -> str:
        """The token's name in logprobs. Tokens that are only part of a character get distinct names."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _work_out_bytes(self, token: int) -> bytes:
        both: str = self._tokenizer.decode([*self._anchor, token], skip_special_tokens=False)
        text = both[self._anchor_length :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            spelling = self.spelling(token)
            if not self._byte_level and (fallback := _FALLBACK_BYTE.fullmatch(spelling)):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


class Detokenizer:
    """Decodes an answer token by token, and holds back a character until all its bytes have come."""

    __slots__ = ("_hidden", "_partial", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._partial = b""

    def feed(self, token: int) -> str:
        if token in self._hidden:
            return ""
        raw = self._partial + self._tokenizer.bytes_of(token)
        text, used = codecs.utf_8_decode(raw, "replace", False)
        self._partial = raw[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
