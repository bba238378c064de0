"""Workers that follow the whole protocol but compute nothing, for measuring the coordinator alone.

`python -m benchmarks.stub_workers ADDRESS PAIRS STREAMS STEP_SECONDS` runs PAIRS of them. Once STREAMS
requests are decoding, every step gives each one token, until none is left.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import uvloop
from huggingface_hub import hf_hub_download
from msgspec import Struct

from benchmarks.server import CONTEXT_TOKENS, MODEL
from pd_engine.link.dialer import Dialer
from pd_engine.link.interface import Peer
from pd_engine.protocol import messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.messages import Reply, ReplyOutcome
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Role, Shape, Source
from pd_engine.settings import Settings, from_environment

SECRET = "stub"
_MAX_SEQUENCES, _BLOCKS = 4096, 1_000_000
_VOCAB_SIZE = 49152
_SAMPLES = [Sample(token) for token in range(1000, 2000)]


class StubWorker:
    def __init__(self, role: Role, name: str) -> None:
        self.decoding: dict[int, int] = {}
        """The number of tokens that each attempt has yet to get."""
        self._reserved: dict[int, int] = {}
        self._hello = messages.Hello(name=name, incarnation=name, role=role, shape=Shape())
        self._peer: Peer | None = None

    def opened(self, peer: Peer) -> None:
        self._peer = peer
        offer = messages.Offer(
            source=Source(self._hello.incarnation, "stub", Shape(), _BLOCKS, []),
            names=[MODEL],
            context_tokens=CONTEXT_TOKENS,
            block_size=16,
            block_bytes=0,
            batch_tokens=512,
            max_sequences=_MAX_SEQUENCES,
            prefix_caching=True,
        )
        self._send(self._hello, offer, self._status())

    def received(self, peer: Peer, message: messages.ToLeader) -> None:
        match message:
            case messages.AssetsWanted():
                names = "config.json", "tokenizer.json", "tokenizer_config.json"
                paths = [Path(hf_hub_download(MODEL, n, local_files_only=True)) for n in names]
                files = {path.name: path.read_bytes() for path in paths}
                self._send(messages.AssetsGiven(Assets(_VOCAB_SIZE, files)))
            case messages.Reserve(attempt, data):
                self._reserved[attempt] = data.sampling.max_tokens - 1
                self._send(self._status(), messages.Reserved(attempt, 0))
            case messages.Prefill(attempt, data):
                chunk = messages.Chunk(attempt, 0, len(data.prompt), [0], sample=_SAMPLES[0])
                self._send(messages.Started(attempt, 0), chunk)
            case messages.Chunk(attempt):
                self._send(messages.TransferEnded(attempt, complete=True))
            case messages.Release(attempt):
                self._send(Reply(attempt, ReplyOutcome.DONE))
            case messages.Commit(attempt):
                self.decoding[attempt] = self._reserved.pop(attempt)

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        sys.exit(f"the coordinator sent a malformed message: {error}")

    def closed(self, peer: Peer, reason: str) -> None:
        sys.exit(f"a session ended: {reason}")

    def step(self) -> None:
        streams = self.decoding.items()
        self._send(
            messages.Tokens([(a, _SAMPLES[(a + left) % len(_SAMPLES)]) for a, left in streams])
        )
        ended = [Reply(attempt, ReplyOutcome.DONE) for attempt, left in streams if left == 1]
        self.decoding = {attempt: left - 1 for attempt, left in streams if left > 1}
        if ended:
            self._send(self._status(), *ended)

    def _status(self) -> messages.Status:
        return messages.Status(
            spare_blocks=_BLOCKS,
            spare_sequences=_MAX_SEQUENCES - len(self._reserved) - len(self.decoding),
        )

    def _send(self, *batch: Struct) -> None:
        assert self._peer
        for message in batch:
            self._peer.send(message)


async def main(address: str, pairs: int, streams: int, step_seconds: float) -> None:
    prefill = [StubWorker("prefill", f"prefill-{index}") for index in range(pairs)]
    decode = [StubWorker("decode", f"decode-{index}") for index in range(pairs)]
    peer_seconds = from_environment(Settings, os.environ).peer_seconds
    dialers = [
        Dialer(address, worker, messages.ToLeader, secret=SECRET, peer_seconds=peer_seconds)
        for worker in prefill + decode
    ]
    while dialers:
        await asyncio.sleep(step_seconds)
        if sum(len(worker.decoding) for worker in decode) < streams:
            continue
        due = time.monotonic()
        while busy := [worker for worker in decode if worker.decoding]:
            for worker in busy:
                worker.step()
            due += step_seconds
            await asyncio.sleep(due - time.monotonic())


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
