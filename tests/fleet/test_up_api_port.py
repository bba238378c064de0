"""TLS, CORS and keep-alive on a local fleet. It has no workers, since none of this needs one."""

import socket
import subprocess

import httpx

from tests.support.certificates import write_certificate
from tests.support.up import DEADLINE_SECONDS, PDCLUSTER, Up

PAGE = "https://chat.example.com"


def test_the_manifest_and_the_variables_reach_the_api_port_and_commands_follow(
    tmp_path, monkeypatch
):
    trust = write_certificate(tmp_path)
    monkeypatch.setenv("PDCLUSTER_TLS_CERT_FILE", str(tmp_path / "tls.crt"))
    monkeypatch.setenv("PDCLUSTER_TLS_KEY_FILE", str(tmp_path / "tls.key"))
    spec = {"prefill": {"replicas": 0}, "decode": {"replicas": 0}}
    spec["coordinator"] = {"allowedOrigins": [PAGE], "keepAliveSeconds": 0.2}
    with Up(tmp_path, spec, wait=False) as up:
        options = {"verify": trust, "trust_env": False, "timeout": DEADLINE_SECONDS}
        response = httpx.get(f"{up.url}/v1/models", headers={"origin": PAGE}, **options)
        assert (response.url.scheme, response.headers["access-control-allow-origin"]) == (
            "https",
            PAGE,
        )

        host, port = response.url.host, response.url.port
        plain = socket.create_connection((host, port), DEADLINE_SECONDS)
        with trust.wrap_socket(plain, server_hostname=host) as idle:
            idle.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
            assert idle.makefile("rb").read().startswith(b"HTTP/1.1 200")

        command = [PDCLUSTER, "bench", "--port", str(port)]
        assert "lists no model" in subprocess.run(command, capture_output=True, text=True).stderr
        assert up.stop() == 0
