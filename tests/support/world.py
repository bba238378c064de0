"""A model of all that surrounds the planner: an API server, a scheduler, kubelets and coordinators.

Some values in a spec stand for faults: the image `missing` is never pulled, and the model `crashes`
exits while it loads. A pod takes one of `slots` while it is on a node.
"""

import dataclasses
from dataclasses import dataclass

from pd_admin.fleet import FleetView, WorkerView
from pd_operator.api.manifest import parse_spec
from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus, Problem
from pd_operator.autoscale.autoscaler import Autoscaler
from pd_operator.plan.actions import AssignRoles, CreateWorker, DeletePod, LabelPod
from pd_operator.plan.observed import Coordinators, Exit, Observed, Pod
from pd_operator.presentation.health import Evidence, health
from tests.support.up import merged

LOAD_SECONDS = 3
DRAIN_SECONDS = 2
IMAGES = {"Cpu": "engine:1-cpu", "Cuda": "engine:1-cuda"}
NO_GPU = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."


@dataclass
class Engine:
    """What runs in the pods of one worker."""

    action: CreateWorker
    fingerprint: str
    commit: str
    loaded: bool = False
    frozen: bool = False
    lost_at: float | None = None
    draining_at: float | None = None
    routes: int = 0
    kernels: str | None = None
    warnings: tuple = ()
    can_switch: bool = True
    assigned: object = None
    """The last assignment that it followed."""

    @property
    def role(self):
        return (self.assigned or self.action.blueprint).role

    @property
    def serving(self):
        return self.loaded and self.lost_at is None and self.draining_at is None


@dataclass(frozen=True)
class Stored:
    """One version of the PDCluster."""

    spec: object
    generation: int
    status: PDClusterStatus


