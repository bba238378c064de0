"""A cluster's Services, and the policy that says who may reach which port."""

from pd_operator.kube import labels
from pd_operator.kube.build.owner import ADMIN_PORT, HTTP_PORT, LINK_PORT, Owner
from pd_operator.kube.kinds import Object


def services(owner: Owner, scheme: str) -> list[Object]:
    coordinators = labels.matching(owner.name, labels.COORDINATOR)
    # Pods become ready only after they have found each other, so DNS must list unready pods too.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
    # A mesh or a gateway would otherwise go by the port's name, and speak plain HTTP to it.
    api = _port("http", HTTP_PORT) | {"appProtocol": "https" if scheme == "https" else None}
    # A proxy that waits for enough bytes to guess the protocol would stall ZeroMQ's greeting.
    link = _port("link", LINK_PORT) | {"appProtocol": "tcp"}
    return [
        {
            "metadata": owner.metadata(owner.name),
            "spec": {"selector": coordinators, "ports": [api]},
        },
        {
            "metadata": owner.metadata(owner.coordinator, labels.COORDINATOR),
            "spec": {
                **headless,
                "selector": coordinators,
                "ports": [_port("admin", ADMIN_PORT), link],
            },
        },
        {
            "metadata": owner.metadata(owner.workers),
            "spec": {**headless, "selector": labels.matching(owner.name)},
        },
    ]


def _port(name: str, number: int) -> Object:
    return {"name": name, "port": number, "targetPort": name}


def network_policy(owner: Owner, operator_namespace: str | None) -> Object:
    """The fleet's own pods may use any port, because NIXL and the collectives choose their own."""
    fleet = {"matchLabels": labels.matching(owner.name)}
    readers: list[Object] = [{"namespaceSelector": {"matchLabels": labels.ADMIN_ACCESS}}]
    if operator_namespace:
        namespace = {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}}
        readers.append(
            {"namespaceSelector": namespace, "podSelector": {"matchLabels": labels.OPERATOR}}
        )
    ingress = [
        {"from": [{"podSelector": fleet}]},
        {"ports": [{"protocol": "TCP", "port": HTTP_PORT}]},
        {"ports": [{"protocol": "TCP", "port": ADMIN_PORT}], "from": readers},
    ]
    return {
        "metadata": owner.metadata(owner.name),
        "spec": {"podSelector": fleet, "policyTypes": ["Ingress"], "ingress": ingress},
    }
