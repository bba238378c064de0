"""A short-lived process that tries the grammar on its stdin, and prints what is wrong with it.

A schema can take any time or memory to compile, or overflow the stack. A thread that compiles
it could not be stopped, and a rank that crashed on it would end every stream on its worker.

A grammar that compiles can still be too complex to follow, which a worker would find only after the
prefill. So the trial also writes a few random answers, byte by byte, under the worker's own limits.
"""

import json
import random
import re
import resource
import signal
import sys
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pd_engine.api.grammar.recursion import is_endless, schemas_in
from pd_engine.api.http import limits

_ANSWERS = 4
_ANSWER_BYTES = 256
_WRITING_SECONDS = 0.25
"""After this much CPU time no more bytes are written, and the grammar passes."""
_STRUCTURE = frozenset(b'"{[,')
"""Preferred, so that an answer gets out of its strings and into its nested values."""
_TOKEN_IDS = re.compile(r"<\[[\d\s,*^-]+\]>")
_LIMITS = LLParserLimits(verbose_errors=False)


def _is_too_complex(matcher: LLMatcher, chance: random.Random, deadline: float) -> bool:
    for _ in range(_ANSWER_BYTES):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if matcher.is_stopped() or not allowed or time.process_time() > deadline:
            break
        structure = [token for token in allowed if token in _STRUCTURE]
        matcher.consume_token(chance.choice(chance.choice([structure or allowed] * 2 + [allowed])))
    # A dead end is no fault of that kind: random bytes find some that a model never would.
    return matcher.is_error() and "NoExtension" not in matcher.get_error()


def why_not_followed(grammar: str) -> str:
    schemas = list(schemas_in(grammar))
    if any(map(is_endless, schemas)):
        return "it requires itself without end, so no answer could follow it; make a $ref optional"
    # Random text would never spell the mark before a tool's arguments, so those are tried alone too.
    parts = [f"start: %json {json.dumps(schema)}" for schema in schemas]
    if not (len(parts) == 1 and len(grammar.splitlines()) <= 2):
        parts.append(_TOKEN_IDS.sub("<[256]>", grammar))
    tokenizer, chance = LLTokenizer("byte"), random.Random(0)
    deadline = time.process_time() + _WRITING_SECONDS
    for part in parts:
        compiled = LLMatcher(tokenizer, part, log_level=0, limits=_LIMITS)
        if compiled.is_error():
            continue  # It names a token that only the model's own tokenizer has.
        for _ in range(max(1, _ANSWERS // len(parts))):
            if _is_too_complex(compiled.deep_copy(), chance, deadline):
                return (
                    "it is too complex to follow: at some point it allows too many things, such as "
                    "several hundred optional properties, or forces too long a text"
                )
        if time.process_time() > deadline:
            break
    return ""


def main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        if hard == resource.RLIM_INFINITY or hard > limits.SCHEMA_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (limits.SCHEMA_MEMORY_BYTES, hard))
    # The limit is on CPU time, so that a busy machine refuses nothing that an idle one accepts.
    # When it is reached, SIGPROF ends the process.
    signal.setitimer(signal.ITIMER_PROF, limits.SCHEMA_CPU_SECONDS)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    signal.setitimer(signal.ITIMER_PROF, _WRITING_SECONDS + 2 * limits.SCHEMA_CPU_SECONDS)
    fault = messages[0] if failed else why_not_followed(grammar)
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.buffer.write(fault.encode())


if __name__ == "__main__":
    main()
