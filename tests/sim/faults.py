"""The faults that the simulator injects. Each lists the errors that it may cause clients to see."""

import math

from msgspec.structs import replace

from pd_admin.assignments import Assignment
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code
from pd_operator.api.names import ROLES, other_role

FAULTS = {}
LOST = (Code.NO_CAPACITY, Code.WORKER_LOST, Code.KV_TRANSFER_FAILED, Code.KV_TRANSFER_TIMEOUT)
# An aborted export's blocks are reused, and a read of them may fail its checksum first.
ANY = (*LOST, Code.KV_HANDOFF_MISMATCH)
LOSABLE = (
    *("Reserve", "Reserved", "Prefill", "Started", "Chunk", "TransferEnded", "Release", "Commit"),
    *("Reply", "Tokens", "Abort", "Status", "Generate", "Introduce", "Assign", "Hello"),
)


def fault(*allowed_errors):
    def register(function):
        FAULTS[function.__name__] = function, allowed_errors
        return function

    return register


class NoTarget(Exception):
    """The fault has nothing to act on at this moment."""


def _any(run, options):
    if not options:
        raise NoTarget
    return run.random.choice(options)


def _worker(run, role=None):
    return _any(run, run.fleet.role(role) if role else run.fleet.workers)


def _duration(run, forever=True):
    """A time that is shorter than the timeouts, longer than them, or endless."""
    return _any(run, [0.3, 1.2, 2, 4, 7] + [math.inf] * forever)


def _later(run, seconds, action, *args):
    if seconds < math.inf:
        run.world.after(seconds, run.world.outside, action, *args)
        run.disturbed_until = max(run.disturbed_until, run.world.now + seconds)


def _cut(run, *directions, forever=False):
    seconds = _duration(run, forever)
    for direction in directions:
        run.fleet.network.cut_until[direction] = run.world.now + seconds
    _later(run, seconds, lambda: None)


def _freeze(run, processes, seconds):
    for process in processes:
        process.freeze()
        _later(run, seconds, process.thaw)


def _edit(run, section, **changes):
    manifest = run.fleet.manifest
    run.fleet.apply(manifest | {section: manifest[section] | changes})


@fault()
def cancel(run):
    client = _any(run, [c for c in run.clients if c.coordinator and c.ending is None])
    client.coordinator.run(client.coordinator.cancel, client)


@fault()
def starve(run):
    for _ in range(run.random.randint(3, 8)):
        run.ask(longest=True)


@fault(Code.NO_CAPACITY)  # A request can run out of time if its replacement is evicted too.
def evict(run):
    run.fleet.evict(_worker(run))


@fault()
def scale(run):
    _edit(run, _any(run, ["prefill", "decode"]), replicas=run.random.randint(1, 2))


@fault()
def switch_role(run):
    """One pool shrinks as the other grows, so the operator moves a worker."""
    manifest = run.fleet.manifest
    large = [role for role in ROLES if manifest[role]["replicas"] > 1]
    donor = _any(run, large if run.fleet.spec.role_switching else [])
    steps = {donor: -1, other_role(donor): 1}
    pools = {r: manifest[r] | {"replicas": manifest[r]["replicas"] + n} for r, n in steps.items()}
    run.fleet.apply(manifest | pools)


@fault()
def trade_roles(run):
    """Two workers trade roles up to three times in quick succession, each time through any
    coordinator, so that the assignments overtake each other. The operator then puts them back."""
    if not run.fleet.spec.role_switching:
        raise NoTarget
    seconds = 0
    pair = {role: _worker(run, role) for role in ROLES}
    for turn in range(1, run.random.randint(2, 4)):
        for role, worker in pair.items():
            assignment = Assignment(
                incarnation=worker.settings.incarnation,
                number=worker.core._hello.assignment + turn,
                role=other_role(role) if turn % 2 else role,
                revision=worker.settings.revision,
            )
            coordinator = _any(run, run.fleet.coordinators)
            late = seconds + run.world.jitter(0.002)
            _later(run, late, coordinator.run, coordinator.assign, [assignment])
        seconds += run.random.expovariate(30)


@fault()
def roll_model(run):
    _edit(run, "model", name=f"other-{next(run.world.ids)}")


@fault()
def repeat_late(run):
    """Delivers a message again, after the worker has finished with its attempt."""
    worker = _worker(run)
    follow_ups = messages.Chunk | messages.Release | messages.Commit | messages.Abort
    end, message = _any(
        run,
        [
            (end, message)
            for end, message in worker.message_log
            if isinstance(message, follow_ups)
            and (end.id, message.attempt) not in worker.core.serving.sequences.live
        ],
    )
    worker.run(worker.received, end, message)


