"""Whatever a client sends is refused with a reason, or becomes something that a worker accepts."""

import contextlib
import json
from unittest import mock

import httptools
import msgspec
import pytest
from hypothesis import strategies as st

from pd_engine.api.dialects import DIALECTS
from pd_engine.api.dialects.body import check_structure, decode, parse
from pd_engine.api.errors import STATUS
from pd_engine.api.http import limits
from pd_engine.api.http.request_filter import RequestFilter
from pd_engine.api.interface import ServedModel
from pd_engine.api.prepare import prepare
from pd_engine.api.text.model_info import ModelInfo
from pd_engine.leader.sequence import Sequence, SequenceKind
from pd_engine.leader.validation import Validator
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.sampling import SequenceData
from tests.support.checkpoints import CONTEXT_TOKENS, VOCAB_SIZE
from tests.support.fuzzing import damaged, fuzzed
from tests.support.random_requests import CHAT, COMPLETIONS, Draws, random_request
from tests.support.scripted_api import tiny_assets

TEXT = st.text('a"\\[]{},:é🙂\n', max_size=6)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=12,
)
OBJECTS = st.builds(
    lambda value, escaped: json.dumps({"a": value}, ensure_ascii=escaped).encode(),
    VALUES,
    st.booleans(),
)
JSON_SPLICES = [b"\\", b'"', b"[", b"}", b"\\ud83d", b"\\ude42", b"\\\\", b"1e999", b"\xed\xa0\x80"]
ODD_VALUES = [
    *(None, True, 0, -1, 2**63, 10**400, -(10**400), 0.5, 1e308, "", "a", "nan", "\0", "\ud83d"),
    *([], [[]], [None], [""], [0], {}, {"": None}, {"type": []}, {"$ref": "#"}, {"0": {}}),
]


@pytest.fixture(scope="module")
def model():
    assets = tiny_assets()
    return ServedModel("first", assets, CONTEXT_TOKENS), ModelInfo(assets)


def depth_and_nodes(value):
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if not isinstance(value, list):
        return 0, int(isinstance(value, str))
    depths, nodes = zip(*map(depth_and_nodes, value), (0, 0), strict=True)
    return 1 + max(depths), 1 + sum(nodes)


@fuzzed(damaged(OBJECTS, JSON_SPLICES), quick=100, soak=30_000)
def test_a_damaged_body_is_refused_or_read_as_the_standard_library_reads_it(raw):
    with contextlib.suppress(RequestError):
        ours = json.dumps(decode(raw), ensure_ascii=False)
        theirs = json.dumps(json.loads(raw), ensure_ascii=False)
        assert ours == theirs.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@fuzzed(OBJECTS, quick=50, soak=10_000)
def test_a_bodys_depth_and_nodes_are_measured_exactly_without_parsing_it(raw):
    depth, nodes = depth_and_nodes(json.loads(raw))
    with mock.patch.multiple(limits, NESTING=depth, JSON_NODES=nodes):
        check_structure(raw)
    for name, limit in {"NESTING": depth - 1, "JSON_NODES": nodes - 1}.items():
        with mock.patch.object(limits, name, limit), pytest.raises(RequestError):
            check_structure(raw)


def assert_a_worker_accepts(model, path, body):
    served, info = model
    dialect = DIALECTS[path]
    parsed = parse(dialect.body_type, json.dumps(body).encode())
    request = prepare(dialect.to_request(parsed), "id", served, info)
    dialect.encoder(parsed, "id", "tiny", info.tokenizer)
    validator = Validator(VOCAB_SIZE, CONTEXT_TOKENS, 16, CONTEXT_TOKENS)
    for choice in (request.choices[0], request.choices[-1]):
        # A message that cannot be encoded would end the session, and everybody's requests with it.
        sent = msgspec.msgpack.encode(choice.current_data())
        data = msgspec.msgpack.decode(sent, type=SequenceData)
        assert validator.refusal(Sequence(1, 1, SequenceKind.LOCAL, data, 0), "decode") is None


