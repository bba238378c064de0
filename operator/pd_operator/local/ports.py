"""The ports that users connect to. We hold them, so that they outlast any one coordinator."""

import errno
import os
import socket

from pd_operator.local.process import LOOPBACK

_BACKLOG = 4096


class StartError(Exception):
    """The fleet cannot start, for a cause that the message names."""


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


def url(host: str, port: int) -> str:
    reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"


def url_of(listening: socket.socket) -> str:
    return url(*listening.getsockname()[:2])
