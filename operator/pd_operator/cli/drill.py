"""`pdcluster drill`: shows users, on their own fleet, what a crash or a freeze does to requests."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from pd_operator.cli.target import (
    AdminPort,
    ApiKey,
    Context,
    Host,
    Kubeconfig,
    Name,
    Namespace,
    Port,
    TargetError,
    connect,
)
from pd_operator.load.errors import LoadError
from pd_operator.load.faults import Fault, Strike, strike_here, strike_in_pods

if TYPE_CHECKING:
    from pd_operator.load.drill import Stage

_ADMIN_SECONDS = 10


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    COORDINATOR = "coordinator"


def drill(
    name: Name = None,
    role: Annotated[
        list[Role] | None,
        typer.Option(help="Whom to harm; repeatable. Default: all, but no cluster's coordinator."),
    ] = None,
    fault: Annotated[
        list[Fault] | None, typer.Option(help="How; repeatable. Default: kill, then freeze.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="On a cluster, do not ask.")] = False,
    concurrency: Annotated[
        int, typer.Option("--concurrency", "-c", min=1, help="Requests in flight.")
    ] = 4,
    freeze_seconds: Annotated[
        int, typer.Option(min=0, help="A freeze lasts this long, and until it is noticed.")
    ] = 5,
    patience_seconds: Annotated[
        int,
        typer.Option(min=1, help="Silence that is a hang. Keep it above timeouts.queueSeconds."),
    ] = 150,
    recover_seconds: Annotated[
        int, typer.Option(min=1, help="How long a replacement may take to be ready.")
    ] = 1800,
    tolerance: Annotated[
        float, typer.Option(min=0, help="Nats by which rounding may excuse an unlikely token.")
    ] = 1.0,
    api_key: ApiKey = "",
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    admin_port: AdminPort = 8001,
) -> None:
    """Kill and freeze each role under load. Exits 1 on a hang, a leak or a wrong answer.

    \b
    Examples:
      pdcluster drill
      pdcluster drill chat -n staging --role decode --fault freeze
    """
    from pd_operator.load.client import Client
    from pd_operator.load.drill import Drill

    if name and Role.COORDINATOR in (role or ()):
        reason = "the drill reaches a cluster through its coordinators, and cannot harm them"
        raise typer.BadParameter(reason, param_hint="--role")
    done: list[Stage] = []

    async def run(api_url: str, admin_urls: Sequence[str]) -> None:
        async with AsyncExitStack() as stack:
            client = Client(api_url, api_key=api_key, patience_seconds=patience_seconds)
            admins = [Client(url, patience_seconds=_ADMIN_SECONDS) for url in admin_urls]
            for one in client, *admins:
                await stack.enter_async_context(one)
            await client.choose_model()
            exercise = Drill(
                client=client,
                admins=admins,
                strike=strike,
                in_pods=name is not None,
                concurrency=concurrency,
                freeze_seconds=freeze_seconds,
                patience_seconds=patience_seconds,
                recover_seconds=recover_seconds,
                tolerance=tolerance,
            )
            stages = await exercise.stages(role or list(Role), fault or list(Fault))
            for number, stage in enumerate(stages, 1):
                print(f"[{number}/{len(stages)}] {stage.title}", file=sys.stderr)
                await exercise.run(stage)
                done.append(stage)
                if stage.breaches:
                    break  # a fleet that is already unwell takes no further harm

    with connect(
        name,
        namespace=namespace,
        context=context,
        kubeconfig=kubeconfig,
        host=host,
        port=port,
        admin_port=admin_port,
    ) as target:
        target.fleets()
        strike: Strike = strike_here
        if cluster := target.cluster:
            strike = strike_in_pods(cluster.core.api_client.configuration, cluster.namespace)
            if not yes:
                _ask(f"{cluster.namespace}/{cluster.name}")
        try:
            asyncio.run(run(target.api_url, list(target.admin_urls.values())))
        except LoadError as error:
            raise TargetError(str(error)) from None
        finally:
            if done:
                _print_table(done)

    for breach in done[-1].breaches:
        print(f"error: {done[-1].title}: {breach}", file=sys.stderr)
    if done[-1].breaches:
        raise typer.Exit(1)
    print("No hang, no leak and no wrong answer.")


def _ask(cluster: str) -> None:
    harm = f"The drill kills and freezes workers of PDCluster {cluster}; their requests will fail."
    if not sys.stdin.isatty():
        raise TargetError(f"{harm} Pass --yes to agree.")
    typer.confirm(f"{harm} Go on?", abort=True, err=True)


def _print_table(stages: Sequence["Stage"]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f} s"

    def count(value: int | None) -> str:
        return "-" if value is None else str(value)

    table = Table(box=box.SIMPLE_HEAD)
    for heading in "Fault", "Requests ended":
        table.add_column(heading, overflow="fold")
    for heading in "Detect", "Recover", "Leaked", "Wrong":
        table.add_column(heading, justify="right")
    for stage in stages:
        table.add_row(
            f"{stage.fault} {stage.victim}" if stage.victim else stage.title,
            "\n".join(f"{times} {code}" for code, times in stage.endings.most_common()),
            seconds(stage.detect_seconds),
            seconds(stage.recover_seconds),
            count(stage.leaked_blocks),
            count(stage.wrong_answers),
        )
    Console(markup=False, highlight=False).print(table)
