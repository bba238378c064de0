"""The doctor's reads between two real processes, and what it says of RDMA."""

import resource
import time

import pytest

from pd_engine.doctor import transports
from pd_engine.doctor.check import CheckError, Context, Outcome
from pd_engine.doctor.transport_peer import PeerProcess
from tests.engine.transport.test_factory import DEVICE, READY, STATE, UNLIMITED, lay_out

pytestmark = pytest.mark.slow

NIXL = transports._Trial("Nixl", "Nixl")


@pytest.fixture
def context(tmp_path, monkeypatch):
    for variable in ("UCX_TLS", "PDCLUSTER_REQUIRE_RDMA"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(transports, "CPU_BLOCKS", 4)
    return Context("cpu", False, tmp_path, time.monotonic() + 600, False)


def test_each_transport_reads_right_bytes_and_names_its_path(context, tmp_path):
    nixl, tcp, rdma = transports.checks(context, root=tmp_path)
    assert (nixl.outcome, tcp.outcome, rdma.outcome) == (Outcome.OK, Outcome.OK, Outcome.WARNING)
    assert "8 MiB arrived intact" in nixl.found
    assert nixl.found.endswith("by shared memory (UCX: zero-copy, cma/memory)")
    assert tcp.found.endswith("by TCP")
    assert min(check.figures["gigabytesPerSecond"] for check in (nixl, tcp)) > 0
    assert "no RDMA device" in rdma.found


def test_an_emulated_read_is_a_warning(context, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    [check] = transports._read(NIXL, context)
    assert check.outcome is Outcome.WARNING
    assert check.found.endswith("by TCP emulation (UCX: software emulation, tcp/lo)")
    assert "UCX_TLS" in check.remedy


def test_a_transport_that_cannot_start_fails_with_its_log(context, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "nonsense")
    [check] = transports._read(NIXL, context)
    assert check.outcome is Outcome.FAILED
    assert check.found.startswith("NIXL did not start")
    assert "transport to Tcp" in check.remedy
    assert "nonsense" in check.detail


def test_wrong_bytes_are_caught(context):
    """The source overwrites its pattern with a read of its own, which moves every block."""
    configs = transports._configs(transports._Trial("Tcp", "Tcp"), context)
    with PeerProcess(next(configs), 120) as exporter, PeerProcess(next(configs), 120) as reader:
        source = exporter.call("export")
        exporter.call("read_all", reader.call("export"))
        with pytest.raises(CheckError, match="4 of 4 blocks arrived with wrong bytes"):
            transports._fastest_read(reader, source)


@pytest.mark.parametrize(("required", "outcome"), [("", Outcome.WARNING), ("true", Outcome.FAILED)])
@pytest.mark.parametrize(
    ("files", "causes"),
    [
        ({STATE: None, DEVICE: None}, ["no RDMA device"]),
        ({STATE: "1: DOWN\n", DEVICE: None}, ["no RDMA port is active", "uverbs"]),
    ],
)
def test_a_lack_of_rdma_fails_only_where_it_is_required(
    context, tmp_path, monkeypatch, files, causes, required, outcome
):
    monkeypatch.setenv("PDCLUSTER_REQUIRE_RDMA", required)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (UNLIMITED, UNLIMITED))
    lay_out(tmp_path, READY | files)
    for cause, check in zip(causes, transports._rdma(context, tmp_path), strict=True):
        assert cause in check.found
        assert check.remedy
        assert check.outcome is outcome
