"""How a command gives up: with exit code 1 if it could not do its work, or 2 for a bad manifest."""

from typing import TYPE_CHECKING, NoReturn

import typer

if TYPE_CHECKING:
    from pd_operator.api.manifest import ManifestError


def exit_with_error(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


def exit_with_faults(source: str, error: "ManifestError") -> NoReturn:
    for fault in error.faults:
        typer.echo(f"{source}: {fault}", err=True)
    raise typer.Exit(2)
