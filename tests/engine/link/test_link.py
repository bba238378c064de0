"""Listeners and dialers over real sockets, on the loop that production uses."""

import asyncio
import functools
import random
import signal
import socket
import subprocess
import sys

import msgspec
import pytest
import uvloop
import zmq
import zmq.asyncio

from pd_engine.link import curve, discovery, framing
from pd_engine.link.address import Address
from pd_engine.link.dialer import Dialer
from pd_engine.link.discovery import Discovery
from pd_engine.link.listener import Listener
from pd_engine.link.session import Frame, FrameKind
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.messages import Abort, ToLeader
from tests.support.relay import Relay

NEVER = 600
"""A `peer_seconds` that outlasts the test, so that silence cannot be what ends a session."""


class Note(msgspec.Struct, tag=True):
    number: int
    data: bytes = b""


class Recorder:
    def __init__(self):
        self.peers, self.messages, self.errors, self.reasons = [], [], [], []
        self._open = set()

    def opened(self, peer):
        self.peers.append(peer)
        self._open.add(peer.id)

    def received(self, peer, message):
        assert peer.id in self._open
        self.messages.append(message)

    def malformed(self, peer, payload, error):
        assert peer.id in self._open
        self.errors.append((payload, error))

    def closed(self, peer, reason):
        self._open.remove(peer.id)
        self.reasons.append(reason)


class Links:
    """Opens the ends that a test asks for, and closes them after it."""

    def __init__(self):
        self.ends, self.crashes = [], []
        self.near, self.far = Recorder(), Recorder()
        self._context, self._raw = zmq.asyncio.Context(), []

    def listen(self, port=0, secret="s", peer_seconds=NEVER, kind=Note, host="127.0.0.1"):
        self.ends.append(
            Listener(host, port, self.far, kind, secret=secret, peer_seconds=peer_seconds)
        )
        return self.ends[-1]

    def dial(self, address, secret="s", peer_seconds=NEVER, kind=Dialer):
        address = f"127.0.0.1:{address}" if isinstance(address, int) else address
        self.ends.append(kind(address, self.near, Note, secret=secret, peer_seconds=peer_seconds))
        return self.ends[-1]

    def raw(self):
        self._raw.append(self._context.socket(zmq.DEALER))
        return self._raw[-1]

    async def pair(self):
        self.dial(self.listen().port)
        return await self.session()

    async def session(self):
        await until(lambda: self.near.peers and self.far.peers)
        return self.near.peers[0], self.far.peers[0]

    async def close(self):
        self._context.destroy(linger=0)
        for end in reversed(self.ends):
            end.close()
        for end in self.ends:
            await end.wait_closed()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def on_loop(test):
    async def run(**arguments):
        links = Links()
        asyncio.get_running_loop().set_exception_handler(lambda _, why: links.crashes.append(why))
        try:
            await test(links=links, **arguments)
        finally:
            await links.close()
        assert not links.crashes

    @functools.wraps(test)
    def wrapper(links, **arguments):
        uvloop.run(run(**arguments))

    return wrapper


@pytest.fixture
def links():
    """Filled in by `on_loop`, since links need a running loop."""


def message_frame(sequence, payload):
    return framing.pack(Frame(FrameKind.MESSAGE, sequence, payload))


@pytest.mark.parametrize("secret", ["", "s"])
@on_loop
async def test_messages_of_any_size_arrive_in_order_both_ways(links, secret):
    links.dial(links.listen(secret=secret).port, secret=secret)
    near, far = await links.session()
    overhead = len(msgspec.msgpack.encode(Note(1, bytes(1000)))) - 1000
    edge = framing.PIECE_BYTES - overhead
    sizes = [0, edge - 1, edge, edge + 1, 5_000_000, 1, 3_000_000, *[10] * 2000]
    notes = [
        Note(number, random.Random(number).randbytes(size)) for number, size in enumerate(sizes)
    ]
    for note in notes:
        near.send(note)
        far.send(note)
    await until(lambda: len(links.near.messages) == len(links.far.messages) == len(notes))
    assert links.near.messages == links.far.messages == notes


