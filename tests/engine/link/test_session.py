from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.link import framing
from pd_engine.link.session import Session, heartbeat_seconds

PEER_SECONDS = 3
BEAT = heartbeat_seconds(PEER_SECONDS)


def tick_until_ended(session, start, longest=100):
    """Returns how long it took, or None."""
    for beat in range(1, int(longest / BEAT)):
        if session.tick(start + beat * BEAT) is None:
            return beat * BEAT
    return None


@given(st.lists(st.integers(0, 7), max_size=12))
@settings(derandomize=True, deadline=None)
def test_whatever_is_lost_repeated_or_reordered_only_a_prefix_is_delivered(arrivals):
    sender, receiver = Session(PEER_SECONDS, 0), Session(PEER_SECONDS, 0)
    frames = [sender.send(number) for number in range(8)]
    bodies = [receiver.receive(frames[number], 0) for number in arrivals]
    delivered = [body for body in bodies if body is not None]
    assert delivered == list(range(len(delivered))) == arrivals[: len(delivered)]
    assert (receiver.ended is None) == (delivered == arrivals)


def test_a_heartbeat_shows_that_the_last_message_was_lost():
    sender, receiver = Session(PEER_SECONDS, 0), Session(PEER_SECONDS, 0)
    receiver.receive(sender.send("first"), 0)
    receiver.receive(sender.tick(BEAT), BEAT)
    assert receiver.ended is None
    sender.send("lost")
    receiver.receive(sender.tick(2 * BEAT), 2 * BEAT)
    assert "a message was lost" in receiver.ended


def test_silence_ends_a_session_after_peer_seconds_and_not_before():
    session = Session(PEER_SECONDS, 0)
    assert tick_until_ended(session, 0) == PEER_SECONDS
    assert session.ended == "silent for 3 s"


def test_a_pause_restarts_the_silence_timer():
    session = Session(PEER_SECONDS, 0)
    assert session.tick(600) is not None
    assert tick_until_ended(session, 600) == PEER_SECONDS


def test_silence_counts_only_from_when_it_is_no_longer_ignored():
    session = Session(PEER_SECONDS, 0)
    session.ignores_silence = True
    assert tick_until_ended(session, 0, longest=50) is None
    session.ignores_silence = False
    assert tick_until_ended(session, 50 - BEAT) == PEER_SECONDS


def test_the_first_reason_stands_and_reaches_the_peer():
    session, peer = Session(PEER_SECONDS, 0), Session(PEER_SECONDS, 0)
    session.end("first")
    session.end("second")
    assert session.receive(peer.send("late"), 0) is None
    peer.receive(session.close_frame(), 0)
    assert peer.ended == "the peer ended the session: first"


@given(st.binary(max_size=24), st.integers(0, 6))
@settings(derandomize=True, deadline=None)
def test_any_bytes_are_a_frame_that_reads_back_or_no_frame(noise, kind):
    frame = framing.unpack(bytes([kind]) + noise)
    assert frame is None or framing.unpack(framing.pack(frame)) == frame
