"""Worker and coordinator pods, as built."""

import argparse
import json

import pytest

from pd_engine.main import parser
from pd_engine.settings import CoordinatorSettings, WorkerSettings, from_environment
from pd_operator.api.engine import Engine
from pd_operator.api.manifest import parse_spec
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube.build.coordinator import (
    coordinator_deployment,
    coordinator_revision,
    wanted_deployment,
)
from pd_operator.kube.build.merge import TemplateError
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.build.worker import worker_pods
from pd_operator.kube.children import covers
from pd_operator.plan.actions import CreateWorker
from pd_operator.plan.blueprint import Blueprint
from pd_operator.plan.causes import explain
from pd_operator.plan.observed import Exit

OWNER = Owner("team", "chat", "uid-1")
PINS = PDClusterStatus(engine_images={"Cpu": "engine:cpu", "Cuda": "engine:cuda"})
GPU = "nvidia.com/gpu"
NOT_READY, UNREACHABLE = "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"


def spec_of(model=None, **fields):
    return parse_spec({"model": {"name": "org/model", **(model or {})}, **fields})


def pods_of(decode=None, suspect_nodes=(), **fields):
    blueprint = Blueprint.of(spec_of(decode=decode, **fields), "decode", PINS)
    worker = CreateWorker("chat-decode-0", "9f2c41d7", blueprint)
    return worker_pods(OWNER, worker, "key", suspect_nodes)


def coordinator_of(**fields):
    return coordinator_deployment(OWNER, spec_of(**fields), "engine:cpu", "key")["spec"]["template"]


def engine(pod):
    return next(c for c in pod["spec"]["containers"] if c["name"] == "engine")


def with_engine(**fields):
    return {"spec": {"containers": [{"name": "engine", **fields}]}}


def environment(pod):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in engine(pod)["env"]}


def settings(kind, pod):
    literals = {name: value for name, value in environment(pod).items() if isinstance(value, str)}
    return from_environment(kind, literals)


def volume(pod, mount_path):
    (mount,) = (m for m in engine(pod)["volumeMounts"] if m["mountPath"] == mount_path)
    return mount, next(v for v in pod["spec"]["volumes"] if v["name"] == mount["name"])


@pytest.mark.parametrize(
    ("kind", "pod"),
    [
        (WorkerSettings, pods_of({"tensorParallel": 2, "podsPerReplica": 2})[1]),
        (
            CoordinatorSettings,
            coordinator_of(coordinator={"apiKeySecretRef": {"name": "a", "key": "b"}}),
        ),
    ],
)
def test_every_variable_is_one_that_the_engine_reads(kind, pod):
    known = {f"PDCLUSTER_{field.upper()}" for field in kind.__struct_fields__}
    assert {name for name in environment(pod) if name.startswith("PDCLUSTER_")} <= known
    assert settings(kind, pod).cluster == "chat"
    assert pod["spec"]["automountServiceAccountToken"] is pod["spec"]["enableServiceLinks"] is False


def test_the_pods_of_a_worker_find_the_leader_of_their_own_incarnation():
    pods = pods_of({"tensorParallel": 2, "pipelineParallel": 3, "podsPerReplica": 3})
    leader = pods[0]["spec"]
    told = [settings(WorkerSettings, pod) for pod in pods]
    assert {s.leader_host for s in told} == {f"{leader['hostname']}.{leader['subdomain']}.team.svc"}
    assert "9f2c41d7" in leader["hostname"]
    assert [rank for s in told for rank in s.local_ranks] == list(range(6))
    assert volume(pods[2], "/dev/shm")[1]["emptyDir"] == {"medium": "Memory"}


