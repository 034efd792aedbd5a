import pytest

from fleetrpc import client
from fleetrpc.common.errors import LinkLeadsOutError
from fleetrpc.common.wire.control import Beat, Probe
from fleetrpc.common.wire.exceptions import error_named, name_of
from fleetrpc.common.wire.framing import pack, unpack
from fleetrpc.common.wire.protocols import LEASE_PROTOCOL, TRACKER_PROTOCOL
from fleetrpc.common.wire.schema import Message, MessageTable


def test_the_name_on_the_wire_is_the_tables():
    assert unpack(MessageTable(("pulse", Beat)).encode(Beat())) == {"op": "pulse"}


@pytest.mark.parametrize("second", [("beat", Probe), ("probe", Beat)], ids=["a name", "a class"])
def test_a_duplicate_is_refused(second):
    with pytest.raises(ValueError, match="twice"):
        MessageTable(("beat", Beat), second)


def test_a_message_of_another_protocol_is_unknown():
    release = pack({"op": "release"})
    assert type(TRACKER_PROTOCOL.decode(release)) is Message
    assert type(LEASE_PROTOCOL.decode(release)) is not Message


@pytest.mark.parametrize("name", [name for name in client.__all__ if name.endswith("Error")])
def test_a_public_error_travels_under_its_released_name(name):
    assert error_named(name) is getattr(client, name)
    assert name_of(getattr(client, name)("why")) == name


def test_any_other_error_travels_as_its_base():
    assert name_of(LinkLeadsOutError("why")) == "PathError"
