"""Builds a worker's pods from its blueprint alone, so that an old revision can still be recreated."""

import posixpath
from collections.abc import Collection

from pd_operator.api import names
from pd_operator.api.spec import Model, Pool, Resources
from pd_operator.kube.build import pod
from pd_operator.kube.build.merge import merge
from pd_operator.kube.build.owner import LINK_PORT, RANK_PORT, READY_PORT, Owner
from pd_operator.kube.kinds import Object
from pd_operator.plan.actions import CreateWorker
from pd_operator.plan.environment import variables, worker_environment

MODEL_FOLDER = "/model"
CACHE_FOLDER = "/cache"
IMAGE_GROUP = 65532


def worker_pods(
    owner: Owner, worker: CreateWorker, key_id: str, suspect_nodes: Collection[str] = ()
) -> list[Object]:
    """Builds all pods of one worker, or raises TemplateError."""
    pods = (_pod(owner, worker, index, key_id) for index in range(len(worker.pod_names)))
    return [_avoiding(built, suspect_nodes) for built in pods]


def _pod(owner: Owner, worker: CreateWorker, index: int, key_id: str) -> Object:
    blueprint, pool, name = worker.blueprint, worker.blueprint.pool, worker.pod_names[index]
    built = pod.base(
        owner, "worker", blueprint.image, blueprint.image_pull_secrets, blueprint.grace_seconds
    )
    built = _with_settings(built, owner, worker, index)
    built = _with_model(built, blueprint.model)
    built = _with_device(built, pool)
    built = _with_placement(built, owner, worker)
    built = pod.customize(built, pool.template, _resources(pool), f"spec.{blueprint.role}")
    metadata = owner.metadata(name, blueprint.role)
    own_labels = metadata.pop("labels") | {
        names.WORKER_LABEL: worker.name,
        names.INCARNATION_LABEL: worker.incarnation,
        names.REVISION_LABEL: blueprint.revision,
        names.POD_INDEX_LABEL: str(index),
        names.POD_COUNT_LABEL: str(pool.pods_per_replica),
    }
    # Containers are never restarted, because the operator replaces all of a worker's pods together.
    spec = {"restartPolicy": "Never", "hostname": name, "subdomain": owner.workers}
    return merge(pod.identify(built, own_labels, key_id), {"metadata": metadata, "spec": spec}, "")


def _with_settings(built: Object, owner: Owner, worker: CreateWorker, index: int) -> Object:
    settings = worker_environment(owner.name, worker, index) | variables(
        coordinators=f"{owner.host(owner.coordinator)}:{LINK_PORT}", ready_port=READY_PORT
    )
    if len(worker.pod_names) > 1:
        # The pod's name contains the incarnation, so a pod can never find another incarnation's
        # leader.
        leader = f"{worker.pod_names[0]}.{owner.host(owner.workers)}"
        settings |= variables(leader_host=leader, rank_port=RANK_PORT)
    container = {
        "env": [*pod.literals(settings), pod.from_field("PDCLUSTER_NODE_NAME", "spec.nodeName")],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        # There is no liveness probe. The coordinators detect a dead worker, and the operator
        # replaces all of its pods.
        "readinessProbe": {
            "tcpSocket": {"port": READY_PORT},
            "periodSeconds": 1,
            "timeoutSeconds": 3,
            "failureThreshold": 10,
        },
    }
    return pod.extend(built, container, volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}])


def _with_model(built: Object, model: Model) -> Object:
    env = pod.literals({"HF_HOME": CACHE_FOLDER})
    if model.token_secret_ref:
        env.append(pod.from_secret("HF_TOKEN", model.token_secret_ref))
    cache: Object = {"emptyDir": {}}
    security: Object = {}
    if model.cache_claim_name:
        cache = {"persistentVolumeClaim": {"claimName": model.cache_claim_name}}
        security = {"fsGroup": IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    volumes = [{"name": "cache", **cache}]
    mounts: list[Object] = [{"name": "cache", "mountPath": CACHE_FOLDER}]
    if model.volume is not None:
        volumes.append({**model.volume, "name": "model"})
        mounts.append({"name": "model", "mountPath": MODEL_FOLDER, "readOnly": True})
        env += pod.literals(variables(model=posixpath.normpath(f"{MODEL_FOLDER}/{model.name}")))
    container: Object = {"env": env, "volumeMounts": mounts}
    if model.config_overrides:
        # An engine that would ignore the field exits at this flag, and only its log says why.
        container["args"] = ["--needs-model.configOverrides"]
        container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    return pod.extend(built, container, volumes=volumes, securityContext=security)


def _with_device(built: Object, pool: Pool) -> Object:
    env = variables(device=pool.kubernetes_device)
    tolerations = None
    if pool.kubernetes_device == "Cpu":
        # On a GPU node, NVIDIA's runtime shows every GPU to an image that asks for none.
        env |= {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
    elif pool.gpu_resource_name:
        tolerations = [
            {"key": pool.gpu_resource_name, "operator": "Exists", "effect": "NoSchedule"}
        ]
    return pod.extend(built, {"env": pod.literals(env)}, tolerations=tolerations)


def _resources(pool: Pool) -> Resources:
    """Requests one GPU for each rank, unless the user gave a number.

    Kubernetes allocates devices by their limit, so the count goes there.
    """
    resources, gpu = pool.resources, pool.gpu_resource_name
    if pool.kubernetes_device == "Cpu" or not gpu:
        return resources
    count = (resources.requests | resources.limits).get(gpu, pool.ranks_per_pod)
    return resources.model_copy(update={"limits": resources.limits | {gpu: count}})


def _with_placement(built: Object, owner: Owner, worker: CreateWorker) -> Object:
    key = worker.blueprint.pool.worker_topology_key
    if key is None:
        return built
    siblings = {names.CLUSTER_LABEL: owner.name, names.INCARNATION_LABEL: worker.incarnation}
    # The scheduler lets the first pod go anywhere, because that pod matches its own affinity term.
    term = {"topologyKey": key, "labelSelector": {"matchLabels": siblings}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return pod.extend(built, {}, affinity=affinity)


def _avoiding(built: Object, nodes: Collection[str]) -> Object:
    """Adds a preference against these nodes to the user's own node affinity.

    It is not a requirement, because the nodes may not have caused the failure.
    """
    if not nodes:
        return built
    field = "preferredDuringSchedulingIgnoredDuringExecution"
    terms = built["spec"].get("affinity", {}).get("nodeAffinity", {}).get(field, [])
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [n]} for n in sorted(nodes)]
    terms = [*terms, {"weight": 100, "preference": {"matchFields": others}}]
    return pod.extend(built, {}, affinity={"nodeAffinity": {field: terms}})
