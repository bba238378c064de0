"""How a command fails. It exits with 1 if it could not do its work, and with 2 for a bad manifest."""

from typing import TYPE_CHECKING, NoReturn

import typer

if TYPE_CHECKING:
    from pd_operator.api.manifest import ManifestError


class TargetError(Exception):
    """The fleet cannot be reached. The message is one line that names the cause and the way out."""


class MissingError(TargetError):
    """There is no such PDCluster."""


class SilenceError(TargetError):
    """The coordinators were asked, and none of them answered."""


def exit_with_error(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


def exit_with_manifest_errors(source: str, error: "ManifestError") -> NoReturn:
    for message in error.messages:
        typer.echo(f"{source}: {message}", err=True)
    raise typer.Exit(2)
