"""Why a request fails, and why a process gives up."""

from enum import StrEnum

import msgspec


class Code(StrEnum):
    """The error codes that clients see."""

    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    INVALID_API_KEY = "invalid_api_key"
    MODEL_NOT_FOUND = "model_not_found"
    REQUEST_TOO_LARGE = "request_too_large"
    OVERLOADED = "overloaded"
    NO_CAPACITY = "no_capacity"
    WORKER_LOST = "worker_lost"
    KV_TRANSFER_FAILED = "kv_transfer_failed"
    KV_TRANSFER_TIMEOUT = "kv_transfer_timeout"
    KV_HANDOFF_MISMATCH = "kv_handoff_mismatch"
    INTERNAL_ERROR = "internal_error"


class Failure(msgspec.Struct, frozen=True):
    """A request's error. It travels unchanged from where it arose to the client."""

    code: Code
    message: str
    param: str | None = None


class RequestError(Exception):
    """Fails one request, and disturbs nothing else."""

    def __init__(self, code: Code, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(code, message, param)


class Cause(StrEnum):
    """Why a process exited. The operator shows these as reasons in status and Events."""

    INVALID_SETTINGS = "InvalidSettings"
    MODEL_LOAD_FAILED = "ModelLoadFailed"
    INVALID_TOPOLOGY = "InvalidTopology"
    OUT_OF_MEMORY = "OutOfMemory"
    NO_GPU = "NoGpu"
    TRANSPORT_UNAVAILABLE = "TransportUnavailable"
    PORT_TAKEN = "PortTaken"
    STARTUP_TIMEOUT = "StartupTimeout"
    RANK_LOST = "RankLost"
    LEADER_LOST = "LeaderLost"
    ENGINE_FAILED = "EngineFailed"
    STEP_STALLED = "StepStalled"
    QUARANTINE_EXPIRED = "QuarantineExpired"


class WarningReason(StrEnum):
    """What is wrong with a worker that still serves. These are shown in status."""

    KERNEL_FALLBACK = "KernelFallback"
    SLOW_KV_TRANSPORT = "SlowKvTransport"


class FatalError(Exception):
    """Ends the process with one line that names the cause, and no traceback."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(f"{cause}: {message}")
        self.cause = cause
        self.message = message
