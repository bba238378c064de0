"""Routes a rank's KV traffic through a relay, by changing the port in the endpoint it advertises.

UCX sends its replies down the connection that has the same serial number at both ends. So a reader
must always take the same route to a rank, and once a connection has failed before the rank could
answer on it, later replies go round the relay until one of the two is restarted.
"""

import msgspec
import psutil

from pd_engine.transport.connector import Endpoint, TcpEndpoint


def data_port(endpoint, pid):
    """Where the rank with this pid serves KV. NIXL must be running with `UCX_TLS=tcp`."""
    decoded = msgspec.msgpack.decode(endpoint, type=Endpoint)
    if isinstance(decoded, TcpEndpoint):
        return decoded.port
    connections = psutil.Process(pid).net_connections("tcp")
    [port] = {
        each.laddr.port
        for each in connections
        if each.status == psutil.CONN_LISTEN and _ucx_address(each.laddr.port) in decoded.metadata
    }
    return port


def rerouted(endpoint, port, new_port):
    decoded = msgspec.msgpack.decode(endpoint, type=Endpoint)
    if isinstance(decoded, TcpEndpoint):
        return msgspec.msgpack.encode(TcpEndpoint(decoded.host, new_port))
    assert decoded.metadata.count(_ucx_address(port)) == 1
    metadata = decoded.metadata.replace(_ucx_address(port), _ucx_address(new_port))
    return msgspec.msgpack.encode(msgspec.structs.replace(decoded, metadata=metadata))


def _ucx_address(port):
    """As UCX packs a TCP interface's address: a length of two with the flag for "last", the port."""
    return b"\x82" + port.to_bytes(2, "big")