@pytest.mark.parametrize(
    ("pool", "limits", "device"),
    [
        ({}, None, "Cpu"),
        ({"device": "Cuda", "tensorParallel": 8, "podsPerReplica": 2}, {GPU: 4}, "Cuda"),
        ({"resources": {"requests": {GPU: 2}}}, {GPU: 2}, "Cuda"),
        ({"device": "Cuda", "gpuResourceName": "example.com/gpu"}, {"example.com/gpu": 1}, "Cuda"),
        ({"device": "Cuda", "gpuResourceName": ""}, None, "Cuda"),
    ],
)
def test_gpus_follow_from_the_device_and_the_ranks(pool, limits, device):
    pod = pods_of(pool)[0]
    assert engine(pod)["resources"].get("limits") == limits
    assert settings(WorkerSettings, pod).device == device
    assert engine(pod)["image"] == PINS.engine_images[device]
    assert (environment(pod).get("NVIDIA_VISIBLE_DEVICES") == "void") == (device == "Cpu")


@pytest.mark.parametrize("name", ["llama/v2", "/llama/v2", "./llama/v2/"])
def test_a_model_on_a_volume_is_a_path_inside_it(name):
    (pod,) = pods_of(model={"name": name, "volume": {"nfs": {"server": "files", "path": "/"}}})
    mount, source = volume(pod, "/model")
    assert mount["readOnly"] and source["nfs"]["server"] == "files"
    assert settings(WorkerSettings, pod).model == "/model/llama/v2"


def test_the_token_is_referred_to_and_downloads_go_to_the_claim():
    model = {"tokenSecretRef": {"name": "hub", "key": "token"}, "cacheClaimName": "downloads"}
    (pod,) = pods_of(model=model)
    assert environment(pod)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    _, cache = volume(pod, environment(pod)["HF_HOME"])
    assert cache["persistentVolumeClaim"] == {"claimName": "downloads"}
    assert "fsGroup" in pod["spec"]["securityContext"]


def test_a_name_cannot_make_the_kubelet_expand_the_secret_into_it():
    (pod,) = pods_of(model={"servedNames": ["$(PDCLUSTER_SECRET)"]})
    assert environment(pod)["PDCLUSTER_SERVED_NAMES"] == "$$(PDCLUSTER_SECRET)"


def test_the_grace_period_outlasts_the_drain():
    timeouts = {"drainSeconds": 300.5}
    assert pods_of(timeouts=timeouts)[0]["spec"]["terminationGracePeriodSeconds"] == 311
    assert coordinator_of(timeouts=timeouts)["spec"]["terminationGracePeriodSeconds"] == 316


def test_resources_win_over_the_template():
    template = with_engine(resources={"limits": {"memory": "1Gi", "cpu": 1}})
    (pod,) = pods_of({"template": template, "resources": {"limits": {"memory": "2Gi"}}})
    assert engine(pod)["resources"] == {"limits": {"memory": "2Gi", "cpu": 1}}


def test_a_template_cannot_change_what_a_pod_is_found_by():
    (plain,) = pods_of()
    metadata = {"name": "x", "namespace": "other", "ownerReferences": [], "labels": {"team": "a"}}
    metadata["labels"] |= {"pdcluster.dev/cluster": "other"}
    (pod,) = pods_of({"template": {"metadata": metadata, "spec": {"restartPolicy": "Always"}}})
    for built in (plain, pod):
        del built["metadata"]["labels"]["pdcluster.dev/revision"]
    assert pod["metadata"]["labels"].pop("team") == "a"
    assert pod["metadata"] == plain["metadata"] and pod["spec"]["restartPolicy"] == "Never"


@pytest.mark.parametrize(
    "template",
    [
        with_engine(**{"$patch": "delete"}),
        {"spec": None},
        {"spec": {"containers": [{"image": "nameless"}]}},
        {"spec": {"containers": "engine"}},
        {"spec": {"$patch": "replace", "containers": 3}},
        {"metadata": {"labels": ["a"]}},
        {"spec": {"tolerations": {"key": "a"}}},
        {"spec": {"tolerations": ["a"]}},
    ],
)
def test_a_template_of_the_wrong_shape_is_refused_by_its_path(template):
    with pytest.raises(TemplateError, match=r"^spec\.decode\.template"):
        pods_of({"template": template})


