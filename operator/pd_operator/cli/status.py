"""`pdcluster status`: one fleet, or a list of PDClusters, once or as they change."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.live import Live

from pd_operator.cli.display import Format, Output, open_console, plain, table
from pd_operator.cli.errors import MissingError, SilenceError, TargetError, exit_with_error
from pd_operator.cli.report import ROW_HEADINGS, Report, fetch
from pd_operator.cli.target import (
    AdminPort,
    Context,
    Host,
    Kubeconfig,
    Name,
    Namespace,
    Target,
    connect,
)
from pd_operator.presentation.health import Evidence

if TYPE_CHECKING:
    from pd_operator.cli.remote import ApiServer

_WATCH_SECONDS = 1
_ASKED_AT_ONCE = 16
_LOCAL = "127.0.0.1", 8001


def status(
    name: Name = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow it until Ctrl-C.")] = False,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List the PDClusters of every namespace.")
    ] = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    host: Host = _LOCAL[0],
    admin_port: AdminPort = _LOCAL[1],
) -> None:
    """Show a fleet's health, and its workers' load and KV memory.

    With no name, `kubectl pdcluster status` lists the PDClusters, as do -n and -A.

    \b
    Examples:
      pdcluster status
      pdcluster status -A
      pdcluster status chat -n serving --watch
      pdcluster status chat -o json | jq '.workers[].state'
    """
    if name and all_namespaces:
        raise typer.BadParameter("--all-namespaces lists PDClusters, and takes no name")
    is_plugin = Path(sys.argv[0]).name.startswith("kubectl-") and (host, admin_port) == _LOCAL
    if name is None and (is_plugin or namespace or all_namespaces or context or kubeconfig):
        from pd_operator.cli.remote import ApiServer

        try:
            server = ApiServer(namespace, context, kubeconfig)
            _show(lambda: _list(server, all_namespaces), watch, output)
        except TargetError as error:
            exit_with_error(str(error))
        return
    with connect(
        name,
        namespace=namespace,
        context=context,
        kubeconfig=kubeconfig,
        host=host,
        admin_port=admin_port,
    ) as target:
        _show(lambda: fetch(target), watch, output)


@dataclass(frozen=True)
class _Listing:
    reports: list[Report]
    namespace: str | None
    """None for all of them."""
    warning: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"items": [report.to_json() for report in self.reports], "warning": self.warning}

    def to_text(self) -> RenderableType:
        if not self.reports:
            where = f"namespace {self.namespace}" if self.namespace else "any namespace"
            return plain(self.warning or f"There is no PDCluster in {where}.")
        made = table(*(() if self.namespace else ["NAMESPACE"]), *ROW_HEADINGS)
        for report in self.reports:
            made.add_row(*(() if self.namespace else [plain(report.namespace)]), *report.to_row())
        return made


def _list(server: "ApiServer", everywhere: bool) -> _Listing:
    from pd_operator.cli.remote import RemoteCluster

    def one(key: tuple[str, str]) -> Report | None:
        with suppress(MissingError), closing(RemoteCluster(server, *key)) as cluster:
            return fetch(Target("", "", cluster))
        return None

    with ThreadPoolExecutor(_ASKED_AT_ONCE) as threads:
        reports = list(filter(None, threads.map(one, server.clusters(everywhere))))
    return _Listing(reports, None if everywhere else server.namespace)


_Shown = Report | _Listing


def _show(look: Callable[[], _Shown], watch: bool, output: Format) -> None:
    first = look()
    if watch:
        with suppress(KeyboardInterrupt):
            _follow(_changes(look, first), output)
    elif output is Format.JSON:
        print(json.dumps(first.to_json(), indent=2))
    else:
        open_console().print(first.to_text())


def _changes(look: Callable[[], _Shown], first: _Shown) -> Iterator[_Shown]:
    """Yields a report whenever it changes, and keeps going while a coordinator restarts."""
    report, shown = first, None
    while True:
        if (document := _timeless(report.to_json())) != shown:
            shown = document
            yield report
        time.sleep(_WATCH_SECONDS)
        try:
            report = look()
        except TargetError as error:
            if isinstance(first, _Listing):
                report = replace(first, reports=[], warning=str(error))
            else:
                silence = {"coordinator": None} if isinstance(error, SilenceError) else None
                report = Report(
                    first.name, first.namespace, Evidence(None, silence), None, str(error)
                )


def _timeless(value: Any) -> Any:
    """Without the ages of losses and rejoins, which change every second."""
    if isinstance(value, dict):
        return {key: _timeless(value[key]) for key in value.keys() - {"seconds", "lostSeconds"}}
    return list(map(_timeless, value)) if isinstance(value, list) else value


def _follow(reports: Iterator[_Shown], output: Format) -> None:
    console = open_console()
    if output is Format.JSON:
        for report in reports:
            print(json.dumps(report.to_json()), flush=True)
    elif console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for report in reports:
                live.update(report.to_text(), refresh=True)
    else:
        for report in reports:
            console.print(time.strftime("%H:%M:%S"), report.to_text(), "")
