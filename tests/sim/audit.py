"""Checks the invariants after every event.

Each audit keeps its own record of the messages that enter and leave a core, and compares that record
with the core's state, so that it does not depend on the code that it checks.
"""

from pd_engine.coordinator.effects import End, Event, Note
from pd_engine.leader.sequence import SequenceKind
from pd_engine.protocol import commands, messages
from pd_engine.protocol.errors import Code
from pd_engine.protocol.messages import ReplyOutcome
from tests.sim.world import require

SUBMISSIONS = (messages.Reserve, messages.Prefill, messages.Generate)


class WorkerAudit:
    def __init__(self, worker):
        self._worker = worker
        self._owes_reply = set()
        self._owes_transfer_ended = set()
        self._reads = {}
        """By a read's number: its attempt, its blocks, and the ranks on which it may still write."""
        self._queued = {}
        """By the number of a step or a copy: the blocks that it touches, and who has yet to report."""
        self._tables = {}
        self._without_chunk = set()
        self._unverified = {}
        """Blocks that were read into, by the attempt that has not been committed."""

    @property
    def _serving(self):
        return self._worker.core.serving

    def receiving(self, session, message):
        if isinstance(message, SUBMISSIONS):
            self._owes_reply.add((session, message.attempt))
        if isinstance(message, messages.Reserve):
            self._owes_transfer_ended.add((session, message.attempt))
            self._without_chunk.add((session, message.attempt))
        if isinstance(message, messages.Chunk):
            self._without_chunk.discard((session, message.attempt))
        if isinstance(message, messages.Commit):
            key = session, message.attempt
            self._unverified = {b: owner for b, owner in self._unverified.items() if owner != key}

    def closed(self, session):
        self._owes_reply = {key for key in self._owes_reply if key[0] != session}
        self._owes_transfer_ended = {key for key in self._owes_transfer_ended if key[0] != session}

    def read_landed(self, rank, read):
        _, blocks, ranks = self._reads[read.number]
        self._require_held(blocks, "a read landed in")
        ranks.remove(rank)
        if not ranks:
            del self._reads[read.number]

    def reported(self, rank, report):
        if isinstance(report, commands.StepEnded | commands.CopyEnded):
            self._queued[report.number][1].remove(rank)
            if not self._queued[report.number][1]:
                del self._queued[report.number]

    def advanced(self, effects):
        for command in effects.commands:
            self._commanded(command)
        for session, message in effects.messages:
            self._sent(session, message)
        if not self._serving:
            return
        live = self._serving.sequences.live.keys()
        require(live >= self._owes_reply, "no reply to {}", self._owes_reply - live)
        require(
            live <= self._owes_reply, "state for {}, which had its reply", live - self._owes_reply
        )
        for _, blocks, _ in self._reads.values():
            self._require_held(blocks, "a read is still out to")
        for blocks, _ in self._queued.values():
            self._require_held(blocks, "a queued step or copy uses")
        device = self._serving.block_manager.device
        published = self._unverified.keys() & device._hash_of.keys()
        require(not published, "blocks {} were published before their commit", published)
        self._check_holders(device, self._serving.block_manager.host)
        self._check_order_of_memory()

    def at_rest(self):
        require(not self._owes_transfer_ended, "no TransferEnded for {}", self._owes_transfer_ended)
        shared = self._serving and self._serving.block_manager._shared
        require(not shared, "prompts {} are still shared by nobody", shared)
        if self._serving and not self._worker.settings.prefix_caching:
            block_manager = self._serving.block_manager
            kept = block_manager.device.counts().cached, block_manager.host.counts().cached
            require(not any(kept), "{} blocks and host slots are cached for nobody", kept)

    def _check_order_of_memory(self):
        """Only a cycle of workers that each hold for one request and lack for another can deadlock."""
        self._without_chunk &= self._owes_reply
        waiting = self._serving.sequences.waiting
        require(
            not (self._without_chunk and any(s.kind is SequenceKind.EXPORT for s in waiting)),
            "an export waits for memory behind reservations {}, whose prefill may be waiting too",
            self._without_chunk,
        )

    def _check_holders(self, device, host):
        sequences = self._serving.sequences.admitted
        known = {s.number for s in sequences} | self._tables.keys()
        known |= self._queued.keys() | self._serving.imports._by_read.keys()
        for ledger, kind in ((device, "blocks"), (host, "host slots")):
            unknown = ledger._holdings.keys() - known
            require(not unknown, "{} are held by {}, which is nobody", kind, unknown)
            ledger.counts()

    def _require_held(self, blocks, what):
        loose = [
            block for block in blocks if block not in self._serving.block_manager.device._references
        ]
        require(not loose, "{} blocks {}, which nobody holds", what, loose)

    def _commanded(self, command):
        ranks = set(range(len(self._worker.ranks)))
        if isinstance(command, commands.Read):
            sequence = self._serving.imports._by_read[command.number].sequence
            key = sequence.session, sequence.attempt
            self._claim(command.blocks)
            busy = [b for blocks, _ in self._queued.values() for b in blocks if b in command.blocks]
            require(not busy, "a read into blocks {}, which a queued step or copy uses", busy)
            self._reads[command.number] = key, command.blocks, ranks
            self._unverified |= dict.fromkeys(command.blocks, key)
        elif isinstance(command, commands.Copy):
            self._claim([block for _, block in command.restores])
            touched = [b for b, _ in command.offloads] + [b for _, b in command.restores]
            self._queued[command.number] = touched, ranks
        elif isinstance(command, commands.Step):
            self._queued[command.number] = self._stepped(command), ranks

    def _stepped(self, step):
        size, touched = self._worker.settings.block_size, []
        for number in step.retired:
            del self._tables[number]
        for piece in step.slices:
            table = self._tables.setdefault(piece.sequence, [])
            table += piece.new_blocks
            end = piece.start + max(1, len(piece.tokens)) + len(piece.proposals) + piece.draft
            self._claim(table[-(-piece.start // size) : -(-end // size)])
            unverified = self._unverified.keys() & set(table[: -(-end // size)])
            require(not unverified, "a step uses blocks {} before their commit", unverified)
            touched += table
        return touched

    def _claim(self, blocks):
        """Records that a step, read or copy is about to fill these blocks from their start."""
        for _, landing, _ in self._reads.values():
            require(not set(blocks) & set(landing), "blocks {} were reused under a read", blocks)
        for block in blocks:
            self._unverified.pop(block, None)

    def _sent(self, session, message):
        if isinstance(message, messages.Reply):
            key = session, message.attempt
            require(key in self._owes_reply, "a second reply to {}", key)
            self._owes_reply.remove(key)
        elif isinstance(message, messages.TransferEnded):
            key = session, message.attempt
            require(key in self._owes_transfer_ended, "a second TransferEnded for {}", key)
            self._owes_transfer_ended.remove(key)
            out = any(owner == key for owner, _, _ in self._reads.values())
            require(not out, "TransferEnded for {} before its last read", key)


class QueueAudit:
    """Follows who waits, from the events in the requests' timelines."""

    def __init__(self, core):
        self._core = core
        self._waiting = set()
        self._started = set()
        """The ids of the requests of which a choice has started."""

    def advanced(self, effects):
        for effect in effects:
            match effect:
                case Note(request, Event.QUEUED | Event.REQUEUED | Event.RETRIED):
                    self._waiting.add(request)
                case Note(request, Event.RESERVING | Event.GENERATING):
                    self._waiting.discard(request)
                    passed = [p for p in self._rivals(request) if p < request.caller.priority]
                    if request.request_id not in self._started:
                        require(not passed, "{} passed priorities {}", request.key, passed)
                    self._started.add(request.request_id)
                case Note(request, Event.CANCELLED):
                    self._waiting.discard(request)
                case End(request, ending):
                    self._waiting.discard(request)
                    if getattr(ending, "code", None) is Code.OVERLOADED:
                        kept = [p for p in self._rivals(request) if p > request.caller.priority]
                        require(not kept, "{} was shed before priorities {}", request.key, kept)
        if not self._core.requests.live:
            for cohort in self._core.membership.cohorts.values():
                queue = cohort.queue
                left = len(queue), queue.requests, queue.bytes, queue._flows, queue._clocks
                require(not any(left), "an empty queue still records {}", left)

    def _rivals(self, request):
        """The priorities of the requests that wait for the same workers, and have never started."""
        return [
            other.caller.priority
            for other in self._waiting
            if other.fingerprint == request.fingerprint and other.request_id not in self._started
        ]


class CoordinatorAudit:
    def __init__(self, core):
        self._core = core
        self._routes = set()
        self._exports = set()
        self._held = set()
        self._transferred = set()
        self._choices = {}
        """By session and attempt, the shared prompt of each choice that a worker is to generate."""
        self._keep_prompts = set()

    def receiving(self, session, message):
        if isinstance(message, messages.Offer):
            if message.shares_prompts or message.prefix_caching:
                self._keep_prompts.add(session)
        elif isinstance(message, messages.Reply):
            self._choices.pop((session, message.attempt), None)
            self._routes.discard((session, message.attempt))
            if (session, message.attempt) in self._exports and message.outcome is ReplyOutcome.DONE:
                self._held.add(message.attempt)
        elif isinstance(message, messages.TransferEnded) and message.complete:
            self._transferred.add(message.attempt)

    def closed(self, session):
        self._routes = {route for route in self._routes if route[0] != session}

    def sending(self, session, message):
        if isinstance(message, SUBMISSIONS):
            self._routes.add((session, message.attempt))
        self._check_sharing(session, message)
        if isinstance(message, messages.Prefill):
            self._exports.add((session, message.attempt))
        elif isinstance(message, messages.Release):
            require(
                message.attempt in self._transferred,
                "attempt {} was released before its transfer ended",
                message.attempt,
            )
        elif isinstance(message, messages.Commit):
            require(
                message.attempt in self._held,
                "attempt {} was committed without prefill's reply",
                message.attempt,
            )

    def advanced(self):
        routes = {
            (session, attempt)
            for session, worker in self._core.membership.workers.items()
            for attempt, route in worker.routes.items()
            if route.submitted
        }
        require(
            routes >= self._routes, "routes {} were freed without a reply", self._routes - routes
        )
        require(routes <= self._routes, "routes {} outlived their reply", routes - self._routes)

    def _check_sharing(self, session, message):
        """Only a choice that resumes, with tokens of its own, has a handoff beside a sibling."""
        if isinstance(message, messages.Abort):
            self._choices.pop((session, message.attempt), None)
        elif isinstance(message, messages.Reserve | messages.Generate):
            prompt = message.data.shared_prompt
            if not prompt or session not in self._keep_prompts:
                return
            if isinstance(message, messages.Reserve) and not message.data.generated:
                siblings = [k for k, p in self._choices.items() if (k[0], p) == (session, prompt)]
                require(not siblings, "a second handoff of a prompt, beside {}", siblings)
            self._choices[session, message.attempt] = prompt
