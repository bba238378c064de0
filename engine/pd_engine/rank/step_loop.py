"""Starts the leader's commands in the order sent, and reports each as soon as it has ended."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

from pd_engine.protocol.commands import Command, Compile, Copy, Report, Step
from pd_engine.rank.cache import Cache
from pd_engine.rank.runner import Runner

_POLL_SECONDS = 0.0001
"""The loop must notice both a new command and the end of the device's work, so it polls the device."""


def run_steps(
    commands: SimpleQueue[Command], runner: Runner, cache: Cache, report: Callable[[Report], None]
) -> NoReturn:
    while True:
        while cache.copying and cache.copying.query():
            report(cache.finish_copy())
        if runner.running and runner.running.query():
            report(runner.finish())
        try:
            busy = runner.running or cache.copying
            command = commands.get(timeout=_POLL_SECONDS if busy else None)
        except Empty:
            continue
        match command:
            case Step():
                if earlier := runner.start(command):
                    report(earlier)
            case Copy():
                cache.start_copy(command)
            case Compile():
                runner.compile(command, report)
            case _:
                raise AssertionError(f"{command} came after start-up")
