"""The names and labels that manifests, selectors and scripts depend on."""

from typing import Literal

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, Role] = ("prefill", "decode")

GROUP = "pdcluster.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

CLUSTER_LABEL = f"{GROUP}/cluster"
ROLE_LABEL = f"{GROUP}/role"
WORKER_LABEL = f"{GROUP}/worker"
REVISION_LABEL = f"{GROUP}/revision"
INCARNATION_LABEL = f"{GROUP}/incarnation"
POD_INDEX_LABEL = f"{GROUP}/pod-index"
POD_COUNT_LABEL = f"{GROUP}/pod-count"

ENGINE_CONTAINER = "engine"
VLLM_CONTAINER = "vllm"

CLUSTER_NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"
MAX_CLUSTER_NAME = 36
"""With this limit, the longest pod name still fits the 63 characters of a host name."""


def other_role(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def pool_name(cluster: str, role: Role) -> str:
    return f"{cluster}-{role}"


def worker_name(cluster: str, role: Role, number: int) -> str:
    return f"{pool_name(cluster, role)}-{number}"


def pod_name(worker: str, incarnation: str, index: int) -> str:
    return f"{worker}-{incarnation}-{index}"
