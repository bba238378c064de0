"""`pd-engine`: what the pods run. People run `pdcluster`, which starts these for them.

Imports are late, so that a leader never pays for the HTTP server's libraries, and so that an install
without the `engine` extra can say what it lacks.
"""

import argparse
import os

from pd_engine import logs


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="pd-engine",
        description="One process of a pdcluster fleet, set up by PDCLUSTER_* variables.",
        epilog="To run a whole fleet on this machine, use `pdcluster up FILE`.",
    )
    parser.add_argument("program", choices=["coordinator", "worker"])
    program = parser.parse_args().program
    try:
        _run(program)
    except ModuleNotFoundError as error:
        parser.exit(1, f"pd-engine needs {error.name}: install pdcluster with its `engine` extra\n")


def _run(program: str) -> None:
    from pd_engine import lifetime
    from pd_engine.protocol.errors import FatalError
    from pd_engine.settings import CoordinatorSettings, WorkerSettings, from_environment

    log_format = os.environ.get("PDCLUSTER_LOG_FORMAT", "text")
    logs.configure(program, log_format)
    try:
        if program == "worker":
            from pd_engine.leader import main as leader

            worker = from_environment(WorkerSettings, os.environ)
            logs.configure(worker.name, log_format)
            lifetime.run(leader.run(worker), worker)
        else:
            from pd_engine.coordinator import main as coordinator

            settings = from_environment(CoordinatorSettings, os.environ)
            lifetime.run(coordinator.run(settings), settings)
    except FatalError as error:
        lifetime.exit_fatally(error, os.environ.get("PDCLUSTER_TERMINATION_LOG", ""))


if __name__ == "__main__":
    main()
