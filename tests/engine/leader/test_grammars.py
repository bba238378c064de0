"""A sequence waits for its grammar to be compiled, and no other sequence waits with it."""

import pytest

from pd_engine.leader.grammars import SPARE_GRAMMARS
from pd_engine.protocol.commands import CompileEnded, Step, StepEnded
from pd_engine.protocol.errors import FatalError
from pd_engine.protocol.messages import Abort, Assign, Chunk, Generate, Prefill, Reply, ReplyOutcome
from pd_engine.protocol.sampling import Sample
from tests.engine.leader.test_core import data, loaded, run_steps, tell


def ask(leader, attempt, grammar):
    return tell(leader, Generate(attempt, data(grammar=grammar))).commands


def compiled(leader, command):
    leader.reported(0, CompileEnded(command.number), 0)
    return leader.advance(0).commands


def finished(leader, steps):
    replies = [message for message in run_steps(leader, steps)[1] if isinstance(message, Reply)]
    return [reply.attempt for reply in replies if reply.outcome is ReplyOutcome.DONE]


def test_others_run_while_a_grammar_is_compiled_once_for_all_its_sequences():
    leader = loaded()
    [command] = ask(leader, 1, "a")
    assert ask(leader, 2, "a") == []
    assert finished(leader, ask(leader, 3, None)) == [3]
    assert finished(leader, compiled(leader, command)) == [1, 2]
    assert finished(leader, ask(leader, 4, "a")) == [4]


def test_the_grammar_of_a_sequence_that_ended_while_it_waited_is_never_compiled():
    leader = loaded()
    [command] = ask(leader, 1, "a")
    assert ask(leader, 2, "b") == ask(leader, 3, "c") == []
    tell(leader, Abort(2))
    assert [c.grammar for c in compiled(leader, command) if not isinstance(c, Step)] == ["c"]


def test_the_ranks_forget_the_spare_grammars_that_were_asked_for_longest_ago():
    leader, forgotten = loaded(), []
    grammars = [*map(str, range(SPARE_GRAMMARS)), "0", "a", "b", "c", "1"]
    for attempt, grammar in enumerate(grammars):
        commands = ask(leader, attempt, grammar)
        if not isinstance(commands[0], Step):
            forgotten += commands[0].forgotten
            commands = compiled(leader, commands[0])
        assert finished(leader, commands) == [attempt]
    assert forgotten == ["1", "2", "3"]


def test_a_rank_that_never_ends_a_compilation_ends_its_worker():
    leader = loaded(stall_seconds=5)
    ask(leader, 1, "a")
    leader.advance(4)
    with pytest.raises(FatalError, match=r"ranks \[0\]"):
        leader.advance(5)


def test_a_compilation_is_timed_while_steps_keep_ending():
    leader = loaded(stall_seconds=5)
    ask(leader, 1, "a")
    [step, _] = ask(leader, 2, None)
    leader.reported(0, StepEnded(step.number, samples={step.slices[0].sequence: Sample(9)}), 4)
    with pytest.raises(FatalError, match=r"ranks \[0\]"):
        leader.advance(5)


def test_an_exports_grammar_is_compiled_while_a_stream_waits_for_its_blocks():
    leader = loaded(blocks=3)
    steps = tell(leader, Generate(1, data(max_tokens=9))).commands
    [first] = tell(leader, Generate(2, data([1], grammar="a", max_tokens=1))).commands
    tell(leader, Abort(2))
    tell(leader, Assign(1, "prefill", ""))
    assert tell(leader, Prefill(3, data(grammar="b"), 0)).commands == []
    assert finished(leader, steps) == []

    [second] = compiled(leader, first)
    assert second.grammar == "b"
    _, sent = run_steps(leader, compiled(leader, second))
    assert [message.attempt for message in sent if isinstance(message, Chunk)] == [3]
