"""A tokenizer in a child process behaves as one in this process does."""

import threading

import psutil
import pytest
import tokenizers

from pd_engine.api.text.model_info import ModelInfo
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.api.text.tokenizer_process import IN_PROCESS_BYTES, load_tokenizer
from pd_engine.protocol.assets import Assets
from tests.support.fleet_waiting import until
from tests.support.scripted_api import tiny_assets

TEXT = "Héllo, wörld 🌍"


def test_a_large_tokenizer_is_not_parsed_here_and_outlives_its_process(monkeypatch):
    assets = tiny_assets()
    small = assets.files["tokenizer.json"]
    here, others = Tokenizer(small), set(psutil.Process().children())
    monkeypatch.setattr(tokenizers, "Tokenizer", None)
    large = assets.files | {"tokenizer.json": small + b" " * IN_PROCESS_BYTES}
    apart = ModelInfo(Assets(assets.vocab_size, large)).tokenizer

    assert (apart.special, apart.added) == (here.special, here.added)
    for token in range(assets.vocab_size + 2):
        spelling = here.spelling(token)
        assert (apart.spelling(token), apart.find(spelling)) == (spelling, here.find(spelling))
        assert apart.bytes_of(token) == here.bytes_of(token)
    tokens = here.encode(TEXT, add_special_tokens=True)
    assert apart.encode(TEXT, add_special_tokens=True) == tokens

    [child] = set(psutil.Process().children()) - others
    child.kill()
    until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert apart.decode(tokens) == here.decode(tokens)

    [child] = set(psutil.Process().children()) - others
    child.suspend()
    threading.Timer(0.2, child.kill).start()
    assert apart.decode(tokens) == here.decode(tokens)
    del apart
    until(lambda: set(psutil.Process().children()) <= others)


def test_a_broken_large_tokenizer_says_what_is_wrong():
    with pytest.raises(ValueError, match="line 1"):
        load_tokenizer(b"{" * (IN_PROCESS_BYTES + 1))
