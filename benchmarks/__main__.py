"""`python -m benchmarks [NAME...]`: runs comparisons, and prints each as a Markdown table."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks import (
    coordinator,
    detection,
    disaggregation,
    experts,
    goodput,
    handoff,
    host_overhead,
    intake,
    interference,
    load_memory,
    overload,
    prefix_cache,
    quantization,
    regression,
    reports,
    speculation,
    tenants,
    versus_llama_cpp,
    versus_transformers,
    versus_vllm,
    vllm_worker,
)
from benchmarks.figure import Figure, markdown
from benchmarks.server import MODEL, OUTPUT, BenchmarkError
from pd_operator.loadgen.errors import RunError
from pd_operator.loadgen.traces import TraceError

COMPARISONS: dict[str, Any] = {
    "transformers": versus_transformers,
    "vllm": versus_vllm,
    "llama-cpp": versus_llama_cpp.SMALL,
    "disaggregation": disaggregation,
    "handoff": handoff,
    "interference": interference,
    "coordinator": coordinator,
    "reports": reports,
    "prefix-cache": prefix_cache,
    "overload": overload,
    "tenants": tenants,
    "intake": intake,
    "detection": detection,
    "host-overhead": host_overhead,
    "load-memory": load_memory,
    "quantization": quantization,
    "experts": experts,
}
"""The ones that run when none is named."""
_MODULES: dict[str, Any] = COMPARISONS | {
    "llama-cpp-dense": versus_llama_cpp.DENSE,
    "llama-cpp-experts": versus_llama_cpp.EXPERTS,
    "speculation": speculation,
    "vllm-worker": vllm_worker,
    "goodput": goodput,
    "regression": regression,
}


def main() -> int:
    """Exits 1 if a comparison could not be made. A missed target is a result, and is shown."""
    arguments = _arguments()
    rounds = arguments.rounds
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)  # so that servers are ended too
    files = ["*.json", "model.safetensors", "merges.txt"]
    snapshot_download(MODEL, allow_patterns=files)
    cores = len(os.sched_getaffinity(0))
    print(f"{MODEL} in bfloat16 on {cores} cores, with --rounds {rounds}")
    status = 0
    for name, description, run in _selected(arguments):
        print(f"\n### {name}\n\n{description}\n", flush=True)
        start = time.monotonic()
        try:
            figures = run(rounds)
        except (BenchmarkError, RunError, TraceError) as error:
            print(f"error: {name}: {error}", file=sys.stderr)
            status = 1
            continue
        print(markdown(figures), flush=True)
        model = getattr(_MODULES.get(name), "MODEL", MODEL)
        report = {"model": model, "cores": cores, "figures": [one.to_json() for one in figures]}
        path = OUTPUT / f"{name}.json"
        path.write_text(json.dumps(report, indent=2))
        print(f"took {time.monotonic() - start:.0f} s; every round is in {path}", file=sys.stderr)
    return status


def _selected(
    arguments: argparse.Namespace,
) -> Iterator[tuple[str, str | None, Callable[[int], list[Figure]]]]:
    """Each part of `regression` counts as a comparison, so that its failure costs only its figures."""
    for name in arguments.names or COMPARISONS:
        if name == "regression":
            for part in arguments.part or regression.PARTS:
                run = partial(regression.run, part, arguments.against)
                yield f"regression-{part}", regression.__doc__, run
        elif name == "goodput":
            yield name, goodput.__doc__, partial(goodput.run, arguments.trace)
        else:
            yield name, _MODULES[name].__doc__, _MODULES[name].run


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:<19}{module.__doc__}" for name, module in _MODULES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: those up to experts")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument(
        "--against", metavar="COMMIT", help="the commit that regression compares with"
    )
    parser.add_argument(
        "--part", action="append", choices=regression.PARTS, help="run only this part of regression"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="the traffic that goodput replays"
    )
    arguments = parser.parse_args()
    if ("goodput" in arguments.names) != bool(arguments.trace):
        parser.error("goodput and --trace FILE must be given together")
    if unknown := [name for name in arguments.names if name not in _MODULES]:
        parser.error(f"no comparison is named {unknown[0]}; choose from {', '.join(_MODULES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if ("regression" in arguments.names) != bool(arguments.against):
        parser.error("regression and --against COMMIT must be given together")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
