import math
import socket
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fleetrpc.common import limits
from fleetrpc.common.errors import LimitError, UnsendableError
from fleetrpc.common.net.channel import Channel
from fleetrpc.common.wire.framing import RESULT
from fleetrpc.common.wire.values import Encoder, Handles


class NoHandles(Handles):
    def keeps(self, value):
        return False

    def describe(self, value):
        raise UnsendableError(f"{type(value).__name__} cannot travel")


class Trickle:
    """A socket that gives one byte at a time."""

    def __init__(self, sock):
        self.sock = sock

    def recv(self, _):
        return self.sock.recv(1)

    def recv_into(self, buffer):
        return self.sock.recv_into(buffer[:1])


def round_trip(value, wrap=lambda sock: sock):
    near, far = socket.socketpair()
    with near, far:
        sender = threading.Thread(target=Channel(near, NoHandles(), lambda: False).send, args=(RESULT, value))
        sender.start()
        receiver = Channel(wrap(far), NoHandles(), lambda: False)
        assert receiver.next_message() == RESULT
        received = receiver.value()
        sender.join()
        return received


def assert_same(left, right):
    assert type(left) is type(right)
    if isinstance(left, np.ndarray | np.generic):
        assert (left.dtype, left.shape) == (right.dtype, right.shape)
        assert left.tobytes() == right.tobytes()
    elif isinstance(left, dict):
        assert_same(list(left.items()), list(right.items()))
    elif isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    else:
        assert left == right or (math.isnan(left) and math.isnan(right))


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
keys = st.recursive(scalars.filter(lambda key: key == key), lambda inner: st.tuples(inner, inner), max_leaves=3)
some_arrays = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
values = st.recursive(
    scalars | some_arrays | some_arrays.map(np.transpose),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(values)
def test_any_packed_value_arrives_as_it_left(value):
    assert_same(round_trip(value), value)


@given(values)
def test_a_byte_at_a_time_reads_the_same(value):
    assert_same(round_trip(value, Trickle), value)


@pytest.mark.parametrize(
    "value",
    [
        2**64,
        -(2**63) - 1,
        "\udc80",
        [b"a" * 70_000, b"\0" * 3_000_000],
        np.arange(24, dtype=">i4").reshape(2, 3, 4)[::-1, :, ::2],
        np.broadcast_to(np.float32(1), (3, 3)),
        np.float64(1.5),
        np.bool_(True),
        np.zeros(2, [("a", "<i2"), ("b", ">f8", (2,))]),
        np.arange(4).astype(ml_dtypes.bfloat16),
        np.arange(4).astype(ml_dtypes.float8_e4m3fn),
    ],
    ids=lambda value: type(value).__name__,
)
def test_edge_cases(value):
    assert_same(round_trip(value), value)


def test_arrays_arrive_aligned_and_writable():
    received = round_trip(np.arange(5, dtype=np.int8))
    assert received.ctypes.data % 64 == 0
    assert received.flags.writeable


def test_what_cannot_be_sent_is_named():
    encoder = Encoder(NoHandles())
    with pytest.raises(UnsendableError, match=r"argument 'weights'.*set"):
        encoder.encode_call("f", (np.zeros(3),), {"weights": [{1}]})
    assert not encoder.attachments
    with pytest.raises(UnsendableError, match=r"argument 2.*ndarray"):
        encoder.encode_call("f", (1, np.array([None])), None)


def test_nesting_is_limited():
    nested = []
    for _ in range(limits.NESTING):
        nested = [nested]
    assert round_trip(nested) == nested
    with pytest.raises(LimitError, match="nested"):
        Encoder(NoHandles()).encode([nested])
