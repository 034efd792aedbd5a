import asyncio
import contextlib
import hashlib
import itertools
import os
import socket

import psutil
import pytest
from tvm import rpc

import tvm_peers
from fleetrpc.client import SessionCrashedError, UnreachableError, WorkerLostError, connect_tracker
from fleetrpc.client.leasing import claiming
from fleetrpc.common.errors import FleetError
from fleetrpc.common.net.dialling import dial
from fleetrpc.common.net.relaying import join_plainly
from fleetrpc.common.settings.credentials import proof
from fleetrpc.common.wire.relay import JoinRelay
from lab import TOKEN, free_port, until


def relayed_bytes(lab):
    lines = lab.http("GET", "/metrics").body.decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("fleetrpc_relayed_bytes_total"))


def test_a_worker_that_listens_on_nothing_works_fully(lab):
    worker = lab.start_worker("w1", "--relay")
    assert [each for each in psutil.Process(worker.pid).net_connections() if each.status == "LISTEN"] == []
    with connect_tracker(lab.address, token=TOKEN) as tracker:
        session = lab.closing.enter_context(tracker.request("board"))
    assert (session.relayed, session.run(["echo", "hi"]).stdout) == (True, b"hi\n")
    data, before = os.urandom(1 << 20) * 128, psutil.Process(lab.tracker.pid).memory_info().rss
    session.upload(data, "big")
    assert hashlib.sha256(session.download("big")).digest() == hashlib.sha256(data).digest()
    assert relayed_bytes(lab) > 2 * len(data)
    assert psutil.Process(lab.tracker.pid).memory_info().rss - before < len(data) / 4
    with pytest.raises(SessionCrashedError, match="last words"):
        session.get_function("segfault")()
    assert lab.client.submit("board", ["true"]).wait()["state"] == "succeeded"
    session = lab.request()
    lab.tracker.stop()
    with pytest.raises(WorkerLostError, match="relay"):
        session.listdir()


def test_the_history_names_the_relay_when_the_trackers_stop_ends_a_session(lab):
    lab.start_worker("w1", "--relay")
    lab.request()
    lab.restart_tracker()  # which may lose the record, until the worker tells of it
    until(lambda: any("the tracker's relay went away" in each["detail"] for each in lab.api("leases")["items"]))


def test_a_reader_that_stalls_holds_the_sender_back_and_nobody_else(lab, threads):
    lab.start_workers(2, "--relay")
    session = lab.request(name="w1")
    process, reports = psutil.Process(session.get_function("pid")()), [0]
    process.suspend()
    sending = threads.submit(session.upload, bytes(200 << 20), "big", progress=lambda done, _: reports.append(done))
    until(lambda: reports[-1])
    for _ in range(20):
        lab.client.request(name="w2").close()
    assert reports[-1] < 100 << 20
    process.resume()
    assert sending.result() is None


@pytest.mark.parametrize("answer", ["refused", "another program"])
def test_the_client_falls_back_and_remembers(lab, answer, monkeypatch):
    monkeypatch.setattr(claiming, "_FIRST_PAUSE_SECONDS", 600)
    lab.start_tracker()
    wrong = lab.forward(lab.tracker.port)
    lab.start_worker("w1", "--custom-addr", f"127.0.0.1:{free_port()}" if answer == "refused" else wrong.address)
    lab.client.request("board").close()
    tried = wrong.carried
    assert (lab.request().relayed, wrong.carried) == (True, tried)


def test_tvm_clients_reach_it(lab):
    lab.start_tracker(*tvm_peers.OPEN)
    lab.start_worker("w1", "--custom-addr", f"127.0.0.1:{free_port()}", hidden=())
    tracker = rpc.connect_tracker("127.0.0.1", lab.tracker.port)
    assert tracker.request("board").get_function("scale")(2) == 4
    tracker.close()
    assert lab.client.request_tvm("board").get_function("scale")(3) == 6
    assert relayed_bytes(lab) > 0


@pytest.mark.parametrize(("host", "written"), [("::1", "[::1]:{}"), ("::", "http://127.0.0.1:{}/")])
def test_ipv6_and_urls(lab, host, written):
    lab.start_tracker("--host", host)
    lab.address = written.format(lab.tracker.port)
    lab.start_worker()
    with lab.connect().request("board") as session:
        assert (session.relayed, session.listdir()) == (False, [])


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_name_with_both_kinds_of_address(lab, monkeypatch, host):
    resolve, order = socket.getaddrinfo, sorted(["127.0.0.1", "::1"], key=host.__eq__)

    def both(name, port, *_, **__):
        names = order if name == "both.test" else [name]
        return [resolve(each, port, type=socket.SOCK_STREAM)[0] for each in names]

    lab.start_tracker("--host", host)
    monkeypatch.setattr(socket, "getaddrinfo", both)
    assert lab.connect(f"both.test:{lab.tracker.port}").summary()["keys"] == {}
    with pytest.raises(UnreachableError) as caught:
        lab.connect(f"both.test:{(port := free_port())}")
    assert all(f"{each}:{port}: Connection refused" in str(caught.value) for each in ("127.0.0.1", "[::1]"))


