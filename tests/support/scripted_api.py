"""The real HTTP server, in a thread, before a coordinator whose tokens the test dictates.

No model says what a test wants it to, such as a tool call or half a character. Everything that does
not depend on that is tested on real fleets, in tests/fleet/.
"""

import asyncio
import json
import socket
import threading

import httpx
import uvloop

from pd_engine.api.interface import ServedModel
from pd_engine.api.server import serve
from pd_engine.api.text.model_info import ModelInfo
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.sampling import Logprobs, Sample
from pd_engine.settings import CoordinatorSettings
from tests.support import checkpoints

PATIENCE = 60


def tiny_assets(**replaced):
    """`replaced` gives files by stem: a dict for JSON, text for the chat template."""
    files = {path.name: path.read_bytes() for path in checkpoints.tiny_llama().glob("*.json")}
    for stem, content in replaced.items():
        if isinstance(content, str):
            files[f"{stem}.jinja"] = content.encode()
        else:
            files[f"{stem}.json"] = json.dumps(content).encode()
    return Assets(checkpoints.VOCAB_SIZE, files)


def events(response):
    """The JSON of each event of a finished stream, which must end in [DONE]."""
    *blocks, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


class ScriptedCoordinator:
    """Calls `script(request, sink)` for each engine request. By default, they wait for the test."""

    def __init__(self, assets):
        self.served = ServedModel("first", assets, checkpoints.CONTEXT_TOKENS)
        self.script = lambda request, sink: None
        self.requests, self.sinks, self.cancelled, self.codes = [], [], [], []
        self.healthy = True

    def says(self, text):
        tokenizer = ModelInfo(self.served.assets).tokenizer
        self.emits([*tokenizer.encode(text, add_special_tokens=False), checkpoints.EOS])

    def emits(self, tokens, then=None):
        def script(request, sink):
            asyncio.get_running_loop().call_soon(step, request, sink, 1)

        def step(request, sink, count):
            if any(request is cancelled for cancelled in self.cancelled):
                return
            if count > len(tokens):
                if then:
                    sink.end(then)
                return
            sink.token(sample(request, tokens[count - 1], first=count == 1), 0)
            if finish := request.sampling.finish_reason(tokens[count - 1], count):
                sink.end(finish)
            else:
                asyncio.get_running_loop().call_soon(step, request, sink, count + 1)

        self.script = script

    def model_names(self):
        return ["tiny", "org/tiny"]

    def arrived(self, request_id, origin):
        self.origin = origin

    def prepared(self, model, answer_id, choices):
        pass

    def admit(self, request_id, tenant):
        pass

    def require_room(self, tenant, priority):
        pass

    async def model(self, name):
        if name not in (None, *self.model_names()):
            raise RequestError(Code.MODEL_NOT_FOUND, "no such model", "model")
        return self.served

    def served_models(self):
        return [self.served]

    def tenants_changed(self, names, problem):
        self.tenants, self.tenants_problem = names, problem

    def gateway_metrics(self):
        return b""

    def submit(self, request, sink):
        self.sinks.append(sink)
        self.requests.append(request)
        self.script(request, sink)

    def cancel(self, request):
        self.cancelled.append(request)

    def answered(self, request_id, code):
        self.codes.append(code)

    def can_serve(self):
        return self.healthy

    def is_ready(self):
        return self.healthy


def sample(request, token, first=False):
    def scores(count):
        return Logprobs(-1.5, [(10 + rank, -1.0 - rank) for rank in range(count)])

    wanted, of_prompt = request.sampling.logprobs, request.sampling.prompt_logprobs
    return Sample(
        token,
        None if wanted is None else scores(wanted),
        [scores(of_prompt) for _ in request.prompt[1:]]
        if first and of_prompt is not None
        else None,
    )


class ScriptedApi:
    def __init__(self, assets=None, **settings):
        self.coordinator = ScriptedCoordinator(assets or tiny_assets())
        api, admin = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        self.address = api.getsockname()
        self.url = "http://{}:{}".format(*self.address)
        self.admin_url = "http://{}:{}".format(*admin.getsockname())
        settings = CoordinatorSettings(
            port_fd=api.detach(), admin_port_fd=admin.detach(), **settings
        )
        self.client = httpx.Client(
            base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False
        )
        self._loop, self._stop = uvloop.new_event_loop(), asyncio.Event()
        self._serving = self._loop.create_task(serve(self.coordinator, settings, self._stop))
        ended = asyncio.wait([self._serving])
        self.thread = threading.Thread(target=self._loop.run_until_complete, args=[ended])
        self.thread.start()
        # A test may change the certificate or the tenants only once the server has read them.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.on_loop(self._serving.cancel)
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()
        self._loop.close()
        assert self._serving.cancelled() or self._serving.exception() is None

    def on_loop(self, call, *arguments):
        self._loop.call_soon_threadsafe(call, *arguments)

    def stop(self):
        self.on_loop(self._stop.set)

    def complete(self, **body):
        return self.client.post("/v1/completions", json={"prompt": "Hello"} | body)

    def chat(self, **body):
        messages = [{"role": "user", "content": "Hello"}]
        return self.client.post("/v1/chat/completions", json={"messages": messages} | body)

    def connect(self):
        return socket.create_connection(self.address, PATIENCE)


def raw_post(path, body):
    data = json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (
        path.encode(),
        len(data),
        data,
    )
