"""Runs Jinja as transformers does, in a sandbox, and with limits on its time and its output.

A template comes with the model, so it is trusted no more than a request is. A thread cannot be stopped
from outside. So the template itself looks at the clock, in every loop and call.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pd_engine.api.http import limits

_STEPS_BETWEEN_CLOCK_READINGS = 32
_LARGEST_NUMBER_BITS = 4096


class LimitExceeded(Exception):
    """Its text completes the sentence "the messages ..."."""


class _Budget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + limits.TEMPLATE_CPU_SECONDS
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CLOCK_READINGS == 0 and time.thread_time() > self._deadline:
            raise LimitExceeded(f"take over {limits.TEMPLATE_CPU_SECONDS} s to render")


_budget = ContextVar[_Budget]("budget")


def _check_length(length: int) -> None:
    if length > limits.RENDERED_CHARACTERS:
        raise LimitExceeded(f"render to over {limits.RENDERED_CHARACTERS} characters")


def _joined(parts: Iterable[str]) -> str:
    kept, length = [], 0
    for part in parts:
        kept.append(part)
        length += len(part)
        _check_length(length)
    return "".join(kept)


def _timed(items: Iterable[object]) -> Iterator[object]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _bounded(text: str) -> str:
    _check_length(len(text))
    return text


class _AddChecks(NodeTransformer):
    """The sandbox has hooks for calls and arithmetic, but none for loops or for `~`."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None)
        return loop

    def visit_Concat(self, concat: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(concat), "_bounded", [], [], None, None)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})
    concat = staticmethod(_joined)

    def __init__(self) -> None:
        extensions: list[str | type[Extension]] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        # The optimizer would run filters while it compiles, where no limit applies.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.filters.update(tojson=_tojson, _timed=_timed, _bounded=_bounded)
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def call(
        self, context: Context, called: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        _budget.get().step()
        return super().call(context, called, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case "+", str() | list() | tuple(), str() | list() | tuple():
                _check_length(len(left) + len(right))
            case ("*", str() | list() | tuple() as items, int(times)) | (
                "*",
                int(times),
                str() | list() | tuple() as items,
            ):
                _check_length(len(items) * times)
            case "*" | "**", int(), int():
                bits = left.bit_length()
                if (bits * right if operator == "**" else bits) > _LARGEST_NUMBER_BITS:
                    raise OverflowError("a number is too large")
        return super().call_binop(context, operator, left, right)


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        """Raises `jinja2.TemplateError` if `source` is not a template."""
        sandbox = _Sandbox()
        tree = sandbox.parse(source)
        self.variables = frozenset(meta.find_undeclared_variables(tree))
        self.strings = frozenset(
            node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)
        )
        self._template = sandbox.from_string(_AddChecks().visit(tree).set_environment(sandbox))

    def render(self, variables: dict[str, Any]) -> str:
        """Raises `LimitExceeded`, or whatever Python's operators can."""
        _budget.set(_Budget())
        return self._template.render(variables)
