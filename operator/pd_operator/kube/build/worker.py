"""Builds a worker's pods from its blueprint alone, so that an old revision can still be recreated."""

import posixpath
from collections.abc import Collection

from pd_operator.api import names
from pd_operator.api.spec import Pool, Resources
from pd_operator.kube import labels
from pd_operator.kube.build import gang, pod, vllm
from pd_operator.kube.build.merge import merge
from pd_operator.kube.build.owner import LINK_PORT, RANK_PORT, READY_PORT, Owner
from pd_operator.kube.kinds import Object
from pd_operator.plan.actions import CreateWorker
from pd_operator.plan.blueprint import Blueprint
from pd_operator.plan.environment import variables, worker_environment
from pd_operator.plan.vllm import Vllm

MODEL_FOLDER = "/model"
CACHE_FOLDER = "/cache"
IMAGE_GROUP = 65532
RANK_MILLICORES, RANK_GIBIBYTES = 250, 1
"""What a pod requests for each of its ranks, unless the spec says. The operator does not know the
model's size, so this is only about what a rank takes before it loads one."""


def worker_pods(
    owner: Owner,
    worker: CreateWorker,
    key_id: str,
    suspect_nodes: Collection[str] = (),
    cache_group: int | None = IMAGE_GROUP,
    default_requests: bool = True,
) -> list[Object]:
    """Builds all pods of one worker, or raises TemplateError.

    `cache_group` is the group that may write to a cache claim, or None if the platform assigns one.
    """
    indexes = range(len(worker.pod_names))
    pods = (_pod(owner, worker, index, key_id, cache_group, default_requests) for index in indexes)
    return [gang.join(_avoiding(built, suspect_nodes), worker) for built in pods]


def _pod(
    owner: Owner,
    worker: CreateWorker,
    index: int,
    key_id: str,
    cache_group: int | None,
    default_requests: bool,
) -> Object:
    blueprint, pool, name = worker.blueprint, worker.blueprint.pool, worker.pod_names[index]
    built = pod.base(
        owner, "worker", blueprint.image, blueprint.image_pull_secrets, blueprint.grace_seconds
    )
    built = _with_settings(built, owner, worker, index)
    built = _with_model(built, blueprint, cache_group)
    built = _with_needs(built, blueprint)
    built = _with_device(built, pool)
    built = _with_placement(built, owner, worker)
    if blueprint.engine.name == "Vllm":
        built = vllm.beside(built, _vllm(owner, worker, index), user=cache_group)
    built = _customized(built, blueprint, default_requests)
    built = _with_one_probe_handler(built)
    if "topologySpreadConstraints" not in built["spec"]:
        peers = labels.matching(owner.name, blueprint.role)
        spread = pod.spread(peers | {names.REVISION_LABEL: blueprint.revision})
        built = pod.extend(built, {}, topologySpreadConstraints=[spread])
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


def _vllm(owner: Owner, worker: CreateWorker, index: int) -> Vllm:
    blueprint = worker.blueprint
    model = blueprint.model
    return Vllm(
        blueprint,
        index,
        blueprint.pool.kubernetes_device,
        model.name if model.volume is None else _mounted(model.name),
        vllm.PORT,
        vllm.SIDE_CHANNEL_PORT,
        _leader_host(owner, worker),
        vllm.LEADER_PORT,
    )


def _leader_host(owner: Owner, worker: CreateWorker) -> str:
    """A pod's name contains the incarnation, so no pod can find another incarnation's leader."""
    return f"{worker.pod_names[0]}.{owner.host(owner.workers)}"


def _customized(built: Object, blueprint: Blueprint, default_requests: bool) -> Object:
    pool, path = blueprint.pool, f"spec.{blueprint.role}"
    ranks = pool.ranks_per_pod
    requests = {"cpu": f"{RANK_MILLICORES * ranks}m", "memory": f"{RANK_GIBIBYTES * ranks}Gi"}
    taint = pool.gpu_resource_name if pool.kubernetes_device == "Cuda" else None
    defaults = requests if default_requests else {}
    customizing = built, vllm.fitted_template(blueprint), _resources(pool), path, defaults, taint
    if blueprint.engine.name == "Native":
        return pod.customize(*customizing)
    built = pod.customize(*customizing, computing=names.VLLM_CONTAINER)
    own = vllm.ADAPTER_REQUESTS if default_requests else {}
    return pod.with_requests(built, names.ENGINE_CONTAINER, own, path)


