"""What `transformers` answers in float32: the truth that the engine is held to.

`model` is a checkpoint's folder or a Hugging Face id. Answers are kept on disk, so a test process
loads torch only for a question that is new.
"""

import functools
import gc
import hashlib
import json
import os
import random
import threading

from tests.support.checkpoints import REAL_MODEL, SPECIAL_TOKENS, VOCAB_SIZE, cache_folder

TIE = 1e-4
"""Batching and sharding reorder sums, so logits this close may come out in either order."""


def random_prompt(length, seed=0, vocab_size=VOCAB_SIZE) -> list[int]:
    """Ordinary tokens only. Prompts of different lengths or seeds are unrelated."""
    chance = random.Random(f"{length} {seed}")
    return [chance.randrange(len(SPECIAL_TOKENS), vocab_size) for _ in range(length)]


def prose_prompt(length, seed=0, model=REAL_MODEL) -> list[int]:
    """English, in the tokens of a published model."""
    chance = random.Random(f"{length} {seed}")
    who = ["Ada", "The baker", "My neighbour", "A sailor", "Dr. Okafor", "The night nurse", "Wen"]
    did = ["sold", "found", "painted", "counted", "lost", "repaired", "borrowed", "photographed"]
    what = ["clocks", "goats", "maps", "violins", "lanterns", "bicycles", "letters", "pears"]
    sentences = (
        f"{chance.choice(who)} {chance.choice(did)} {chance.randrange(2, 99)} "
        f"{chance.choice(what)} in {chance.randrange(1700, 2000)}."
        for _ in range(length)
    )
    return _tokenizer(model).encode(" ".join(sentences)).ids[:length]


def greedy(model, prompt, max_tokens) -> list[int]:
    """Exactly `max_tokens` tokens: it goes on past the end of sequence, as `ignore_eos` does."""
    return _remembered(_greedy, str(model), list(prompt), max_tokens)


def assert_greedy(model, prompt, tokens, tie=TIE):
    """Each of `tokens` is the reference's choice after those before it, or ties with that choice."""
    assert tokens, "no tokens to check"
    choices = _remembered(_choices, str(model), list(prompt), list(tokens))
    for index, (token, (best, shortfall)) in enumerate(zip(tokens, choices, strict=True)):
        assert shortfall <= tie, (
            f"token {index + 1} after a prompt of {len(prompt)} is {token}; "
            f"the reference prefers {best}, by {shortfall:.6f}"
        )


def logits(model, tokens, last=0):
    """A `[tokens, vocabulary]` tensor, or its `last` rows. Row `i` predicts token `i + 1`."""
    import torch

    with torch.inference_mode():
        return load(str(model))(torch.tensor([tokens]), logits_to_keep=last).logits[0]


def logprobs(model, tokens):
    return logits(model, tokens).log_softmax(-1)


@functools.cache
def load(model, dtype="float32"):
    import transformers

    transformers.utils.logging.disable_progress_bar()
    wrapper = hasattr(transformers.AutoConfig.from_pretrained(model), "text_config")
    kind = (
        transformers.AutoModelForImageTextToText if wrapper else transformers.AutoModelForCausalLM
    )
    loaded = kind.from_pretrained(model, dtype=dtype).eval()
    loaded.generation_config = transformers.GenerationConfig()  # greedy, with no stop token
    return loaded


def unload():
    """A published model takes gigabytes in float32, which the next test's fleet may need."""
    load.cache_clear()
    gc.collect()


@functools.cache
def _tokenizer(model):
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(model)


def _greedy(model, prompt, max_tokens):
    import torch

    tokens = torch.tensor([prompt])
    output = load(model).generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_tokens
    )
    return output[0, len(prompt) :].tolist()


def _choices(model, prompt, tokens):
    rows = logits(model, prompt + tokens[:-1], last=len(tokens))
    return [(int(r.argmax()), float(r.max() - r[t])) for r, t in zip(rows, tokens, strict=True)]


_one_at_a_time = threading.Lock()


def _remembered(function, *arguments):
    key = hashlib.sha256(json.dumps([function.__name__, arguments]).encode()).hexdigest()
    path = cache_folder() / f"{key[:32]}.json"
    with _one_at_a_time:
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(function(*arguments)))
            draft.replace(path)
    return json.loads(path.read_text())
