from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.api.text.stops import StopScanner

LETTERS = "ab🙂\n"
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=5), min_size=1, max_size=4)
PIECES = st.lists(st.text(LETTERS + "xyz", max_size=4), max_size=12)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(STOPS, PIECES)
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
