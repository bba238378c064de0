"""Finds the fleet that a command means: the local one by its ports, or a cluster by its name.

Either way a command gets ordinary URLs, so it needs no code of its own for Kubernetes.
"""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pd_admin.fleet import FLEET_PATH, FleetView
from pd_operator.cli.errors import SilenceError, TargetError, exit_with_error
from pd_operator.local.ports import api_scheme

if TYPE_CHECKING:
    from pd_operator.cli.remote import RemoteCluster

Name = Annotated[
    str | None,
    typer.Argument(help="A PDCluster. Without it, the fleet that `pdcluster up` runs."),
]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", help="The PDCluster's namespace. Default: the context's."),
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")]
Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="The kubeconfig file. Default: $KUBECONFIG, or ~/.kube/config."),
]
Host = Annotated[str, typer.Option(help="A local fleet's address.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="A local fleet's API port.")]
AdminPort = Annotated[int, typer.Option(min=1, max=65535, help="A local fleet's admin port.")]
ApiKey = Annotated[
    str,
    typer.Option(
        envvar="PDCLUSTER_API_KEY", show_default=False, help="The API's key, or a tenant's."
    ),
]

_TIMEOUT_SECONDS = 5
# Proxies from the environment are ignored, because they could not reach these local addresses.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Target:
    def __init__(
        self, api_url: str, admin_url: str, cluster: "RemoteCluster | None" = None
    ) -> None:
        self._api_url = api_url
        self._admin_url = admin_url
        self.cluster = cluster
        self.silent: list[str] = []
        """The coordinators that did not answer the last `ask`."""

    @property
    def api_url(self) -> str:
        return self.cluster.api_url() if self.cluster else self._api_url

    @property
    def admin_urls(self) -> dict[str, str]:
        """The admin URL of each coordinator, by name.

        On Kubernetes, each call lists the pods again.
        """
        return self.cluster.admin_urls() if self.cluster else {"coordinator": self._admin_url}

    def fleets(self) -> dict[str, FleetView]:
        """Returns the /admin/fleet of each coordinator that answers, or raises if none does."""
        with suppress(ValueError):
            answers = self._ask_each(FLEET_PATH)
            if fleets := {name: FleetView.model_validate(answers[name]) for name in answers}:
                return fleets
        raise TargetError(self._wrong_port_message())

    def ask(self, path: str) -> list[Any]:
        """Returns each coordinator's answer, leaving out any 404.

        It raises if none of them answers.
        """
        return list(self._ask_each(path).values())

    def _ask_each(self, path: str) -> dict[str, Any]:
        answers, errors = {}, {}

        def ask(coordinator: str, url: str) -> None:
            try:
                with _OPENER.open(url + path, timeout=_TIMEOUT_SECONDS) as response:
                    answers[coordinator] = json.load(response)
            except urllib.error.HTTPError as error:
                error.close()
                if error.code != 404:
                    errors[coordinator] = f"HTTP {error.code}"
            except (OSError, HTTPException) as error:
                cause = getattr(error, "reason", error)
                errors[coordinator] = getattr(cause, "strerror", None) or str(cause).strip()
            except ValueError:
                raise TargetError(self._wrong_port_message()) from None

        urls = self.admin_urls
        with ThreadPoolExecutor() as threads:
            list(threads.map(ask, urls, urls.values()))
        self.silent = sorted(errors)
        if len(errors) == len(urls):
            raise SilenceError(self._no_answer_message(errors))
        return dict(sorted(answers.items()))

    def ask_dashboard(self, port: int, path: str) -> Any:
        """Asks the dashboard of a local fleet, which listens on the address of its admin port."""
        url = f"{self._admin_url.rpartition(':')[0]}:{port}"
        try:
            with _OPENER.open(url + path, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except (OSError, HTTPException, ValueError):
            raise TargetError(f"no answer from the dashboard at {url}") from None

    def _no_answer_message(self, errors: dict[str, str]) -> str:
        if self.cluster:
            return self.cluster.no_answer_message(errors)
        if errors["coordinator"] == "timed out":
            return f"the coordinator at {self._admin_url} has not answered for {_TIMEOUT_SECONDS} s"
        return (
            f"no fleet answers at {self._admin_url} ({errors['coordinator']}); start one with "
            "`pdcluster up FILE`, pass its --admin-port, or name a PDCluster"
        )

    def _wrong_port_message(self) -> str:
        if self.cluster:
            return f"the admin port of PDCluster {self.cluster.name} is not a coordinator's"
        return f"{self._admin_url} is not a fleet's admin port; pass the right --admin-port"


@contextmanager
def connect(
    name: str | None,
    *,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    admin_port: int = 8001,
) -> Iterator[Target]:
    """Yields the fleet that the options name.

    A `TargetError`, raised here or in the `with` block, ends the command with one line and exit
    code 1.
    """
    try:
        if name is not None:
            # The Kubernetes client takes a second to import, so it is imported only when needed.
            from pd_operator.cli.remote import ApiServer, RemoteCluster

            server = ApiServer(namespace, context, kubeconfig)
            with closing(RemoteCluster(server, server.namespace, name)) as cluster:
                yield Target("", "", cluster)
        elif namespace or context or kubeconfig:
            raise TargetError("--namespace, --context and --kubeconfig need a PDCluster's name")
        else:
            address = f"[{host}]" if ":" in host and not host.startswith("[") else host
            yield Target(f"{api_scheme()}://{address}:{port}", f"http://{address}:{admin_port}")
    except TargetError as error:
        exit_with_error(str(error))