@pytest.mark.parametrize(
    ("theirs", "added"),
    [
        ([], [NOT_READY, UNREACHABLE]),
        ([{"key": "dedicated", "operator": "Exists"}], [NOT_READY, UNREACHABLE]),
        ([{"operator": "Exists", "effect": "NoSchedule"}], [NOT_READY, UNREACHABLE]),
        ([{"key": NOT_READY, "effect": "NoExecute", "tolerationSeconds": 600}], [UNREACHABLE]),
        ([{"operator": "Exists"}], []),
    ],
)
def test_a_pod_soon_leaves_a_dead_node_unless_its_template_says_otherwise(theirs, added):
    section = {"template": {"spec": {"tolerations": theirs}} if theirs else {}}
    brief = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    for pod in (pods_of(section)[0], coordinator_of(coordinator=section)):
        assert pod["spec"]["tolerations"] == theirs + [{"key": key, **brief} for key in added]


def test_a_replacement_prefers_other_nodes_and_keeps_the_users_preferences():
    field = "preferredDuringSchedulingIgnoredDuringExecution"
    theirs = {"weight": 1, "preference": {}}
    template = {"spec": {"affinity": {"nodeAffinity": {field: [theirs]}}}}
    (pod,) = pods_of({"template": template}, suspect_nodes={"node2"})
    kept, added = pod["spec"]["affinity"]["nodeAffinity"][field]
    assert kept == theirs and added["preference"]["matchFields"][0]["values"] == ["node2"]


@pytest.mark.parametrize(
    "fields",
    [
        {"coordinator": {"replicas": 5}},
        {"coordinator": {"maxQueuedRequests": 1024}},
        {"coordinator": {"maxQueuedRequests": 7}},
        {"coordinator": {"apiKeySecretRef": {"name": "a", "key": "b"}}},
        {"coordinator": {"resources": {"limits": {"cpu": 1}}}},
        {"coordinator": {"template": with_engine(workingDir="/tmp")}},
        {"image": "other"},
        {"imagePullSecrets": [{"name": "registry"}]},
        {"routing": {"maxRetries": 1}},
        {"routing": {"disaggregation": "Adaptive"}},
        {"model": {"dtype": "float16"}},
        {"decode": {"tensorParallel": 2}},
        {"kvCache": {"blockSize": 32}},
        *({"timeouts": {field: 77}} for field in spec_of().timeouts.to_json()),
    ],
    ids=str,
)
def test_coordinators_roll_exactly_when_their_pods_would_differ(fields):
    same_pod = coordinator_of(**fields)["spec"] == coordinator_of()["spec"]
    same_revision = coordinator_revision(spec_of(**fields), "") == coordinator_revision(
        spec_of(), ""
    )
    assert same_pod == same_revision


def test_the_coordinators_revision_is_the_same_in_every_release():
    assert coordinator_revision(spec_of(routing={"maxRetries": 1}), "key") == "f8c9df"


PAUSED = {"rollout": {"paused": True}}


def deployed(key_id="key", replica_set=True):
    """As the API server gives it back, with no null in it."""
    live = coordinator_deployment(OWNER, spec_of(), "engine:cpu", key_id)
    del live["spec"]["paused"]
    if replica_set:
        live["metadata"]["annotations"] = {"deployment.kubernetes.io/revision": "1"}
    return live


def wanted(live, pods=(), **fields):
    return wanted_deployment(OWNER, spec_of(**fields), "engine:cpu", "key", live, pods)["spec"]


def test_a_pause_keeps_the_coordinators_template_and_lets_them_scale():
    changes = {"image": "other", "coordinator": {"replicas": 5}}
    live = deployed()
    assert wanted(live, **changes, **PAUSED) == {"replicas": 5, "paused": True}
    live["spec"]["paused"] = True
    resumed = wanted(live, **changes)
    assert resumed["paused"] is None and engine(resumed["template"])["image"] == "other"


def test_resuming_with_no_change_is_written_once():
    live = deployed()
    assert not covers(live["spec"] | {"paused": True}, wanted(live))
    assert covers(live["spec"], wanted(live))


def test_a_cluster_that_is_created_paused_gets_its_coordinators():
    assert wanted(None, **PAUSED) == wanted(None)
    assert not wanted(deployed(replica_set=False), **PAUSED)["paused"]


