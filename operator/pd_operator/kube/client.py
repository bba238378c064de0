"""Calls to the API server, in plain JSON.

The kubernetes client supplies credentials and connections. Its generated models are bypassed: they
would drop the fields of a user's template that are newer than the library.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from pd_operator.errors import StartError
from pd_operator.kube import kinds
from pd_operator.kube.kinds import Kind, Object

FIELD_OWNER = "pdcluster"
REQUEST_SECONDS = 20
PAGE_OBJECTS = 250
CONNECTIONS = 32
MAX_RETRY_AFTER_SECONDS = 120
NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ApiError(Exception):
    """A call failed. If `status` is None, it is unknown whether the call took effect."""

    def __init__(
        self, status: int | None, message: str, reason: str = "", retry_seconds: float = 0
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        """The server's word for the cause, such as `AlreadyExists`."""
        self.retry_seconds = retry_seconds
        """How long the server asked to be left alone."""

    @property
    def refused(self) -> bool:
        """Whether the same call would fail again, until somebody changes something."""
        return self.status in (400, 403, 413, 422)


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def own_namespace() -> str | None:
    return NAMESPACE_FILE.read_text().strip() if in_cluster() else None


class KubeClient:
    def __init__(self, api: ApiClient) -> None:
        self._api = api
        self._former: ApiClient | None = None
        """The one before the last login. It stays open for the calls that it had begun."""
        self._logging_in = asyncio.Lock()

    async def close(self) -> None:
        for api in filter(None, (self._api, self._former)):
            await api.close()

    async def serves(self, kind: Kind) -> bool:
        """Whether the API server has this kind, in any version. Every user may ask that."""
        groups = (await self._call("GET", "/apis"))["groups"]
        versions = (v for group in groups if group["name"] == kind.group for v in group["versions"])
        for version in versions:
            resources = (await self._call("GET", f"/apis/{version['groupVersion']}"))["resources"]
            if any(resource["name"] == kind.plural for resource in resources):
                return True
        return False

    async def cordoned_nodes(self) -> frozenset[str]:
        # Version 0 is answered from the API server's cache, however many nodes there are.
        query = {"fieldSelector": "spec.unschedulable=true", "resourceVersion": "0"}
        nodes = await self._call("GET", kinds.NODE.path(None), query=query)
        return frozenset(node["metadata"]["name"] for node in nodes["items"])

    async def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def pages(
        self, kind: Kind, namespace: str | None, selector: str
    ) -> AsyncIterator[Object]:
        """Yields one consistent listing in pages, so that memory use does not grow with its size."""
        query = {"labelSelector": selector, "limit": str(PAGE_OBJECTS)}
        while True:
            page = await self._call("GET", kind.path(namespace), query=query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def create(self, kind: Kind, body: Object) -> Object:
        return await self._write("POST", kind, kind.path(body["metadata"]["namespace"]), body)

    async def replace(self, kind: Kind, body: Object, subresource: str = "") -> Object:
        """Fails with a conflict unless the body's resourceVersion is current."""
        metadata = body["metadata"]
        path = kind.path(metadata["namespace"], f"{metadata['name']}/{subresource}")
        return await self._write("PUT", kind, path, body)

    async def delete(
        self, kind: Kind, namespace: str, name: str, uid: str | None, grace_seconds: int | None
    ) -> Object:
        options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds}
        return await self._call("DELETE", kind.path(namespace, name), options)

    async def post(self, kind: Kind, namespace: str, name: str, body: Object) -> Object:
        """For a subresource, such as a pod's proxy."""
        return await self._call("POST", kind.path(namespace, name), body)

    async def _write(self, method: str, kind: Kind, path: str, body: Object) -> Object:
        # Strict validation refuses a misspelt field in a user's template instead of dropping it.
        # Status is exempt, so that an operator that is newer than its CRDs keeps working.
        validation = "Warn" if path.endswith("/status") else "Strict"
        query = {"fieldManager": FIELD_OWNER, "fieldValidation": validation}
        typed = {**body, "apiVersion": kind.api_version, "kind": kind.name}
        return await self._call(method, path, typed, query)

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: dict[str, str] | None = None,
    ) -> Object:
        api = self._api
        try:
            return await _request(api, method, path, body, query)
        except ApiError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
        await self._log_in_again(api)
        return await _request(self._api, method, path, body, query)

    async def _log_in_again(self, refused: ApiClient) -> None:
        """The library runs a kubeconfig's credential plugin only when it loads the file."""
        async with self._logging_in:
            if self._api is not refused:
                return
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    fresh = await _log_in()
            except (StartError, TimeoutError) as error:
                message = f"cannot renew the credentials: {str(error) or 'timed out'}"
                raise ApiError(HTTPStatus.UNAUTHORIZED, message) from None
            stale, self._former, self._api = self._former, refused, fresh
            if stale:
                await stale.close()


async def _request(
    api: ApiClient, method: str, path: str, body: Object | None, query: dict[str, str] | None
) -> Object:
    _, url, headers, _, _ = await api.param_serialize(
        method,
        path,
        query_params=list((query or {}).items()),
        header_params={"Accept": "application/json"},
        auth_settings=["BearerToken"],
    )
    try:
        response = await api.call_api(
            method, url, headers, body, _request_timeout=aiohttp.ClientTimeout(REQUEST_SECONDS)
        )
        data = await response.read()
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(None, f"{method} {path}: {str(error) or 'timed out'}") from None
    status = response.status
    try:
        answer: Object = json.loads(data)
    except ValueError:
        # The API server throttles in plain text, and a proxy in front of it may answer with HTML.
        if status not in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.UNAUTHORIZED):
            raise ApiError(None, f"{method} {path}: HTTP {status}, not JSON") from None
        answer = {"message": f"HTTP {status}, {HTTPStatus(status).phrase}"}
    if status >= HTTPStatus.BAD_REQUEST:
        after = response.getheader("Retry-After", "")
        seconds = min(float(after), MAX_RETRY_AFTER_SECONDS) if after.isdecimal() else 0
        message = answer.get("message") or f"HTTP {status}"
        raise ApiError(status, message, answer.get("reason", ""), seconds)
    return answer


@asynccontextmanager
async def connect() -> AsyncIterator[KubeClient]:
    client = KubeClient(await _log_in())
    try:
        yield client
    finally:
        await client.close()


async def _log_in() -> ApiClient:
    """Logs in as the pod's service account, or else with the kubeconfig's current context."""
    configuration = Configuration()
    try:
        if in_cluster():
            config.load_incluster_config(configuration)
        else:
            files = os.environ.get("KUBECONFIG") or "~/.kube/config"
            await config.load_kube_config(files, client_configuration=configuration)
    except Exception as error:  # A malformed kubeconfig can raise almost any exception.
        cause = str(error).partition("\n")[0]
        raise StartError(
            f"no Kubernetes to talk to ({cause}); set KUBECONFIG, or install the Helm chart"
        ) from None
    configuration.connection_pool_maxsize = CONNECTIONS
    return ApiClient(configuration)
