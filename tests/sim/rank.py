"""A simulated rank. Its KV is the tags of `model.py`, and its reads behave as NIXL's were seen to.

A read cannot be cancelled. It waits without limit for a frozen source, copies whatever the source
holds by then, and fails only when the source dies or the link has been down for a while.
"""

from pd_engine.protocol import commands
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Geometry, shard_of
from pd_engine.rank.sampling.verify import verified
from tests.sim import model
from tests.sim.world import Process, require

CONTEXT_TOKENS = 4096
STEP_SECONDS = 0.008
READ_SECONDS = 0.005
COMPILE_SECONDS = 0.05
POLL_SECONDS = 0.2
TCP_TIMEOUT_SECONDS = 2


def geometry(block_size):
    """Blocks of 24 MiB, so that a few of them already take several reads."""
    return Geometry(
        layers=4, kv_heads=3, head_size=2**19 // block_size, block_size=block_size, item_bytes=2
    )


def digest(tags):
    return repr(tags).encode()


class Rank(Process):
    def __init__(self, worker, index):
        super().__init__(worker.world, f"{worker.name}/{index}")
        self.worker = worker
        self.index = index
        self.size = worker.settings.block_size
        self.shard = shard_of(geometry(self.size), worker.settings.shape, index)
        self.blocks = self.slots = None
        self.sequences = {}
        self.sources = set()
        self.grammars = {}
        """Whether each has been compiled yet."""
        self.stalled = False
        self.slowness = 1
        self.block_seconds = 0
        """How long a block occupies the link from a source, which carries one read at a time."""
        self._link_free_at = {}
        self._copies = []
        self.pending_faults = []
        """Each waits for a command that it fits: fail, hang, corrupt, fail_copy or fail_sampling."""

    def report(self, report):
        self.world.post(
            (self.name, "reports"),
            self.world.jitter(0.0002),
            self.worker,
            self.worker.reported,
            self.index,
            report,
        )

    def execute(self, command):
        settings = self.worker.settings
        match command:
            case commands.Step():
                seconds = self.world.jitter(STEP_SECONDS) * self.slowness
                earlier = list(self._copies)
                self.world.post(
                    (self.name, "queue"), seconds, self, self._run_step, command, earlier
                )
            case commands.Copy():
                self._copies.append(command)
                seconds = self.world.jitter(STEP_SECONDS) * self.slowness
                self.world.post((self.name, "copies"), seconds, self, self._run_copies, command)
            case commands.Compile():
                self.world.post((self.name, "queue"), 0, self, self._start_compile, command)
            case commands.Read():
                require(
                    command.source in self.sources, "{} reads from an unknown source", self.name
                )
                fault = self._take_fault("fail", "hang", "corrupt")
                if fault != "hang":
                    seconds = self.world.jitter(READ_SECONDS) * self.slowness
                    self._poll(command, seconds + self._time_on_the_link(command), fault, None)
            case commands.AddSource():
                self.sources.add(command.source.incarnation)
            case commands.ForgetSource():
                self.sources.remove(command.incarnation)
            case commands.Load():
                facts = commands.ModelFacts(
                    str(self.worker.weights), "", geometry(self.size), CONTEXT_TOKENS
                )
                blocks = settings.kv_cache_tokens // self.size
                loaded = commands.Loaded(facts, None, blocks, Assets(model.VOCABULARY, {}))
                self.world.after(self.world.random.uniform(0.1, 0.4), self, self.report, loaded)
            case commands.Allocate():
                self.blocks = [[model.GARBAGE] * self.size for _ in range(command.blocks)]
                self.slots = [None] * command.host_blocks
                self.report(commands.Allocated("Nixl", b""))

    def _time_on_the_link(self, read):
        now = self.world.now
        starts_at = max(now, self._link_free_at.get(read.source, now))
        self._link_free_at[read.source] = starts_at + len(read.blocks) * self.block_seconds
        return self._link_free_at[read.source] - now

    def _take_fault(self, *kinds):
        if self.pending_faults and self.pending_faults[0] in kinds:
            self.log("suffers:", self.pending_faults[0])
            self.world.reached[f"rank fault {self.pending_faults[0]}"] += 1
            return self.pending_faults.pop(0)
        return None

    def _run_step(self, step, earlier_copies):
        """As on a GPU, it overtakes every copy but those that use its new blocks."""
        taken = {block for piece in step.slices for block in piece.new_blocks}
        for copy in earlier_copies:
            used = {block for block, _ in copy.offloads} | {block for _, block in copy.restores}
            if used & taken:
                self._run_copies(copy)
        if not self.stalled:
            self.report(self._step(step))

    def _start_compile(self, command):
        for grammar in command.forgotten:
            del self.grammars[grammar]
        require(command.grammar not in self.grammars, "{} compiles a grammar twice", self.name)
        self.grammars[command.grammar] = False
        seconds = self.world.jitter(COMPILE_SECONDS) * self.slowness
        self.world.post((self.name, "grammars"), seconds, self, self._end_compile, command)

    def _end_compile(self, command):
        self.grammars[command.grammar] = True
        self.world.reached["grammar compiled"] += 1
        self.report(commands.CompileEnded(command.number))

    def _run_copies(self, last):
        while not self.stalled and last in self._copies:
            self.report(self._copy(self._copies.pop(0)))

    def _step(self, step):
        for number in step.retired:
            del self.sequences[number]
        for number, data in step.admitted.items():
            grammar = data.sampling.grammar
            require(not grammar or self.grammars.get(grammar), "a step waits for a grammar")
            self.sequences[number] = _Sequence(self.worker.weights, data)
        samples, digests, accepted, drafted = {}, {}, {}, {}
        rows = sum(max(1, len(piece.tokens)) + len(piece.proposals) for piece in step.slices)
        require(rows <= self.worker.settings.batch_limits(False)[0], "a step of {} tokens", rows)
        for piece in step.slices:
            sequence = self.sequences[piece.sequence]
            sequence.table += piece.new_blocks
            end = piece.start + max(1, len(piece.tokens))
            require(
                piece.tokens or self.worker.settings.pipeline_parallel == 1,
                "a first stage must be told its token",
            )
            require(
                piece.tokens in ([], sequence.tokens[piece.start : end]),
                "{} was sent the wrong tokens",
                self.name,
            )
            require(piece.sample or not piece.speculates, "{} speculates in mid-prompt", self.name)
            self._attend(sequence, piece.start)
            tags = model.extend(sequence.tags[:end], None, piece.proposals)[piece.start :]
            # The draft's own KV is not modelled, but it must have room to write.
            self._store(sequence, piece.start, tags + [model.GARBAGE] * piece.draft)
            if piece.sample:
                require(end == len(sequence.tokens), "{} samples in mid-prompt", self.name)
                *accepted[piece.sequence], samples[piece.sequence] = self._verify(sequence, piece)
            if piece.draft:
                drafted[piece.sequence] = sequence.draft(piece.draft, self.world.random)
            if piece.digest:
                digests[piece.sequence] = [digest(self.blocks[block]) for block in piece.digest]
        if self.index != self.worker.settings.shape.sampling_rank:
            samples, accepted, drafted = {}, {}, {}
        failures = {}
        if samples and self._take_fault("fail_sampling"):
            failures[samples.popitem()[0]] = Failure(Code.INVALID_REQUEST, "a bad grammar")
        return commands.StepEnded(
            step.number, STEP_SECONDS, samples, failures, digests, accepted, drafted
        )

    def _store(self, sequence, start, tags):
        require(
            start + len(tags) <= len(sequence.table) * self.size, "a step writes past its blocks"
        )
        for position, tag in enumerate(tags, start):
            self.blocks[sequence.table[position // self.size]][position % self.size] = tag

    def _verify(self, sequence, piece):
        drawn = [Sample(token) for token in sequence.continuation(len(piece.proposals) + 1)]
        accepted, last = verified(piece.proposals, drawn)
        sequence.take([sample.token for sample in (*accepted, last)])
        self.world.reached["proposal accepted"] += len(accepted)
        self.world.reached["proposal rejected"] += last.rejected
        return *accepted, last

    def _attend(self, sequence, length):
        found = [tag for block in sequence.table for tag in self.blocks[block]][:length]
        require(
            found == sequence.tags[:length],
            "{} used the wrong KV, in blocks {}",
            self.name,
            sequence.table,
        )

    def _copy(self, copy):
        ok = not self._take_fault("fail_copy")
        for block, slot in copy.offloads:
            self.slots[slot] = list(self.blocks[block]) if ok else [model.GARBAGE] * self.size
        for slot, block in copy.restores:
            self.blocks[block] = list(self.slots[slot]) if ok else [model.GARBAGE] * self.size
        self.world.reached["host restore"] += bool(copy.restores)
        return commands.CopyEnded(copy.number, ok)

    def _poll(self, read, seconds, fault, down_since):
        self.world.post(
            (self.name, "read", read.number), seconds, self, self._land, read, fault, down_since
        )

    def _land(self, read, fault, down_since):
        fleet, now = self.worker.fleet, self.world.now
        source = fleet.all_workers[read.source]
        holders = [rank for rank in source.ranks if self._overlaps(rank.shard)]
        cut = any(fleet.network.is_cut(source, end) for end in (self, self.worker))
        if source.powered_off or cut:
            if down_since is None or now - down_since < TCP_TIMEOUT_SECONDS:
                self._poll(read, POLL_SECONDS, fault, now if down_since is None else down_since)
                return
            fault = "fail"
        elif not source.alive:
            fault = "fail"
        elif not all(rank.running for rank in holders):
            self._poll(read, POLL_SECONDS, fault, None)
            return

        failure = (
            Failure(Code.KV_TRANSFER_FAILED, "the source went away") if fault == "fail" else None
        )
        for at, (theirs, ours) in enumerate(zip(read.source_blocks, read.blocks, strict=True)):
            parts = [rank.blocks[theirs] for rank in holders]
            whole = not fault and all(part == parts[0] for part in parts)
            self.blocks[ours] = list(parts[0]) if whole else [model.GARBAGE] * self.size
            if read.digests and any(
                read.digests[at][r.index] != digest(self.blocks[ours]) for r in holders
            ):
                failure = failure or Failure(Code.KV_HANDOFF_MISMATCH, "a checksum differs")
        self.worker.audit.read_landed(self.index, read)
        self.report(commands.ReadEnded(read.number, failure))

    def _overlaps(self, shard):
        return all(set(ours) & set(theirs) for ours, theirs in zip(self.shard, shard, strict=True))


class _Sequence:
    def __init__(self, weights, data):
        self.sampling = data.sampling
        self.tokens = data.prompt + data.generated
        self.tags = model.extend([], weights, self.tokens)
        self.table = []

    def continuation(self, count):
        tags, tokens = self.tags[-1:], []
        for _ in range(count):
            tokens.append(model.next_token(tags[-1], self.sampling))
            model.extend(tags, None, tokens[-1:])
        return tokens

    def take(self, tokens):
        self.tokens += tokens
        model.extend(self.tags, None, tokens)

    def draft(self, count, random):
        wrong = [random.random() < 0.3 for _ in range(count)]
        return [
            (t + w) % model.VOCABULARY for t, w in zip(self.continuation(count), wrong, strict=True)
        ]