def test_a_pause_lets_every_coordinator_with_a_lost_key_be_replaced():
    stale = deployed("lost")
    assert wanted(stale, **PAUSED) == wanted(None)
    assert not wanted(deployed(), [stale["spec"]["template"]], **PAUSED)["paused"]


def test_config_overrides_reach_the_engine_and_stop_one_that_would_ignore_them(capsys):
    overrides = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "sliding_window": None}
    (pod,) = pods_of(model={"configOverrides": overrides})
    assert json.loads(settings(WorkerSettings, pod).config_overrides) == overrides
    arguments = [*engine(pod)["command"][1:], *engine(pod)["args"]]
    assert parser().parse_args(arguments).program == "worker"

    first_release = argparse.ArgumentParser(prog="pd-engine")
    first_release.add_argument("program", choices=["coordinator", "worker"])
    with pytest.raises(SystemExit):
        first_release.parse_args(arguments)
    assert engine(pod)["terminationMessagePolicy"] == "FallbackToLogsOnError"
    problem = explain(Exit(code=2, reason="Error", message=capsys.readouterr().err))
    assert problem.reason == "InvalidSettings"
    assert "too old for spec.model.configOverrides; set spec.image" in problem.message


def test_quantize_reaches_the_engine_with_the_flag_that_stops_an_old_one():
    (pod,) = pods_of(model={"quantize": "Int4"})
    assert settings(WorkerSettings, pod).quantize == "Int4"
    assert engine(pod)["args"] == ["--needs-model.quantize"]
    assert parser().parse_args(["worker", *engine(pod)["args"]]).program == "worker"


def test_a_draft_lies_in_the_models_volume_and_unused_speculation_changes_no_pod():
    model = {"name": "large", "volume": {"persistentVolumeClaim": {"claimName": "models"}}}
    (pod,) = pods_of(model=model, speculation={"method": "Draft", "draftModel": "small"})
    assert settings(WorkerSettings, pod).draft_model == "/model/small"
    assert engine(pod)["args"] == ["--needs-speculation"]
    assert parser().parse_args(["worker", *engine(pod)["args"]]).program == "worker"
    assert pods_of(speculation={"maxTokens": 2, "draftModel": "small"}) == pods_of()


def test_an_fp8_cache_reaches_the_engine_and_auto_changes_no_pod():
    (pod,) = pods_of(kvCache={"dtype": "fp8"})
    assert settings(WorkerSettings, pod).kv_cache_dtype == "fp8"
    assert engine(pod)["args"] == ["--needs-kvCache.dtype"]
    assert parser().parse_args(["worker", *engine(pod)["args"]]).program == "worker"
    assert pods_of(kvCache={"dtype": "auto"}) == pods_of()


def test_empty_config_overrides_change_no_pod():
    assert pods_of(model={"configOverrides": {}}) == pods_of()
    assert "args" not in engine(pods_of()[0])


def test_vllm_runs_beside_the_adapter_with_the_gpus_and_without_the_fleets_secret():
    pool = {"device": "Cuda", "tensorParallel": 4, "podsPerReplica": 2, "kvCacheTokens": 100}
    chosen = {"name": "Vllm", "args": ["--seed=$(PDCLUSTER_SECRET)"]}
    first, second = pods_of(engine=chosen, prefill=pool, decode=pool)
    adapter, vllm = first["spec"]["containers"]
    assert (vllm["image"], vllm["command"]) == ("vllm/vllm-openai:v0.32.0", ["vllm"])
    assert (
        vllm["resources"]["limits"] == {"nvidia.com/gpu": 2}
        and "limits" not in adapter["resources"]
    )
    assert "PDCLUSTER_SECRET" not in {variable["name"] for variable in vllm["env"]}
    assert vllm["securityContext"] == adapter["securityContext"]
    assert vllm["securityContext"]["runAsUser"] and vllm["volumeMounts"] == adapter["volumeMounts"]
    own = [
        "--host=127.0.0.1",
        "--tensor-parallel-size=4",
        "--num-gpu-blocks-override=8",
        "--nnodes=2",
    ]
    own += [f"--port={settings(WorkerSettings, first).vllm_port}", "--node-rank=0"]
    assert set(own) <= set(vllm["args"][vllm["args"].index("--seed=$$(PDCLUSTER_SECRET)") :])
    assert "--headless" not in vllm["args"]
    assert {"--headless", "--node-rank=1"} <= set(second["spec"]["containers"][1]["args"])
    assert parser().parse_args(["worker", *adapter["args"]]).program == "worker"
    assert pods_of(engine={"image": "unused", "args": ["--unused"]}) == pods_of()


