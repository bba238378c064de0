"""Sets a local fleet up, runs it until a signal, and takes it down in order."""

import asyncio
import ipaddress
import json
import logging
import os
import shlex
import signal
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from pd_operator.dashboard.registry import ClusterRegistry
from pd_operator.dashboard.server import serve
from pd_operator.local.coordinator import LocalCoordinator
from pd_operator.local.manifest_file import ManifestFile
from pd_operator.local.ports import listen, port_error, url
from pd_operator.local.process import Launcher, stop_all
from pd_operator.local.reconciler import LocalReconciler
from pd_operator.local.workers import LocalWorkers
from pd_operator.plan.blueprint import EXIT_SECONDS

log = logging.getLogger(__name__)

_IDLE_WORKER_EXIT_SECONDS = 5


async def run(
    manifest_file: ManifestFile, host: str, port: int, admin_port: int, dashboard_port: int
) -> None:
    """Runs the fleet, or raises StartError. However it ends, no child process is left."""
    wake, stop, force_stop = asyncio.Event(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # SIGHUP stays ignored if it was ignored at start, as under nohup.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: (force_stop if stop.is_set() else stop).set()
            )

    async with AsyncExitStack() as stack:
        api = stack.enter_context(listen(host, port, "--port"))
        admin = stack.enter_context(listen(host, admin_port, "--admin-port"))
        registry = ClusterRegistry()
        try:
            dashboard_port = await stack.enter_async_context(serve(registry, host, dashboard_port))
        except OSError as error:
            raise port_error(host, dashboard_port, "--dashboard-port", error) from None
        if not ipaddress.ip_address(api.getsockname()[0]).is_loopback:
            guarded = "The admin port" if _has_api_key() else "The API, the admin port"
            log.warning("%s and the dashboard are open to the network, with no key", guarded)

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pdcluster-")))
        launcher = Launcher(folder, on_exit=wake.set)
        stack.callback(launcher.close)
        coordinator_list = folder / "coordinators"
        coordinator = LocalCoordinator(launcher, api, admin, coordinator_list, dashboard_port)
        workers = LocalWorkers(manifest_file.name, launcher, coordinator_list)
        reconciler = LocalReconciler(
            manifest_file,
            coordinator,
            workers,
            registry,
            partial(_print_example_request, manifest_file, coordinator),
        )
        print(
            f"Starting {manifest_file.name}: {manifest_file.spec.model.name}\n"
            f"  API        {coordinator.api_url}\n"
            f"  admin      {coordinator.admin_url}\n"
            f"  dashboard  {url(host, dashboard_port)}",
            flush=True,
        )

        jobs = [
            asyncio.create_task(job)
            for job in (reconciler.run(wake), manifest_file.follow(wake.set), _wait(stop))
        ]
        done, pending = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        for job in pending:
            job.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        if stop.is_set():
            log.info("Finishing the requests in flight. Press Ctrl-C again to stop at once")
            registry.event("", manifest_file.name, "Stopping", "Finishing the requests in flight")
        else:
            force_stop.set()

        # The coordinator goes first, because the requests in its queue still need the workers.
        api.close()
        admin.close()
        await stop_all(
            coordinator.processes,
            manifest_file.spec.timeouts.drain_seconds + EXIT_SECONDS,
            force_stop,
            signal.SIGINT,  # It has no successor, and so goes on answering on the admin port.
        )
        await stop_all(workers.processes, _IDLE_WORKER_EXIT_SECONDS, force_stop)
        for job in done:
            job.result()


async def _wait(event: asyncio.Event) -> None:
    await event.wait()


def _has_api_key() -> bool:
    return bool(os.environ.get("PDCLUSTER_API_KEY") or os.environ.get("PDCLUSTER_TENANTS_FILE"))


def _print_example_request(manifest_file: ManifestFile, coordinator: LocalCoordinator) -> None:
    model = next(iter(manifest_file.spec.model.served_names), manifest_file.name)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": 64, "stream": True})
    key = ' -H "Authorization: Bearer $PDCLUSTER_API_KEY"' if _has_api_key() else ""
    print(
        f"\n{manifest_file.name} is ready. Try it:\n\n"
        f"  curl -N {coordinator.api_url}/v1/chat/completions \\\n"
        f"    -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n\n"
        "Save the manifest to change the fleet. Ctrl-C stops it.\n",
        flush=True,
    )
