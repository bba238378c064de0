"""The production leader over a real rank, with step times that make every proposal seem free."""

import json
import shutil

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace

from pd_engine.leader.core import Leader
from pd_engine.protocol import commands, messages
from pd_engine.protocol.errors import Code, Failure, FatalError
from pd_engine.protocol.sampling import Sample
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.sampling.verify import verified
from tests.support.checkpoints import tiny_checkpoint, tiny_llama, tiny_qwen3
from tests.support.ranks import ask, settings_for, start
from tests.support.reference import random_prompt

TWO_LETTERS = LLMatcher.grammar_from_regex("[ab]{40}")
ASKED = [
    ask(random_prompt(30), 40),
    ask(random_prompt(15), 33, temperature=0.8, top_p=0.9, seed=7, logprobs=3),
    ask(random_prompt(1), 30, presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.2),
    ask(random_prompt(17), 45, temperature=1, seed=3, grammar=TWO_LETTERS, stop_tokens=(2,)),
    ask(
        random_prompt(9),
        50,
        logit_bias=((5, 60.0), (6, 60.0)),
        temperature=3,
        frequency_penalty=0.2,
    ),
    ask(random_prompt(9), 50, logit_bias=((5, 60.0), (2, 90.0)), min_tokens=22, stop_tokens=(2,)),
    ask(random_prompt(20), 12, generated=[4, 5, 6]),
    ask(random_prompt(5), 2),
]
METHODS = {
    "Ngram": lambda: {"speculation": "Ngram"},
    "its own draft": lambda: {"speculation": "Draft", "draft_model": str(tiny_llama())},
    "another family": lambda: {
        "speculation": "Draft",
        "speculation_tokens": 7,
        "draft_model": str(
            tiny_checkpoint("qwen3", vocab_size=576, head_dim=16, num_hidden_layers=1)
        ),
    },
}


class Worker:
    def __init__(self, **fields):
        fields = {"kv_cache_tokens": 1024, "max_batch_tokens": 40} | fields
        self.leader = Leader(settings_for(tiny_llama(), **fields), 0, now=0)
        self._startup, self._attempts = start(tiny_llama(), **fields), 0
        self.leader.opened(1)
        self._report(commands.Joined("1", 0, 0, "", ""))
        self._run()

    def answers(self, asked):
        """Each one's samples."""
        results = {self._attempts + n: [] for n in range(len(asked))}
        self._attempts += len(asked)
        for attempt, data in zip(results, asked, strict=True):
            self.leader.received(1, messages.Generate(attempt, data), 0)
        for message in self._run():
            assert not isinstance(message, messages.Reply) or message.outcome == "done", message
            for attempt, sample in message.samples if isinstance(message, messages.Tokens) else ():
                results[attempt].append(sample)
        assert self.leader.serving.block_manager.device.counts().held == 0
        return list(results.values())

    def _run(self):
        sent = []
        while (effects := self.leader.advance(0)).commands or effects.messages:
            sent += [message for _, message in effects.messages]
            for command in effects.commands:
                self._execute(command)
            if effects.commands and getattr(self, "runner", None) and self.runner.running:
                self._report(self.runner.finish())
        return sent

    def _execute(self, command):
        match command:
            case commands.Load():
                self._report(self._startup.report())
            case commands.Allocate():
                self._cache = self._startup.allocate(command)
                self._cache.memory.fill_(torch.nan)
                self.runner = self._startup.runner(self._cache, None)
                self._report(commands.Allocated("Tcp", b""))
            case commands.Compile():
                self.runner.compile(command, lambda _: None)
                self._report(commands.CompileEnded(command.number))
            case commands.Copy():
                self._cache.start_copy(command)
                self._report(self._cache.finish_copy())
            case commands.Step():
                if earlier := self.runner.start(command):
                    self._report(earlier)

    def _report(self, report):
        if isinstance(report, commands.StepEnded):
            report = replace(report, seconds=0.01, draft_seconds=0)
        self.leader.reported(0, report, 0)


@pytest.fixture(scope="module")
def plain():
    return Worker().answers(ASKED)


def without_counts(answers):
    return [[replace(sample, accepted=False, rejected=0) for sample in each] for each in answers]


def total(answers, field):
    return sum(getattr(sample, field) for samples in answers for sample in samples)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("block_size", [3, 16])