def test_vllm_gets_what_the_template_gives_the_engine_and_runs_as_the_same_user():
    given = {
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
    }
    spec = {"containers": [{"name": "engine", **given}], "securityContext": {"runAsUser": 1234}}
    pool = {"template": {"spec": spec}}
    (pod,) = pods_of(engine={"name": "Vllm"}, prefill=pool, decode=pool)
    adapter, vllm = pod["spec"]["containers"]
    assert given["env"][0] in vllm["env"] and "runAsUser" not in vllm["securityContext"]
    assert vllm["securityContext"]["capabilities"] == adapter["securityContext"]["capabilities"]


def on_vllm(*containers, **pool):
    pool |= {"template": {"spec": {"containers": list(containers)}}}
    (pod,) = pods_of(engine={"name": "Vllm"}, prefill=pool, decode=pool)
    return pod["spec"]["containers"]


def test_the_templates_devices_go_to_vllm_unless_it_has_resources_of_its_own():
    devices = {"claims": [{"name": "gpu"}], "limits": {"rdma/ib": 1, "memory": "200Gi"}}
    for more in [], [{"name": "vllm", "workingDir": "/tmp"}]:
        adapter, vllm = on_vllm({"name": "engine", "resources": devices}, *more)
        assert devices.items() <= vllm["resources"].items()
        assert list(adapter["resources"]) == ["requests"]
    small = {"limits": {"memory": "1Gi"}}
    adapter, vllm = on_vllm(
        {"name": "engine", "resources": small}, {"name": "vllm", "resources": devices}
    )
    assert adapter["resources"]["limits"] == small["limits"]
    assert vllm["resources"]["limits"] == devices["limits"]


def test_a_change_to_vllms_container_is_left_out_under_the_other_engine():
    def names_with(**entry):
        (pod,) = pods_of({"template": {"spec": {"containers": [{"name": "vllm", **entry}]}}})
        return [container["name"] for container in pod["spec"]["containers"]]

    assert names_with(env=[{"name": "UCX_TLS", "value": "^tcp"}]) == ["engine"]
    assert names_with(image="a-sidecar") == ["engine", "vllm"]


@pytest.mark.parametrize("container", ["engine", "vllm"])
def test_vllm_gets_ucxs_settings_unless_the_template_sets_them(container):
    own = {"name": "UCX_TCP_KEEPCNT", "value": "9"}
    _, vllm = on_vllm({"name": container, "env": [own]}, device="Cuda")
    assert [each for each in vllm["env"] if each["name"] == own["name"]] == [own]
    assert {"name": "UCX_CUDA_IPC_CACHE", "value": "n"} in vllm["env"]


@pytest.mark.parametrize("device", ["Cpu", "Cuda"])
def test_vllm_and_its_adapter_agree_on_the_batch_and_no_flag_of_ours_may_be_repeated(device):
    pool = {"device": device, "kvCacheTokens": 100}
    model = {"revision": "main", "maxContextTokens": 99, "configOverrides": {"a": 1}}
    (pod,) = pods_of(engine={"name": "Vllm"}, model=model, prefill=pool, decode=pool)
    flags = pod["spec"]["containers"][1]["args"][2:]
    tokens, requests = settings(WorkerSettings, pod).batch_limits(device == "Cuda")
    assert {f"--max-num-batched-tokens={tokens}", f"--max-num-seqs={requests}"} <= set(flags)
    for flag in flags[flags.index("--revision=main") :]:
        with pytest.raises(ValueError, match="is set by the operator"):
            Engine(args=[flag])
