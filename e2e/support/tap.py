"""An operator outside the cluster, behind a proxy that records its calls and can spoil its watches."""

import asyncio
import json
import os
import subprocess
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web


class Tap:
    def __init__(self, upstream):
        self._upstream = upstream
        self.calls = []
        """Method, path and whether it is a watch."""
        self.muted = False
        self.swallowed = 0
        self.refusing_listings = False
        self.expiry = None
        """`event` or `status`. A watch is then cut just before a deletion, and resumed from a
        version so old that the server refuses it. The refusal is passed on in this form."""
        self.refusals = []
        self._behind = set()

    def count(self, suffix, watches=False):
        return sum(path.endswith(suffix) and watch == watches for _, path, watch in self.calls)

    def writes(self):
        return [(method, path) for method, path, _ in self.calls if method != "GET"]

    async def forward(self, request):
        watch = "watch" in request.query
        self.calls.append((request.method, request.path, watch))
        if self.refusing_listings and "limit" in request.query:
            return web.json_response({"message": "no listings"}, status=503)
        if watch and request.path in self._behind:
            self._behind.remove(request.path)
            return await self._resume_too_late(request)
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        url, body = f"{self._upstream}{request.path_qs}", await request.read()
        async with aiohttp.request(
            request.method, url, data=body or None, headers=headers
        ) as answer:
            response = web.StreamResponse(status=answer.status)
            response.content_type = answer.content_type
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                if watch and self.muted:
                    self.swallowed += 1
                elif watch and self.expiry and b'"DELETED"' in chunk:
                    self._behind.add(request.path)
                    break
                else:
                    await response.write(chunk)
        if watch and self.muted:
            await asyncio.Event().wait()  # silent, and never closed
        return response

    async def _resume_too_late(self, request):
        url = f"{self._upstream}{request.rel_url.update_query(resourceVersion=1)}"
        async with aiohttp.request("GET", url) as answer:
            line = await answer.content.readline()
        status = json.loads(line)["object"]
        form, self.expiry = self.expiry, None
        self.refusals.append(status)
        if form == "event":
            return web.Response(body=line, content_type="application/json")
        return web.json_response(status, status=status["code"])


@contextmanager
def listening(tap):
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", tap.forward)
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


@contextmanager
def tapped_operator(cluster, namespace, folder):
    tap = Tap(cluster.api_url)
    command = ["pdcluster", "operator", "--namespace", namespace, "--port=0"]
    with listening(tap) as url:
        kubeconfig = {
            "clusters": [{"name": "tap", "cluster": {"server": url}}],
            "users": [{"name": "tap", "user": {}}],
            "contexts": [{"name": "tap", "context": {"cluster": "tap", "user": "tap"}}],
            "current-context": "tap",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        environment = {k: v for k, v in os.environ.items() if k != "KUBERNETES_SERVICE_HOST"}
        environment["KUBECONFIG"] = str(folder / "kubeconfig")
        with subprocess.Popen(
            [*command, "--cpu-image", cluster.cpu_image()], env=environment
        ) as operator:
            try:
                yield tap
                operator.terminate()
                assert operator.wait(60) == 0
            finally:
                operator.kill()