@pytest.mark.slow
def test_behind_nginx_under_a_prefix(lab):
    lab.start_tracker()
    url = lab.behind_nginx()
    lab.start_worker("w1", "--tracker", url, "--relay")
    client = lab.connect(url)
    with client.request("board") as session:
        assert session.get_function("scale")(2) == 4
    job = client.submit("board", ["wc", "-c", "a"], upload=[(bytes(3 << 20), "a")])
    assert list(job.logs(follow=True)) == [("stdout", f"{3 << 20} a\n")]


@pytest.mark.slow
def test_nginx_without_its_tracker_is_named_as_such(lab):
    lab.start_tracker()
    url = lab.behind_nginx()
    lab.tracker.stop()
    with pytest.raises(UnreachableError, match=r"the proxy at .* cannot reach the tracker"):
        lab.connect(url)


@pytest.mark.slow
def test_plain_http_to_nginx_with_tls_is_told_to_use_https(lab):
    lab.start_tracker()
    with pytest.raises(UnreachableError, match="or use https://"):
        lab.connect(lab.behind_nginx(tls=True).replace("https", "http"))


def test_a_long_call_outlasts_the_idle_limit_of_a_nat(lab):
    lab.start_tracker(heartbeat=0.5)
    _, to_tracker, _ = lab.start_forwarded_worker("w1", "--relay")
    clients_link = lab.forward(lab.tracker.port)
    to_tracker.idle_limit = clients_link.idle_limit = 2
    with lab.connect(clients_link.address).request("board") as session:
        assert session.get_function("sleep")(3) is None


def test_the_relay_takes_over_when_only_one_of_two_direct_connections_is_made(lab, monkeypatch):
    lab.start_worker()
    dials = itertools.count()

    async def dial_but_for_the_first(addresses, seconds):
        if next(dials) == 0:
            await asyncio.sleep(seconds)
            raise UnreachableError("timed out")
        return await dial(addresses, seconds)

    monkeypatch.setattr(claiming, "dial", dial_but_for_the_first)
    monkeypatch.setattr(claiming, "_pauses", {})
    with lab.request() as session:
        assert session.relayed
        assert session.get_function("scale")(1) == 2


def test_the_direct_way_is_soon_tried_again_after_one_failure(lab, monkeypatch):
    monkeypatch.setattr(claiming, "_FIRST_PAUSE_SECONDS", 0.2)
    _, _, to_worker = lab.start_forwarded_worker()

    def is_relayed():
        with lab.client.request("board") as session:
            return session.relayed

    to_worker.cut()
    assert is_relayed()
    to_worker.restore()
    until(lambda: not is_relayed())


def data_goes_straight_to(session):
    """The port at the other end of the data socket, or None if a WebSocket's bridge is there."""
    assert session.get_function("scale")(1) == 2
    peer = session._calls._channel._socket.getpeername()
    return peer[1] if peer else None


def test_a_relayed_session_is_a_plain_connection_to_the_tracker(lab):
    lab.start_worker("w1", "--relay")
    assert data_goes_straight_to(lab.request()) == lab.tracker.port


def test_through_a_proxy_of_tcp_it_is_a_websocket(lab):
    lab.start_worker("w1", "--relay")
    with lab.connect(lab.forward(lab.tracker.port).address).request("board") as session:
        assert data_goes_straight_to(session) is None


@pytest.mark.slow
def test_the_end_of_a_commands_output_crosses_a_slow_websocket(lab):
    lab.start_worker("w1", "--relay")
    proxy = lab.forward(lab.tracker.port)
    session = lab.closing.enter_context(lab.connect(proxy.address).request("board"))
    proxy.bytes_per_second = 500_000
    assert len(session.run(["head", "-c", "5000000", "/dev/zero"]).stdout) == 5_000_000


async def test_a_plain_connection_needs_the_key_of_its_lease(lab):
    lab.start_worker("w1", "--relay")
    lease = lab.acquire()
    key = lab.http("POST", f"/api/v1/leases/{lease}/attach", {}).json["relay_key"]
    url = f"http://{lab.address}"
    assert not await join_plainly(url, lambda nonce: JoinRelay(lease, proof("wrong", nonce)), has_own_tls=False)
    assert not await join_plainly(url, lambda _: JoinRelay(lease, proof(key, "an old nonce")), has_own_tls=False)
    (await join_plainly(url, lambda nonce: JoinRelay(lease, proof(key, nonce)), has_own_tls=False)).close()


async def test_a_session_that_only_the_trackers_tls_protects_is_never_plain(lab):
    lab.start_tracker()
    link = lab.forward(lab.tracker.port)
    assert not await join_plainly(f"https://{link.address}", lambda _: JoinRelay(), has_own_tls=False)
    assert link.carried == 0


def test_a_user_with_too_many_connections_is_refused_and_no_other(lab):
    lab.start_tracker(under=["prlimit", "--nofile=128"])
    lab.start_workers(2, "--relay")
    greedy = lab.closing.enter_context(lab.connect(user="ann").request("board"))
    with contextlib.ExitStack() as commands:
        for _ in range(128 // 8 - 2):
            commands.callback(commands.enter_context(greedy.popen(["sleep", "600"])).kill)
        with pytest.raises(FleetError, match="the leases of ann have 16 connections through the relay"):
            greedy.popen(["true"])
        assert lab.request().run(["true"]).returncode == 0
