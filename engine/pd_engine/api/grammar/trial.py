"""A short-lived process that compiles the grammar on its stdin, and prints what is wrong with it.

A schema can take any time or memory to compile, or overflow the stack. A thread that compiles
it could not be stopped, and a rank that crashed on it would end every stream on its worker.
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
    # The limit is on CPU time, so that a busy machine refuses nothing that an idle one accepts.
    # When it is reached, SIGPROF ends the process.
    signal.setitimer(signal.ITIMER_PROF, limits.SCHEMA_CPU_SECONDS)
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        grammar, limits=LLParserLimits(verbose_errors=False)
    )
    signal.setitimer(signal.ITIMER_PROF, 0)
    if failed:
        sys.stdout.buffer.write(messages[0].encode())


if __name__ == "__main__":
    main()
