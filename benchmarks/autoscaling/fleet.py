"""Serves half a day with the production autoscaler and planner, and counts what it cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from benchmarks.autoscaling import h100
from benchmarks.autoscaling.days import Half
from benchmarks.autoscaling.engine import FIRST_TOKEN_SECONDS, INTER_TOKEN_SECONDS, Engine, Worker
from pd_engine.protocol.messages import Assign
from pd_engine.settings import CoordinatorSettings, WorkerSettings, from_environment
from pd_operator.api.manifest import parse_spec
from pd_operator.api.names import ROLES, Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.autoscale.autoscaler import Autoscaler
from pd_operator.plan.actions import (
    Action,
    AssignRoles,
    CreateWorker,
    DeletePod,
    LabelPod,
    ScalePool,
)
from pd_operator.plan.environment import coordinator_environment, worker_environment
from pd_operator.plan.observed import Coordinators, Observed, Pod

ATTAINMENT = 0.95
MAX_REPLICAS = 32
_WARM_UP_SECONDS = h100.STARTUP_SECONDS + 10
Sizes = Mapping[Role, int]


class Scaler(Protocol):
    """Something other than the operator's autoscaler that scales the PDPools."""

    def sizes(self, engine: Engine, present: Sizes) -> Sizes: ...


@dataclass(frozen=True)
class Policy:
    name: str
    first: Sizes
    """The workers that are ready when the first request arrives."""
    scaler: Scaler | None = None
    autoscaling: Mapping[str, Any] | None = None
    role_switching: bool = False


@dataclass(frozen=True)
class Result:
    policy: str
    requests: int
    met: int
    gpu_hours: float
    """Those of workers that are starting or draining are included."""
    sizes: list[tuple[int, int]] = field(repr=False)
    """The sizes of the two pools, every 30 s."""

    @property
    def attainment(self) -> float:
        return self.met / self.requests


def serve(half: Half, policy: Policy, *, give_up: bool = False) -> Result:
    """With `give_up`, it stops once the target is out of reach, and the rest count as misses."""
    fleet = _Fleet(policy)
    engine, requests = fleet.engine, len(half.arrivals)
    engine.run_until(0)
    fleet.spec = _spec(policy, policy.autoscaling)
    for arrival in half.arrivals:
        engine.at(arrival.at, partial(engine.submit, arrival))
    gpu_seconds, sizes = 0, []
    for second in range(half.seconds):
        if give_up and engine.missed > (1 - ATTAINMENT) * requests:
            break
        if second % 30 == 0:
            sizes.append((fleet.pools["prefill"], fleet.pools["decode"]))
        engine.run_until(second + 1)
        gpu_seconds += sum(not worker.exited for worker in fleet.pods.values())
    else:
        while engine.unanswered:
            engine.run_until(engine.now + 1)
    return Result(policy.name, requests, engine.met, gpu_seconds / 3600, sizes)


def _spec(policy: Policy, autoscaling: Mapping[str, Any] | None) -> PDClusterSpec:
    pool = {"maxBatchTokens": h100.MAX_BATCH_TOKENS, "maxBatchRequests": h100.MAX_SEQUENCES}
    targets = {
        "timeToFirstTokenSeconds": FIRST_TOKEN_SECONDS,
        "interTokenSeconds": INTER_TOKEN_SECONDS,
        "attainment": ATTAINMENT,
        **{str(role): {"maxReplicas": MAX_REPLICAS} for role in ROLES},
    }
    return parse_spec(
        {
            "model": {"name": "8b"},
            "prefill": pool,
            "decode": pool,
            "kvCache": {"blockSize": h100.BLOCK_SIZE, "prefixCaching": False},
            "roleSwitching": policy.role_switching,
            "autoscaling": None if autoscaling is None else {**targets, **autoscaling},
        }
    )


class _Fleet:
    """The operator's shell."""

    def __init__(self, policy: Policy) -> None:
        self.spec = _spec(policy, None)
        self.pools = dict(policy.first)
        self.pods: dict[str, Worker] = {}
        environment = coordinator_environment("day", self.spec)
        self.engine = Engine(from_environment(CoordinatorSettings, environment), -_WARM_UP_SECONDS)
        self._scaler = policy.scaler
        self._autoscaler = Autoscaler()
        self._status = PDClusterStatus()
        self._terminating: set[str] = set()
        self._labels: dict[str, LabelPod] = {}
        self.engine.at(self.engine.now, self._reconcile)

    def _reconcile(self) -> None:
        engine = self.engine
        if self._scaler:
            self.pools = dict(self._scaler.sizes(engine, self.pools))
        self.pods = {name: worker for name, worker in self.pods.items() if not worker.exited}
        answer = engine.admin_fleet(with_load=self.spec.autoscaling is not None)
        observed = Observed(
            name="day",
            uid="day",
            generation=1,
            status=self._status,
            pods=[self._pod(name, worker) for name, worker in self.pods.items()],
            coordinators=Coordinators(ready=1, settled=True, answers=[answer]),
            pool_replicas=dict(self.pools),
        )
        plan = self._autoscaler.plan(self.spec, observed, engine.now)
        self._status = plan.status
        for action in plan.actions:
            self._act(action)
        engine.at(engine.now + plan.wake_seconds, self._reconcile)

    def _act(self, action: Action) -> None:
        match action:
            case CreateWorker():
                settings = from_environment(WorkerSettings, worker_environment("day", action, 0))
                self.pods[action.pod_names[0]] = self.engine.start(settings)
            case DeletePod() if action.name in self.pods and action.force:
                self.engine.stop(self.pods[action.name])
            case DeletePod() if action.name in self.pods:
                self._terminating.add(action.name)
                self.pods[action.name].drain()
            case ScalePool():
                self.pools[action.role] = action.replicas
            case AssignRoles():
                for each in action.assignments:
                    message = Assign(each.number, each.role, each.revision)
                    self.engine.coordinator.assign(each.incarnation, message)
            case LabelPod():
                self._labels[action.name] = action

    def _pod(self, name: str, worker: Worker) -> Pod:
        settings = worker.settings
        labels: LabelPod | WorkerSettings = self._labels.get(name) or settings
        return Pod(
            name=name,
            uid=name,
            role=labels.role,
            worker=settings.name,
            incarnation=settings.incarnation,
            revision=labels.revision,
            started_at=worker.created_at,
            ready=worker.leader.serving is not None,
            terminating=name in self._terminating,
        )
