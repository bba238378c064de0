"""What users keep from a release, and the hashes that decide whether their pods restart."""

import asyncio
from pathlib import Path
from unittest.mock import AsyncMock

import yaml

from pd_operator.api.manifest import parse_spec
from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube.build.coordinator import coordinator_revision
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.secret import LinkSecret
from pd_operator.plan.blueprint import Blueprint, model_source

HERE = Path(__file__).parent
RELEASES = sorted((HERE / "releases").glob("*"))


def documents(file):
    return list(yaml.safe_load_all(file.read_text()))


def hashes(cluster, secret):
    spec = parse_spec(cluster["spec"])
    status = PDClusterStatus.model_validate(cluster.get("status", {}))
    client = AsyncMock(**{"get.return_value": secret})
    key_id = asyncio.run(LinkSecret(client, Owner("models", "chat", "uid")).ensure(None))
    found = {role: Blueprint.of(spec, role, status).revision for role in ROLES}
    for role in ROLES:
        if stable := Blueprint.loads(status.pool(role).stable_blueprint):
            found[f"stable {role}"] = stable.revision
    return found | {
        "coordinator": coordinator_revision(spec, key_id),
        "key": key_id,
        "model": model_source(spec.model),
    }
