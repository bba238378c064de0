"""One PDCluster, seen from outside its Kubernetes cluster through the API server.

Coordinators are reached by port forwarding. Unlike the API server's proxy, that passes a client's
Authorization header on and is not subject to a NetworkPolicy.
"""

import itertools
import json
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config, stream

from pd_operator.api.names import CLUSTER_LABEL, GROUP, ROLE_LABEL, VERSION
from pd_operator.cli.errors import TargetError
from pd_operator.cli.tunnel import Tunnel

_API_PORT, _ADMIN_PORT = 8000, 8001
_TIMEOUT_SECONDS = 10


class RemoteCluster:
    def __init__(
        self, name: str, namespace: str | None, context: str | None, kubeconfig: Path | None
    ) -> None:
        self._configuration, default_namespace = _load(kubeconfig, context)
        self.name = name
        self.namespace = namespace or default_namespace
        self._client = client.ApiClient(self._configuration)
        self.core = client.CoreV1Api(self._client)
        self._admin: dict[str, Tunnel] = {}
        self._api: Tunnel | None = None
        self._connections = itertools.count()
        self.resource()

    def resource(self) -> dict[str, Any]:
        read = client.CustomObjectsApi(self._client).get_namespaced_custom_object
        found: dict[str, Any] = self._call(
            read, GROUP, VERSION, self.namespace, "pdclusters", self.name
        )
        return found

    def admin_urls(self) -> dict[str, str]:
        pods = [pod.metadata.name for pod in self._coordinators()]
        for gone in self._admin.keys() - pods:
            self._admin.pop(gone).close()
        for new in pods - self._admin.keys():
            self._admin[new] = Tunnel(partial(self._forward, new, _ADMIN_PORT))
        return {pod: self._admin[pod].url for pod in sorted(pods)}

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
        pods = self._call(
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
        connect = client.CoreV1Api(client.ApiClient(self._configuration))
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

    def _call(self, method: Callable[..., Any], *args: str, **options: str) -> Any:
        try:
            return method(*args, **options, _request_timeout=_TIMEOUT_SECONDS)
        except client.ApiException as error:
            raise TargetError(self._refusal(error)) from None
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            raise TargetError(
                f"the Kubernetes API at {self._configuration.host} does not answer "
                f"({cause.__cause__ or cause}); check --context and --kubeconfig"
            ) from None

    def _refusal(self, error: Any) -> str:
        try:
            message = str(json.loads(error.body)["message"])
        except (TypeError, ValueError, KeyError):
            message = " ".join(str(error.reason).split())
        if error.status != 404:
            return f"the Kubernetes API at {self._configuration.host} refused: {message}"
        if self.name not in message:
            return (
                f"the cluster at {self._configuration.host} has no PDCluster CRD; install the chart"
            )
        return f"no PDCluster {self.name} in namespace {self.namespace}; see `kubectl get pdc -A`"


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
