"""Manifests that `pdcluster validate` and the API server must both accept, or both refuse."""

from tests.support.up import merged

_POOL = {
    "replicas": 2,
    "tensorParallel": 2,
    "pipelineParallel": 3,
    "podsPerReplica": 2,
    "workerTopologyKey": "topology.kubernetes.io/zone",
    "device": "Cuda",
    "gpuResourceName": "example.com/gpu",
    "kvCacheTokens": 8192,
    "hostCacheTokens": 1024,
    "maxBatchTokens": 256,
    "maxBatchRequests": 8,
    "rollout": {"maxSurge": "25%", "maxUnavailable": 1},
    "resources": {
        "requests": {"cpu": "500m", "memory": "1Gi"},
        "limits": {"cpu": 2},
        "claims": [{"name": "gpus", "request": "all"}],
    },
    "template": {"spec": {"nodeSelector": {"pool": "gpu"}}},
}
EVERY_FIELD = {
    "engine": {"image": "example.com/vllm:1", "args": ["--enforce-eager"]},
    "model": {
        "name": "org/model",
        "revision": "main",
        "servedNames": ["one", "two"],
        "dtype": "float16",
        "maxContextTokens": 4096,
        "chatTemplate": "{{ messages }}",
        "toolFormat": "Hermes",
        "reasoningFormat": "Think",
        "quantize": "Int4",
        "configOverrides": {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        "tokenSecretRef": {"name": "hub", "key": "token"},
        "cacheClaimName": "downloads",
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
    },
    "image": "example.com/engine:1",
    "imagePullSecrets": [{"name": "registry"}],
    "prefill": _POOL,
    "decode": _POOL,
    "coordinator": {
        "replicas": 3,
        "apiKeySecretRef": {"name": "api", "key": "key"},
        "tenantsSecretRef": {"name": "tenants", "key": "tenants.yaml"},
        "tlsSecretRef": {"name": "api-tls"},
        "keepAliveSeconds": 90,
        "allowedOrigins": ["https://chat.example.com", "http://[::1]:3000"],
        "requestLog": True,
        "otlpEndpoint": "http://collector.monitoring:4318",
        "maxQueuedRequests": 9,
        "resources": {"requests": {"cpu": "0.5"}},
        "template": {"metadata": {"labels": {"team": "a"}}},
    },
    "kvCache": {
        "blockSize": 32,
        "dtype": "fp8",
        "transport": "Nixl",
        "requireRdma": True,
        "prefixCaching": False,
        "verifyChecksums": True,
    },
    "speculation": {"method": "Draft", "maxTokens": 6, "draftModel": "org/draft"},
    "routing": {"disaggregation": "Adaptive", "maxRetries": 2},
    "scheduling": {"gang": "Kueue", "queue": "team-a"},
    "roleSwitching": True,
    "timeouts": {
        "peerSeconds": 0.5,
        "transferSeconds": 2,
        "stallSeconds": 3,
        "replaceSeconds": 4,
        "startupSeconds": 5,
        "queueSeconds": 6,
        "drainSeconds": 7,
    },
    "rollout": {
        "paused": True,
        "progressDeadlineSeconds": 60,
        "restartedAt": "2027-01-01T00:00:00Z",
    },
    "autoscaling": {
        "mode": "Recommend",
        "timeToFirstTokenSeconds": 0.5,
        "interTokenSeconds": 0.025,
        "attainment": 0.99,
        "prefill": {"minReplicas": 0, "maxReplicas": 4},
        "decode": {"minReplicas": 2, "maxReplicas": 2},
        "maxRanks": 24,
        "scaleDownSeconds": 60,
        "idleSeconds": 120,
        "wakeSeconds": 90,
    },
}


def manifest(spec=None, **top):
    least = {
        "apiVersion": "pdcluster.dev/v1alpha1",
        "kind": "PDCluster",
        "metadata": {"name": "chat"},
        "spec": {"model": {"name": "org/model"}},
    }
    return merged(least, {"spec": spec or {}} | top)


def _refused(path, value):
    """A manifest with one bad value, and the path of the field to blame."""
    for step in reversed(path.split(".")):
        value = {step: value}
    return merged(manifest(), value), path


VLLM = {"engine": {"name": "Vllm"}}
ACCEPTED = {
    "only a model": manifest(),
    "every field": manifest(EVERY_FIELD),
    "nulls": manifest({"image": None, "prefill": None, "decode": {"tensorParallel": None}}),
    "empty sections": manifest({"decode": {"rollout": {}}, "kvCache": {}, "imagePullSecrets": []}),
    "vLLM": manifest({**VLLM, "model": {"quantize": "Fp8"}, "decode": {"tensorParallel": 4}}),
    "a flag that only begins as ours does": manifest({"engine": {"args": ["--tokenizer-mode=hf"]}}),
    "zero replicas": manifest({"prefill": {"replicas": 0}, "coordinator": {"replicas": 0}}),
    "a whole number with a point": manifest({"decode": {"replicas": 2.0}}),
    "no surge": manifest({"decode": {"rollout": {"maxSurge": 0}}}),
    "no GPU resource": manifest({"decode": {"device": "Cuda", "gpuResourceName": ""}}),
    "a folder with spaces": manifest({"model": {"name": "/models/my model"}}),
    "the longest name": manifest(metadata={"name": "a" * 36}),
    "autoscaling with its defaults": manifest({"autoscaling": {}}),
    "a budget of one pair": manifest({"autoscaling": {"maxRanks": 2}}),
    "a budget with a pool pinned at zero": manifest(
        {"prefill": {"replicas": 0}, "autoscaling": {"maxRanks": 1}}
    ),
    "labels": manifest(metadata={"labels": {"a": "b"}, "annotations": {"c": "d"}}),
}

REFUSED = {
    "no model": _refused("spec.model", None),
    "an unknown gang scheduler": _refused("spec.scheduling.gang", "kueue"),
    "a queue that no label can name": _refused("spec.scheduling.queue", "Team A"),
    "no model name": _refused("spec.model.name", None),
    "an empty model name": _refused("spec.model.name", ""),
    "a misspelt field": _refused("spec.decode.replica", 2),
    "a field in snake case": _refused("spec.decode.tensor_parallel", 2),
    "an unknown top-level field": _refused("specs", {}),
    "an unknown metadata field": _refused("metadata.lables", {"a": "b"}),
    "a quoted number": _refused("spec.decode.replicas", "2"),
    "a boolean for a number": _refused("spec.decode.replicas", True),
    "a fraction of a worker": _refused("spec.decode.replicas", 1.5),
    "negative replicas": _refused("spec.decode.replicas", -1),
    "too many replicas": _refused("spec.decode.replicas", 1001),
    "no ranks": _refused("spec.prefill.tensorParallel", 0),
    "no pods": _refused("spec.prefill.podsPerReplica", 0),
    "pods that do not divide the ranks": _refused("spec.decode.podsPerReplica", 3),
    "a number for a string": _refused("spec.model.revision", 1234567),
    "a quoted boolean": _refused("spec.rollout.paused", "true"),
    "a device in the wrong case": _refused("spec.decode.device", "cuda"),
    "an unknown dtype": _refused("spec.model.dtype", "fp8"),
    "a comma in a served name": _refused("spec.model.servedNames", ["a,b"]),
    "a string for a list": _refused("spec.model.servedNames", "a"),
    "a list for a section": _refused("spec.decode", []),
    "a string for a template": _refused("spec.decode.template", "x"),
    "a timeout of zero": _refused("spec.timeouts.peerSeconds", 0),
    "a timeout with a unit": _refused("spec.timeouts.drainSeconds", "30s"),
    "a surge that is no percentage": _refused("spec.decode.rollout.maxSurge", "25"),
    "a negative surge": _refused("spec.decode.rollout.maxSurge", -1),
    "a bad quantity": _refused("spec.decode.resources.limits.memory", "16 GB"),
    "an unquoted fraction of a CPU": _refused("spec.decode.resources.limits.cpu", 0.5),
    "a space in the image": _refused("spec.image", "engine: 1"),
    "a name with a dot": _refused("metadata.name", "llama-3.1"),
    "a name that starts with a digit": _refused("metadata.name", "7b"),
    "a name that is too long": _refused("metadata.name", "a" * 37),
    "a Secret with no key": (
        manifest({"model": {"tokenSecretRef": {"name": "hub"}}}),
        "spec.model.tokenSecretRef.key",
    ),
    "a rollout that cannot move": (
        manifest({"decode": {"rollout": {"maxSurge": 0, "maxUnavailable": "0%"}}}),
        "spec.decode.rollout.maxUnavailable",
    ),
    "a percentage for the attainment": _refused("spec.autoscaling.attainment", 95),
    "a latency target of zero": _refused("spec.autoscaling.interTokenSeconds", 0),
    "a pool that may have no worker": _refused("spec.autoscaling.decode.maxReplicas", 0),
    "a minimum above the default maximum": _refused("spec.autoscaling.prefill.minReplicas", 9),
    "bounds that cross": (
        manifest({"autoscaling": {"decode": {"minReplicas": 3, "maxReplicas": 2}}}),
        "spec.autoscaling.decode.minReplicas",
    ),
    "a budget of one GPU": _refused("spec.autoscaling.maxRanks", 1),
    "a budget too small for one pair of a fleet that may sleep": (
        manifest(
            {
                "decode": {"tensorParallel": 4},
                "autoscaling": {"maxRanks": 4, "decode": {"minReplicas": 0}},
            }
        ),
        "spec.autoscaling.maxRanks",
    ),
    "a budget that a pinned pool uses up": (
        manifest({"prefill": {"replicas": 4}, "autoscaling": {"maxRanks": 4}}),
        "spec.autoscaling.maxRanks",
    ),
    "a budget too small for the minimums": (
        manifest({"autoscaling": {"maxRanks": 3, "prefill": {"minReplicas": 3}}}),
        "spec.autoscaling.maxRanks",
    ),
    "a draft with no model": (
        manifest({"speculation": {"method": "Draft"}}),
        "spec.speculation.draftModel",
    ),
    "too many proposals": (
        manifest({"speculation": {"method": "Ngram", "maxTokens": 17}}),
        "spec.speculation.maxTokens",
    ),
    **{
        f"vLLM with {path}": (
            merged(_refused(f"spec.{path}", value)[0], {"spec": VLLM}),
            f"spec.{path}",
        )
        for path, value in {
            "model.quantize": "Int4",
            "kvCache.transport": "Tcp",
            "kvCache.requireRdma": True,
            "kvCache.verifyChecksums": True,
            "speculation.method": "Ngram",
            "prefill.hostCacheTokens": 16,
            "decode.pipelineParallel": 2,
        }.items()
    },
    "vLLM with tensor sizes that do not divide": (
        manifest({**VLLM, "prefill": {"tensorParallel": 2}, "decode": {"tensorParallel": 3}}),
        "spec.decode.tensorParallel",
    ),
    **{
        f"vLLM's flag {flag}": _refused("spec.engine.args", ["--enforce-eager", flag])
        for flag in (
            "--host=0.0.0.0",
            "--kv_transfer_config.kv_role",
            "--kv-transfer-conf.kv_connector=Other",
            "--reasoning-parser",
            "-tp",
            "--no-enable-prefix-caching",
        )
    },
    "a collector with no scheme": _refused("spec.coordinator.otlpEndpoint", "collector:4318"),
    "a collector with a password": _refused(
        "spec.coordinator.otlpEndpoint", "http://a:b@collector"
    ),
    "RDMA over TCP": (
        manifest({"kvCache": {"transport": "Tcp", "requireRdma": True}}),
        "spec.kvCache.requireRdma",
    ),
}
