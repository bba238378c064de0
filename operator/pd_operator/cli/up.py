"""`pdcluster up`: runs a manifest as local processes."""

import asyncio
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from pd_operator.cli.errors import exit_with_error, exit_with_manifest_errors

_ENGINE_MODULES = ("torch", "fastapi", "zmq", "msgspec", "tokenizers")


def _port(what: str) -> Any:
    return typer.Option(
        min=0, max=65535, metavar="PORT", help=f"The port of {what}; 0 takes a free one."
    )


def up(
    file: Annotated[Path, typer.Argument(help="A PDCluster, in YAML or JSON.")],
    port: Annotated[int, _port("the OpenAI API")] = 8000,
    admin_port: Annotated[int, _port("/metrics and /admin")] = 8001,
    dashboard_port: Annotated[int, _port("the dashboard")] = 8002,
    host: Annotated[str, typer.Option(help="The address that all three listen on.")] = "127.0.0.1",
) -> None:
    """Run a PDCluster on this machine, in the foreground.

    It heals, scales and rolls as on Kubernetes, and applies FILE again whenever you save it.
    Ctrl-C finishes the requests in flight and stops. Set PDCLUSTER_API_KEY to require a key,
    PDCLUSTER_TENANTS_FILE for several,
    and PDCLUSTER_TLS_CERT_FILE and PDCLUSTER_TLS_KEY_FILE to serve HTTPS.

    \b
    Examples:
      pdcluster up examples/smollm.yaml
      pdcluster up chat.yaml --port 9000 --admin-port 0 --dashboard-port 0
    """
    from pd_operator import logs
    from pd_operator.api.manifest import ManifestError
    from pd_operator.errors import StartError
    from pd_operator.local.manifest_file import ManifestFile

    logs.configure("pdcluster")
    try:
        manifest_file = ManifestFile(file)
    except ManifestError as error:
        exit_with_manifest_errors(str(file), error)
    if missing := [module for module in _ENGINE_MODULES if find_spec(module) is None]:
        exit_with_error(
            f"the engine is not installed ({missing[0]} is missing); install pdcluster again with "
            "its engine extra, as in: pip install 'pdcluster[engine]'"
        )

    from pd_operator.local.main import run

    try:
        asyncio.run(run(manifest_file, host, port, admin_port, dashboard_port))
    except StartError as error:
        exit_with_error(str(error))
