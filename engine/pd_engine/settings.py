"""What the operator tells an engine process.

The field `peer_seconds` is the environment variable `PDCLUSTER_PEER_SECONDS`, and so on. Variables
keep secrets off the command line, and an older engine ignores those that a newer operator adds.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

import msgspec

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Role, Shape

PREFIX = "PDCLUSTER_"
MAX_SPECULATING = 64
"""A batch of more sequences proposes nothing. It would seldom pay, and it costs the leader time."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What every engine process is told."""

    cluster: str = "local"
    host: str = "127.0.0.1"
    """The address at which the fleet's other processes reach this one."""
    secret: str = ""
    """Shared by the fleet. It authenticates the control links and the TCP transport."""
    log_format: Literal["text", "json"] = "text"
    termination_log: str = ""
    """A file for the one line `Cause: message` that explains an exit."""
    lifeline_fd: int | None = None
    """An inherited pipe. The process exits at once when the other end closes."""

    peer_seconds: float = 3
    transfer_seconds: float = 10
    queue_seconds: float = 60
    drain_seconds: float = 120

    def __repr__(self) -> str:
        return f"{type(self).__name__}(cluster={self.cluster!r}, ...)"  # Keeps secrets out of logs.


class CoordinatorSettings(Settings, frozen=True, kw_only=True):
    listen_host: str = "127.0.0.1"
    """Where the API and admin ports listen. The link port listens on `host`."""
    port: int = 8000
    admin_port: int = 8001
    link_port: int = 8003
    port_fd: int | None = None
    """An inherited listening socket to use in place of `port`, so that a successor can share it."""
    admin_port_fd: int | None = None
    dashboard_port: int | None = None
    """Where `pdcluster up` serves its dashboard, on the same address. `/admin/fleet` shows it."""
    siblings: str = ""
    """The `host:port` of all coordinators' admin ports. This one is not ready while only others can
    serve."""
    linger_seconds: float = 0
    """How long to keep accepting after SIGTERM, while a Service stops sending connections."""
    api_key: str = ""
    tenants_file: str = ""
    """A YAML list of tenants and their keys. It is read again when it changes."""
    tls_cert_file: str = ""
    """If it is set, the API port speaks TLS. It and the key are read again when they change."""
    tls_key_file: str = ""
    keep_alive_seconds: float = 620
    allowed_origins: str = ""
    """Comma-separated. Web pages of these origins may call the API."""
    restarted_at: str = ""
    """It means nothing here. A change of it makes the operator replace this coordinator."""
    request_log: bool = False
    otlp_endpoint: str = ""
    """Where traces go. If it is empty, the usual `OTEL_*` variables may say so."""
    max_queued_requests: int = 1024
    disaggregation: Literal["Always", "Adaptive"] = "Always"
    max_retries: int = 0
    chat_template: str = ""
    """Jinja text that replaces the model's own."""
    tool_format: str = "Auto"
    reasoning_format: str = "Auto"
    wake_seconds: float | None = None
    """Set if the fleet may sleep. It replaces `queue_seconds` while there are no workers."""
    served_names: str = ""
    """Comma-separated. They are listed while the fleet sleeps, when no worker can name them."""
    model_digest: str = ""
    """Of the spec's model, if the fleet may sleep. A coordinator checks requests against the last
    model that it saw, so this makes the operator replace it when the model changes."""


class WorkerSettings(Settings, frozen=True, kw_only=True):
    role: Role
    name: str
    incarnation: str
    """Identifies this run of the worker. A replacement has the same name and a new incarnation."""
    revision: str = ""
    coordinators: str = "127.0.0.1:8003"
    """Comma-separated `host:port`, or `@file` with one a line. Both are looked up every second."""

    model: str
    """A Hugging Face id, or the path of a folder."""
    model_revision: str = ""
    served_names: str = ""
    """Comma-separated. If it is empty, the names are those of `model` and `cluster`."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    max_context_tokens: int | None = None
    quantize: Literal["Int8", "Int4", "Fp8"] | None = None
    config_overrides: str = ""
    """A JSON object that is merged into the model's `config.json`."""
    device: Literal["Auto", "Cpu", "Cuda"] = "Auto"
    speculation: Literal["Ngram", "Draft"] | None = None
    speculation_tokens: Annotated[int, msgspec.Meta(ge=1, le=16)] = 4
    """The most that are proposed for a sequence in one step."""
    draft_model: str = ""

    vllm_port: int | None = None
    """If it is set, vLLM computes, and serves HTTP on this port of loopback."""
    vllm_command: str = ""
    """A JSON list, which the worker runs. If it is empty, vLLM runs in a container beside it."""
    vllm_variant: str = ""
    """A hash of those of vLLM's flags that could change the KV."""
    vllm_lease_seconds: float = 30

    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    pod_count: int = 1
    pod_index: int = 0
    """Pod 0 runs the leader. Each pod runs an equal, consecutive share of the ranks."""
    leader_host: str = "127.0.0.1"
    rank_port: int = 0
    """Where the leader listens for its ranks. 0, for a worker of one pod, takes a free port."""
    ready_port: int | None = None
    """Accepts connections once the pod's ranks have loaded; on pod 0, once all ranks have."""
    pod_name: str = ""
    node_name: str = ""

    block_size: int = 16
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    kv_cache_tokens: int | None = None
    host_cache_tokens: int = 0
    max_batch_tokens: int | None = None
    max_batch_requests: int | None = None
    prefix_caching: bool = True
    transport: Literal["Auto", "Nixl", "Tcp"] = "Auto"
    require_rdma: bool = False
    verify_checksums: bool = False

    stall_seconds: float = 60
    replace_seconds: float = 30
    startup_seconds: float = 1800

    @property
    def shape(self) -> Shape:
        return Shape(self.tensor_parallel, self.pipeline_parallel)

    @property
    def local_ranks(self) -> range:
        share = self.shape.ranks // self.pod_count
        return range(self.pod_index * share, (self.pod_index + 1) * share)

    @property
    def names(self) -> list[str]:
        return self.served_names.split(",") if self.served_names else [self.model, self.cluster]

    def batch_limits(self, cuda: bool) -> tuple[int, int]:
        """The most tokens, and the most sequences, in one step."""
        tokens, sequences = (8192, 256) if cuda else (512, 64)
        return self.max_batch_tokens or tokens, self.max_batch_requests or sequences

    def sampled_rows(self, cuda: bool) -> int:
        """The most positions that one step samples."""
        _, sequences = self.batch_limits(cuda)
        speculating = min(sequences, MAX_SPECULATING) if self.speculation else 0
        return sequences + speculating * self.speculation_tokens


S = TypeVar("S", bound=Settings)


def from_environment(kind: type[S], environment: Mapping[str, str]) -> S:
    variables = {field: PREFIX + field.upper() for field in kind.__struct_fields__}
    given = {field: environment[name] for field, name in variables.items() if environment.get(name)}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        hint = f"each field is read from {PREFIX}<FIELD>"
        raise FatalError(Cause.INVALID_SETTINGS, f"{error} ({hint})") from None
