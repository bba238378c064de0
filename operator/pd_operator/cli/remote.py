"""PDClusters, seen from outside their Kubernetes cluster through the API server.

Coordinators are reached by port forwarding. Unlike the API server's proxy, that passes a client's
Authorization header on and is not subject to a NetworkPolicy.
"""

import itertools
import json
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config, stream

from pd_operator.api.names import CLUSTER_LABEL, GROUP, ROLE_LABEL, VERSION
from pd_operator.cli.errors import MissingError, TargetError
from pd_operator.cli.tunnel import Tunnel
from pd_operator.kube.object_status import is_coming_or_going

_API_PORT, _ADMIN_PORT = 8000, 8001
_TIMEOUT_SECONDS = 10
_EDIT_TRIES = 10


class ConflictError(TargetError):
    pass


class ApiServer:
    def __init__(self, namespace: str | None, context: str | None, kubeconfig: Path | None) -> None:
        self.configuration, default_namespace = _load(kubeconfig, context)
        self.namespace = namespace or default_namespace
        self.client = client.ApiClient(self.configuration)

    def clusters(self, everywhere: bool) -> list[tuple[str, str]]:
        """The namespace and the name of each PDCluster."""
        api = client.CustomObjectsApi(self.client)
        if everywhere:
            found = self.call(api.list_cluster_custom_object, GROUP, VERSION, "pdclusters")
        else:
            where = GROUP, VERSION, self.namespace, "pdclusters"
            found = self.call(api.list_namespaced_custom_object, *where)
        return sorted((i["metadata"]["namespace"], i["metadata"]["name"]) for i in found["items"])

    def call(self, method: Callable[..., Any], *args: object, **options: str) -> Any:
        host = self.configuration.host
        try:
            return method(*args, **options, _request_timeout=_TIMEOUT_SECONDS)
        except client.ApiException as error:
            try:
                message = str(json.loads(error.body or "")["message"])
            except (TypeError, ValueError, KeyError):
                message = " ".join(str(error.reason).split())
            if error.status != 404:
                refusal = f"the Kubernetes API at {host} refused: {message}"
                raise (ConflictError if error.status == 409 else TargetError)(refusal) from None
            if '"' in message:  # It names the object that is missing.
                raise MissingError(message) from None
            raise TargetError(
                f"the cluster at {host} has no PDCluster CRD; install the chart"
            ) from None
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            raise TargetError(
                f"the Kubernetes API at {host} does not answer "
                f"({cause.__cause__ or cause}); check --context and --kubeconfig"
            ) from None


