import resource
import sys

import pytest

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.transport import rdma
from pd_engine.transport.factory import check_transport
from pd_engine.transport.nixl_connector import ucx_defaults


def settings_of(**given):
    return WorkerSettings(role="decode", name="w", incarnation="i", model="none", **given)


def test_auto_is_nixl_wherever_it_is_installed(monkeypatch):
    assert check_transport(settings_of()) == "Nixl"
    assert check_transport(settings_of(transport="Tcp")) == "Tcp"
    monkeypatch.setitem(sys.modules, "nixl", None)
    assert check_transport(settings_of()) == "Tcp"
    with pytest.raises(FatalError, match="transport is Nixl, which is not installed"):
        check_transport(settings_of(transport="Nixl"))


def test_only_a_local_fleet_is_kept_to_loopback_and_only_rdma_rules_out_tcp():
    assert ucx_defaults(settings_of())["UCX_NET_DEVICES"] == "lo"
    assert {"UCX_NET_DEVICES", "UCX_TLS"}.isdisjoint(ucx_defaults(settings_of(host="10.0.0.7")))
    assert ucx_defaults(settings_of(require_rdma=True))["UCX_TLS"] == "^tcp"
    assert "UCX_NET_DEVICES" not in ucx_defaults(settings_of(require_rdma=True))


def test_require_rdma_refuses_the_tcp_transport():
    with pytest.raises(FatalError, match="requireRdma is set, but the transport is Tcp") as raised:
        check_transport(settings_of(require_rdma=True, transport="Tcp"))
    assert raised.value.cause is Cause.TRANSPORT_UNAVAILABLE


STATE, DEVICE, STATUS = (
    "sys/class/infiniband/mlx5_0/ports/1/state",
    "dev/infiniband/uverbs0",
    "proc/self/status",
)
READY = {STATE: "4: ACTIVE\n", DEVICE: "", STATUS: "CapEff:\t0000000000000000\n"}
UNLIMITED = resource.RLIM_INFINITY


@pytest.mark.parametrize(
    ("files", "memlock", "environment", "lacks"),
    [
        ({}, UNLIMITED, {}, []),
        ({STATE: None, DEVICE: None}, 65536, {}, ["no RDMA device", "uverbs", "limited to 64 KiB"]),
        ({STATE: "1: DOWN\n"}, UNLIMITED, {}, ["no RDMA port is active"]),
        ({STATUS: "CapEff:\t0000000000004000\n"}, 65536, {}, []),
        ({}, UNLIMITED, {"UCX_TLS": "tcp,cuda_copy"}, ["UCX_TLS=tcp,cuda_copy"]),
        ({}, UNLIMITED, {"UCX_TLS": "cuda_copy,rc_x"}, []),
        ({}, UNLIMITED, {"UCX_TLS": "rc_x,tcp"}, ["UCX_TLS=rc_x,tcp"]),
        ({}, UNLIMITED, {"UCX_TLS": "^ib"}, ["UCX_TLS=^ib"]),
        ({}, UNLIMITED, {"UCX_TLS": "^sm,tcp"}, []),
    ],
)
def test_each_thing_that_rdma_lacks_is_named(
    tmp_path, monkeypatch, files, memlock, environment, lacks
):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
    for name, text in (READY | files).items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text)
    for words, sentence in zip(lacks, rdma.missing(tmp_path, environment), strict=True):
        assert words in sentence
