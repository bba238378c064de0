"""Admits only holders of the fleet's secret, by ZeroMQ CURVE with both key pairs derived from it."""

import hmac
from typing import NamedTuple

import zmq
from zmq.utils import z85

from pd_engine.link.sockets import Context, SocketReader


class _Keys(NamedTuple):
    public: bytes
    private: bytes


def _keys(secret: str, side: bytes) -> _Keys:
    private = z85.encode(hmac.digest(secret.encode(), b"pdcluster link " + side, "sha256"))
    return _Keys(zmq.curve_public(private), private)


def secure_dialer(socket: zmq.Socket[bytes], secret: str) -> None:
    socket.curve_publickey, socket.curve_secretkey = _keys(secret, b"dialer")
    socket.curve_serverkey = _keys(secret, b"listener").public


def secure_listener(context: Context, socket: zmq.Socket[bytes], secret: str) -> SocketReader:
    """CURVE alone admits any key pair, so the returned reader checks each key for ZeroMQ (ZAP)."""
    socket.curve_server = True
    socket.curve_secretkey = _keys(secret, b"listener").private
    socket.zap_domain = b"pdcluster"
    admitted = z85.decode(_keys(secret, b"dialer").public)
    authenticator = context.socket(zmq.REP)
    authenticator.bind("inproc://zeromq.zap.01")

    def answer(request: list[bytes]) -> None:
        version, request_id, *_, key = request
        status = b"200" if hmac.compare_digest(key, admitted) else b"400"
        authenticator.send_multipart([version, request_id, status, b"", b"", b""])

    return SocketReader(authenticator, answer)
