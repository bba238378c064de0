"""The kinds of object that the operator reads or writes, and their paths in the API."""

from dataclasses import dataclass
from typing import Any

from pd_operator.api.names import API_VERSION

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def version(self) -> str:
        return self.api_version.rpartition("/")[2]

    def path(self, namespace: str | None, name: str = "") -> str:
        """A namespace of None means all of them. A name may end in `/subresource`."""
        root = "/apis" if self.group else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


CLUSTER = Kind(API_VERSION, "PDCluster", "pdclusters")
POOL = Kind(API_VERSION, "PDPool", "pdpools")
POD = Kind("v1", "Pod", "pods")
SERVICE = Kind("v1", "Service", "services")
SECRET = Kind("v1", "Secret", "secrets")
EVENT = Kind("v1", "Event", "events")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
NODE = Kind("v1", "Node", "nodes")

# These exist only where their projects are installed.
VOLCANO_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
COSCHEDULING_GROUP = Kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups")
KUEUE_WORKLOAD = Kind("kueue.x-k8s.io/v1beta2", "Workload", "workloads")
OPENSHIFT_CONSTRAINTS = Kind(
    "security.openshift.io/v1", "SecurityContextConstraints", "securitycontextconstraints"
)

POD_GROUPS = (VOLCANO_GROUP, COSCHEDULING_GROUP)

CHILDREN = (POOL, POD, SERVICE, DEPLOYMENT, BUDGET, POLICY)
"""The kinds that are watched besides PDClusters. Secrets are left out, so that the operator needs
no permission to list them."""
