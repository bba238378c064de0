import json
from base64 import b64encode
from pathlib import Path

import pytest
import tiktoken
import tokenizers
from llguidance import LLTokenizer

from pd_engine.checkpoint.files import locate
from pd_engine.checkpoint.tiktoken import SPLIT_PATTERN
from pd_engine.protocol.errors import FatalError

TEXT = "It's HTTPServer's 12345 naïve 汉字abcДЖя 🙂\r\n\n  x\t \x00\x7f\xad  "
MANUAL = (Path(__file__).parents[3] / "docs" / "architecture.md").read_text()


@pytest.fixture(scope="module")
def ranks():
    """Every piece of up to five bytes of the texts' words, so most tokens can be made in many ways."""
    words = (MANUAL[:3000] + TEXT).encode().split(b" ")
    pieces = {
        (b" " + word)[start : start + size]: None
        for size in range(2, 6)
        for word in words
        for start in range(len(word) + 2 - size)
    }
    return {token: rank for rank, token in enumerate([*(bytes([b]) for b in range(256)), *pieces])}


def kimi(folder, ranks, **config):
    lines = (b"%s %d\n" % (b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(ranks) + 2: {"content": "<|im_end|>", "special": True}}
    fields = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    return locate(str(folder))


def test_a_tiktoken_vocabulary_gives_the_tokens_of_tiktoken(tmp_path, ranks):
    source = kimi(tmp_path, ranks).assets()["tokenizer.json"]
    ours, end = tokenizers.Tokenizer.from_buffer(source), len(ranks) + 2
    theirs = tiktoken.Encoding(
        "", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={"<|im_end|>": end}
    )
    text = f"{TEXT}<|im_end|>{MANUAL}"
    tokens = ours.encode(text).ids
    assert tokens == theirs.encode(text, allowed_special="all")
    assert ours.decode(tokens, skip_special_tokens=False) == text
    assert LLTokenizer(source.decode(), eos_token=end).tokenize_str(TEXT) == theirs.encode(TEXT)


@pytest.mark.parametrize(
    ("more", "config", "words"),
    [
        ({b"gap": 10**6}, {}, "tiktoken.model cannot be used: entry"),
        ({}, {"added_tokens_decoder": {"7": {"content": "a"}}}, "added token 7"),
        ({}, {"tokenizer_class": "Other"}, "has no tokenizer.json"),
    ],
)
def test_another_kind_of_vocabulary_is_refused(tmp_path, ranks, more, config, words):
    with pytest.raises(FatalError, match=words):
        kimi(tmp_path, ranks | more, **config).assets()
