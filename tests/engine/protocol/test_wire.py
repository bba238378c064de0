"""Coordinators and leaders of different releases meet in every upgrade, so their messages are pinned.

`wire-VERSION.txt` lists every tag, field, type and default of that release. A class or a field may be
renamed in Python, and a field with a default may be added, since an older peer ignores it.
"""

from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from pd_engine.link import framing
from pd_engine.link.session import Frame, FrameKind
from pd_engine.protocol import messages
from pd_engine.protocol.sampling import Sample

ONLY_WHEN_ANNOUNCED = {"Assign", "Unshare", "TicketOffer"}
"""Messages that 0.1.0 lacks. Two go only to a peer that has said that it understands them, and an older
coordinator is meant to refuse the third."""


def describe(kind, path, is_pinned):
    match kind:
        case inspect.StructType():
            path = f"{path} {kind.tag_field}={kind.tag} " if kind.tag else path
            if kind.tag in ONLY_WHEN_ANNOUNCED and not is_pinned(path):
                return
            yield f"{path}: {'array' if kind.array_like else 'map'}"
            for index, field in enumerate(kind.fields):
                inner = f"{path}.{index if kind.array_like else field.encode_name}"
                if field.required or is_pinned(inner):
                    yield f"{inner}: {presence(field)}"
                    yield from describe(field.type, inner, is_pinned)
        case inspect.UnionType():
            for member in kind.types:
                yield from describe(member, path, is_pinned)
        case inspect.ListType() | inspect.VarTupleType():
            yield from describe(kind.item_type, f"{path}[]", is_pinned)
        case inspect.TupleType():
            for index, item in enumerate(kind.item_types):
                yield from describe(item, f"{path}.{index}", is_pinned)
        case inspect.DictType():
            yield from describe(kind.key_type, f"{path}{{key}}", is_pinned)
            yield from describe(kind.value_type, f"{path}{{value}}", is_pinned)
        case inspect.EnumType():
            yield f"{path}: one of {sorted(member.value for member in kind.cls)}"
        case inspect.LiteralType():
            yield f"{path}: one of {sorted(kind.values)}"
        case _:
            yield f"{path}: {type(kind).__name__}"


def presence(field):
    if field.required:
        return "required"
    default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return f"defaults to {msgspec.json.encode(default).decode()}"


def wire(is_pinned):
    for name in ("ToLeader", "ToCoordinator"):
        yield from describe(inspect.type_info(getattr(messages, name)), name, is_pinned)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_the_messages_differ_from_a_releases_only_by_optional_fields(release):
    released = Path(__file__).with_name(f"wire-{release}.txt").read_text().splitlines()
    paths = {line.partition(":")[0] for line in released}
    assert set(wire(paths.__contains__)) == set(released)


def test_fields_added_at_the_end_of_an_array_are_read_in_both_directions():
    fields = ["token", ("logprobs", object, None), ("prompt_logprobs", object, None)]
    released = msgspec.defstruct("Sample", fields, array_like=True)
    ours = msgspec.msgpack.encode(Sample(5, accepted=True, rejected=2))
    assert msgspec.msgpack.decode(ours, type=released) == released(5)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(released(5)), type=Sample) == Sample(5)


def test_frames_are_laid_out_as_in_the_first_release():
    kinds = {kind.name: kind.value for kind in FrameKind}
    assert kinds == {"OPEN": 1, "HEARTBEAT": 2, "PIECE": 3, "MESSAGE": 4, "CLOSE": 5}
    assert framing.pack(Frame(FrameKind.MESSAGE, 258, b"body")) == b"\x04\0\0\0\0\0\0\x01\x02body"
