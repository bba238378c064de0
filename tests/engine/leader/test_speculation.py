"""When speculation is worth it, and what the n-gram lookup proposes."""

import random

import pytest

from pd_engine.leader.proposers import LONGEST_MATCH, SHORTEST_MATCH, NgramProposer
from pd_engine.leader.sequence import Sequence, SequenceKind
from pd_engine.leader.speculation import Speculation
from pd_engine.protocol.commands import Slice, StepEnded
from pd_engine.protocol.sampling import Sample, Sampling, SequenceData
from pd_engine.settings import MAX_SPECULATING


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 0, 1, 2, 8, 9, 1, 2], [8, 9, 1]),
        ([5, 1, 2, 7, 0, 1, 2, 8, 5, 1, 2], [7, 0, 1]),
        ([4, 4, 4], [4, 4, 4]),
        ([0x100, 0x200, 0, 9, 1, 2], []),
    ],
    ids=["short", "one token", "a match", "the latest", "the longest", "a run", "across tokens"],
)
def test_the_lookup_proposes_what_followed_before(tokens, expected):
    assert NgramProposer(tokens).proposals(3) == expected


def test_the_lookup_agrees_with_a_plain_search():
    choose = random.Random(0)
    for _ in range(500):
        tokens = choose.choices([1, 2, 3], k=choose.randint(1, 30))
        matches = [
            (size, end)
            for size in range(SHORTEST_MATCH, LONGEST_MATCH + 1)
            for end in range(size, len(tokens))
            if tokens[end - size : end] == tokens[-size:]
        ]
        assert NgramProposer(tokens).proposals(1) == ([tokens[max(matches)[1]]] if matches else [])


def test_the_lookup_stays_with_a_passage_that_is_being_copied():
    tokens = [1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 4, 5, 9, 1, 2]
    proposer = NgramProposer(tokens)
    tokens += [3, 4, 5]
    assert proposer.proposals(2) == [6, 7]
    assert proposer.record.chance > 0.7


def play(batch, chance, knee, draft_cost=0.08, steps=1500, speculation=None):
    """Tokens in the time of one plain step, on a device where up to `knee` tokens cost as one does."""
    speculation, choose = speculation or Speculation("Draft", 4), random.Random(0)
    data = SequenceData([1], [1], Sampling(max_tokens=10**6))
    sequences = [Sequence(0, n, SequenceKind.LOCAL, data, None) for n in range(batch)]
    tokens = seconds = 0
    for _ in range(steps):
        lengths = speculation.lengths(sequences, 512)
        slices = [
            Slice(n, 1, [1], [], True, [], speculation.proposals(each, 4), lengths.get(each, 0))
            for n, each in enumerate(sequences)
        ]
        accepted = {piece.sequence: [] for piece in slices}
        for piece in slices:
            taken = accepted[piece.sequence]
            while len(taken) < len(piece.proposals) and choose.random() < chance:
                taken.append(Sample(1))
        drafted = {piece.sequence: [1] * piece.draft for piece in slices if piece.draft}
        drafting = max(lengths.values(), default=0) * draft_cost * max(1, len(drafted) / knee)
        taken = drafting + max(1, (batch + sum(len(piece.proposals) for piece in slices)) / knee)
        report = StepEnded(0, taken, accepted=accepted, drafted=drafted, draft_seconds=drafting)
        speculation.decode_step_ended(slices, report)
        for sequence, piece in zip(sequences, slices, strict=True):
            speculation.slice_ended(sequence, piece, report)
        tokens += batch + sum(map(len, accepted.values()))
        seconds += taken
    return tokens / seconds * max(1, batch / knee) / batch


@pytest.mark.parametrize(("batch", "knee"), [(1, 5), (16, 200), (2, 5)])
@pytest.mark.parametrize("chance", [0.5, 0.8])
def test_it_comes_near_the_best_fixed_length(batch, knee, chance):
    best = max(
        sum(chance**n for n in range(length + 1))
        / (max(1, batch * (length + 1) / knee) + 0.08 * length)
        for length in range(5)
    )
    assert play(batch, chance, knee) > 0.93 * best > 1


@pytest.mark.parametrize(
    ("batch", "chance", "draft_cost"),
    [(1, 0, 0.08), (16, 0.7, 0.08), (1, 0.9, 1.2)],
    ids=["proposals fail", "the batch is bound by arithmetic", "the draft is too slow"],
)
def test_it_backs_off_where_it_cannot_help(batch, chance, draft_cost):
    assert play(batch, chance, knee=5, draft_cost=draft_cost) > 0.97


def test_trying_costs_little_even_in_a_short_answer():
    assert play(16, 0.5, knee=5, steps=32) > 0.97


def test_it_comes_back_once_it_pays_again():
    speculation = Speculation("Draft", 4)
    play(1, 0.9, knee=1, speculation=speculation)
    assert play(1, 0.9, knee=5, steps=3000, speculation=speculation) > 2.5


def test_a_very_large_batch_proposes_nothing():
    assert play(MAX_SPECULATING + 1, 1, knee=1000, steps=20) == 1
    assert play(MAX_SPECULATING, 1, knee=1000, steps=20) > 2