class World:
    def __init__(self, spec=None, slots=10_000):
        self.now = 1_700_000_000.0
        self.raw = merged({"model": {"name": "a"}}, spec or {})
        self.stored = Stored(parse_spec(self.raw), 1, PDClusterStatus())
        self.autoscaler = Autoscaler()
        self.slots = slots
        self.pods = {}
        self.engines = {}
        self.pool_replicas = {}
        self.images = IMAGES
        self.latest_commit = "commit-1"
        self.load_seconds = LOAD_SECONDS
        self.probes_pass = True
        self.answering = True
        self.refusal = None
        self.refusals = {}
        self.retries = {}
        self.rejection = None
        """The scheduler's message for every pod, however many slots are free."""
        self.created, self.deleted, self.events = [], [], []
        self.writes = 0

    # What a user, or fate, does.

    def edit(self, changes):
        self.raw = merged(self.raw, changes)
        self.stored = Stored(parse_spec(self.raw), self.stored.generation + 1, self.status)

    def evict(self, pod):
        self._change(pod, terminating=True)
        engine = self.engines[pod.incarnation]
        engine.draining_at = engine.draining_at or self.now

    def cordon(self, pod, cordoned=True):
        self._change(pod, cordoned=cordoned)

    def vanish(self, pod):
        self.pods.pop(pod.name)
        self._silence(pod.incarnation)

    def crash(self, pod, code=137, reason="Error", message=""):
        self._change(pod, ready=False, exit=Exit(code=code, reason=reason, message=message))
        self._silence(pod.incarnation)

    def freeze(self, pod):
        """Also stands for a dead node: the pod looks alive, and SIGTERM does nothing."""
        self.engines[pod.incarnation].frozen = True
        self._silence(pod.incarnation)

    # What there is to see.

    @property
    def status(self):
        return self.stored.status

    def reason(self, kind):
        return self.status.condition(kind).reason

    def pods_of(self, role):
        return [pod for pod in self.pods.values() if pod.role == role]

    def serving(self, role):
        return [
            engine for engine in self.engines.values() if engine.serving and engine.role == role
        ]

    def pairs(self):
        """The fingerprints at which a request could be served."""
        prefill, decode = ({e.fingerprint for e in self.serving(role)} for role in ROLES)
        return prefill & decode

    def fleet(self):
        present = {pod.incarnation for pod in self.pods.values() if pod.started_at}
        members = [self._member(self.engines[incarnation]) for incarnation in sorted(present)]
        is_adaptive = self.stored.spec.routing.disaggregation == "Adaptive"
        can_serve = bool(self.pairs() or (is_adaptive and self.serving("decode")))
        return FleetView(uptime_seconds=1000, can_serve=can_serve, workers=members)

    def evidence(self):
        return Evidence(self.status, {"coordinator": self.fleet() if self.answering else None})

    def health(self):
        return health(self.evidence())

    def observe(self, stored=None, pods=None):
        stored = stored or self.stored
        return Observed(
            name="chat",
            uid="uid",
            generation=stored.generation,
            status=stored.status,
            pods=list(self.pods.values()) if pods is None else pods,
            coordinators=Coordinators(
                ready=2, settled=True, answers=[self.fleet() if self.answering else None, None]
            ),
            pool_replicas=dict(self.pool_replicas),
            engine_images=self.images,
            refusals=self.refusals,
            retries=self.retries,
        )

    # The shell.

    def decide(self, stored=None, pods=None):
        """Plans and stores the status. Returns the actions, or none if the write conflicted."""
        stored = stored or self.stored
        decided = self.autoscaler.plan(stored.spec, self.observe(stored, pods), self.now)
        if decided.status != stored.status:
            if stored is not self.stored:
                return []
            status = PDClusterStatus.model_validate(decided.status.to_json())
            self.stored = dataclasses.replace(stored, status=status)
            self.writes += 1
        self.events += decided.events
        return decided.actions

    def act(self, action):
        self.writes += 1
        if isinstance(action, CreateWorker):
            self._create(action)
        elif isinstance(action, DeletePod):
            self._delete(action)
        elif isinstance(action, AssignRoles):
            self._assign(action.assignments)
        elif isinstance(action, LabelPod):
            if pod := self.pods.get(action.name):
                self._change(pod, role=action.role, revision=action.revision)
        else:
            self.pool_replicas[action.role] = action.replicas

    def reconcile(self):
        for action in self.decide():
            self.act(action)

    def run(self, seconds, step=1, check=lambda: None):
        for _ in range(int(seconds / step)):
            self.tick(step)
            self.reconcile()
            check()

    def settle(self, seconds=300, check=lambda: None):
        for _ in range(seconds):
            self.run(1, check=check)
            if self.status.holds("Ready"):
                return self
        raise AssertionError(f"not Ready after {seconds} s: {self.status.to_json()}")

    # The scheduler, the kubelets and the engine.

    def tick(self, seconds):
        self.now += seconds
        free = self.slots - sum(pod.scheduled and not pod.exit for pod in self.pods.values())
        for pod in list(self.pods.values()):
            engine = self.engines[pod.incarnation]
            if engine.frozen and pod.scheduled:  # a dead node does not stop the scheduler
                continue
            if pod.terminating and (pod.exit or not engine.loaded):
                self.vanish(pod)
            elif pod.exit:
                continue
            elif not pod.scheduled and free > 0 and not self.rejection:
                free -= 1
                self._change(pod, scheduled=True, waiting=None)
            elif not pod.scheduled:
                why = self.rejection or NO_GPU
                self._change(pod, waiting=Problem(reason="Unschedulable", message=why))
            else:
                self._run(pod, engine)

    def _run(self, pod, engine):
        blueprint = engine.action.blueprint
        if blueprint.image == "missing":
            self._change(pod, waiting=Problem(reason="ImagePullBackOff", message="no such image"))
        elif pod.started_at is None:
            self._change(pod, started_at=self.now)
        elif engine.draining_at:
            if self.now - engine.draining_at >= DRAIN_SECONDS and not engine.routes:
                self.crash(pod, code=0, reason="Completed")
        elif engine.lost_at:
            self.crash(pod, code=1, message="RankLost: a rank was lost")
        elif blueprint.model.name == "crashes":
            self.crash(pod, code=1, message="ModelLoadFailed: no such model")
        elif not engine.loaded:
            peers = [self.pods.get(name) for name in engine.action.pod_names]
            if all(
                p and p.started_at and self.now - p.started_at >= self.load_seconds for p in peers
            ):
                engine.loaded = True
                for peer in peers:
                    self._change(peer, ready=self.probes_pass)

    def _create(self, action):
        assert action.incarnation not in self.engines, "an incarnation was reused"
        blueprint = action.blueprint
        commit = blueprint.pinned_model_revision or blueprint.model.revision or self.latest_commit
        parts = blueprint.model.name, commit, blueprint.model.dtype, blueprint.kv_cache.block_size
        self.engines[action.incarnation] = Engine(action, "/".join(map(str, parts)), commit)
        self.created.append(action)
        if self.refusal:
            self.refusals[action.incarnation] = self.refusal
            return
        for index, name in enumerate(action.pod_names):
            self.pods[name] = Pod(
                name=name,
                uid=f"uid-{name}",
                role=blueprint.role,
                worker=action.name,
                incarnation=action.incarnation,
                revision=blueprint.revision,
                index=index,
                count=len(action.pod_names),
                scheduled=False,
            )

    def _delete(self, action):
        self.deleted.append(action)
        if pod := self.pods.get(action.name):
            assert action.uid in (None, pod.uid)
            (self.vanish if action.force or pod.exit or not pod.scheduled else self.evict)(pod)

    def _assign(self, assignments):
        for assignment in assignments:
            engine = self.engines[assignment.incarnation]
            assert engine.can_switch, "an assignment went to a worker that cannot follow it"
            is_newer = not engine.assigned or assignment.number > engine.assigned.number
            if self.answering and engine.serving and is_newer:
                engine.assigned = assignment

    def _member(self, engine):
        if engine.lost_at:
            state = "Lost"
        else:
            state = "Draining" if engine.draining_at else "Ready" if engine.loaded else "Starting"
        return WorkerView(
            name=engine.action.name,
            incarnation=engine.action.incarnation,
            role=engine.role,
            can_switch=engine.can_switch,
            assignment=engine.assigned.number if engine.assigned else 0,
            state=state,
            revision=(engine.assigned or engine.action.blueprint).revision,
            fingerprint=engine.fingerprint if engine.loaded else None,
            model_revision=engine.commit if engine.loaded else None,
            transport="Nixl" if engine.loaded else None,
            routes=engine.routes,
            kernels=engine.kernels,
            warnings=engine.warnings,
            lost_seconds=engine.lost_at and self.now - engine.lost_at,
        )

    def _silence(self, incarnation):
        engine = self.engines[incarnation]
        engine.lost_at = engine.lost_at or self.now

    def _change(self, pod, **changes):
        self.pods[pod.name] = dataclasses.replace(self.pods[pod.name], **changes)
