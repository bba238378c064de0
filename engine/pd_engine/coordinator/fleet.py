"""The fleet as `/admin/fleet` shows it."""

from msgspec.structs import asdict

from pd_admin.fleet import (
    BlockCounts,
    PodPlacement,
    RejoinView,
    SpeculationView,
    WorkerView,
    WorkerWarning,
)
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol.topology import Role


def listed(membership: Membership) -> list[Worker]:
    workers = [*membership.workers.values(), *membership.lost.values()]
    return sorted(workers, key=lambda worker: (worker.hello.role != "prefill", worker.name))


def waiting(membership: Membership) -> dict[Role, int]:
    early = membership.awaiting_model
    counts: dict[Role, int] = {"prefill": early, "decode": early}
    for cohort in membership.cohorts.values():
        counts[cohort.bottleneck] += len(cohort.queue)
    return counts


def _speculation(worker: Worker) -> SpeculationView | None:
    if not (worker.offer and worker.offer.speculation):
        return None
    return SpeculationView(
        method=worker.offer.speculation,
        accepted_tokens=worker.totals.accepted_tokens,
        rejected_tokens=worker.totals.rejected_tokens,
    )


def _rejoined(worker: Worker, now: float) -> RejoinView | None:
    seconds = round(now - worker.joined_at, 3)
    return (
        RejoinView(times=worker.rejoins, seconds=seconds, reason=worker.lost_reason)
        if worker.rejoins
        else None
    )


def worker_view(worker: Worker, now: float) -> WorkerView:
    hello, offer, lost = worker.hello, worker.offer, worker.state is WorkerState.LOST
    return WorkerView(
        name=hello.name,
        incarnation=hello.incarnation,
        role=hello.role,
        can_switch=hello.can_switch,
        assignment=hello.assignment,
        state=worker.state,
        revision=hello.revision,
        transport=offer.transport if offer else None,
        engine=offer.engine if offer else None,
        kernels=offer.kernels if offer else None,
        weight_format=(offer.weight_format or None) if offer else None,
        speculation=_speculation(worker),
        warnings=[WorkerWarning(**asdict(warning)) for warning in worker.status.warnings],
        tensor_parallel=hello.shape.tensor,
        pipeline_parallel=hello.shape.pipeline,
        pid=hello.pid,
        rank_pids=offer.rank_pids if offer else [],
        pods=[PodPlacement(**asdict(pod)) for pod in offer.pods] if offer else [],
        routes=len(worker.routes),
        blocks=BlockCounts(**asdict(worker.status.blocks)),
        host_blocks=BlockCounts(**asdict(worker.status.host_blocks)),
        fingerprint=offer.source.fingerprint if offer else None,
        model_revision=offer.model_revision if offer else None,
        served_names=offer.names if offer else [],
        device=("Cuda" if any(pod.gpus for pod in offer.pods) else "Cpu") if offer else None,
        block_size=offer.block_size if offer else None,
        waiting=worker.status.waiting,
        busy_ratio=worker.totals.busy_ratio,
        lost_seconds=round(now - worker.lost_at, 3) if lost else None,
        lost_reason=worker.lost_reason if lost else None,
        rejoined=_rejoined(worker, now),
        stage=worker.status.stage or None,
        progress=worker.status.progress,
    )
