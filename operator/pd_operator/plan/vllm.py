"""How vLLM is started for a worker: its command, its variables, and what the adapter is told of it."""

import json
import math
from dataclasses import dataclass

from pd_admin import ucx
from pd_operator.api.spec import Device
from pd_operator.plan.blueprint import Blueprint, digest
from pd_operator.plan.environment import variables

_BATCH_LIMITS = {"Cuda": (8192, 256), "Cpu": (512, 64)}
"""The defaults of `maxBatchTokens` and `maxBatchRequests`."""
_CPU_CACHE_BYTES = 2**30
"""Left alone, vLLM on a CPU would want nine tenths of the machine's memory."""
_CPU_CACHE_TOKENS = 8192
"""The least on a CPU, where the spec gives a context and no size of the cache."""
_SHARED_GPU_MEMORY = 0.4


@dataclass(frozen=True)
class Vllm:
    """One pod's vLLM. The shell that runs it says where things are."""

    blueprint: Blueprint
    index: int
    device: Device
    model: str
    port: int
    side_channel_port: int
    leader_host: str
    leader_port: int
    shared_cache_tokens: int | None = None
    """The size of the cache, if other workers use the same GPU."""

    @property
    def command(self) -> list[str]:
        """Of two equal flags the later counts, so the user's lie between the defaults and ours."""
        defaults = ["--disable-uvicorn-access-log"]
        if self.device == "Cpu":
            defaults.append(f"--kv-cache-memory-bytes={_CPU_CACHE_BYTES}")
            if not self._cache_tokens:
                defaults.append("--max-model-len=-1")  # as much of the model's context as fits
        elif self.shared_cache_tokens:
            defaults.append(f"--gpu-memory-utilization={_SHARED_GPU_MEMORY}")
        model = f"./{self.model}" if self.model.startswith("-") else self.model
        ours = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in (self._model_flags() | self._worker_flags()).items()
            if value not in (None, False) or type(value) is int
        ]
        return ["vllm", "serve", model, *defaults, *self.blueprint.engine.args, *ours]

    @property
    def environment(self) -> dict[str, str]:
        """Beside these, `host_variables` must be the pod's address."""
        return {
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.side_channel_port),
            "VLLM_NO_USAGE_STATS": "1",
            # Or vLLM's process titles would overwrite the environment by which a drill knows them.
            "SPT_NOENV": "1",
        }

    @property
    def default_environment(self) -> dict[str, str]:
        """The user's own values of these take precedence."""
        return ucx.variables(on_gpu=self.device == "Cuda")

    host_variables = "VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"

    @property
    def adapter_environment(self) -> dict[str, str]:
        values = self._model_flags() | {"revision": None}
        return variables(
            device=self.device,
            vllm_port=self.port,
            vllm_variant=digest([values, self.blueprint.engine.args], 16),
            vllm_lease_seconds=self._lease_seconds,
        )

    @property
    def _lease_seconds(self) -> int:
        """vLLM renews a lease every sixth of its length, in whole seconds."""
        return max(6, math.ceil(3 * self.blueprint.timeouts.transfer_seconds))

    @property
    def _cache_tokens(self) -> int | None:
        context = self.blueprint.model.max_context_tokens
        on_cpu = max(context, _CPU_CACHE_TOKENS) if context and self.device == "Cpu" else None
        return self.blueprint.pool.kv_cache_tokens or self.shared_cache_tokens or on_cpu

    def _model_flags(self) -> dict[str, object]:
        blueprint = self.blueprint
        model = blueprint.model
        return {
            "revision": blueprint.pinned_model_revision or model.revision,
            "dtype": model.dtype,
            "max-model-len": model.max_context_tokens,
            "quantization": model.quantize and model.quantize.lower(),
            "hf-overrides": json.dumps(model.config_overrides) if model.config_overrides else None,
            "kv-cache-dtype": blueprint.kv_cache.dtype,
            "block-size": blueprint.kv_cache.block_size,
        }

    def _worker_flags(self) -> dict[str, object]:
        pool, kv_cache = self.blueprint.pool, self.blueprint.kv_cache
        tokens, requests = _BATCH_LIMITS[self.device]
        tokens, requests = pool.max_batch_tokens or tokens, pool.max_batch_requests or requests
        handoff = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_both",  # so that a worker can switch roles
            "kv_buffer_device": self.device.lower(),
            "kv_load_failure_policy": "fail",
            "kv_connector_extra_config": {"kv_lease_duration": self._lease_seconds},
        }
        flags: dict[str, object] = {
            "host": "127.0.0.1",
            "port": self.port,
            "enable-scale-out": True,  # the routes that take token ids
            "max-logprobs": 21,  # the API's most, and the sampled token
            "served-model-name": "model",
            "generation-config": "vllm",  # The coordinator applies the model's defaults.
            "structured-outputs-config": json.dumps({"backend": "guidance"}),
            "kv-transfer-config": json.dumps(handoff),
            "enable-prefix-caching"
            if kv_cache.prefix_caching
            else "no-enable-prefix-caching": True,
            "max-num-batched-tokens": tokens,
            "max-num-seqs": min(requests, tokens),
            "tensor-parallel-size": pool.tensor_parallel,
        }
        if self._cache_tokens:  # vLLM keeps one block for itself.
            flags["num-gpu-blocks-override"] = -(-self._cache_tokens // kv_cache.block_size) + 1
        if pool.pods_per_replica > 1:
            flags |= {
                "nnodes": pool.pods_per_replica,
                "node-rank": self.index,
                "master-addr": self.leader_host,
                "master-port": self.leader_port,
                "headless": self.index > 0,
            }
        return flags
