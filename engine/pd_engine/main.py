"""`pd-engine`: what the pods run. People run `pdcluster`, which starts these for them.

Imports are late, so that a leader never pays for the HTTP server's libraries, and so that an install
without the `engine` extra can say what it lacks.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from pd_engine import logs
from pd_engine.doctor.stages import STAGES

_REPORT = Path("doctor-report.json")
_NEEDED_FIELDS = (
    "engine.name",
    "speculation",
    "model.configOverrides",
    "model.chatTemplate",
    "model.toolFormat",
    "coordinator.tenantsSecretRef",
    "coordinator.tlsSecretRef",
    "coordinator.requestLog",
    "coordinator.otlpEndpoint",
    "model.quantize",
    "kvCache.dtype",
)
"""An engine ignores variables that it does not know. So for a field that it must not ignore, the
operator also passes a flag, at which an engine that is too old exits."""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="pd-engine",
        description="The processes of a pdcluster fleet, and checks of a machine and of a model.",
        epilog="To run a whole fleet on this machine, use `pdcluster up FILE`.",
    )
    programs = top.add_subparsers(dest="program", required=True)
    for program in ("coordinator", "worker"):
        fleet = programs.add_parser(
            program, help=f"run a {program}, set up by PDCLUSTER_* variables"
        )
        for name in _NEEDED_FIELDS:
            fleet.add_argument(f"--needs-{name}", action="store_true", help=argparse.SUPPRESS)
    _add_doctor(programs.add_parser("doctor", help="check this machine, and say what to mend"))
    _add_inspect(programs.add_parser("inspect", help="say if a model can be served, and its size"))
    return top


def main() -> None:
    arguments = parser().parse_args()
    try:
        if arguments.program == "doctor":
            sys.exit(_doctor(arguments))
        if arguments.program == "inspect":
            sys.exit(_inspect(arguments))
        _run(arguments.program)
    except ModuleNotFoundError as error:
        sys.exit(f"pd-engine needs {error.name}: install pdcluster with its `engine` extra")


def _add_doctor(doctor: argparse.ArgumentParser) -> None:
    doctor.description = (
        "Checks this machine's devices, kernels and transports. It downloads nothing. "
        "The exit status is 1 if a check fails, and 0 otherwise."
    )
    add = doctor.add_argument
    add("--full", action="store_true", help="also check a whole model, its speed, and a fleet")
    add("-o", "--output", choices=["text", "json"], default="text", help="default: text")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="default: auto, which is cuda if torch sees a GPU",
    )
    add(
        "--stage",
        action="append",
        default=[],
        choices=[stage.name for stage in STAGES],
        help="run only this stage; may be repeated",
    )
    add(
        "--time-limit",
        type=_whole_number_up_to(86_400),
        default=560,
        metavar="SECONDS",
        help="for all stages together, from 1 to 86400; default: 560",
    )
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help=f"rewritten as JSON after each stage; default with --full: {_REPORT}",
    )


def _add_inspect(inspect: argparse.ArgumentParser) -> None:
    inspect.description = (
        "Says from a model's config alone whether it can be served, what each rank would hold, and "
        "which shapes work. It downloads no weights. The exit status is 2 if it cannot be served."
    )
    add = inspect.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id, a folder, or a config's .json file")
    for flag in "--tensor-parallel", "--pipeline-parallel":
        add(flag, type=_whole_number_up_to(4096), default=1, metavar="N", help="default: 1")
    add("--quantize", choices=["Int8", "Int4", "Fp8"], help="as `spec.model.quantize` does")
    add("--kv-cache-dtype", choices=["auto", "fp8"], default="auto", help="as `spec.kvCache.dtype`")
    add("-o", "--output", choices=["text", "json"], default="text", help="default: text")


def _whole_number_up_to(most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return whole_number


def _inspect(arguments: argparse.Namespace) -> int:
    from pd_engine import inspection
    from pd_engine.protocol.topology import Shape

    shape = Shape(arguments.tensor_parallel, arguments.pipeline_parallel)
    return inspection.run(
        arguments.model,
        shape,
        arguments.output == "json",
        arguments.quantize,
        arguments.kv_cache_dtype,
    )


def _doctor(arguments: argparse.Namespace) -> int:
    from pd_engine.doctor import main as doctor

    return doctor.run(
        full=arguments.full,
        only=arguments.stage,
        device=arguments.device,
        seconds=arguments.time_limit,
        path=arguments.report or (_REPORT if arguments.full else None),
        as_json=arguments.output == "json",
    )


def _run(program: str) -> None:
    from pd_engine import lifetime
    from pd_engine.protocol.errors import FatalError
    from pd_engine.settings import CoordinatorSettings, WorkerSettings, from_environment

    log_format = os.environ.get("PDCLUSTER_LOG_FORMAT", "text")
    logs.configure(program, log_format)
    try:
        if program == "worker":
            worker = from_environment(WorkerSettings, os.environ)
            logs.configure(worker.name, log_format)
            if worker.vllm_port:
                from pd_engine.vllm import main as adapter

                adapter.start(worker)
            else:
                from pd_engine.leader import main as leader

                lifetime.run(leader.run(worker), worker)
        else:
            from pd_engine.coordinator import main as coordinator

            settings = from_environment(CoordinatorSettings, os.environ)
            lifetime.run(coordinator.run(settings), settings)
    except FatalError as error:
        lifetime.exit_fatally(error, os.environ.get("PDCLUSTER_TERMINATION_LOG", ""))


if __name__ == "__main__":
    main()
