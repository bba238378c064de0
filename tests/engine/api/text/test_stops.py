import sys

from hypothesis import strategies as st

from pd_engine.api.http import limits
from pd_engine.api.text.stops import StopScanner
from tests.support.fuzzing import fuzzed

LETTERS = "ab🙂\n"
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=5), min_size=1, max_size=4)
PIECES = st.lists(st.text(LETTERS + "xyz", max_size=4), max_size=12)


@fuzzed(STOPS, PIECES, quick=400, soak=20_000)
def test_text_is_shown_as_soon_as_it_cannot_begin_a_stop_and_never_sooner(stops, pieces):
    scanner, seen, shown = StopScanner(stops), "", ""
    for piece in pieces:
        text, stopped = scanner.feed(piece)
        seen, shown = seen + piece, shown + text
        starts = [seen.index(stop) for stop in stops if stop in seen]
        assert stopped == bool(starts)
        if stopped:
            assert shown == seen[: min(starts)]
            return
        undecided = (
            at for at in range(len(seen) + 1) if any(s.startswith(seen[at:]) for s in stops)
        )
        assert shown == seen[: min(undecided)]
    assert shown + scanner.flush() == seen


def test_the_stop_string_can_be_kept():
    scanner = StopScanner(["END"], keep=True)
    assert [scanner.feed(piece) for piece in ("a E", "ND b")] == [("a ", False), ("END", True)]


def test_only_a_stop_string_completed_while_it_may_stop_counts():
    scanner = StopScanner(["ab"])
    assert scanner.feed("ab a", may_stop=False) == ("ab ", False)
    assert scanner.feed("b") == ("", True)


@fuzzed(
    st.lists(st.text("ab", min_size=1, max_size=12), min_size=1, max_size=limits.STOP_STRINGS),
    st.lists(st.text("ab", max_size=6), max_size=12),
    st.integers(0, 12),
    quick=100,
    soak=20_000,
)
def test_the_earliest_of_overlapping_stops_is_found_once_it_may_stop(stops, pieces, unstoppable):
    scanner, seen, shown = StopScanner(stops, keep=True), "", ""
    for number, piece in enumerate(pieces):
        text, stopped = scanner.feed(piece, may_stop=number >= unstoppable)
        old, seen, shown = len(seen), seen + piece, shown + text
        matches = [
            (at, stop)
            for at in range(len(seen))
            for stop in stops
            if seen.startswith(stop, at) and at + len(stop) > old and number >= unstoppable
        ]
        assert stopped == bool(matches)
        if stopped:
            at, stop = min(matches)
            assert (shown, scanner.matched) == (seen[:at] + stop, stop)
            return
    assert shown + scanner.flush() == seen


def test_a_character_costs_a_few_calls_whatever_the_stops():
    """Every end of the text is the beginning of 64 stops, which is the worst that a request can do."""

    def calls_a_character(stops, text):
        scanner, calls = StopScanner(stops), []
        sys.setprofile(lambda _, event, __: calls.append(event in ("call", "c_call")))
        try:
            for character in text:
                assert not scanner.feed(character)[1]
        finally:
            sys.setprofile(None)
        return sum(calls) / len(text)

    count, length = limits.STOP_STRINGS, limits.STOP_CHARACTERS
    for at in (1, length // 2, length - 2):
        stops = [(" " * at + f"{number:02}").ljust(length) for number in range(count)]
        assert calls_a_character(stops, " " * 2 * length) < 25
    stops = [" " * (length - 2) + f"{number:02}" for number in range(count)]
    assert calls_a_character(stops, (" " * (length - 3) + "x") * 2) < 25
