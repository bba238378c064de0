"""Puts vLLM in a container beside the engine's, in which the adapter then runs."""

from pd_operator.api.names import ENGINE_CONTAINER, VLLM_CONTAINER
from pd_operator.kube.build import pod
from pd_operator.kube.build.owner import READY_PORT
from pd_operator.kube.kinds import Object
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
    env += pod.literals(vllm.environment)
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