class RemoteCluster:
    def __init__(self, server: ApiServer, namespace: str, name: str) -> None:
        self.name, self.namespace = name, namespace
        self.passing: set[str] = set()
        """Of the coordinators that `admin_urls` last gave, those that are starting or ending."""
        self._server = server
        self._objects = client.CustomObjectsApi(server.client)
        self._where = GROUP, VERSION, namespace, "pdclusters", name
        self.core = client.CoreV1Api(server.client)
        self._admin: dict[str, Tunnel] = {}
        self._api: Tunnel | None = None
        self._connections = itertools.count()
        self.resource()

    def resource(self) -> dict[str, Any]:
        try:
            return dict(self._server.call(self._objects.get_namespaced_custom_object, *self._where))
        except MissingError:
            where = f"{self.name} in namespace {self.namespace}"
            raise MissingError(f"no PDCluster {where}; see `kubectl get pdc -A`") from None

    def edit(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Replaces the spec with what `change` makes of the resource, and loses nobody else's edit."""
        replace = self._objects.replace_namespaced_custom_object
        for _ in range(_EDIT_TRIES):
            resource = self.resource()
            with suppress(ConflictError):  # The operator writes the status meanwhile.
                # An older CRD would drop a field that it does not know, and nothing would happen.
                edited = resource | {"spec": change(resource)}
                self._server.call(replace, *self._where, edited, field_validation="Strict")
                return
        raise TargetError(f"PDCluster {self.name} keeps changing; try again")

    def admin_urls(self) -> dict[str, str]:
        bodies = map(self._server.client.sanitize_for_serialization, self._coordinators())
        pods = {body["metadata"]["name"]: body for body in bodies}
        self.passing = {name for name in pods if is_coming_or_going(pods[name], time.time())}
        for gone in self._admin.keys() - pods.keys():
            self._admin.pop(gone).close()
        for new in pods.keys() - self._admin.keys():
            self._admin[new] = Tunnel(partial(self._forward, new, _ADMIN_PORT))
        return {pod: self._admin[pod].url for pod in sorted(pods)}

    @property
    def is_out_of_reach(self) -> bool:
        """Whether the API server forwarded to no coordinator, so that their silence shows nothing."""
        return bool(self._admin) and all(tunnel.last_error for tunnel in self._admin.values())

    def api_url(self) -> str:
        """Returns a URL that spreads connections over the ready coordinators, as the Service does."""
        if self._api is None:
            if not any(map(_is_ready, self._coordinators())):
                raise TargetError(self.no_answer_message({}))
            self._api = Tunnel(self._forward_to_api)
        tls = self.resource()["spec"].get("coordinator", {}).get("tlsSecretRef")
        return self._api.url.replace("http:", "https:") if tls else self._api.url

    def no_answer_message(self, errors: dict[str, str]) -> str:
        where = f"PDCluster {self.name} in namespace {self.namespace}"
        if not errors:
            return f"{where} has no coordinator up; see `kubectl describe pdc {self.name}`"
        pod, error = next(iter(errors.items()))
        return f"no coordinator of {where} answers ({pod}: {self._admin[pod].last_error or error})"

    def close(self) -> None:
        for tunnel in (*self._admin.values(), self._api):
            if tunnel:
                tunnel.close()

    def _coordinators(self) -> list[Any]:
        pods = self._server.call(
            self.core.list_namespaced_pod,
            self.namespace,
            label_selector=f"{CLUSTER_LABEL}={self.name},{ROLE_LABEL}=coordinator",
            field_selector="status.phase=Running",
        )
        return list(pods.items)

    def _forward_to_api(self) -> socket.socket:
        try:
            ready = [pod.metadata.name for pod in self._coordinators() if _is_ready(pod)]
        except TargetError as error:
            raise OSError(str(error)) from None
        if not ready:
            raise OSError("no coordinator is ready")
        return self._forward(ready[next(self._connections) % len(ready)], _API_PORT)

    def _forward(self, pod: str, port: int) -> socket.socket:
        # `portforward` patches the client that it is given, so threads cannot share one.
        connect = client.CoreV1Api(client.ApiClient(self._server.configuration))
        try:
            forward = stream.portforward(
                connect.connect_get_namespaced_pod_portforward, pod, self.namespace, ports=str(port)
            )
        except client.ApiException as error:
            if "403" in str(error.reason):
                raise OSError("you may not use pods/portforward in this namespace") from None
            raise OSError(str(error.reason).partition(" -+-+- ")[0]) from None
        far: socket.socket = forward.socket(port)
        return far


def _is_ready(pod: Any) -> bool:
    return not pod.metadata.deletion_timestamp and any(
        condition.type == "Ready" and condition.status == "True"
        for condition in pod.status.conditions or ()
    )


def _load(kubeconfig: Path | None, context: str | None) -> tuple[Any, str]:
    """Reads the kubeconfig, and returns the connection's settings and the context's namespace."""
    files = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    configuration = client.Configuration()
    try:
        merged = config.kube_config.KubeConfigMerger(files).config
        if merged is None:
            raise TargetError(
                f"no kubeconfig at {files}; pass --kubeconfig, or no name for a local fleet"
            )
        loader = config.kube_config.KubeConfigLoader(merged, context, config_base_path=None)
        loader.load_and_set(configuration)
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, AttributeError) as error:
        raise TargetError(
            f"cannot use the kubeconfig {files}: {' '.join(str(error).split())}"
        ) from None
    configuration.retries = 1
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return configuration, loader.current_context["context"].get("namespace") or "default"
