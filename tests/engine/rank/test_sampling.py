"""Sampling on given logits, against the logits processors of `transformers` and plain arithmetic."""

import math
from collections import Counter

import pytest
import torch
from transformers.generation import logits_process

from pd_engine.kernels.portable import TorchKernels
from pd_engine.protocol.errors import Code
from pd_engine.rank.sampling.adjust import adjust
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.rank.sampling.sampler import Sampled
from pd_engine.rank.sampling.state import SamplingState
from tests.support.ranks import ask, tokens_of


def choice(prompt=(1,), generated=(), **sampling):
    return SamplingState(ask(prompt, 10**6, generated, **sampling), grammars=None)


def sample(logits, choices):
    sampled = Sampled(logits.expand(len(choices), -1).clone(), choices, TorchKernels())
    return sampled.accept(sampled.tokens.tolist())


def some_logits(size, seed=0):
    return 2 * torch.randn(1, size, generator=torch.Generator().manual_seed(seed))


def expected_shares(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [logits_process.TemperatureLogitsWarper(temperature)]
    warpers += [logits_process.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [logits_process.TopPLogitsWarper(top_p), logits_process.MinPLogitsWarper(min_p)]
    return logits_process.LogitsProcessorList(warpers)(None, logits.clone()).softmax(1)[0].tolist()


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 1.0, "top_k": 10**9},
]


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_draws_follow_the_distribution_of_transformers(settings):
    logits, draws = some_logits(53), 6000
    counts = Counter(tokens_of(sample(logits, [choice(seed=s, **settings) for s in range(draws)])))
    for token, share in enumerate(expected_shares(logits, **settings)):
        spread = math.sqrt(draws * share * (1 - share))
        assert abs(counts[token] - draws * share) <= 5 * spread + (share > 0), token


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-300},
        *({"temperature": 9, **f} for f in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1})),
    ],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(settings):
    logits = some_logits(100)
    tokens = tokens_of(sample(logits, [choice(seed=seed, **settings) for seed in range(50)]))
    assert set(tokens) == {int(logits.argmax())}


def test_a_draw_does_not_depend_on_its_neighbours_in_the_batch():
    logits = some_logits(1000)
    asked = [{"seed": seed, **settings} for seed in range(30) for settings in [*FILTERS, {}]]
    together = sample(logits, [choice(**settings) for settings in asked])
    assert together == [sample(logits, [choice(**settings)])[0] for settings in asked]


def test_a_draw_is_keyed_by_seed_choice_and_position():
    def token(**settings):
        return sample(torch.zeros(1, 50_000), [choice(temperature=1, **settings)])[0].token

    first = token(seed=1, prompt=[1, 2])
    assert first == token(seed=1, prompt=[3], generated=[4])
    others = [token(seed=2, prompt=[1, 2]), token(seed=1, choice=1, prompt=[1, 2]), token(seed=1)]
    assert len({first, *others}) == 4


def test_seeded_draws_are_those_of_the_first_release():
    """A request may resume on a worker of another release, and users rely on their seeds."""
    asked = [choice(seed=2**63 - 1 - n, choice=n, **each) for n, each in enumerate(FILTERS)]
    logits = (torch.arange(50_000) * 7919 % 1009 / 64)[None]
    assert tokens_of(sample(logits, asked)) == [39404, 44983, 765, 2645, 13394, 7828, 26195]


def test_rounding_noise_in_a_large_vocabulary_changes_no_draw():
    logits = some_logits(50_000)
    noisy = logits + 1e-5 * some_logits(50_000, seed=1)
    draws = [
        sample(x, [choice(temperature=1, seed=s) for s in range(400)]) for x in (logits, noisy)
    ]
    assert draws[0] == draws[1]


def test_penalties_and_bias_change_only_their_own_row():
    logits, prompt, generated = some_logits(20), [1, 2, 2, 3], [3, 4, 4, 4, 5]
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": ((4, 3), (9, -2))}
    rows = logits.repeat(3, 1)

    adjust(rows, {0: choice(), 1: choice(prompt, generated, repetition_penalty=1.3, **settings)})

    seen = torch.tensor([prompt + generated])
    expected = logits_process.RepetitionPenaltyLogitsProcessor(1.3)(seen, logits.clone())
    for token, change in {3: -0.75, 4: 3 - 1.25, 5: -0.75, 9: -2}.items():
        expected[0, token] += change
    torch.testing.assert_close(rows, torch.cat([logits, expected, logits]))


def test_a_choice_rebuilt_from_its_tokens_goes_on_the_same():
    logits = some_logits(12)
    settings = {"temperature": 1, "seed": 5, "presence_penalty": 1, "frequency_penalty": 0.3}
    settings |= {"repetition_penalty": 1.2}
    lasting, tokens = choice(**settings), []
    for _ in range(60):
        [rebuilt] = sample(logits, [choice(generated=tokens, **settings)])
        assert sample(logits, [lasting]) == [rebuilt]
        tokens.append(rebuilt.token)


def test_stop_tokens_wait_for_min_tokens():
    logits = torch.tensor([[0.0, 9, 8, 1]])
    patient = choice(generated=[0], stop_tokens=(1, 2), min_tokens=3)
    assert [sample(logits, [patient])[0].token for _ in range(3)] == [3, 3, 1]


def test_logprobs_are_the_models_own_whatever_the_sampling():
    logits = some_logits(30)
    logprobs = logits.log_softmax(1)[0]
    forced = {"logit_bias": ((7, 100),), "temperature": 0.3}

    three, none, zero = sample(logits, [choice(logprobs=n, **forced) for n in (3, None, 0)])

    assert three.logprobs.chosen == zero.logprobs.chosen == pytest.approx(float(logprobs[7]))
    likeliest = logprobs.argsort(descending=True)[:3].tolist()
    assert three.logprobs.top == [
        (token, pytest.approx(float(logprobs[token]))) for token in likeliest
    ]
    assert (none.logprobs, zero.logprobs.top) == (None, [])


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_p": 0.5}])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_logits_that_overflowed_fail_their_row_alone(poison, settings):
    logits = torch.tensor([[0.0, poison, 1, 2, 3], [0, 0, 0, 50, 0]])
    sampled = Sampled(logits, [choice(**settings), choice(**settings)], TorchKernels())

    failure, good = sampled.accept(sampled.tokens.tolist())

    assert (failure.code, good.token) == (Code.INTERNAL_ERROR, 3)
    assert 0 <= sampled.tokens[0] < 5


def test_a_tokenizer_that_llguidance_refuses_fails_only_requests_with_a_grammar():
    grammars = Grammars(b"{}", 4, [0])
    choices = [
        SamplingState(ask([1], grammar=grammar), grammars) for grammar in ('start: "a"', None)
    ]

    failure, good = sample(torch.tensor([[0.0, 0, 1, 0]]), choices)

    assert "tokenizer does not support structured output" in failure.message
    assert good.token == 2
