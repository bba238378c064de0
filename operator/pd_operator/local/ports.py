"""Opens the ports of a local fleet.

`pdcluster up` holds the public ports itself, so that they stay open while a coordinator is
replaced.
"""

import contextlib
import errno
import os
import random
import socket

from pd_operator.errors import StartError

_BACKLOG = 4096
LOOPBACK = "127.0.0.1"
_PRIVATE_PORTS = range(20000, 32768)
"""These lie below the kernel's ephemeral ports, so no outgoing connection takes one that was
chosen."""


def port_error(host: str, port: int, option: str, error: OSError) -> StartError:
    if error.errno == errno.EADDRINUSE:
        return StartError(
            f"port {port} on {host} is already in use; stop what listens there, or choose another "
            f"with {option} (0 takes a free one)"
        )
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return StartError(f"cannot listen on {host}, port {port}: {reason}; check --host and {option}")


def listen(host: str, port: int, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise port_error(host, port, option, error) from None


def api_scheme() -> str:
    """A local coordinator inherits this variable, and commands read it as they do the API key."""
    return "https" if os.environ.get("PDCLUSTER_TLS_CERT_FILE") else "http"


def url(host: str, port: int, scheme: str = "http") -> str:
    reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return (
        f"{scheme}://[{reachable}]:{port}" if ":" in reachable else f"{scheme}://{reachable}:{port}"
    )


def url_of(listening: socket.socket, scheme: str = "http") -> str:
    host, port = listening.getsockname()[:2]
    return url(host, port, scheme)


def free_port() -> int:
    for port in random.sample(_PRIVATE_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            return port
    raise OSError(f"no port is free on {LOOPBACK}")
