"""The labels on what the operator creates, and the selectors that find it again."""

from pd_operator.api import names

MANAGED = {"app.kubernetes.io/managed-by": "pdcluster"}
OPERATOR = {"app.kubernetes.io/name": "pdcluster", "app.kubernetes.io/component": "operator"}
ADMIN_ACCESS = {f"{names.GROUP}/admin-access": "true"}
"""Pods in a namespace with this label, such as Prometheus's, may reach the coordinators' admin
port."""

KEY_ID_ANNOTATION = f"{names.GROUP}/key-id"
COORDINATOR = "coordinator"


def matching(cluster: str, role: str | None = None) -> dict[str, str]:
    return {names.CLUSTER_LABEL: cluster} | ({names.ROLE_LABEL: role} if role else {})


def of(cluster: str, role: str | None = None) -> dict[str, str]:
    usual = {"app.kubernetes.io/name": "pdcluster", "app.kubernetes.io/instance": cluster}
    component = {"app.kubernetes.io/component": role} if role else {}
    return MANAGED | usual | component | matching(cluster, role)


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())