@on_loop
async def test_no_wake_up_is_lost_in_a_long_exchange(links, monkeypatch):
    monkeypatch.setattr("pd_engine.link.channel.heartbeat_seconds", lambda _: NEVER)
    near, _ = await links.pair()
    done = asyncio.Event()

    def answer(peer, note):
        if note.number == 3000:
            done.set()
        elif note.number % 3:
            peer.send(Note(note.number + 1))
        else:
            asyncio.get_running_loop().call_soon(peer.send, Note(note.number + 1))

    links.near.received = links.far.received = answer
    near.send(Note(0))
    await asyncio.wait_for(done.wait(), 120)
    assert not links.near.reasons


@pytest.mark.parametrize("closer", ["near", "far"])
@on_loop
async def test_closing_delivers_what_was_sent_and_then_the_reason(links, closer):
    near, far = await links.pair()
    peer, other = (near, links.far) if closer == "near" else (far, links.near)
    notes = [Note(1, bytes(2_000_000)), Note(2)]
    for note in notes:
        peer.send(note)
    peer.close("enough")
    peer.send(Note(3))
    assert not links.near.reasons + links.far.reasons
    await until(lambda: links.near.reasons and links.far.reasons)
    assert other.messages == notes
    assert other.reasons == ["the peer ended the session: enough"]
    await until(lambda: len(links.near.peers) == len(links.far.peers) == 2)


@on_loop
async def test_nothing_is_handled_after_a_close(links):
    near, _ = await links.pair()
    links.far.received = lambda peer, note: (links.far.messages.append(note), peer.close("no"))
    for number in range(50):
        near.send(Note(number, bytes(2_000_000 if number < 2 else 0)))
    await until(lambda: len(links.far.peers) == 2)
    assert [note.number for note in links.far.messages] == [0]


OTHER_PROCESS = """
import asyncio, os, sys, msgspec
from pd_engine.link.dialer import Dialer
from pd_engine.link.listener import Listener

class Note(msgspec.Struct, tag=True):
    number: int

class Echo:
    def opened(self, peer): pass
    def received(self, peer, note): peer.send(note)
    def closed(self, peer, reason): pass

async def main():
    options = dict(secret="s", peer_seconds=float(sys.argv[2]))
    listener = Listener("127.0.0.1", 0, Echo(), Note, **options)
    dialer = Dialer(f"127.0.0.1:{sys.argv[1]}", Echo(), Note, **options)
    print(listener.port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)

asyncio.run(main())
"""


async def other_process(links, peer_seconds=NEVER):
    """It both dials us and listens for us."""
    command = [sys.executable, "-c", OTHER_PROCESS, str(links.listen().port), str(peer_seconds)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    links.dial(int(await asyncio.to_thread(process.stdout.readline)))
    await links.session()
    return process


@on_loop
async def test_a_killed_peer_is_noticed_by_its_disconnect_on_both_ends(links, monkeypatch):
    monkeypatch.setattr("pd_engine.link.channel.heartbeat_seconds", lambda _: NEVER)
    with await other_process(links) as process:
        process.kill()
        await until(lambda: links.near.reasons and links.far.reasons)
    assert links.near.reasons == links.far.reasons == ["disconnected"]


@pytest.mark.timers
@on_loop
async def test_a_process_that_was_paused_blames_nobody(links):
    with await other_process(links, peer_seconds=2) as process:
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2.5)
        process.send_signal(signal.SIGCONT)
        for number in (1, 2):
            for recorder in (links.near, links.far):
                recorder.peers[-1].send(Note(number))
            await until(lambda n=number: len(links.near.messages) == len(links.far.messages) == n)
        assert not links.near.reasons + links.far.reasons


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.timers
@on_loop
async def test_a_link_cut_one_way_ends_the_session_on_both_ends(links, direction):
    listener_waits, dialer_waits = (1, NEVER) if direction == "up" else (NEVER, 1)
    with Relay(links.listen(peer_seconds=listener_waits).port) as relay:
        links.dial(relay.port, peer_seconds=dialer_waits)
        await links.session()
        getattr(relay, direction).cut()
        await until(lambda: links.near.reasons and links.far.reasons)
        assert {links.near.reasons[0], links.far.reasons[0]} == {
            "silent for 1 s",
            "the peer ended the session: silent for 1 s",
        }


