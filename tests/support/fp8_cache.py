"""What `transformers` answers in float32, when its cache rounds all that it is given to FP8."""

import torch
from transformers import DynamicCache

from tests.support import reference


def logprobs(model, tokens, scales=(1, 1)):
    class RoundingCache(DynamicCache):
        def update(self, keys, values, *rest, **options):
            keys, values = (
                (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                for x, scale in zip((keys, values), scales, strict=True)
            )
            return super().update(keys, values, *rest, **options)

    loaded = reference.load(str(model))
    with torch.inference_mode():
        cache = RoundingCache(config=loaded.config)
        return loaded(torch.tensor([tokens]), cache=cache, use_cache=True).logits[0].log_softmax(-1)


def assert_rounded_as_fp8(model, answers, scales=(1, 1)):
    """An answer is its tokens, and the logprobs of the last so many.

    A difference in a number's last bit can turn its rounding to FP8, and that changes the rest of
    its sequence. So the typical logprob is compared, against how far FP8 moves it.
    """
    errors, moves = [], []
    for tokens, scores in answers:
        rounded, exact = (
            table[range(len(tokens) - 1), tokens[1:]][-len(scores) :]
            for table in (logprobs(model, tokens, scales), reference.logprobs(model, tokens))
        )
        errors.append(torch.tensor(scores) - rounded)
        moves.append(exact - rounded)
    assert torch.cat(errors).abs().median() < 0.02 * torch.cat(moves).abs().median()
