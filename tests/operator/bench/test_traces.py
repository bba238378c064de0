import pytest

from pd_operator.loadgen import traces
from pd_operator.loadgen.traces import TraceError, read_trace
from pd_operator.loadgen.workload import Recorded

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROW = "2026-03-01 23:59:59.5000000,300,40\n"


@pytest.fixture
def read(tmp_path):
    def read(name, text, count=None):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trace(tmp_path / name, count)

    return read


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_azures_rows_come_in_order_of_time_from_zero(read, start, newline):
    text = f"{start}{HEADER}2026-03-02 01:00:02+01:00,7,0\n\n{ROW},,\n".replace("\n", newline)
    assert read("a.CSV", text) == [Recorded(0, 300, 40), Recorded(2.5, 7, 0)]


def test_mooncakes_times_are_milliseconds(read):
    text = (
        '{"timestamp": 500, "input_length": 600, "output_length": 9, "hash_ids": [4, 5]}\n\n'
        '{"timestamp": 2000, "input_length": 3, "output_length": 2, "session": "x"}\n'
    )
    assert read("m.jsonl", text) == [Recorded(0, 600, 9, (4, 5)), Recorded(1.5, 3, 2)]


def test_only_the_requests_that_are_asked_for_are_read(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 2)
    assert len(read("a.csv", HEADER + 3 * ROW + "broken", count=2)) == 2
    with pytest.raises(TraceError, match="more than 2 requests"):
        read("a.csv", HEADER + 3 * ROW)


def test_a_file_over_the_limit_is_not_read(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_FILE_BYTES", len(HEADER))
    with pytest.raises(TraceError, match="larger than"):
        read("a.csv", HEADER + ROW)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", HEADER + ROW, r"must end in \.csv"),
        ("a.csv", HEADER, "no requests"),
        ("a.csv", (HEADER + ROW).replace(",", ";"), "separated by commas"),
        ("a.csv", (HEADER + ROW).encode("utf-16"), "can't decode"),
        ("a.csv", HEADER + ROW + "46082.5,1,1", "line 3: TIMESTAMP: .*46082.5"),
        ("a.csv", HEADER + "2026-03-01 10:00,1,200,40", "line 2: it has more fields"),
        ("a.csv", HEADER + "2026-03-01 10:00,5", "line 2: GeneratedTokens"),
        ("a.csv", HEADER + "2026-03-01 10:00,-5,1", "line 2: ContextTokens"),
        ("a.csv", HEADER + "2026-03-01 10:00,9999999,1", "line 2: ContextTokens: .*2097152"),
        ("m.jsonl", '\n{"timestamp": 0, "input_length": 1}', "line 2: output_length"),
        ("m.jsonl", '{"timestamp": NaN}', "line 1: timestamp"),
        ("m.jsonl", "[", "line 1: Invalid JSON"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(read, name, text, message):
    with pytest.raises(TraceError, match=message):
        read(name, text)