@pytest.mark.timers
@on_loop
async def test_a_large_message_on_a_slow_link_is_not_taken_for_silence(links):
    with Relay(links.listen(peer_seconds=2).port) as relay:
        links.dial(relay.port)
        near, _ = await links.session()
        relay.up.slow(1_000_000)
        near.send(Note(1, bytes(3_000_000)))
        await until(lambda: links.far.messages or links.far.reasons)
        assert links.far.messages == [Note(1, bytes(3_000_000))]


@pytest.mark.parametrize("sender", ["near", "far"])
@on_loop
async def test_a_peer_that_stops_reading_loses_its_session(links, sender, monkeypatch):
    monkeypatch.setattr("pd_engine.link.sockets._QUEUE_FRAMES", 100)
    with Relay(links.listen().port) as relay:
        links.dial(relay.port)
        await links.session()
        relay.hold()
        recorder = getattr(links, sender)
        await until(lambda: recorder.peers[0].send(Note(1, bytes(100_000))) or recorder.reasons)
        assert recorder.reasons == ["the peer has stopped reading"]


@on_loop
async def test_a_gap_ends_the_session_and_later_frames_do_not_revive_it(links):
    raw = links.raw()
    raw.connect(f"tcp://127.0.0.1:{links.listen(secret='').port}")
    await raw.send(framing.OPENING)
    for sequence in (1, 3, 2):
        await raw.send(message_frame(sequence, msgspec.msgpack.encode(Note(sequence))))
    frames = []
    while sum(frame.kind is FrameKind.CLOSE for frame in frames) < 2:
        frames.append(framing.unpack(await raw.recv()))
    await until(lambda: links.far.reasons)
    assert links.far.messages == [Note(1)]
    assert links.far.reasons == ["a message was lost: expected number 2, got 3"]
    assert len(links.far.peers) == 1


@on_loop
async def test_a_malformed_message_is_reported_and_the_session_goes_on(links):
    near, _ = await links.pair()
    near.send(Note("one"))
    near.send(Note(2))
    await until(lambda: links.far.messages)
    [(payload, error)] = links.far.errors
    assert msgspec.msgpack.decode(payload)["number"] == "one"
    assert "$.number" in error
    assert not links.far.reasons


@on_loop
async def test_a_message_that_cannot_be_encoded_ends_the_session_rather_than_vanish(links):
    near, _ = await links.pair()
    near.send(Note(2**70))
    await until(lambda: links.far.reasons)
    assert "could not encode Note" in links.far.reasons[0]


@on_loop
async def test_a_handlers_exception_reaches_the_loop(links):
    near, _ = await links.pair()
    links.far.received = lambda peer, note: 1 / 0
    near.send(Note(1))
    near.send(Note(2, bytes(2_000_000)))
    await until(lambda: len(links.crashes) == 2)
    assert all(isinstance(crash["exception"], ZeroDivisionError) for crash in links.crashes)
    links.crashes.clear()


@pytest.mark.parametrize(("ours", "theirs"), [("s", "other"), ("s", ""), ("", "s")])
@on_loop
async def test_a_peer_without_the_secret_cannot_join(links, ours, theirs, caplog):
    links.dial(links.listen(secret=ours).port, secret=theirs)
    await until(lambda: "same secret" in caplog.text)
    assert not links.far.peers + links.near.peers


@on_loop
async def test_knowing_the_listeners_public_key_is_not_enough(links):
    raw = links.raw()
    curve.secure_dialer(raw, "s")
    raw.curve_publickey, raw.curve_secretkey = zmq.curve_keypair()
    refusals = raw.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
    raw.connect(f"tcp://127.0.0.1:{links.listen().port}")
    await raw.send(framing.OPENING)
    await asyncio.wait_for(refusals.recv_multipart(), 60)
    raw.disable_monitor()
    refusals.close(linger=0)
    assert not links.far.peers


