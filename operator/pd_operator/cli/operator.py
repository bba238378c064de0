"""`pdcluster operator`: reads its options and runs the Kubernetes shell."""

import asyncio
import re
from importlib.metadata import version
from typing import Annotated

import typer

from pd_operator import logs
from pd_operator.cli.errors import exit_with_error

_NAMESPACE = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def operator(
    namespace: Annotated[
        list[str] | None,
        typer.Option("--namespace", "-n", help="A namespace to serve; repeatable. Default: all."),
    ] = None,
    cpu_image: Annotated[
        str | None, typer.Option(help="The CPU image of new PDClusters that set no spec.image.")
    ] = None,
    cuda_image: Annotated[
        str | None, typer.Option(help="The GPU image of new PDClusters that set no spec.image.")
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/NAME", help="The Lease that elects one of several replicas."
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="Where the dashboard listens. If it is empty, on every address.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, help="The port of the dashboard, /metrics and /healthz."),
    ] = 8002,
) -> None:
    """Run the operator, in a pod or against the kubeconfig's current context.

    Example: pdcluster operator --namespace models --cpu-image my.registry/pdcluster-engine:cpu
    """
    for name in namespace or []:
        if not re.fullmatch(_NAMESPACE, name):
            raise typer.BadParameter(
                f"{name!r} is not a namespace's name", param_hint="--namespace"
            )
    if lease is not None and not re.fullmatch(f"{_NAMESPACE}/[^/]+", lease):
        raise typer.BadParameter(f"{lease!r} is not NAMESPACE/NAME", param_hint="--lease")

    from pd_operator.errors import StartError
    from pd_operator.kube.main import Options, run

    default_image = f"pdcluster-engine:{version('pdcluster')}"
    options = Options(
        namespaces=sorted(set(namespace or [])),
        engine_images={
            "Cpu": cpu_image or f"{default_image}-cpu",
            "Cuda": cuda_image or f"{default_image}-cuda",
        },
        lease=(lease.split("/")[0], lease.split("/")[1]) if lease else None,
        host=host,
        port=port,
    )
    logs.configure("operator")
    try:
        asyncio.run(run(options))
    except StartError as error:
        exit_with_error(str(error))
