"""The entry point of `pdcluster` and `kubectl-pdcluster`. Each command has a module of its name."""

import sys
from importlib import import_module
from typing import Annotated

import typer

COMMANDS = ("up", "validate", "status", "trace", "rollout", "bench", "drill", "operator")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"pdcluster {version('pdcluster')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve language models from separate prefill and decode pools, on Kubernetes or a laptop.

    \b
    Examples:
      pdcluster up examples/smollm.yaml    serve a model on this machine
      pdcluster status --watch             watch that fleet
      pdcluster status chat -n serving     look at a PDCluster on Kubernetes
    """


def main() -> None:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in _commands_to_load(sys.argv[1:2]):
        app.command(name)(getattr(import_module(f"pd_operator.cli.{name}"), name))
    app()


def _commands_to_load(first_argument: list[str]) -> list[str]:
    """Imports take most of the start-up time, so only the command that was named is loaded.

    All commands are loaded for the help text, and when the name is unknown.
    """
    if first_argument == ["--version"]:
        return []
    return [name for name in first_argument if name in COMMANDS] or list(COMMANDS)
