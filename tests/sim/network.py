"""Sessions, run by the production `Session` core, over connections that lose, hold and reset."""

from pd_engine.link.session import Session

LATENCY = 0.001


class Network:
    def __init__(self, world):
        self.world = world
        self.cut_until = {}
        """By (from, to). As with TCP, what is sent meanwhile arrives when the link heals."""
        self.meddlers = []
        """Each may change a message in flight, or return None to lose it. It is dropped once it has."""

    def is_cut(self, source, target):
        return self.cut_until.get((source, target), 0) > self.world.now

    def connect(self, leader, coordinator, peer_seconds):
        session = next(self.world.ids)
        near = End(self, session, leader, peer_seconds)
        far = End(self, session, coordinator, peer_seconds)
        near.peer, far.peer = far, near
        coordinator.opened(far)
        leader.opened(near)

    def carry(self, end, action, *args):
        target = end.peer.owner
        held = self.cut_until.get((end.owner, target), 0) - self.world.now
        seconds = max(held, self.world.jitter(LATENCY))
        self.world.post((end.owner.name, target.name, end.id), seconds, target, action, *args)

    def meddle(self, message):
        for meddler in self.meddlers:
            changed = meddler(message)
            if changed is not message:
                self.meddlers.remove(meddler)
                return changed
        return message


class End:
    def __init__(self, network, session, owner, peer_seconds):
        self.id = session
        self.owner = owner
        self.peer = None
        self._network = network
        self._session = Session(peer_seconds, network.world.now)
        self._closed = False

    def send(self, *messages):
        """What a core sends at one go travels as one packet."""
        frames = [self._session.send(self._network.meddle(message)) for message in messages]
        self._network.carry(self, self.peer._take, [f for f in frames if f.body is not None])

    def tick(self):
        if heartbeat := self._session.tick(self._network.world.now):
            self._network.carry(self, self.peer._take, [heartbeat])
        self._check()

    def close(self, reason):
        self._session.end(reason)
        self._check()

    def hang_up(self):
        """What the kernel does for a process that died."""
        self._network.carry(self, self.peer.close, "disconnected")

    def _take(self, frames):
        for frame in frames:
            message = self._session.receive(frame, self._network.world.now)
            if message is not None and self.owner.alive:
                self.owner.received(self, message)
        self._check()

    def _check(self):
        if self._session.ended is not None and not self._closed and self.owner.alive:
            self._closed = True
            self._network.carry(self, self.peer._take, [self._session.close_frame()])
            self.owner.closed(self, self._session.ended)
