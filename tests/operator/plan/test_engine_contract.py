"""The operator may not import the engine, so this holds the two to the same names."""

import msgspec
import pytest

from pd_engine.coordinator.routing import SHORT_PROMPT_TOKENS
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import CoordinatorSettings, WorkerSettings, from_environment
from pd_operator.autoscale.capacity import ADAPTIVE_SHORT_TOKENS
from pd_operator.plan.causes import NEEDS_INTERVENTION, explain
from pd_operator.plan.environment import coordinator_environment, worker_environment
from pd_operator.plan.observed import Exit
from tests.support.specs import EVERY_FIELD
from tests.support.world import World


def read_back(kind, environment):
    settings = msgspec.structs.asdict(from_environment(kind, environment))
    return {
        name: settings[name]
        for name in (key.removeprefix("PDCLUSTER_").lower() for key in environment)
    }


def test_every_field_that_a_worker_depends_on_reaches_its_settings():
    world = World(EVERY_FIELD)
    world.edit({"rollout": {"paused": False}})
    world.reconcile()
    worker = world.created[-1]
    assert read_back(WorkerSettings, worker_environment("chat", worker, 1)) == {
        "cluster": "chat",
        "role": "decode",
        "name": "chat-decode-1",
        "incarnation": worker.incarnation,
        "revision": world.status.decode.revision,
        "pod_name": f"chat-decode-1-{worker.incarnation}-1",
        "pod_index": 1,
        "pod_count": 2,
        "model": "org/model",
        "model_revision": "main",
        "served_names": "one,two",
        "dtype": "float16",
        "max_context_tokens": 4096,
        "quantize": "Int4",
        "config_overrides": '{"rope_scaling": {"factor": 2, "rope_type": "linear"}}',
        "speculation": "Draft",
        "speculation_tokens": 6,
        "draft_model": "org/draft",
        "device": "Cuda",
        "tensor_parallel": 2,
        "pipeline_parallel": 3,
        "kv_cache_tokens": 8192,
        "host_cache_tokens": 1024,
        "max_batch_tokens": 256,
        "max_batch_requests": 8,
        "block_size": 32,
        "kv_cache_dtype": "fp8",
        "prefix_caching": False,
        "transport": "Nixl",
        "require_rdma": True,
        "verify_checksums": True,
        "peer_seconds": 0.5,
        "transfer_seconds": 2,
        "stall_seconds": 3,
        "replace_seconds": 4,
        "startup_seconds": 5,
        "queue_seconds": 6,
        "drain_seconds": 7,
    }


def test_every_field_that_a_coordinator_depends_on_reaches_its_settings():
    environment = coordinator_environment("chat", World(EVERY_FIELD).stored.spec)
    assert read_back(CoordinatorSettings, environment) == {
        "cluster": "chat",
        "max_queued_requests": 9,
        "request_log": True,
        "otlp_endpoint": "http://collector.monitoring:4318",
        "restarted_at": "2027-01-01T00:00:00Z",
        "keep_alive_seconds": 90,
        "allowed_origins": "https://chat.example.com,http://[::1]:3000",
        "disaggregation": "Adaptive",
        "max_retries": 2,
        "chat_template": "{{ messages }}",
        "tool_format": "Hermes",
        "reasoning_format": "Think",
        "peer_seconds": 0.5,
        "transfer_seconds": 2,
        "queue_seconds": 6,
        "drain_seconds": 7,
    }


@pytest.mark.parametrize("cause", Cause)
def test_each_cause_that_the_engine_gives_becomes_the_reason(cause):
    problem = explain(Exit(code=1, reason="Error", message=str(FatalError(cause, "why: this"))))
    assert (problem.reason, problem.message) == (cause, "why: this")


def test_the_autoscaler_knows_which_prompts_adaptive_routing_leaves_to_decode():
    assert ADAPTIVE_SHORT_TOKENS == SHORT_PROMPT_TOKENS


def test_the_causes_that_retrying_cannot_mend_are_the_engines():
    assert set(Cause) >= NEEDS_INTERVENTION


@pytest.mark.parametrize(
    ("end", "reason", "words"),
    [
        (Exit(code=137, reason="OOMKilled"), "OutOfMemory", "memory limit"),
        (Exit(code=None, reason="Evicted", message="low on disk"), "Evicted", "low on disk"),
        (Exit(code=139, reason="Error"), "Crashed", "killed by SIGSEGV"),
        (Exit(code=3, reason="Error", message="x" * 9999 + "the end"), "Crashed", "the end"),
        (Exit(code=0, reason="Completed"), "Exited", "code 0"),
    ],
)
def test_other_endings_are_put_in_plain_words(end, reason, words):
    problem = explain(end)
    assert problem.reason == reason
    assert words in problem.message
    assert len(problem.message) <= 1000
