"""Puts vLLM in a container beside the engine's, in which the adapter then runs."""

from copy import deepcopy

from pd_operator.api.names import ENGINE_CONTAINER, VLLM_CONTAINER
from pd_operator.kube.build import pod
from pd_operator.kube.build.owner import READY_PORT
from pd_operator.kube.kinds import Object
from pd_operator.plan.blueprint import Blueprint
from pd_operator.plan.vllm import Vllm

IMAGES = {"Cuda": "vllm/vllm-openai:v0.32.0", "Cpu": "vllm/vllm-openai-cpu:v0.32.0"}
PORT, SIDE_CHANNEL_PORT, LEADER_PORT = 8006, 8007, 8008
ADAPTER_REQUESTS = {"cpu": "100m", "memory": "256Mi"}

_SHARED_VARIABLES = (
    *("HOME", "USER", "HF_HOME", "HF_TOKEN", "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "PDCLUSTER_INCARNATION",  # The adapter and the drill know its processes by this.
)


def beside(built: Object, vllm: Vllm, user: int | None) -> Object:
    """vLLM gets the engine container's volumes and limits on privileges, but not the fleet's secret.

    It also gets the variables, mounts and privileges that the pool's template gives that container, so
    that they outlast a change of engine. Its image would run as root, so it runs as `user`, unless the
    template or the platform names one.
    """
    own = {variable["name"] for variable in pod.container(built, ENGINE_CONTAINER)["env"]}
    blueprint = vllm.blueprint
    wanted = pod.with_template(built, blueprint.pool.template, f"spec.{blueprint.role}")
    engine, withheld = pod.container(wanted, ENGINE_CONTAINER), own - set(_SHARED_VARIABLES)
    env = [variable for variable in engine.get("env", []) if variable["name"] not in withheld]
    pods_own = wanted["spec"].get("securityContext", {})
    identity = {key: user for key in ("runAsUser", "runAsGroup") if key not in pods_own}
    given = {variable["name"] for variable in env}
    unset = {name: value for name, value in vllm.default_environment.items() if name not in given}
    env += pod.literals(unset | vllm.environment)
    env += [pod.from_field(name, "status.podIP") for name in vllm.host_variables]
    program, *arguments = (word.replace("$", "$$") for word in vllm.command)
    container = {
        "name": VLLM_CONTAINER,
        "image": blueprint.engine.image or IMAGES[vllm.device],
        "command": [program],
        "args": arguments,
        "env": env,
        "envFrom": engine.get("envFrom"),
        "volumeMounts": engine.get("volumeMounts"),
        "securityContext": identity | engine.get("securityContext", {}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # It would otherwise get SIGTERM together with the adapter, and cut the streams short.
        "lifecycle": {"preStop": {"httpGet": {"path": "/drained", "port": READY_PORT}}},
    }
    # The adapter can see vLLM's processes only if both have the same user and group.
    adapter = {"env": pod.literals(vllm.adapter_environment), "securityContext": identity}
    built = pod.extend(built, adapter)
    return pod.extend(built, container)


def fitted_template(blueprint: Blueprint) -> Object:
    """The pool's template, which may have been written for the other engine.

    pdcluster's engine has no use for changes to vLLM's container. vLLM needs the resources that
    the template gives the engine's, such as a claim on GPUs, unless it is given its own.
    """
    template = deepcopy(blueprint.pool.template)
    match template:
        case {"spec": {"containers": list(containers)}}:
            entries = [each for each in containers if isinstance(each, dict)]
        case _:
            return template
    engine, vllm = (
        next((each for each in entries if each.get("name") == name), {})
        for name in (ENGINE_CONTAINER, VLLM_CONTAINER)
    )
    if blueprint.engine.name == "Native":
        if vllm and "image" not in vllm:
            containers.remove(vllm)
    elif "resources" in engine and "resources" not in vllm:
        if not vllm:
            containers.append(vllm := {"name": VLLM_CONTAINER})
        vllm["resources"] = engine.pop("resources")
    return template