def test_tokens_and_logprobs_are_those_without_speculation(plain, method, block_size):
    worker = Worker(block_size=block_size, **METHODS[method]())
    for _ in "computed", "from the prefix cache":
        answers = worker.answers(ASKED)
        assert without_counts(answers) == plain
        assert total(answers, "accepted") > 10
        assert (total(answers, "rejected") > 10) == (method != "its own draft")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("host_cache_tokens", [0, 512])
def test_the_same_under_preemption(plain, method, host_cache_tokens):
    room = {"kv_cache_tokens": 112, "host_cache_tokens": host_cache_tokens, "block_size": 4}
    worker = Worker(**room, **METHODS[method]())
    answers = worker.answers(ASKED)
    assert without_counts(answers) == plain
    assert worker.leader.serving.sequences.preemptions and total(answers, "accepted")


@pytest.mark.parametrize("backed_off", [False, True])
def test_a_model_that_drafts_for_itself_is_never_wrong_even_from_cached_answers(plain, backed_off):
    """So the draft has the same noise, penalties and grammar, and its KV is in every cached block."""
    worker = Worker(**METHODS["its own draft"]())
    speculation = worker.leader.serving.scheduler.speculation
    with pytest.MonkeyPatch.context() as patch:
        if backed_off:
            patch.setattr(speculation, "lengths", lambda *_: {})
        first = worker.answers(ASKED)
    longer = [
        ask(data.prompt + [s.token for s in got], 60)
        for data, got in zip(ASKED, plain, strict=True)
    ]
    second = worker.answers(longer)
    assert (total(first, "accepted") == 0) == backed_off
    assert all(total([samples], "accepted") > 10 for samples in second)
    assert total(first + second, "rejected") == 0


def test_both_models_run_in_padded_graphs(plain):
    worker, replayed = Worker(**METHODS["its own draft"]()), []

    def graphed(forward, name):
        def record(work):
            return lambda: (replayed.append((name, work.args[1])), work())

        graphs = StepGraphs(forward.model, forward.blocks, 64, 8, record)
        return type(forward)(forward.model, forward.blocks, graphs)

    runner = worker.runner
    runner._run_model = graphed(runner._run_model, "model")
    runner._drafter._forward = graphed(runner._drafter._forward, "draft")
    answers = worker.answers(ASKED)
    assert without_counts(answers) == plain
    assert (total(answers, "accepted") > 10, total(answers, "rejected")) == (True, 0)
    assert set(replayed) == {(name, wide) for name in ("model", "draft") for wide in (False, True)}


def test_a_failure_after_a_right_proposal_is_left_to_the_next_step():
    failure = Failure(Code.INVALID_REQUEST, "a costly grammar")
    assert verified([1, 2, 3], [Sample(1), Sample(2), failure, failure]) == (
        [Sample(1, accepted=True)],
        Sample(2, rejected=2),
    )
    assert verified([1], [failure, Sample(2)]) == ([], failure)


def test_the_draft_is_part_of_the_fingerprint_and_the_lookup_is_not():
    drafts = [{"speculation": "Draft", "draft_model": str(tiny_llama(seed))} for seed in (0, 1)]
    fields = [{}, {"speculation": "Ngram"}, *drafts]
    plain, ngram, *others = (
        start(tiny_llama(), **each).report().model.fingerprint for each in fields
    )
    assert plain == ngram
    assert len({plain, *others}) == 3


def test_a_draft_with_another_tokenizer_is_refused_by_name(tmp_path):
    draft = shutil.copytree(tiny_qwen3(), tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer, indent=7))
    start(tiny_llama(), speculation="Draft", draft_model=str(draft))

    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(FatalError) as refusal:
        start(tiny_llama(), speculation="Draft", draft_model=str(draft))
    assert refusal.value.message.startswith(
        f"spec.speculation.draftModel: {draft} has another tokenizer than {tiny_llama()}: "
        f"token {vocabulary['b']} is 'b' in the first and 'a' in the second"
    )


def test_a_draft_that_is_missing_is_blamed_on_its_own_field(tmp_path):
    with pytest.raises(FatalError, match=r": spec\.speculation\.draftModel: there is no folder"):
        start(tiny_llama(), speculation="Draft", draft_model=str(tmp_path / "none"))
