"""The PDCLUSTER_* variables that follow from a spec.

A shell adds what only it knows: addresses, ports, the secret and the API key.
"""

import json

from pd_operator.api.spec import CHAT_FIELDS, Model, PDClusterSpec, Timeouts
from pd_operator.plan.actions import CreateWorker
from pd_operator.plan.blueprint import digest


def variables(**settings: object) -> dict[str, str]:
    """Turns `peer_seconds=3` into `PDCLUSTER_PEER_SECONDS=3`. None is left out."""
    return {
        f"PDCLUSTER_{name.upper()}": _text(value)
        for name, value in settings.items()
        if value is not None
    }


def _text(value: object) -> str:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _shared(cluster: str, timeouts: Timeouts) -> dict[str, str]:
    return variables(
        cluster=cluster,
        peer_seconds=timeouts.peer_seconds,
        transfer_seconds=timeouts.transfer_seconds,
        queue_seconds=timeouts.queue_seconds,
        drain_seconds=timeouts.drain_seconds,
    )


def _served_names(cluster: str, model: Model) -> str:
    return ",".join(model.served_names or dict.fromkeys([model.name, cluster]))


def sleep_environment(cluster: str, spec: PDClusterSpec) -> dict[str, str]:
    """What a coordinator needs in order to answer while there are no workers."""
    if not (spec.autoscaling and spec.may_sleep):
        return {}
    return variables(
        wake_seconds=spec.autoscaling.wake_seconds,
        served_names=_served_names(cluster, spec.model),
        model_digest=digest(spec.model.model_dump(mode="json", exclude_defaults=True), 6),
    )


def chat_environment(model: Model) -> dict[str, str]:
    chosen = model.model_dump(include=CHAT_FIELDS, exclude_defaults=True, by_alias=False)
    return variables(**chosen)


def coordinator_environment(cluster: str, spec: PDClusterSpec) -> dict[str, str]:
    shared = _shared(cluster, spec.timeouts) | sleep_environment(cluster, spec)
    shared |= chat_environment(spec.model)
    return shared | variables(
        max_queued_requests=spec.coordinator.max_queued_requests,
        keep_alive_seconds=spec.coordinator.keep_alive_seconds,
        allowed_origins=",".join(spec.coordinator.allowed_origins) or None,
        request_log=spec.coordinator.request_log or None,
        otlp_endpoint=spec.coordinator.otlp_endpoint,
        restarted_at=spec.rollout.restarted_at,
        disaggregation=spec.routing.disaggregation,
        max_retries=spec.routing.max_retries,
    )


def worker_environment(cluster: str, worker: CreateWorker, index: int) -> dict[str, str]:
    """Returns the variables of the worker's pod number `index`."""
    blueprint = worker.blueprint
    model, pool, kv_cache = blueprint.model, blueprint.pool, blueprint.kv_cache
    speculation, speculates = blueprint.speculation, blueprint.speculation.method != "None"
    return _shared(cluster, blueprint.timeouts) | variables(
        role=blueprint.role,
        name=worker.name,
        incarnation=worker.incarnation,
        revision=blueprint.revision,
        pod_name=worker.pod_names[index],
        pod_index=index,
        pod_count=pool.pods_per_replica,
        model=model.name,
        model_revision=blueprint.pinned_model_revision or model.revision,
        served_names=_served_names(cluster, model),
        dtype=model.dtype,
        max_context_tokens=model.max_context_tokens,
        quantize=model.quantize,
        config_overrides=model.config_overrides or None,
        speculation=speculation.method if speculates else None,
        speculation_tokens=speculation.max_tokens if speculates else None,
        draft_model=speculation.draft_model,
        device=pool.device,
        tensor_parallel=pool.tensor_parallel,
        pipeline_parallel=pool.pipeline_parallel,
        kv_cache_tokens=pool.kv_cache_tokens,
        host_cache_tokens=pool.host_cache_tokens,
        max_batch_tokens=pool.max_batch_tokens,
        max_batch_requests=pool.max_batch_requests,
        block_size=kv_cache.block_size,
        kv_cache_dtype=None if kv_cache.dtype == "auto" else kv_cache.dtype,
        prefix_caching=kv_cache.prefix_caching,
        transport=kv_cache.transport,
        require_rdma=kv_cache.require_rdma,
        verify_checksums=kv_cache.verify_checksums,
        stall_seconds=blueprint.timeouts.stall_seconds,
        replace_seconds=blueprint.timeouts.replace_seconds,
        startup_seconds=blueprint.timeouts.startup_seconds,
    )
