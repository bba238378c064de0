"""The PDCluster as the owner of other objects, with the names, addresses and metadata they get."""

from dataclasses import dataclass
from typing import Self

from pd_operator.kube import kinds, labels
from pd_operator.kube.kinds import Object

HTTP_PORT = 8000
ADMIN_PORT = 8001
LINK_PORT = 8003
RANK_PORT = 8004
READY_PORT = 8005

SECRET_KEY = "secret"


@dataclass(frozen=True)
class Owner:
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, cluster: Object) -> Self:
        metadata = cluster["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"])

    @property
    def coordinator(self) -> str:
        """The name of the coordinators' Deployment, headless Service and PodDisruptionBudget."""
        return f"{self.name}-coordinator"

    @property
    def workers(self) -> str:
        """The name of the headless Service through which a worker's pods find its leader."""
        return f"{self.name}-workers"

    @property
    def secret(self) -> str:
        return f"{self.name}-link"

    def endpoint(self, scheme: str) -> str:
        return f"{scheme}://{self.host(self.name)}:{HTTP_PORT}"

    def host(self, service: str) -> str:
        """Returns a Service's DNS name. The pod's search path supplies the cluster's domain."""
        return f"{service}.{self.namespace}.svc"

    @property
    def reference(self) -> Object:
        kind = {"apiVersion": kinds.CLUSTER.api_version, "kind": kinds.CLUSTER.name}
        return {**kind, "name": self.name, "uid": self.uid}

    @property
    def references(self) -> list[Object]:
        return [{**self.reference, "controller": True, "blockOwnerDeletion": True}]

    def metadata(self, name: str, role: str | None = None) -> Object:
        return {
            "namespace": self.namespace,
            "name": name,
            "labels": labels.of(self.name, role),
            "ownerReferences": self.references,
        }


def controller_uid(body: Object) -> str | None:
    references = body["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in references if owner.get("controller")), None)
