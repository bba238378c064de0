"""A short-lived process that compiles the grammar on its stdin, and prints what is wrong with it.

A schema can take any time or memory to compile, or overflow the stack. A thread could not be
stopped, and a rank would take every stream down with it. What passes here is safe to send to one.
"""

import resource
import signal
import sys

from llguidance import LLMatcher, LLParserLimits

from pd_engine.api.http import limits


def main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        if hard == resource.RLIM_INFINITY or hard > limits.SCHEMA_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (limits.SCHEMA_MEMORY_BYTES, hard))
    # CPU time, so that a busy machine refuses nothing that an idle one accepts. SIGPROF kills.
    signal.setitimer(signal.ITIMER_PROF, limits.SCHEMA_CPU_SECONDS)
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        grammar, limits=LLParserLimits(verbose_errors=False)
    )
    signal.setitimer(signal.ITIMER_PROF, 0)
    if failed:
        sys.stdout.buffer.write(messages[0].encode())


if __name__ == "__main__":
    main()