@on_loop
async def test_random_bytes_disturb_no_other_session(links):
    generator = random.Random(8)
    port = links.listen(secret="", kind=ToLeader).port
    links.dial(port, secret="")
    near, _ = await links.session()
    valid = msgspec.msgpack.encode(Abort(5))
    for _ in range(30):
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(generator.randbytes(generator.randrange(1, 300)))
    for round_number in range(150):
        spoilt = bytearray(valid)
        spoilt[generator.randrange(len(valid) - 1)] ^= generator.randrange(1, 256)
        noise = generator.randbytes(generator.randrange(40))
        nested = b"\x82\xa1x" + b"\x91" * 30_000
        with links.raw() as raw:
            raw.connect(f"tcp://127.0.0.1:{port}")
            await raw.send(framing.OPENING)
            await raw.send(message_frame(1, generator.choice([bytes(spoilt), noise, nested])))
            await raw.send_multipart(generator.choice([[noise], [noise, noise]]))
            await until(lambda ended=round_number: len(links.far.reasons) > ended)
    near.send(Abort(7))
    await until(lambda: links.far.messages)
    assert links.far.messages == [Abort(7)]
    assert links.far.errors
    assert not links.near.reasons


@on_loop
async def test_a_dialer_waits_for_its_name_and_for_its_listener(links, monkeypatch):
    with Relay(links.listen().port) as relay:
        relay.refuse()
        answers = iter([[], []])

        async def resolve(address):
            return next(answers, [Address("127.0.0.1", address.port)])

        monkeypatch.setattr(Address, "resolve", resolve)
        dialer = links.dial(f"leader.invalid:{relay.port}")
        await until(lambda: relay.accepted >= 2)
        assert not dialer.connected
        relay.heal()
        await until(lambda: dialer.connected)


@on_loop
async def test_a_retired_dialer_keeps_its_session_and_opens_no_other(links):
    port = links.listen().port
    dialer = links.dial(port)
    near, far = await links.session()
    dialer.retire()
    near.send(Note(1))
    await until(lambda: links.far.messages)
    far.close("go")
    await until(lambda: links.near.reasons)
    links.dial(port)
    for sessions in range(2, 6):
        await until(lambda n=sessions: len(links.far.peers) == len(links.near.peers) == n)
        assert not dialer.connected
        links.far.peers[-1].close("again")


@on_loop
async def test_a_taken_port_is_named(links):
    port = links.listen().port
    with pytest.raises(FatalError, match=f"127.0.0.1:{port}: Address already in use") as raised:
        links.listen(port)
    assert raised.value.cause is Cause.PORT_TAKEN


@pytest.mark.parametrize("text", ["", "host", ":80", "host:", "host:0", "host:70000", "host:http"])
def test_a_bad_address_is_named(text):
    with pytest.raises(FatalError, match="write host:port"):
        Address.parse(text)


@pytest.mark.parametrize("text", ["chat.default.svc:8003", "10.0.0.1:1", "[fd00::1]:8003"])
def test_an_address_reads_back_as_written(text):
    assert str(Address.parse(text)) == text


@on_loop
async def test_discovery_follows_a_file_and_ends_no_session(links, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 0.01)
    file = tmp_path / "coordinators"
    first, second, third = (f"127.0.0.1:{links.listen().port}\n" for _ in range(3))
    links.dial(f"@{file}", kind=Discovery)
    for sessions, text in enumerate([first, second, first + second + third], start=1):
        file.write_text(text)
        await until(lambda n=sessions: len(links.near.peers) >= n)
    for peer in links.near.peers:
        peer.send(Note(1))
    await until(lambda: len(links.far.messages) == 3)
    assert len(links.far.peers) == 3
    assert not links.near.reasons


@on_loop
async def test_discovery_dials_again_through_a_dns_outage(links, monkeypatch):
    monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 0.01)
    lookups = []

    async def resolve(address):
        if address.host == "127.0.0.1":
            return [address]
        lookups.append(address)
        return [Address("127.0.0.1", address.port)] if len(lookups) == 1 else []

    monkeypatch.setattr(Address, "resolve", resolve)
    links.dial(f"coordinators.invalid:{links.listen().port}", kind=Discovery)
    _, far = await links.session()
    await until(lambda: len(lookups) > 3)
    assert not links.near.reasons
    far.close("again")
    await until(lambda: len(links.near.peers) == 2)
