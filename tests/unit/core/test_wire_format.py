"""Processes that may run different releases exchange these types, so a rename must not change them unnoticed."""

import hashlib

import msgspec
import pytest

from reknit.core.messages import WORKER_PROTOCOL, Answer, Command, FromWorker, Position, ToWorker
from reknit.core.record import NODE_PROTOCOL, NodeView, Record
from reknit.rendezvous.job_store import Head
from reknit.training.api import parts
from reknit.training.step.observer import Observer
from reknit.training.step.runner import Contribution

OBSERVERS = [each for _, each in sorted(vars(parts).items()) if isinstance(each, type) and issubclass(each, Observer)]
CONTRIBUTION = Contribution[tuple[*(each.report_type for each in OBSERVERS if each.report_type)]]


def shape(info):
    """All that a type puts on the wire: its tags, field names and values, without its classes' names."""
    if isinstance(info, msgspec.inspect.StructType):
        if info.cls.__name__ == "Event":  # The event log has its own format, to which fields may be added.
            return "event"
        return [info.tag, [(info.array_like or field.encode_name, shape(field.type)) for field in info.fields]]
    if isinstance(info, msgspec.inspect.EnumType):
        return [member.value for member in info.cls]
    parts = [*getattr(info, "types", ()), *getattr(info, "item_types", ())]
    parts += [getattr(info, name) for name in ("item_type", "key_type", "value_type") if hasattr(info, name)]
    return [type(info).__name__, *map(shape, parts)]


def fingerprint(*types):
    return hashlib.sha256(repr(list(map(shape, msgspec.inspect.multi_type_info(types)))).encode()).hexdigest()[:8]


@pytest.mark.parametrize(
    ("name", "number", "types", "known"),
    [
        ("WORKER_PROTOCOL", WORKER_PROTOCOL, [FromWorker, ToWorker, Position], {3: "0bd43c77", 4: "cb707635"}),
        ("NODE_PROTOCOL", NODE_PROTOCOL, [Head, Record, NodeView, CONTRIBUTION], {4: "f14a1c69"}),
    ],
)
def test_a_change_on_the_wire_comes_with_a_new_protocol_number(name, number, types, known):
    assert fingerprint(*types) == known.get(number), f"raise {name}, and add the new fingerprint here"


def test_a_command_of_any_release_is_understood():
    for line in (
        b'{"type":"scale","workers":3}',
        b'{"type":"drain","worker":1}',
        b'{"type":"stop"}',
        b'{"type":"save"}',
    ):
        assert msgspec.json.encode(msgspec.json.decode(line, type=Command)) == line
    line = b'{"result":"done","message":"ok"}'
    assert msgspec.json.encode(msgspec.json.decode(line, type=Answer)) == line
