import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from pd_engine.api.text.tokenizer import Detokenizer, Tokenizer
from tests.support import checkpoints


def sentencepiece_like():
    """Built as Llama 2's and Mistral's are: a mark for spaces, and bytes for what is unknown."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "ab"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    reference = tokenizers.Tokenizer(
        models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    reference.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    reference.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return Tokenizer(reference.to_str().encode())


BYTE_LEVEL = Tokenizer((checkpoints.tiny_llama() / "tokenizer.json").read_bytes())
SENTENCEPIECE = sentencepiece_like()
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from("ab é\n🙂你"))


def pieces_of(tokenizer, tokens, hidden=()):
    detokenizer = Detokenizer(tokenizer, hidden)
    return [*map(detokenizer.feed, tokens), detokenizer.flush()]


@settings(derandomize=True, deadline=None)
@given(TEXT)
def test_pieces_join_to_the_text_in_any_script(text):
    tokens = BYTE_LEVEL.encode(text, add_special_tokens=False)
    assert "".join(pieces_of(BYTE_LEVEL, tokens)) == text


@settings(derandomize=True, deadline=None)
@given(TEXT.filter(bool))
def test_sentencepiece_keeps_the_space_that_continues_a_prompt(text):
    tokens = SENTENCEPIECE.encode(text, add_special_tokens=False)
    assert "".join(pieces_of(SENTENCEPIECE, tokens)) == " " + text


def test_a_character_is_held_until_its_last_byte():
    tokens = [SENTENCEPIECE.find(f"<0x{byte:02X}>") for byte in "🦀".encode()]
    assert pieces_of(SENTENCEPIECE, tokens) == ["", "", "", "🦀", ""]
    assert pieces_of(SENTENCEPIECE, tokens[:2]) == ["", "", "\N{REPLACEMENT CHARACTER}"]
    assert SENTENCEPIECE.label(tokens[0]) == r"bytes:\xf0"


def test_any_tokens_of_a_real_vocabulary_decode_as_the_tokenizer_decodes_them():
    path = Path(hf_hub_download(checkpoints.REAL_MODEL, "tokenizer.json"))
    tokenizer, reference = Tokenizer(path.read_bytes()), tokenizers.Tokenizer.from_file(str(path))
    tokens = list(range(reference.get_vocab_size() + 8))
    random.Random(0).shuffle(tokens)
    assert "".join(pieces_of(tokenizer, tokens, tokenizer.special)) == reference.decode(tokens)


def test_truncation_saved_with_a_tokenizer_does_not_cut_prompts():
    reference = tokenizers.Tokenizer.from_file(str(checkpoints.tiny_llama() / "tokenizer.json"))
    reference.enable_truncation(4)
    reference.enable_padding(length=64)
    tokenizer = Tokenizer(reference.to_str().encode())
    assert len(tokenizer.encode("~" * 10, add_special_tokens=False)) == 10


@pytest.mark.parametrize("word", [" assistant", " lighthouse"])
def test_a_long_text_that_fits_exactly_is_not_taken_for_too_long(word):
    text = word * 30_000
    tokens = len(BYTE_LEVEL.encode(text, add_special_tokens=False))
    assert not BYTE_LEVEL.surely_exceeds(text, tokens)
    assert BYTE_LEVEL.surely_exceeds(text, 4096)
