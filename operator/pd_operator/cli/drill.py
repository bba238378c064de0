"""`pdcluster drill`: shows users, on their own fleet, what a crash or a freeze does to requests."""

import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from pd_operator.cli.errors import TargetError
from pd_operator.cli.interruption import run_interruptibly
from pd_operator.cli.target import (
    AdminPort,
    ApiKey,
    Context,
    Host,
    Kubeconfig,
    Name,
    Namespace,
    Port,
    connect,
)
from pd_operator.drill.faults import Fault, FaultInjector, inject_locally, pod_injector
from pd_operator.loadgen.errors import RunError

if TYPE_CHECKING:
    from pd_operator.drill.runner import Scenario

_ADMIN_SECONDS = 10


class VictimRole(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    COORDINATOR = "coordinator"


def drill(
    name: Name = None,
    role: Annotated[
        list[VictimRole] | None,
        typer.Option(
            help="The role to disrupt; repeatable. Default: all, but no coordinator on Kubernetes."
        ),
    ] = None,
    fault: Annotated[
        list[Fault] | None,
        typer.Option(help="The fault to inject; repeatable. Default: kill, then freeze."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="On Kubernetes, do not ask for confirmation.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option("--concurrency", "-c", min=1, help="Requests in flight.")
    ] = 4,
    freeze_seconds: Annotated[
        int, typer.Option(min=0, help="A freeze lasts until it is noticed, and at least this long.")
    ] = 5,
    patience_seconds: Annotated[
        int,
        typer.Option(
            min=1,
            help="A request that gets nothing for this long has hung. "
            "Keep it above timeouts.queueSeconds.",
        ),
    ] = 150,
    recover_seconds: Annotated[
        int, typer.Option(min=1, help="How long a replacement may take to be ready.")
    ] = 1800,
    tolerance: Annotated[
        float,
        typer.Option(min=0, help="How many nats less likely than the best one a token may be."),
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
    from pd_operator.drill.runner import DrillRunner
    from pd_operator.loadgen.client import Client

    if name and VictimRole.COORDINATOR in (role or ()):
        reason = "the drill reaches a cluster through its coordinators, and cannot harm them"
        raise typer.BadParameter(reason, param_hint="--role")
    done: list[Scenario] = []

    async def run(api_url: str, admin_urls: Sequence[str]) -> None:
        async with AsyncExitStack() as stack:
            client = Client(api_url, api_key=api_key, patience_seconds=patience_seconds)
            admins = [Client(url, patience_seconds=_ADMIN_SECONDS) for url in admin_urls]
            for one in client, *admins:
                await stack.enter_async_context(one)
            await client.choose_model()
            runner = DrillRunner(
                client=client,
                admins=admins,
                inject=inject,
                in_pods=name is not None,
                concurrency=concurrency,
                freeze_seconds=freeze_seconds,
                patience_seconds=patience_seconds,
                recover_seconds=recover_seconds,
                tolerance=tolerance,
            )
            scenarios = await runner.scenarios(role or list(VictimRole), fault or list(Fault))
            for number, scenario in enumerate(scenarios, 1):
                print(f"[{number}/{len(scenarios)}] {scenario.title}", file=sys.stderr)
                await runner.run(scenario)
                done.append(scenario)
                if scenario.violations:
                    break  # A fleet that has failed a check gets no further faults.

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
        inject: FaultInjector = inject_locally
        if cluster := target.cluster:
            inject = pod_injector(cluster.core.api_client.configuration, cluster.namespace)
            if not yes:
                _confirm(f"{cluster.namespace}/{cluster.name}")
        try:
            work = run(target.api_url, list(target.admin_urls.values()))
            run_interruptibly(work, report=lambda: _print_table(done))
        except RunError as error:
            raise TargetError(str(error)) from None

    for violation in done[-1].violations:
        print(f"error: {done[-1].title}: {violation}", file=sys.stderr)
    if done[-1].violations:
        raise typer.Exit(1)
    print("No hang, no leak and no wrong answer.")


def _confirm(cluster: str) -> None:
    warning = (
        f"The drill kills and freezes workers of PDCluster {cluster}; their requests will fail."
    )
    if not sys.stdin.isatty():
        raise TargetError(f"{warning} Pass --yes to agree.")
    typer.confirm(f"{warning} Go on?", abort=True, err=True)


def _print_table(scenarios: Sequence["Scenario"]) -> None:
    if not scenarios:
        return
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
    for scenario in scenarios:
        table.add_row(
            f"{scenario.fault} {scenario.victim}" if scenario.victim else scenario.title,
            "\n".join(f"{times} {code}" for code, times in scenario.endings.most_common()),
            seconds(scenario.detect_seconds),
            seconds(scenario.recover_seconds),
            count(scenario.leaked_blocks),
            count(scenario.wrong_answers),
        )
    Console(markup=False, highlight=False).print(table)
