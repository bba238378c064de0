"""A whole simulated fleet. The operator's production planner creates and replaces its workers."""

from pd_engine.settings import CoordinatorSettings, WorkerSettings, from_environment
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.plan.actions import AssignRoles, CreateWorker, DeletePod, LabelPod
from pd_operator.plan.environment import coordinator_environment, worker_environment
from pd_operator.plan.observed import Coordinators, Exit, Observed, Pod
from pd_operator.plan.planner import plan
from tests.sim.coordinator import Coordinator
from tests.sim.network import Network
from tests.sim.vllm import VllmWorker
from tests.sim.worker import Worker
from tests.sim.world import require

TIMEOUTS = {
    "peerSeconds": 1.5,
    "transferSeconds": 1,
    "stallSeconds": 3,
    "replaceSeconds": 2.5,
    "queueSeconds": 6,
    "drainSeconds": 2,
    "startupSeconds": 5,
}


def spec(prefill=(), decode=(), **sections):
    pool = {"replicas": 1, "kvCacheTokens": 64}
    return {
        "model": {"name": "first"},
        "prefill": pool | dict(prefill),
        "decode": pool | dict(decode),
        **sections,
        "kvCache": {"blockSize": 4} | sections.get("kvCache", {}),
        "timeouts": TIMEOUTS | sections.get("timeouts", {}),
    }


class Fleet:
    def __init__(self, world, manifest, coordinators=1):
        self.world = world
        self.network = Network(world)
        self.all_workers = {}
        """Every worker that there has been, by incarnation."""
        self.first_release_share = 0
        """How many of the new workers know nothing of shared prompts, like those of release 0.1.0."""
        self.pods = {}
        self.status = PDClusterStatus()
        self._terminating = set()
        self._labels = {}
        self._generation = 0
        self._next_plan = None
        self.apply(manifest)
        self.coordinators = [self.new_coordinator() for _ in range(coordinators)]

    @property
    def workers(self):
        return [worker for worker in self.pods.values() if worker.alive]

    def role(self, role):
        return [worker for worker in self.workers if worker.role == role]

    def weights(self, fingerprint):
        serving = (w for w in self.all_workers.values() if w.core.serving)
        return next(
            w.weights for w in serving if w.core.serving.offer.source.fingerprint == fingerprint
        )

    def apply(self, manifest):
        self.manifest = manifest
        self.spec = PDClusterSpec.model_validate(manifest)
        self._generation += 1
        self.pods_changed()

    def new_coordinator(self):
        environment = coordinator_environment("sim", self.spec)
        return Coordinator(self, from_environment(CoordinatorSettings, environment))

    def evict(self, worker):
        self._terminating.add(worker)
        worker.run(worker.terminate)
        self.pods_changed()

    def is_ready(self):
        ready = any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)
        if not ready or self.status.observed_generation != self._generation:
            return False
        joined = [
            sum(w.state == "Ready" for w in coordinator.core.membership.workers.values())
            for coordinator in self.coordinators
        ]
        wanted = self.spec.prefill.replicas + self.spec.decode.replicas
        whole = len(self.pods) == len(self.workers) == wanted and set(joined) == {wanted}
        processes = (p for w in self.workers for p in (w, *w.ranks))
        healthy = all(process.running for process in (*self.coordinators, *processes))
        return (
            whole and healthy and all(c.core.can_serve(self.world.now) for c in self.coordinators)
        )

    def start(self):
        require(self.world.run_until(self.is_ready, 10), "the fleet did not start")
        return self

    def pods_changed(self):
        self._wake(0.05)

    def _wake(self, seconds):
        when = self.world.now + seconds
        if self._next_plan is None or when < self._next_plan:
            self._next_plan = when
            self.world.after(seconds, self.world.outside, self._reconcile, when)

    def _reconcile(self, when):
        if when != self._next_plan:
            return
        self._next_plan = None
        self.pods = {n: w for n, w in self.pods.items() if not (w.exit and w in self._terminating)}
        outcome = plan(self.spec, self._observe(), self.world.now)
        self.status = outcome.status
        for event in outcome.events:
            self.world.reached["covered for a last worker"] += "its last worker" in event.message
        for action in outcome.actions:
            if isinstance(action, CreateWorker):
                self.world.outside.log("the operator creates", action.name, action.incarnation)
                settings = from_environment(WorkerSettings, worker_environment("sim", action, 0))
                kind = Worker if action.blueprint.engine.name == "Native" else VllmWorker
                worker = self.all_workers[action.incarnation] = kind(self, settings)
                self.pods[action.pod_names[0]] = worker
            elif isinstance(action, DeletePod) and action.name in self.pods:
                self.world.outside.log(
                    "the operator deletes", action.name, "by force" * action.force
                )
                if action.force:
                    self.pods.pop(action.name).die(137)
                else:
                    self.evict(self.pods[action.name])
            elif isinstance(action, AssignRoles):
                for coordinator in self.coordinators:
                    seconds = self.world.jitter(0.002)
                    self.world.after(seconds, coordinator, coordinator.assign, action.assignments)
            elif isinstance(action, LabelPod):
                self._labels[action.name] = action
        loading = any(not worker.core.serving for worker in self.workers)
        self._wake(
            min(outcome.wake_seconds, 0.5) if loading or outcome.actions else outcome.wake_seconds
        )

    def _observe(self):
        answers = [c.admin_fleet() if c.running else None for c in self.coordinators]
        return Observed(
            name="sim",
            uid="sim",
            generation=self._generation,
            status=self.status,
            pods=[self._pod(name, worker) for name, worker in self.pods.items()],
            coordinators=Coordinators(ready=len(answers), settled=True, answers=answers),
        )

    def _pod(self, name, worker):
        settings = worker.settings
        labels = self._labels.get(name, settings)
        return Pod(
            name=name,
            uid=name,
            role=labels.role,
            worker=settings.name,
            incarnation=settings.incarnation,
            revision=labels.revision,
            started_at=worker.started_at,
            ready=bool(worker.core.serving) and worker.exit is None,
            terminating=worker in self._terminating,
            exit=worker.exit and Exit(code=worker.exit[0], message=worker.exit[1]),
        )
