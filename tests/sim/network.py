"""A network that can lose, delay and reset. Its sessions run the production `Session` core."""

from pd_engine.link.session import Session

LATENCY = 0.001


class Network:
    def __init__(self, world):
        self.world = world
        self.cut_until = {}
        """By (from, to). As with TCP, what is sent meanwhile arrives when the link heals."""
        self.interceptors = []
        """Each may change one message in flight, or lose it by returning None, and is then removed."""

    def is_cut(self, source, target):
        return self.cut_until.get((source, target), 0) > self.world.now

    def connect(self, leader, coordinator, peer_seconds):
        session = next(self.world.ids)
        near = SessionEnd(self, session, leader, peer_seconds)
        far = SessionEnd(self, session, coordinator, peer_seconds)
        near.peer, far.peer = far, near
        coordinator.opened(far)
        leader.opened(near)

    def carry(self, end, action, *args):
        target = end.peer.owner
        held = self.cut_until.get((end.owner, target), 0) - self.world.now
        seconds = max(held, self.world.jitter(LATENCY))
        self.world.post((end.owner.name, target.name, end.id), seconds, target, action, *args)

    def intercept(self, message):
        for interceptor in self.interceptors:
            changed = interceptor(message)
            if changed is not message:
                self.interceptors.remove(interceptor)
                return changed
        return message


class SessionEnd:
    def __init__(self, network, session, owner, peer_seconds):
        self.id = session
        self.owner = owner
        self.peer = None
        self._network = network
        self._session = Session(peer_seconds, network.world.now)
        self._closed = False

    def send(self, *messages):
        """The messages of one call to a core's `advance` travel as one packet."""
        frames = [self._session.send(self._network.intercept(message)) for message in messages]
        self._network.carry(self, self.peer._take, [f for f in frames if f.body is not None])

    def tick(self):
        if heartbeat := self._session.tick(self._network.world.now):
            self._network.carry(self, self.peer._take, [heartbeat])
        self._check()

    def close(self, reason):
        self._session.end(reason)
        self._check()

    def disconnect(self):
        """Tells the peer that the connection closed, as the kernel does when a process dies."""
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
