import asyncio
import socket

import pytest

import raw
from fleetrpc.client import AuthError, ConfigError, SessionClosedError, UnreachableError, WaitTimeoutError
from lab import free_port, until


def test_labels_and_names_choose_the_worker(lab):
    lab.start_worker("small", "--label", "ram=2")
    lab.start_worker("large", "--label", "ram=8")
    for wanted, worker in ({"labels": {"ram": 8}}, "large"), ({"name": "small"}, "small"):
        for _ in range(2):
            with lab.request(**wanted) as session:
                assert session.worker == worker == session.get_function("evaluate")("os.getenv('FLEETRPC_WORKER_NAME')")
    with pytest.raises(ConfigError, match="needs a key"):
        lab.client.request()


def test_priority_then_fair_share_then_arrival(lab, threads):
    lab.start_worker()
    holder, served = lab.connect(user="a").request("board"), []

    def use(tracker, label, priority):
        with tracker.request("board", priority=priority):
            served.append(label)

    asks = [("a1", 1), ("a2", 1), ("b1", 1), ("b2", 1), ("c-urgent", 5)]
    for count, (label, priority) in enumerate(asks, 1):
        threads.submit(use, lab.connect(user=label[0]), label, priority)
        lab.await_pending(count)
    holder.close()
    until(lambda: len(served) == len(asks))
    assert served == ["c-urgent", "b1", "a1", "b2", "a2"]


def test_a_wait_that_times_out_says_why(lab):
    worker = lab.start_worker(key="rasp4")

    def reason(key, **options):
        with pytest.raises(WaitTimeoutError, match=r"0\.1 s \(wait_timeout\)") as caught:
            lab.client.request(key, wait_timeout=0.1, **options)
        assert caught.value.keys == ["rasp4"]
        assert ("the keys that exist: rasp4" in str(caught.value)) == (key != "rasp4")
        return caught.value.reason

    assert reason("rsap4") == "no_such_key"
    assert reason("rasp4", labels={"ram": "1t"}) == "no_match"
    with lab.request("rasp4"):
        assert reason("rasp4") == "all_busy"
    worker.stop()
    lab.await_state("w1", "offline")
    assert reason("rasp4") == "none_online"
    assert lab.client.summary()["requests"] == []


def test_a_waiting_client_sees_its_place_and_a_dead_one_loses_it(lab, threads):
    lab.start_worker()
    holder, places = lab.request(), []
    ahead = lab.fleetrpc("call", "--key", "board", "pid")
    lab.await_pending(1)
    waiting = threads.submit(lab.request, on_wait=places.append)
    until(lambda: places)
    ahead.stop()
    until(lambda: len(places) == 2)
    assert [(place.position, place.reason) for place in places] == [(2, "all_busy"), (1, "all_busy")]
    holder.close()
    assert waiting.result().worker == "w1"


def test_waiting_does_not_count_against_the_session(lab, threads):
    lab.start_worker()

    def job(_):
        with lab.request(session_timeout=2.5) as session:
            return session.get_function("sleep")(0.4)

    assert list(threads.map(job, range(8))) == [None] * 8


def test_closing_the_tracker_ends_waits_but_not_sessions(lab, threads):
    lab.start_worker()
    tracker = lab.connect()
    with tracker.request("board") as session:
        waiting = threads.submit(tracker.request, "board")
        lab.await_pending(1)
        tracker.close()
        assert isinstance(waiting.exception(), SessionClosedError)
        lab.await_pending(0)
        assert session.get_function("scale")(1) == 2


async def test_an_unreachable_worker_is_explained(lab):
    lab.start_tracker()
    profile = {"name": "hidden", "key": "board", "protocols": ["fleetrpc"], "addresses": [f"127.0.0.1:{free_port()}"]}
    async with raw.control(lab, "worker", profile=profile, state={"state": "free", "lease": "1"}) as link:
        await link.receive("drained")
        asking = asyncio.create_task(asyncio.to_thread(lab.client.request, name="hidden", wait_timeout=0.3))
        await link.receive("dialback")
        await link.send("state", state="free", lease="2")
        while not (await asyncio.wait([asking], timeout=0.5))[0]:
            await link.send("state", state="free", lease="2")
        with pytest.raises(WaitTimeoutError, match=r"worker hidden: cannot connect .*refused.*nor through the relay"):
            asking.result()