def _with_one_probe_handler(built: Object) -> Object:
    """Lets a template's readiness check take the place of the TCP one, as a probe has only one."""
    engine = pod.container(built, names.ENGINE_CONTAINER)
    if engine.get("readinessProbe", {}).keys() & {"httpGet", "exec", "grpc"}:
        return pod.extend(built, {"readinessProbe": {"tcpSocket": None}})
    return built


def _with_settings(built: Object, owner: Owner, worker: CreateWorker, index: int) -> Object:
    settings = worker_environment(owner.name, worker, index) | variables(
        coordinators=f"{owner.host(owner.coordinator)}:{LINK_PORT}", ready_port=READY_PORT
    )
    if len(worker.pod_names) > 1:
        settings |= variables(leader_host=_leader_host(owner, worker), rank_port=RANK_PORT)
    container = {
        "env": [*pod.literals(settings), pod.from_field("PDCLUSTER_NODE_NAME", "spec.nodeName")],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        # There is no liveness probe. The coordinators detect a dead worker, and the operator
        # replaces all of its pods. The port also answers HTTP, but not in release 0.1.0's engine,
        # and nothing says which release an image is of.
        "readinessProbe": {
            "tcpSocket": {"port": READY_PORT},
            "periodSeconds": 1,
            "timeoutSeconds": 3,
            "failureThreshold": 10,
        },
    }
    return pod.extend(built, container, volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}])


def _with_model(built: Object, blueprint: Blueprint, cache_group: int | None) -> Object:
    model, draft = blueprint.model, blueprint.speculation.draft_model
    env = pod.literals({"HF_HOME": CACHE_FOLDER})
    if model.token_secret_ref:
        env.append(pod.from_secret("HF_TOKEN", model.token_secret_ref))
    cache: Object = {"emptyDir": {}}
    security: Object = {}
    if model.cache_claim_name:
        cache = {"persistentVolumeClaim": {"claimName": model.cache_claim_name}}
        security = {"fsGroup": cache_group, "fsGroupChangePolicy": "OnRootMismatch"}
    volumes = [{"name": "cache", **cache}]
    mounts: list[Object] = [{"name": "cache", "mountPath": CACHE_FOLDER}]
    if model.volume is not None:
        volumes.append({**model.volume, "name": "model"})
        mounts.append({"name": "model", "mountPath": MODEL_FOLDER, "readOnly": True})
        env += pod.literals(
            variables(model=_mounted(model.name), draft_model=draft and _mounted(draft))
        )
    container: Object = {"env": env, "volumeMounts": mounts}
    return pod.extend(built, container, volumes=volumes, securityContext=security)


def _mounted(path: str) -> str:
    return posixpath.normpath(f"{MODEL_FOLDER}/{path}")


def _with_needs(built: Object, blueprint: Blueprint) -> Object:
    """An engine that would ignore one of these fields exits at its flag, and only its log says why."""
    is_set = {
        "model.configOverrides": blueprint.model.config_overrides,
        "model.quantize": blueprint.model.quantize,
        "kvCache.dtype": blueprint.kv_cache.dtype != "auto",
        "engine.name": blueprint.engine.name != "Native",
        "speculation": blueprint.speculation.method != "None",
    }
    flags = [f"--needs-{name}" for name, value in is_set.items() if value]
    if not flags:
        return built
    return pod.extend(built, {"args": flags, "terminationMessagePolicy": "FallbackToLogsOnError"})


def _with_device(built: Object, pool: Pool) -> Object:
    env = variables(device=pool.kubernetes_device)
    if pool.kubernetes_device == "Cpu":
        # On a GPU node, NVIDIA's runtime shows every GPU to an image that asks for none.
        env |= {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
    return pod.extend(built, {"env": pod.literals(env)})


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