SEEDS = [
    pytest.param(range(60), id="quick"),
    pytest.param(range(60, 5000), id="soak", marks=[pytest.mark.soak, pytest.mark.timeout(1800)]),
]


@pytest.mark.parametrize("seeds", SEEDS)
def test_any_product_of_valid_values_is_accepted_unless_its_answer_is_too_large(model, seeds):
    for seed in seeds:
        path, body = random_request(seed, most_tokens=Draws(seed).count(1, 2**19))
        try:
            assert_a_worker_accepts(model, path, body)
        except RequestError as error:
            failure = error.failure
            assert failure.code is Code.REQUEST_TOO_LARGE, (seed, failure)
            assert failure.message.startswith("the answer would take"), (seed, failure)


def test_every_parameter_of_completions_and_chat_is_drawn():
    missing = {path: set() for path in DIALECTS}
    for path in (COMPLETIONS, CHAT):
        missing[path] = DIALECTS[path].body_type.model_fields.keys() - {"model"}
    for seed in range(600):
        path, body = random_request(seed, most_tokens=8, grammar_share=1)
        if not (left := missing.pop(path, set()) - body.keys()) and not missing:
            return
        missing |= {path: left} if left else {}
    pytest.fail(f"tests/support/random_requests.py never draws {missing}")


def places(value):
    for key in list(value)[:40] if isinstance(value, dict) else range(min(len(value), 3)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("seeds", SEEDS)
def test_an_odd_value_anywhere_in_a_body_is_the_clients_error_or_none(model, seeds):
    for seed in seeds:
        draws = Draws(seed)
        path, valid = random_request(seed, most_tokens=8, grammar_share=0.5)
        for _ in range(5):
            body = json.loads(json.dumps(valid))
            owner, key = draws.choice([*places(body)])
            owner[key] = draws.choice(ODD_VALUES)
            try:
                assert_a_worker_accepts(model, path, body)
            except RequestError as error:
                assert STATUS[error.failure.code] < 500 and len(error.failure.message) < 1000, seed
            except Exception as error:
                error.add_note(f"seed {seed}: {key!r} is {owner[key]!r}")
                raise


HTTP = st.lists(
    st.sampled_from(
        [
            b"GET /health?a=b HTTP/1.1\r\nhost: x\r\n\r\n",
            b"POST /a HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}",
            b"POST /a HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2;x=y\r\n{}\r\n0\r\nt: 1\r\n\r\n",
            b"POST /a HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\n{}",
            b"CONNECT x:1 HTTP/1.1\r\n\r\n",
        ]
    ),
    min_size=1,
    max_size=3,
).map(b"".join)
HTTP_SPLICES = [b"\r\n", b"\n", b" ", b":", b"\xff", b"content-length: 1\r\n", b"upgrade: a\r\n"]


class Requests:
    """What a parser like uvicorn's makes of the bytes that the filter passed on."""

    def __init__(self, raw, piece_bytes):
        self.complete, self._request, self.heads, self._counted = [], b"", 0, 0
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        request_filter = RequestFilter(self._count, parser.feed_data)
        try:
            for start in range(0, len(raw), piece_bytes):
                request_filter.feed(raw[start : start + piece_bytes])
        except RequestError:
            self.refused = True
        else:
            self.refused = False
            assert self.heads == self._counted

    def _count(self):
        self._counted += 1

    def on_url(self, part):
        self._request += part

    on_body = on_url

    def on_headers_complete(self):
        self.heads += 1

    def on_message_complete(self):
        self.complete.append(self._request)
        self._request = b""


@fuzzed(damaged(HTTP, HTTP_SPLICES), st.integers(1, 40), quick=100, soak=30_000)
def test_damaged_http_is_refused_or_passed_on_as_valid_however_it_is_cut_up(raw, piece_bytes):
    whole, in_pieces = Requests(raw, len(raw) + 1), Requests(raw, piece_bytes)
    assert whole.refused == in_pieces.refused
    assert whole.refused or whole.complete == in_pieces.complete
