"""Steps and copies that overlap, as on a GPU. Here an event passes only when the test lets it."""

import threading
from queue import SimpleQueue

import pytest
import torch

from pd_engine.protocol.commands import Compile, CompileEnded, Copy, CopyEnded, Exit, Slice, Step
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.rank.step_loop import run_steps
from tests.support.checkpoints import tiny_llama
from tests.support.fleet_waiting import DEADLINE_SECONDS, until
from tests.support.ranks import ask, poisoned_cache, runner_for, start
from tests.support.reference import random_prompt

SAMPLINGS = [
    {},
    {"temperature": 1, "seed": 1, "top_p": 0.9, "logprobs": 2, "prompt_logprobs": 1},
    {"frequency_penalty": 2, "repetition_penalty": 1.5},
    {"temperature": 1, "grammar": "start: /([a-f][0-9])+/"},
]


def planned_ahead():
    """Sequences join one by one and take turns to sit a step out, so that their rows keep moving."""
    steps, positions = [], {}
    for number in range(14):
        step = Step(number, [], {})
        for sequence in [each for each in reversed(positions) if each != number % 5]:
            step.slices.append(Slice(sequence, positions[sequence], [], [], sample=True))
            positions[sequence] += 1
        if number < len(SAMPLINGS):
            prompt = random_prompt(5 + number)
            step.admitted[number] = ask(prompt, 20, **SAMPLINGS[number])
            step.slices.insert(0, Slice(number, 0, prompt, [number, 9 + number], sample=True))
            positions[number] = len(prompt)
        steps.append(step)
    return steps


def test_overlapped_steps_give_the_tokens_of_steps_run_one_by_one():
    alone, runner = runner_for(tiny_llama()), runner_for(tiny_llama())
    expected = [alone.step(step) for step in planned_ahead()]

    reports = [*map(runner.start, planned_ahead()), runner.finish()]

    assert reports[0] is None
    assert [(each.number, each.samples, each.failures) for each in reports[1:]] == [
        (each.number, each.samples, {}) for each in expected
    ]


class HeldEvent:
    def __init__(self):
        self.passed, self.holds_back_the_stream = threading.Event(), False

    def query(self):
        return self.passed.is_set()

    def synchronize(self):
        assert self.passed.wait(DEADLINE_SECONDS)

    def wait(self):
        self.holds_back_the_stream = True


class Loop:
    """The rank's real loop, on a thread."""

    def __init__(self, monkeypatch):
        startup = start(tiny_llama())
        cache = poisoned_cache(startup, slots=2)
        self.events, self.reports, self.forwards = [], [], []
        self.commands = SimpleQueue()
        monkeypatch.setattr(torch.cpu, "Event", self._event)
        forward = startup.model.forward
        startup.model.forward = lambda *inputs: (self.forwards.append(1), forward(*inputs))[1]
        self.thread = threading.Thread(target=self._run, args=(startup.runner(cache, None), cache))
        self.thread.start()

    def _event(self):
        self.events.append(HeldEvent())
        return self.events[-1]

    def _run(self, runner, cache):
        with pytest.raises(AssertionError, match="came after start-up"):
            run_steps(self.commands, runner, cache, self.reports.append)

    def send(self, command):
        """Returns the event that marks the command's end on the device."""
        count = len(self.events)
        self.commands.put(command)
        until(lambda: len(self.events) > count)
        return self.events[count]

    def reported(self):
        return [report.number for report in self.reports]


@pytest.fixture
def loop(monkeypatch):
    loop = Loop(monkeypatch)
    yield loop
    for event in loop.events:
        event.passed.set()
    loop.commands.put(Exit())
    loop.thread.join()


def prompt_step(number, block):
    return Step(number, [Slice(number, 0, [5, 6], [block], sample=True)], {number: ask([5, 6])})


def test_each_forward_pass_is_queued_while_the_step_before_still_runs(loop):
    running = loop.send(prompt_step(0, block=0))
    for number in range(1, 4):
        loop.commands.put(Step(number, [Slice(0, 1 + number, [], [], sample=True)]))
        until(lambda number=number: len(loop.forwards) == number + 1)
        assert loop.reported() == list(range(number - 1))
        running.passed.set()
        until(lambda number=number: len(loop.reports) == number)
        running = loop.events[number]

    running.passed.set()
    until(lambda: loop.reported() == [0, 1, 2, 3])


def test_a_copy_holds_back_only_the_step_that_takes_over_its_blocks(loop):
    first = loop.send(prompt_step(0, block=0))
    copy = loop.send(Copy(1, offloads=[(7, 0)], restores=[(1, 8)]))
    first.passed.set()
    loop.send(prompt_step(2, block=1)).passed.set()
    until(lambda: loop.reported() == [0, 2])
    assert not copy.holds_back_the_stream

    loop.send(prompt_step(3, block=7))
    assert copy.holds_back_the_stream

    copy.passed.set()
    until(lambda: loop.reports[-1] == CopyEnded(1, ok=True))


def test_steps_go_on_while_a_grammar_is_compiled_and_it_is_kept_until_forgotten(loop, monkeypatch):
    may_end, compiled, real = threading.Event(), [], Grammars._matcher

    def held(self, grammar):
        assert may_end.wait(DEADLINE_SECONDS)
        compiled.append(grammar)
        return real(self, grammar)

    monkeypatch.setattr(Grammars, "_matcher", held)
    first, second = 'start: "a"', "start: ("
    loop.commands.put(Compile(0, first))
    loop.send(prompt_step(1, block=0)).passed.set()
    until(lambda: loop.reported() == [1])
    may_end.set()
    until(lambda: loop.reports[-1] == CompileEnded(0))

    step = Step(2, [Slice(2, 0, [5], [1], sample=True)], {2: ask([5], grammar=first)})
    loop.send(step).passed.set()
    loop.commands.put(Compile(3, second, forgotten=[first]))
    loop.commands.put(Compile(4, first))
    until(lambda: sorted(loop.reported()) == [0, 1, 2, 3, 4])
    assert compiled == [first, second, first]
