"""Finds the PDClusters in a file and checks them as the API server would."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError, field_validator

from pd_operator.api.error_messages import describe
from pd_operator.api.names import CLUSTER_NAME_PATTERN, GROUP, MAX_CLUSTER_NAME
from pd_operator.api.schema import Section
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.yaml_reader import MAX_BYTES, UnreadableError, parse_documents


class ManifestError(Exception):
    def __init__(self, *messages: str) -> None:
        super().__init__("; ".join(messages))
        self.messages = messages


class Metadata(Section):
    name: str
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []
    generate_name: str = ""
    owner_references: Any = None
    # The API server adds these fields, so the output of `kubectl get -o yaml` has them.
    uid: Any = None
    generation: Any = None
    resource_version: Any = None
    creation_timestamp: Any = None
    deletion_timestamp: Any = None
    deletion_grace_period_seconds: Any = None
    managed_fields: Any = None
    self_link: Any = None

    @field_validator("name")
    @classmethod
    def _can_name_a_service(cls, name: str) -> str:
        if len(name) > MAX_CLUSTER_NAME or not re.fullmatch(CLUSTER_NAME_PATTERN, name):
            raise ValueError(
                f"{name[:70]!r} cannot name a Service and its pods; use at most {MAX_CLUSTER_NAME} "
                "lower-case letters, digits and inner hyphens, starting with a letter"
            )
        return name


class Manifest(Section):
    api_version: Literal["pdcluster.dev/v1alpha1"]
    kind: Literal["PDCluster"]
    metadata: Metadata
    spec: PDClusterSpec
    status: Any = None

    @property
    def name(self) -> str:
        return self.metadata.name


def parse_spec(spec: object) -> PDClusterSpec:
    try:
        return PDClusterSpec.model_validate(spec)
    except ValidationError as error:
        raise ManifestError(*describe(error, PDClusterSpec, ["spec"])) from None


def parse_manifests(data: bytes) -> list[Manifest]:
    """Returns at least one PDCluster, or raises ManifestError. Other kinds of object are ignored."""
    try:
        documents = parse_documents(data)
    except UnreadableError as error:
        raise ManifestError(str(error)) from None
    objects = [document for document in documents if isinstance(document, dict)]
    candidates = [document for document in objects if _is_meant_as_a_cluster(document)]
    if not candidates:
        kinds = sorted({str(document["kind"])[:63] for document in objects if "kind" in document})
        found = f"only {', '.join(kinds[:10])}" if kinds else "nor any other Kubernetes object"
        raise ManifestError(f"holds no PDCluster, {found}" if documents else "is empty")

    manifests, messages = [], []
    for number, document in enumerate(candidates, 1):
        which = f"PDCluster {number}: " if len(candidates) > 1 else ""
        try:
            manifests.append(Manifest.model_validate(document))
        except ValidationError as error:
            messages += [which + message for message in describe(error, Manifest)]
        if "\ufffd" in json.dumps(document, ensure_ascii=False, default=str):
            messages.append(f"{which}a value is not UTF-8 or UTF-16; save the file as UTF-8")
    if messages:
        raise ManifestError(*messages)
    return manifests


def read_manifests(path: Path) -> list[Manifest]:
    try:
        with path.open("rb") as file:
            return parse_manifests(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise ManifestError(f"cannot be read: {error.strerror}") from None


def _is_meant_as_a_cluster(document: dict[str, Any]) -> bool:
    """Also accepts a misspelt kind or apiVersion, so that the mistake is reported, not ignored."""
    kind, ours = document.get("kind"), str(document.get("apiVersion")).startswith(GROUP)
    if kind is None:
        return ours or "spec" in document
    return kind != "PDPool" if ours else str(kind).lower() == "pdcluster"
