import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetrpc.common import errors
from fleetrpc.common.net.addresses import parse_tracker
from fleetrpc.common.settings.credentials import find_or_make_token, find_token
from fleetrpc.common.units import parse_duration, parse_size
from fleetrpc.common.wire import control
from fleetrpc.common.wire.framing import pack
from fleetrpc.common.wire.protocols import LEASE_PROTOCOL, TRACKER_PROTOCOL
from fleetrpc.common.wire.schema import Message


@pytest.mark.parametrize(("text", "seconds"), [("600", 600), ("10m", 600), (" 1h 30M", 5400), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["2147483648", "2G", "2GiB", "2 gb", "2048M"])
def test_sizes(text):
    assert parse_size(text) == 2 << 30


@pytest.mark.parametrize("parse", [parse_duration, parse_size])
@pytest.mark.parametrize("text", ["", "-1", "ten", "1 2", "nan", "3x"])
def test_bad_quantities_are_quoted(parse, text):
    with pytest.raises(errors.ConfigError, match=repr(text)):
        parse(text)


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("lab", "http://lab:9190"),
        ("lab:1\n", "http://lab:1"),
        ("::1", "http://[::1]:9190"),
        ("[::1]:7", "http://[::1]:7"),
        ("HTTP://lab:5/", "http://lab:5"),
        ("https://lab/fleet/", "https://lab:443/fleet"),
    ],
)
def test_tracker_addresses(text, url):
    assert parse_tracker(text)[1] == url


@pytest.mark.parametrize("text", ["", "lab:port", "lab:70000", "ftp://lab", "a b", "[::1"])
def test_bad_addresses(text):
    with pytest.raises(errors.ConfigError, match="address"):
        parse_tracker(text)


@pytest.mark.parametrize("saved", [b"abc", b"abc\n", b"\xef\xbb\xbfabc\r\n", " abc\r\n".encode("utf-16")])
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, saved):
    monkeypatch.setenv("FLEETRPC_TOKEN_FILE", str(tmp_path / "token"))
    (tmp_path / "token").write_bytes(saved)
    assert find_token() == "abc"


def test_the_first_start_makes_a_private_token(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETRPC_TOKEN_FILE", str(tmp_path / "new" / "token"))
    with pytest.raises(errors.AuthError, match="FLEETRPC_TOKEN"):
        find_token()
    assert find_or_make_token() == find_or_make_token() == find_token()
    assert (tmp_path / "new" / "token").stat().st_mode & 0o777 == 0o600


def test_unknown_fields_and_messages_are_passed_over():
    assert TRACKER_PROTOCOL.decode(pack({"op": "cancel", "request": "a", "new": [1]})) == control.Cancel("a")
    assert type(TRACKER_PROTOCOL.decode(pack({"op": "from-the-future"}))) is Message


plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@given(st.sampled_from([TRACKER_PROTOCOL, LEASE_PROTOCOL]), st.data())
def test_a_message_with_any_fields_is_read_or_refused(protocol, data):
    op = data.draw(st.sampled_from(sorted(protocol.classes)))
    kind = protocol.classes[op]
    fields = data.draw(st.fixed_dictionaries({}, optional=dict.fromkeys(kind.__dataclass_fields__, plain)))
    try:
        outcome = protocol.decode(pack({**fields, "op": op}))
    except errors.ProtocolError as error:
        outcome = error
    assert isinstance(outcome, kind) or op in str(outcome)


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(errors.SessionCrashedError("it died", worker="pi", signal=11, output="oops")))
    assert (error.worker, error.signal) == ("pi", 11)
    assert str(error).startswith("worker pi: it died")
