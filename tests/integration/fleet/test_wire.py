"""Peers that are slow, wrong, or of another release."""

import asyncio
import contextlib
import re
import socket
import struct

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raw
from fleetrpc.client import RefusedError
from fleetrpc.common import limits
from lab import TOKEN, until

FREE = {"state": "free", "lease": "L1", "ticket": "T1"}
HTTP = f"GET /api/v1/summary HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nConnection: close\r\n\r\n".encode()
OPENINGS = [b"", HTTP, b"POST /api/v1/workers/w1/drain HTTP/1.1\r\n", raw.preamble("data"), raw.preamble("ticket")]
LENGTHS = st.sampled_from([0, -1, 2**31 - 1]).map(lambda length: b"FRPC\0" + struct.pack("<i", length))
CUT_OFF = st.sampled_from(OPENINGS).flatmap(lambda whole: st.integers(0, len(whole)).map(lambda end: whole[:end]))


def ports(lab):
    return lab.tracker.port, int(lab.worker()["addresses"][0].rpartition(":")[2])


def assert_serving(lab):
    with lab.client.request("board", wait_timeout=30) as session:
        assert session.get_function("scale")(1) == 2


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(opening=LENGTHS | CUT_OFF, garbage=st.binary(max_size=200))
def test_garbage_on_any_port_ends_only_its_connection(shared_lab, opening, garbage):
    for port in ports(shared_lab):
        with raw.dial(port) as sock, contextlib.suppress(OSError):
            sock.sendall(opening + garbage)
            sock.shutdown(socket.SHUT_WR)
            raw.read_to_end(sock)
    assert_serving(shared_lab)
    assert "Traceback" not in shared_lab.tracker.err


async def test_a_whole_lease_a_byte_at_a_time(shared_lab):
    def trickle(sock, data):
        for byte in data:
            sock.sendall(bytes([byte]))

    tracker_port, worker_port = ports(shared_lab)
    with raw.dial(tracker_port) as sock:
        trickle(sock, HTTP)
        assert b'"board"' in raw.read_to_end(sock)
    async with raw.control(shared_lab, "client") as link:
        await link.send("request", id="r", selectors=[{"key": "board"}])
        ticket = (await link.receive("grant"))["offers"][0]["ticket"]
        with raw.dial(worker_port) as lease, raw.dial(worker_port) as data, raw.dial(worker_port) as second:
            trickle(lease, raw.preamble("lease", ticket) + raw.frame({"op": "start"}))
            trickle(data, raw.preamble("data", ticket) + raw.frame(["scale", [21], None], kind=1))
            assert raw.read_frame(data) == (2, 42)
            second.sendall(raw.preamble("data", ticket))
            assert raw.read_frame(second)[1]["error"] == "RefusedError"
            data.sendall(b"\x01\x01\0\0\0\xc1" + raw.frame(["scale", [1], None], kind=1))
            assert [raw.read_frame(data)[0], raw.read_frame(data)] == [3, (2, 2)]
    assert_serving(shared_lab)


def test_a_wrong_ticket_or_version_is_refused(shared_lab):
    for opening, words in (raw.preamble("lease", "guess"), "ticket"), (raw.preamble("lease", version=9), "9 .* 1"):
        with raw.dial(ports(shared_lab)[1]) as sock:
            sock.sendall(opening)
            assert re.search(words, raw.read_frame(sock)[1]["message"])
    assert_serving(shared_lab)


def test_silent_connections_block_nobody_and_are_dropped(shared_lab):
    tracker_port, worker_port = ports(shared_lab)
    with contextlib.ExitStack() as stack:
        crowd = [tracker_port, *[worker_port] * (limits.STRANGERS_AT_WORKER + 20)]
        silent = [stack.enter_context(raw.dial(port)) for port in crowd]
        assert_serving(shared_lab)
        assert {raw.read_to_end(sock) for sock in silent} == {b""}


async def test_a_worker_of_another_release(lab):
    lab.start_tracker()
    profile = {"name": "future", "key": "board", "protocols": ["hologram"], "colour": "blue"}
    async with raw.control(lab, "worker", version=2, profile=profile, state=FREE) as link:
        assert "version 2 cannot talk to version 1" in (await link.receive("failure"))["message"]
    async with raw.control(lab, "worker", profile=profile, state=FREE, extra=1) as link:
        await link.receive("welcome")
        await link.send("unheard-of")
        await asyncio.to_thread(lab.await_state, "future", "free")
        with pytest.raises(RefusedError, match="none speaks the protocol 'fleetrpc'"):
            await asyncio.to_thread(lab.request)


@pytest.mark.parametrize("body", [b"", b"\xc1", b"\x91" * 5000, b"\x81\xa2op\xa7request", bytes(2 << 20)], ids=len)
async def test_a_bad_control_message_ends_only_its_connection(shared_lab, body):
    async with raw.control(shared_lab, "client") as link:
        await link.send("request", id="r", selectors=[{"key": "absent"}])
        with contextlib.suppress(ConnectionError):
            await link.websocket.send_bytes(body)
        assert await link.receive("grant") is None
    shared_lab.await_pending(0, "absent")
    assert_serving(shared_lab)


async def test_a_connections_requests_are_limited(shared_lab):
    async with raw.control(shared_lab, "client") as link:
        failure = asyncio.create_task(link.receive("failure"))
        for number in range(limits.REQUESTS_PER_CONNECTION + 1):
            await link.send("request", id=str(number), selectors=[{"key": "absent"}])
        assert (await failure)["error"] == "LimitError"
        await asyncio.to_thread(assert_serving, shared_lab)
    shared_lab.await_pending(0, "absent")


async def test_a_client_that_never_reads_is_cut_off(lab):
    lab.start_tracker(heartbeat=60)
    async with raw.control(lab, "client") as link:
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(1_000_000):
                await link.send("request", id="x" * 200, selectors=[{"key": "k" * 201}])
                await asyncio.sleep(0)
    assert lab.client.summary()["keys"] == {}


async def test_output_for_a_slow_host_is_dropped_and_not_kept(shared_lab):
    async with raw.control(shared_lab, "client") as link:
        await link.send("request", id="r", selectors=[{"key": "board"}])
        ticket, port = (await link.receive("grant"))["offers"][0]["ticket"], ports(shared_lab)[1]
        with raw.dial(port) as lease, raw.dial(port) as data:
            lease.sendall(raw.preamble("lease", ticket) + raw.frame({"op": "start", "output": True}))
            data.sendall(raw.preamble("data", ticket) + raw.frame(["evaluate", ["print('x' * int(1e8))"], None], 1))
            assert raw.read_frame(data) == (2, None)
            lease.sendall(raw.frame({"op": "release"}))
            lease.shutdown(socket.SHUT_WR)
            assert len(raw.read_to_end(lease)) < 3 * limits.UNSENT_BYTES
    until(lambda: shared_lab.worker()["state"] == "free")