def test_a_token_is_required(shared_lab):
    with pytest.raises(AuthError, match="does not accept this token"):
        shared_lab.connect(token="wrong")
    with socket.create_connection(("127.0.0.1", shared_lab.tracker.port)) as sock:
        sock.sendall(b"GET /api/v1/summary HTTP/1.0\r\n\r\n")
        assert b" 401 " in sock.recv(100)


@pytest.mark.parametrize(("listening", "order"), [("127.0.0.1", ["::1", "127.0.0.1"]), ("::1", ["127.0.0.1", "::1"])])
def test_a_name_with_two_addresses(lab, monkeypatch, listening, order):
    resolve = socket.getaddrinfo

    def both(host, port, *_, **__):
        hosts = order if host == "lab.test" else [host]
        return [answer for each in hosts for answer in resolve(each, port, type=socket.SOCK_STREAM)]

    port = lab.start_tracker("--host", listening).port
    monkeypatch.setattr(socket, "getaddrinfo", both)
    assert lab.connect(f"lab.test:{port}").summary()["keys"] == {}
    lab.tracker.stop()
    with pytest.raises(UnreachableError) as caught:
        lab.connect(f"lab.test:{port}")
    assert f"[::1]:{port}: Connection refused" in str(caught.value)
    assert f"127.0.0.1:{port}: Connection refused" in str(caught.value)


def test_a_request_behind_its_own_users_lease_names_it(lab):
    lab.start_worker()
    lease = lab.acquire()
    with pytest.raises(WaitTimeoutError, match=f"own lease {lease}"):
        lab.request(wait_timeout=0.1)


def test_a_request_that_also_waits_for_others_does_not_blame_its_user(lab):
    lab.start_workers(2)
    lab.acquire()
    lab.connect(user="other").acquire("board", duration=600)
    with pytest.raises(WaitTimeoutError) as waited:
        lab.request(wait_timeout=0.1)
    assert "own lease" not in str(waited.value)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_wait_is_explained_once_and_only_at_a_terminal(lab, capsys, monkeypatch, is_terminal):
    lab.start_tracker()
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr("fleetrpc.client.leasing.notice._NOTICE_SECONDS", 0.01)
    with pytest.raises(WaitTimeoutError):
        lab.request(wait_timeout=2)
    assert capsys.readouterr().err == "fleetrpc: waiting, number 1 in the queue: no such key 'board'\n" * is_terminal


def test_an_invented_stamp_does_not_jump_the_queue(lab):
    async def ask_twice():
        async with raw.control(lab, "client", user="ann") as link:
            await link.send("request", id="honest", selectors=[{"key": "absent"}])
            stamp = (await link.receive("queued"))["stamp"]
            await link.send("request", id="invented", selectors=[{"key": "absent"}], stamp=stamp // 2)
            await link.receive("queued")
            return lab.api("requests")["items"]

    lab.start_tracker()
    first, _ = asyncio.run(ask_twice())
    assert first["id"].endswith("honest")


def test_a_request_for_several_keys_is_in_the_queue_of_each(lab, threads):
    lab.start_worker("w1", key="a100")
    lab.start_worker("w2", key="rpi4")
    holder = lab.request("rpi4")
    waiting = threads.submit(lab.client.request_many, ["a100", "rpi4"])
    (request,) = until(lambda: lab.api("requests?key=rpi4")["items"])
    assert [each["key"] for each in request["wants"]] == ["a100", "rpi4"]
    assert request["detail"].startswith("all busy (workers with key 'rpi4': 1 busy)")
    holder.close()
    for session in waiting.result():
        session.close()


def test_a_place_does_not_count_requests_that_nothing_can_serve(lab):
    lab.start_worker()
    with lab.request():
        for labels in {"ram": "1t"}, {"ram": "1t"}, {}, {}:
            lab.client.submit("board", ["true"], labels=labels)
        places = [(each["reason"], each["position"]) for each in lab.api("requests")["items"]]
    assert places == [("no_match", 1), ("no_match", 2), ("all_busy", 1), ("all_busy", 2)]
