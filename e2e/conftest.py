"""Fixtures for the tests that need Kubernetes. docs/contributing.md says how to run them."""

import pytest

from e2e.support import cluster as clusters
from e2e.support.fleet import Fleet, namespace

_NEEDS = {
    "node_access": ("runs a command on a node", ("own", "kind")),
    "machines": ("powers off or cuts off a machine of e2e/cluster", ("own",)),
    "cluster_ip": ("connects to a Service's own address", ("own",)),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "ipv6: needs a cluster that was started with IP_FAMILY=6")
    config.addinivalue_line("markers", "restore: restores etcd, and so must come last in its run")
    for marker, (meaning, _) in _NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def pytest_collection_modifyitems(config, items):
    lacking = [marker for marker, (_, kinds) in _NEEDS.items() if clusters.KIND not in kinds]
    impossible = [item for item in items if any(map(item.get_closest_marker, lacking))]
    config.hook.pytest_deselected(items=impossible)
    items[:] = [item for item in items if item not in impossible]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when == "call":
        for value in item.funcargs.values():
            if isinstance(value, Fleet):
                report.sections.append((f"namespace {value.namespace}", value.diagnose()))
    return report


@pytest.fixture(scope="session")
def cluster():
    with clusters.connect() as connected:
        yield connected


@pytest.fixture
def fresh(cluster):
    """A namespace for one test to apply its own PDCluster in."""
    with namespace(cluster) as fleet:
        yield fleet
