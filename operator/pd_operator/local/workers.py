"""Runs a process for each pod that the planner asks for, and shows them to it as pods."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from pd_admin.fleet import FleetView
from pd_operator.api.spec import Device
from pd_operator.local.gpus import SHARED_KV_CACHE_TOKENS, least_used, visible_gpus
from pd_operator.local.ports import LOOPBACK, free_port
from pd_operator.local.process import Launcher, Process
from pd_operator.plan.actions import CreateWorker, DeletePod, LabelPod
from pd_operator.plan.environment import variables, worker_environment
from pd_operator.plan.observed import Pod
from pd_operator.plan.vllm import Vllm


@dataclass
class _PodProcess:
    worker: CreateWorker
    index: int
    process: Process
    gpus: list[str]
    ready: bool = False
    labels: LabelPod | None = None
    """Set once the worker has moved out of the pool that it was created in."""


class LocalWorkers:
    def __init__(self, cluster: str, launcher: Launcher, coordinator_list: Path) -> None:
        self._cluster = cluster
        self._launcher = launcher
        self._coordinator_list = coordinator_list
        self.gpus = visible_gpus()
        self._pods: dict[str, _PodProcess] = {}

    @property
    def processes(self) -> list[Process]:
        return [pod.process for pod in self._pods.values()]

    @property
    def loading(self) -> bool:
        return any(not pod.ready and pod.process.exit is None for pod in self._pods.values())

    async def create(self, worker: CreateWorker, share_gpus: bool) -> None:
        pool = worker.blueprint.pool
        ours = variables(
            coordinators=f"@{self._coordinator_list}",
            leader_host=LOOPBACK,
            rank_port=free_port() if pool.pods_per_replica > 1 else 0,
            api_key="",
        )
        shared_tokens = None
        if share_gpus and pool.device != "Cpu":
            context = worker.blueprint.model.max_context_tokens or 0
            shared_tokens = pool.kv_cache_tokens or max(SHARED_KV_CACHE_TOKENS, context)
            ours |= variables(kv_cache_tokens=shared_tokens)
        vllm_leader_port = free_port()
        for index, name in enumerate(worker.pod_names):
            in_use = (
                gpu for pod in self._pods.values() if not pod.process.exit for gpu in pod.gpus
            )
            gpus = least_used(self.gpus, in_use, 0 if pool.device == "Cpu" else pool.ranks_per_pod)
            environment = worker_environment(self._cluster, worker, index) | ours
            if self.gpus:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            if worker.blueprint.engine.name == "Vllm":
                environment |= _vllm_environment(
                    worker, index, bool(gpus), vllm_leader_port, shared_tokens
                )
            process = await self._launcher.start("worker", environment)
            self._pods[name] = _PodProcess(worker, index, process, gpus)

    def delete(self, action: DeletePod) -> None:
        if pod := self._pods.get(action.name):
            (pod.process.kill if action.force else pod.process.terminate)()

    def label(self, action: LabelPod) -> None:
        if pod := self._pods.get(action.name):
            pod.labels = action

    def observe(self, fleet: FleetView | None) -> list[Pod]:
        """Lists the processes as pods. One counts as ready once the coordinator has seen it ready."""
        loaded = {m.incarnation for m in fleet.workers if m.state == "Ready"} if fleet else set()
        for name, pod in list(self._pods.items()):
            pod.ready = pod.ready or pod.worker.incarnation in loaded
            if pod.process.terminating and pod.process.exit:
                del self._pods[name]
        return [_as_pod(name, pod) for name, pod in self._pods.items()]


def _vllm_environment(
    worker: CreateWorker, index: int, cuda: bool, leader_port: int, shared_tokens: int | None
) -> dict[str, str]:
    """The adapter runs vLLM as its child, which inherits these."""
    blueprint = worker.blueprint
    device: Device = "Cuda" if cuda or blueprint.pool.device == "Cuda" else "Cpu"
    model, ports = os.path.expanduser(blueprint.model.name), (free_port(), free_port())  # noqa: PTH111
    vllm = Vllm(blueprint, index, device, model, *ports, LOOPBACK, leader_port, shared_tokens)
    defaults = vllm.default_environment | {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    own = vllm.environment | dict.fromkeys(vllm.host_variables, LOOPBACK) | unset
    return own | vllm.adapter_environment | variables(vllm_command=json.dumps(vllm.command))


def _as_pod(name: str, pod: _PodProcess) -> Pod:
    blueprint = pod.worker.blueprint
    return Pod(
        name=name,
        uid=str(pod.process.pid),
        role=(pod.labels or blueprint).role,
        worker=pod.worker.name,
        incarnation=pod.worker.incarnation,
        revision=(pod.labels or blueprint).revision,
        index=pod.index,
        count=blueprint.pool.pods_per_replica,
        started_at=pod.process.started_at,
        ready=pod.ready and pod.process.exit is None,
        terminating=pod.process.terminating,
        exit=pod.process.exit,
    )