@fault()
def fail_copy(run):
    _any(run, _worker(run).ranks).pending_faults.append("fail_copy")


@fault(Code.INVALID_REQUEST)
def fail_sampling(run):
    worker = _worker(run)
    worker.ranks[worker.settings.shape.sampling_rank].pending_faults.append("fail_sampling")


@fault(Code.INVALID_REQUEST)
def bad_submission(run):
    run.ask(valid=False)


@fault(*ANY)
def slow_rank(run):
    rank = _any(run, _worker(run).ranks)
    rank.slowness = 10
    _later(run, 2, setattr, rank, "slowness", 1)


@fault(*ANY)
def kill_worker(run):
    _worker(run).die(137)


@fault(*ANY)
def power_off(run):
    _worker(run).die(137, power_off=True)


@fault(*ANY)
def freeze_worker(run):
    worker = _worker(run)
    _freeze(run, [worker, *worker.ranks], _duration(run))


@fault(*ANY)
def freeze_leader(run):
    _freeze(run, [_worker(run)], _duration(run))


@fault(*ANY)
def freeze_rank(run):
    _freeze(run, [_any(run, _worker(run).ranks)], _duration(run))


@fault(*ANY)
def stall_step(run):
    _any(run, _worker(run).ranks).stalled = True


@fault(*ANY)
def kill_coordinator(run):
    coordinators = run.fleet.coordinators
    index = _any(run, [i for i, c in enumerate(coordinators) if c.alive])
    coordinators[index].die()
    restart = run.random.uniform(0.1, 3)
    _later(run, restart, lambda: coordinators.__setitem__(index, run.fleet.new_coordinator()))


@fault(*ANY)
def freeze_coordinator(run):
    _freeze(run, [_any(run, run.fleet.coordinators)], _duration(run, forever=False))


@fault(*ANY)
def reset_connection(run):
    end = _any(run, list(_worker(run).ends.values()))
    for side in (end, end.peer):
        side.owner.run(side.close, "reset")


@fault(*ANY)
def cut_control(run):
    worker, coordinator = _worker(run), _any(run, run.fleet.coordinators)
    both = [(worker, coordinator), (coordinator, worker)]
    _cut(run, *_any(run, [both, both[:1], both[1:]]))


@fault(*ANY)
def cut_data(run):
    decode = _worker(run, "decode")
    _cut(run, (_worker(run, "prefill"), _any(run, [decode, *decode.ranks])))


@fault(*ANY)
def isolate(run):
    worker = _worker(run)
    others = [*run.fleet.coordinators, *run.fleet.workers]
    _cut(run, *((worker, other) for other in others), *((other, worker) for other in others))


@fault(*ANY)
def lose_message(run):
    kind = _any(run, LOSABLE)

    def lose(message):
        if type(message).__name__ != kind:
            return message
        run.world.outside.log("lost:", message)
        run.world.reached[f"lost {kind}"] += 1
        return None

    run.fleet.network.interceptors.append(lose)


@fault(*ANY)
def fail_read(run):
    _any(run, _worker(run, "decode").ranks).pending_faults.append("fail")


@fault(*ANY)
def hang_read(run):
    _any(run, _worker(run, "decode").ranks).pending_faults.append("hang")


@fault(Code.KV_HANDOFF_MISMATCH)
def corrupt_read(run):
    checked = [w for w in run.fleet.role("decode") if w.settings.verify_checksums]
    _any(run, _any(run, checked).ranks).pending_faults.append("corrupt")


def _short(chunk):
    return replace(chunk, end=chunk.start, blocks=[], digests=[])


def _long(chunk):
    return replace(chunk, end=chunk.end + 4, blocks=[*chunk.blocks, 0], digests=[])


def _rounded(chunk):
    return replace(chunk, end=chunk.end + 4 - chunk.end % 4)


def _without_prefix(chunk):
    return replace(chunk, start=chunk.start + 4, blocks=chunk.blocks[1:], digests=chunk.digests[1:])


def _other_tokens(chunk):
    return replace(chunk, summary=replace(chunk.summary, token_hash=b"other"))


def _other_model(chunk):
    return replace(chunk, summary=replace(chunk.summary, fingerprint="other"))


DISTORTIONS = (_short, _long, _rounded, _without_prefix, _other_tokens, _other_model)


def distorting(distort):
    def intercept(message):
        return (
            distort(message) if isinstance(message, messages.Chunk) and message.summary else message
        )

    return intercept


@fault(Code.KV_HANDOFF_MISMATCH)
def distort_chunk(run):
    run.fleet.network.interceptors.append(distorting(_any(run, DISTORTIONS)))
