"""TVM servers on our tracker: Python's for real, and the others replayed from their byte forms."""

import contextlib
import json
import socket
import struct
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tvm import rpc

import raw
import tvm_peers
from fleetrpc.client import RefusedError
from lab import free_port, until

PROXY = """
import sys, time
from tvm.rpc.proxy import Proxy
proxy = Proxy("127.0.0.1", int(sys.argv[1]), int(sys.argv[1]) + 1, tracker_addr=("127.0.0.1", int(sys.argv[2])))
print("ready")
time.sleep(600)
"""


def server(lab, *flags):
    return tvm_peers.stopping(lab.spawn(sys.executable, "-m", "tvm.exec.rpc_server", "--host", "127.0.0.1", *flags))


def counts(lab, key):
    return lab.client.summary()["keys"].get(key, {})


def use_twice(lab, key):
    until(lambda: counts(lab, key).get("free"))
    assert "yes" in lab.run("status").out
    tracker = rpc.connect_tracker("127.0.0.1", lab.tracker.port)
    for lease in tracker.request, lab.client.request_tvm:
        remote = lease(key, session_timeout=60)
        assert remote.get_function("rpc.test.addone")(1) == 2
        assert counts(lab, key)["busy"] == 1
        del remote
    tracker.close()


def test_the_python_server(open_lab):
    with server(open_lab, "--port", 20090, "--port-end", 20990, "--key", "py", "--tracker", open_lab.address):
        use_twice(open_lab, "py")
        with pytest.raises(RefusedError, match="none speaks the protocol 'fleetrpc'"):
            open_lab.client.request("py")
    until(lambda: counts(open_lab, "py")["offline"] == 1)


def test_the_tracker_is_a_proxy(open_lab):
    with server(open_lab, "--port", open_lab.tracker.port, "--through-proxy", "--key", "far"):
        use_twice(open_lab, "far")
        assert rpc.connect("127.0.0.1", open_lab.tracker.port, "far").get_function("rpc.test.addone")(2) == 3
    until(lambda: not counts(open_lab, "far"))


def test_the_tvm_proxy(open_lab):
    port = free_port()
    with tvm_peers.stopping(open_lab.python(PROXY, port, open_lab.tracker.port)) as proxy:
        proxy.says("ready")
        with server(open_lab, "--port", port, "--through-proxy", "--key", "web"):
            use_twice(open_lab, "web")


def test_a_grant_that_nobody_claims_returns_a_proxied_server_to_the_pool(open_lab):
    with tvm_peers.greet(open_lab.tracker.port, "server:shy"), tvm_peers.peer(open_lab.tracker.port) as client:
        first, second = (client.ask(4, "shy", "", 1)[1] for _ in range(2))
        assert first[:2] == second[:2] == ["127.0.0.1", open_lab.tracker.port]
        assert first[2] != second[2]


@pytest.mark.parametrize(
    ("key", "info", "put"),
    [
        (
            "cpp/é",
            '[5, {"key": "server:cpp/é", "addr": [null, "9090"]}]',
            '[3, "cpp/é", [9090, "cpp/é:0.123456"], null]',
        ),
        ("java", '[5, {"key" : "server:java", "addr": [null, "5001"]}]', '[3, "java", [5001, "java:1.5E-4"], null]'),
        ("ios", '[5, {"key": "server:ios", "addr": [null, "9190"]}]', '[3, "ios", [9091, "ios:0.5"], "127.0.0.9"]'),
        ("old", '[5, {"key": "server:old"}]', '[3, "old", [9092, "old:0.5"]]'),
    ],
    ids=["C++", "Android", "iOS", "TVM 0.7"],
)
def test_replayed_servers(open_lab, key, info, put):
    _, _, (port, ticket), *host = json.loads(put)
    with tvm_peers.peer(open_lab.tracker.port) as device, tvm_peers.peer(open_lab.tracker.port) as client:
        assert [device.say(info), device.say(put), device.say(put), device.say("[1]")] == [b"0"] * 4
        assert ticket.encode() in device.say("[7]")
        for _ in range(2):  # Android offers the same key again
            assert (counts(open_lab, key)["total"], counts(open_lab, key)["free"]) == (1, 1)
            assert client.ask(4, key, "", 1) == [0, [(host and host[0]) or "127.0.0.1", port, ticket]]
            assert (device.say("[7]"), counts(open_lab, key)["busy"]) == (b"[]", 1)
            device.say(put)
    until(lambda: counts(open_lab, key)["offline"] == 1)


def test_a_proxys_many_offers_and_odd_names(open_lab):
    with tvm_peers.peer(open_lab.tracker.port) as proxy:
        for key, ticket in ("a", "a:1"), ("a", "a:2"), ("rasp{'rasp", "rasp{'rasp:0.12'}0.34"), ("x:y", "x:y:1"):
            assert proxy.ask(3, key, [9091, ticket], None) == 0
            assert proxy.ask(5, {"key": "server:proxy[a]", "addr": [None, 9091]}) == 0
        summary = proxy.ask(6)[1]
        assert summary["queue_info"]["a"] == {"free": 2, "pending": 0}
        assert {entry["key"].count(":") for entry in summary["server_info"]} == {1}
        assert proxy.ask(2, "secret") == -1
    until(lambda: not counts(open_lab, "a"))


async def test_a_tvm_client_is_refused_when_no_worker_speaks_tvm(open_lab):
    hello = {"profile": {"name": "bare", "key": "bare"}, "state": {"state": "free", "lease": "1", "ticket": "t"}}
    async with raw.control(open_lab, "worker", **hello) as link:
        await link.receive("drained")
        tracker = rpc.connect_tracker("127.0.0.1", open_lab.tracker.port)
        with pytest.raises(RuntimeError, match="none speaks the protocol 'tvm'"):
            tracker.request("bare")
        tracker.close()


JSON = st.recursive(st.none() | st.integers(-1, 70_000) | st.floats() | st.text(max_size=3), st.lists, max_leaves=6)
MESSAGES = st.one_of(
    st.tuples(st.integers(0, 8), JSON, JSON, JSON).map(lambda parts: tvm_peers.counted(json.dumps(parts).encode())),
    st.binary(max_size=20).map(tvm_peers.counted),
    st.sampled_from([0, -1, 2**31 - 1, 100]).map(lambda length: struct.pack("<i", length)),
)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(magic=st.sampled_from([tvm_peers.TRACKER_MAGIC, tvm_peers.SESSION_MAGIC]), message=MESSAGES)
def test_garbage_ends_only_its_connection(open_lab, magic, message):
    for port in open_lab.tracker.port, open_lab.port:
        with raw.dial(port) as sock, contextlib.suppress(OSError):
            sock.sendall(magic + message)
            sock.shutdown(socket.SHUT_WR)
            raw.read_to_end(sock)
    with tvm_peers.peer(open_lab.tracker.port) as client:
        for byte in tvm_peers.counted(b"[1]"):
            client.sock.sendall(bytes([byte]))
        assert tvm_peers.read_counted(client.sock) == b"0"
    assert "Traceback" not in open_lab.tracker.err
