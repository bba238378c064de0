#!/usr/bin/env python3
"""Stands in for `vllm serve`, where the real one is too large. It imports nothing of the project.

It has no model: each token follows from the one before. Decode does fetch each export from the
address in its ticket. tests/vllm/test_stand_in.py holds its answers to those of the real vLLM.
"""

import argparse
import asyncio
import itertools
import json
import os
import signal
from pathlib import Path

import aiohttp
from aiohttp import web

STEP_SECONDS = 0.005
HOLD = "hold"
"""While a file of this name lies beside the program, no stream gets its last token."""
FLAGS = """dtype max-model-len revision hf-overrides quantization kv-cache-dtype kv-cache-memory-bytes
served-model-name generation-config structured-outputs-config kv-transfer-config max-num-batched-tokens
max-num-seqs tensor-parallel-size nnodes node-rank master-addr master-port host max-logprobs"""
SWITCHES = """disable-uvicorn-access-log enable-scale-out enable-prefix-caching no-enable-prefix-caching
headless enforce-eager"""


def answer(prompt, count):
    tokens = itertools.accumulate(range(count), lambda t, _: t * 7 % 499 + 3, initial=prompt[-1])
    return list(tokens)[1:]


def error(code, message, param=None):
    return {"error": {"message": message, "type": "Error", "param": param, "code": code}}


class Server:
    def __init__(self, options):
        self.options, self.exports, self.steps = options, {}, 0
        self.side_channel = (
            os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"],
            int(os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"]),
        )

    async def handle(self, request):
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/inference/v1/generate":
                return await self.generate(request, body)
            case "/v1/completions":
                await self.fetch(body["kv_transfer_params"])
                return web.json_response(error(404, "no such model", "model"), status=404)
            case "/version":
                return web.json_response({"version": "0.32.0"})
            case "/v1/models":
                length = (
                    4096
                    if self.options.max_model_len in (None, "-1")
                    else int(self.options.max_model_len)
                )
                return web.json_response({"data": [{"id": "model", "max_model_len": length}]})
            case "/metrics":
                return web.Response(text=self.metrics())
        return web.Response()

    def metrics(self):
        size, blocks = self.options.block_size, self.options.num_gpu_blocks_override
        sizes = (
            f'block_size="{size}",num_gpu_blocks="{blocks}",kv_cache_size_tokens="{size * blocks}"'
        )
        return (
            f"vllm:cache_config_info{{{sizes}}} 1\n"
            f"vllm:kv_cache_usage_perc {len(self.exports) / blocks}\n"
            f"vllm:iteration_tokens_total_count {self.steps}\n"
            "# TYPE vllm:num_preemptions_total counter\nvllm:num_preemptions_total 0\n"
        )

    async def give(self, request):
        return web.json_response(self.exports.pop(request.path[1:], None))

    async def fetch(self, ticket):
        host, port = ticket["remote_host"], ticket["remote_port"]
        host = f"[{host}]" if ":" in host else host
        try:
            async with aiohttp.request(
                "GET", f"http://{host}:{port}/{ticket['remote_request_id']}"
            ) as got:
                return await got.json()
        except aiohttp.ClientError:
            return None

    async def generate(self, request, body):
        name, prompt = f"generate-tokens-{body['request_id']}", body["token_ids"]
        sampling, ticket = body["sampling_params"], body.get("kv_transfer_params")
        if sampling["max_tokens"] < 1:
            return web.json_response(error(400, "max_tokens must be at least 1"), status=400)
        if not body.get("stream"):
            await asyncio.sleep(STEP_SECONDS)
            self.exports[name] = prompt
            host, port = self.side_channel
            ticket = {"do_remote_prefill": True, "remote_request_id": name}
            ticket |= {"remote_host": host, "remote_port": port}
            choice = {"token_ids": answer(prompt, 1)}
            return web.json_response({"choices": [choice], "kv_transfer_params": ticket})

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if ticket and await self.fetch(ticket) != prompt:
            events = [error(500, "Internal server error")]
        else:
            tokens = answer(prompt, sampling["max_tokens"])
            events = [{"choices": [choice_of(token, sampling.get("logprobs"))]} for token in tokens]
        for event in events:
            await asyncio.sleep(STEP_SECONDS)
            while event is events[-1] and Path(__file__).with_name(HOLD).exists():
                await asyncio.sleep(STEP_SECONDS)
            self.steps += 1
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response


def choice_of(token, top):
    chosen = {"token_id": token, "logprob": -0.5, "rank": 1}
    content = [chosen | {"top_logprobs": [chosen]}]
    return {"token_ids": [token], "logprobs": None if top is None else {"content": content}}


async def serve(options):
    ended = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.set)
    server = Server(options)
    ports = [(server.handle, (options.host, options.port)), (server.give, server.side_channel)]
    for handler, address in [] if options.headless else ports:
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, *address).start()
    await ended.wait()
    os._exit(0)  # As vLLM does, it cuts its streams.


def main():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for name, default in ("port", 8000), ("block-size", 16), ("num-gpu-blocks-override", 1025):
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in FLAGS.split():
        parser.add_argument(f"--{name}")
    for name in SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    asyncio.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
