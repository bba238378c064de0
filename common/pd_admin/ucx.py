"""The variables that UCX, the library beneath NIXL, needs under either engine."""


def variables(on_gpu: bool) -> dict[str, str]:
    """A variable that the user has set takes precedence."""
    always = {
        # A read from a host that has vanished fails in 5 to 6 s, but only with all four of these.
        "UCX_TCP_USER_TIMEOUT": "5s",
        "UCX_TCP_KEEPIDLE": "2s",
        "UCX_TCP_KEEPINTVL": "1s",
        "UCX_TCP_KEEPCNT": "3",
        # Otherwise adding an unreachable peer blocks the agent, and so every other peer's reads.
        "UCX_TCP_CONN_NB": "y",
    }
    for_gpus = {
        # Left to itself, UCX reads by CUDA IPC only on GPUs that have NVLink, and otherwise by TCP.
        "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
        # This cache keeps a peer's whole KV cache mapped until this process exits, so the peer's
        # GPU memory would stay taken after its death, and its replacement could not start.
        "UCX_CUDA_IPC_CACHE": "n",
    }
    return always | for_gpus if on_gpu else always
