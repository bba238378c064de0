"""A relay on a leader's link to a coordinator or a rank. It reads messages, and can meddle with them.

It speaks ZeroMQ's framing, so the link must have no secret. It numbers what it forwards itself, so
that only `lose` leaves a gap; heartbeats and disconnects pass as they are.
"""

import threading
from dataclasses import dataclass

import msgspec

from pd_engine.link import framing
from pd_engine.link.session import Frame, FrameKind
from pd_engine.protocol.commands import Command, Report
from pd_engine.protocol.messages import ToCoordinator, ToLeader
from tests.support.fleet_waiting import until
from tests.support.relay import Relay, receive, send

_GREETING_BYTES = 64
_LONG, _COMMAND = 0x02, 0x04
_LOSE, _PAUSE = object(), object()


@dataclass
class Trap:
    """Springs once, on the first message of its kind that `when` accepts."""

    kind: type
    when: object
    action: object
    caught: object = None

    def wait(self):
        return until(lambda: self.caught, every=0.002)


class _Flow:
    """One direction of one connection."""

    def __init__(self, destination):
        self.destination = destination
        self.sequence = 0
        self.paused = None
        """The messages kept back, while there is a pause."""

    def write(self, frame):
        data = framing.pack(frame)
        send(self.destination, bytes([_LONG]) + len(data).to_bytes(8, "big") + data)

    def forward(self, message):
        payload = msgspec.msgpack.encode(message)
        for start in range(0, len(payload), framing.PIECE_BYTES):
            end = start + framing.PIECE_BYTES
            self.sequence += 1
            kind = FrameKind.PIECE if end < len(payload) else FrameKind.MESSAGE
            self.write(Frame(kind, self.sequence, payload[start:end]))


class MessageLane:
    def __init__(self, message_type):
        self.log = []
        """Every message that was sent into it, in order."""
        self.dropped = 0
        self.prepare = lambda message: message
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._lock = threading.RLock()
        self._traps = []
        self._flow = None
        self._cut = False

    def seen(self, kind, attempt=None):
        of_kind = [message for message in list(self.log) if isinstance(message, kind)]
        return [message for message in of_kind if attempt is None or message.attempt == attempt]

    def edit(self, kind, change, when=None):
        """`change` gives what to forward in its place: a message, any other value, or None."""
        trap = Trap(kind, when or (lambda _: True), change)
        with self._lock:
            self._traps.append(trap)
        return trap

    def lose(self, kind, when=None):
        return self.edit(kind, lambda _: _LOSE, when)

    def pause_at(self, kind, when=None):
        """Keeps back that message and all after it, until `resume` or the session's end."""
        return self.edit(kind, lambda _: _PAUSE, when)

    def resume(self):
        with self._lock:
            if self._flow and self._flow.paused is not None:
                paused, self._flow.paused = self._flow.paused, None
                for message in paused:
                    self._pass(self._flow, message)

    def inject(self, message):
        """It overtakes a pause."""
        with self._lock:
            self._flow.forward(message)

    def cut(self):
        self._cut = True

    def heal(self):
        with self._lock:
            self._cut = False
            self._traps.clear()
            self.resume()

    def wake(self):
        """Nothing here ever blocks."""

    def carry(self, source, destination, broken):
        flow, pieces = _Flow(destination), []
        for frame in _frames(source, destination):
            with self._lock:
                if self._cut:
                    self.dropped += 1
                elif frame.body is None:
                    self._flow = flow if frame.kind is FrameKind.OPEN else self._flow
                    flow.write(Frame(frame.kind, flow.sequence, reason=frame.reason))
                else:
                    pieces.append(frame.body)
                    if frame.kind is FrameKind.MESSAGE:
                        self.log.append(self._decoder.decode(b"".join(pieces)))
                        self._pass(flow, self.prepare(self.log[-1]))
                        pieces.clear()
        return self._cut

    def _pass(self, flow, message):
        if flow.paused is not None:
            flow.paused.append(message)
            return
        trap = next(
            (t for t in self._traps if isinstance(message, t.kind) and t.when(message)), None
        )
        outcome = trap.action(message) if trap else message
        if outcome is _PAUSE:
            flow.paused = [message]
        elif outcome is _LOSE:
            flow.sequence += 1
        elif outcome is not None:
            flow.forward(outcome)
        if trap:
            self._traps.remove(trap)
            trap.caught = message


class Tap(Relay):
    """`up` carries what the leader says, and `down` what it is told."""

    def _lanes(self):
        return MessageLane(ToCoordinator), MessageLane(ToLeader)


class RankTap(Relay):
    """`up` carries what a rank reports, and `down` what it is told."""

    def _lanes(self):
        return MessageLane(Report), MessageLane(Command)


def _frames(source, destination):
    """The session's frames. ZeroMQ's own greeting and commands are passed on untouched."""
    left = _GREETING_BYTES
    while left and (data := receive(source, left)):
        send(destination, data)
        left -= len(data)
    try:
        while True:
            flags = _exactly(source, 1)
            size = _exactly(source, 8 if flags[0] & _LONG else 1)
            body = _exactly(source, int.from_bytes(size, "big"))
            if flags[0] & _COMMAND:
                send(destination, flags + size + body)
            else:
                yield framing.unpack(body)
    except EOFError:
        return


def _exactly(source, size):
    data = b""
    while len(data) < size:
        if not (more := receive(source, size - len(data))):
            raise EOFError
        data += more
    return data
