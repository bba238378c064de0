"""The fleet as `/admin/fleet` shows it."""

from typing import Any

from msgspec.structs import asdict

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
        counts[cohort.lacks] += len(cohort.queue)
    return counts


def worker_view(worker: Worker, now: float) -> dict[str, Any]:
    hello, offer, lost = worker.hello, worker.offer, worker.state is WorkerState.LOST
    return {
        "name": hello.name,
        "incarnation": hello.incarnation,
        "role": hello.role,
        "state": worker.state,
        "revision": hello.revision,
        "transport": offer and offer.transport,
        "kernels": offer and offer.kernels,
        "warnings": [asdict(warning) for warning in worker.status.warnings],
        "tensorParallel": hello.shape.tensor,
        "pipelineParallel": hello.shape.pipeline,
        "pid": hello.pid,
        "rankPids": offer.rank_pids if offer else [],
        "pods": [asdict(pod) for pod in offer.pods] if offer else [],
        "routes": len(worker.routes),
        "blocks": asdict(worker.status.blocks),
        "hostBlocks": asdict(worker.status.host_blocks),
        "fingerprint": offer and offer.source.fingerprint,
        "modelRevision": offer and offer.model_revision,
        "servedNames": offer.names if offer else [],
        "device": offer and ("Cuda" if any(pod.gpus for pod in offer.pods) else "Cpu"),
        "blockSize": offer and offer.block_size,
        "waiting": worker.status.waiting,
        "busyRatio": worker.totals.busy_ratio,
        "lostSeconds": round(now - worker.lost_at, 3) if lost else None,
        "lostReason": worker.lost_reason if lost else None,
    }
