"""Damaged frames end a session or fail an attempt, and never crash the process that reads them."""

import asyncio
import contextlib

import msgspec
from hypothesis import strategies as st
from msgspec.structs import replace

from pd_engine.link import framing
from pd_engine.link.channel import Channel
from pd_engine.link.session import Frame, FrameKind
from pd_engine.protocol import commands, messages
from pd_engine.protocol.hashing import token_hash
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Shape, Source
from tests.engine.leader.test_core import SESSION, data, loaded
from tests.support.fuzzing import damaged, fuzzed

DECODER = msgspec.msgpack.Decoder(messages.ToLeader)
NUMBERS = [-1, 0, 1, 3, 4, 49, 50, 2**31, 2**32, 2**63, 2**64 - 1, -(2**63)]
SPLICES = [
    *map(msgspec.msgpack.encode, [*NUMBERS, float("nan"), None, [], {}, "", b""]),
    *(b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\x91" * 5000),
    *(b"\xa2\xed\xa0", b"\xd6\xff\0\0\0\0", b"\xc7\x0c\xff" + b"\x7f" * 12, b"\xc1"),
]


def conversation(fingerprint):
    """All that a decode worker is told, in an order that makes sense."""
    shared = replace(data(range(9), logit_bias=((1, 0.5),), logprobs=1), shared_prompt=1)
    summary = messages.ExportSummary(fingerprint, token_hash(shared.prompt))
    return [
        messages.Introduce(Source("p", fingerprint, Shape(1, 1), 8, [b""])),
        messages.Reserve(1, shared, "p"),
        messages.Chunk(1, 0, 4, [0]),
        messages.Chunk(1, 4, 9, [1, 2], summary=summary),
        messages.Commit(1, 5),
        messages.Generate(2, shared),
        messages.Unshare(1),
        messages.Assign(1, "prefill", "r"),
        messages.Prefill(3, shared, 4),
        messages.Release(3),
        messages.Abort(1),
        messages.Forget("p"),
    ]


MESSAGES = conversation(loaded().serving.offer.source.fingerprint)
PAYLOADS = st.sampled_from([msgspec.msgpack.encode(message) for message in MESSAGES])


class Recorder:
    def __init__(self):
        self.calls = []

    def received(self, peer, message):
        self.calls.append(message)

    def malformed(self, peer, payload, error):
        self.calls.append("malformed")

    def closed(self, peer, reason):
        self.calls.append("closed")


@fuzzed(st.binary(max_size=24), quick=50, soak=5000)
def test_bytes_are_a_frame_only_if_they_are_how_that_frame_is_written(raw):
    for kind in (b"", *(bytes([kind]) for kind in FrameKind)):
        frame = framing.unpack(kind + raw)
        if frame and frame.kind is not FrameKind.CLOSE:
            assert framing.pack(frame) == kind + raw


@fuzzed(st.data(), quick=60, soak=20_000)
def test_a_channel_delivers_what_came_before_the_damage_and_ends_once(drawn):
    sound = drawn.draw(st.integers(0, 3))
    frames = [
        framing.pack(Frame(FrameKind.MESSAGE, number + 1, msgspec.msgpack.encode(message)))
        for number, message in enumerate(MESSAGES[:sound])
    ]
    for number in range(sound + 1, sound + 4):
        kind = drawn.draw(st.sampled_from([FrameKind.MESSAGE, *FrameKind]))
        whole = damaged(PAYLOADS, SPLICES).map(lambda b, k=kind, n=number: Frame(k, n, b))
        frames.append(drawn.draw(whole.map(framing.pack) | damaged(whole.map(framing.pack))))

    async def feed():
        channel = Channel(handler, DECODER, 60, lambda _: True, lambda: None)
        for frame in frames:
            channel.receive(frame)
        channel.end("the test is over")
        await asyncio.sleep(0)

    handler = Recorder()
    asyncio.run(feed())
    assert handler.calls[:sound] == MESSAGES[:sound]
    assert handler.calls.index("closed") == len(handler.calls) - 1


def places(value):
    """Every container in a decoded message, with each key at which it holds a number or a list."""
    for key in value if isinstance(value, dict) else range(len(value)):
        if isinstance(value[key], int | float | list):
            yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@fuzzed(st.data(), quick=100, soak=20_000)
def test_a_leader_answers_every_submission_and_frees_every_block_whatever_it_is_told(drawn):
    told = msgspec.msgpack.decode(msgspec.msgpack.encode(MESSAGES))
    for _ in range(drawn.draw(st.integers(0, 3))):
        owner, key = drawn.draw(st.sampled_from(list(places(told))))
        is_list = isinstance(owner[key], list)
        others = [[], owner[key][1:], owner[key] * 2] if is_list else NUMBERS
        owner[key] = drawn.draw(st.sampled_from(others))
    told.insert(drawn.draw(st.integers(0, len(told))), drawn.draw(st.sampled_from(told)))

    leader, submitted, replies = loaded(prefix_caching=drawn.draw(st.booleans())), 0, 0
    for fields in told:
        with contextlib.suppress(msgspec.ValidationError):
            message = DECODER.decode(msgspec.msgpack.encode(fields))
            submitted += isinstance(
                message, messages.Reserve | messages.Prefill | messages.Generate
            )
            leader.received(SESSION, message, 0)
        replies += run_until_idle(leader)
    assert submitted == replies + len(leader.serving.sequences.live)
    leader.closed(SESSION)
    run_until_idle(leader)
    counts = leader.serving.block_manager.device.counts()
    assert counts.held == counts.quarantined == 0


def run_until_idle(leader):
    """Plays the rank, and returns the number of replies."""
    replies = 0
    while True:
        effects = leader.advance(0)
        replies += sum(isinstance(message, messages.Reply) for _, message in effects.messages)
        if not effects.commands:
            return replies
        for command in effects.commands:
            msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=commands.Command)
            if isinstance(command, commands.Step):
                samples = {piece.sequence: Sample(9) for piece in command.slices if piece.sample}
                leader.reported(0, commands.StepEnded(command.number, samples=samples), 0)
            elif isinstance(command, commands.Read):
                leader.reported(0, commands.ReadEnded(command.number), 0)
