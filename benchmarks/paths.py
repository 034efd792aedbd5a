"""Through the relay, with TLS, and over a link with delay."""

import contextlib
import functools
import os
import queue
import shutil
import signal
import socket
import statistics
import threading
import time

import psutil

from fleetrpc.client import connect_tracker
from tests.lab import TOKEN, Forwarder, Lab

from .leases import cycle
from .report import compare, seconds, target

ROUND_TRIP = 0.02
SENDER = """
from fleetrpc.client import connect_tracker
session = connect_tracker().request("relayed", session_timeout=120)
echo, data = session.get_function("fleetrpc.echo"), bytes(256 << 20)
print("begun")
while True:
    echo(data)
"""


class SlowLink(Forwarder):
    """Delays each piece without holding up the next, and takes a round trip to connect."""

    def __init__(self, target, round_trip):
        self.round_trip = round_trip
        super().__init__(target)

    def _join(self, near, far):
        time.sleep(self.round_trip)
        super()._join(near, far)

    def _pump(self, source, sink, _last_heard):
        def deliver():
            with contextlib.suppress(OSError):
                for due, data in iter(on_the_way.get, None):
                    time.sleep(max(0, due - time.monotonic()))
                    sink.sendall(data) if data else sink.shutdown(socket.SHUT_WR)

        on_the_way, data = queue.SimpleQueue(), True
        (delivering := threading.Thread(target=deliver)).start()
        with contextlib.suppress(OSError):
            while data:
                data = source.recv(1 << 18)
                on_the_way.put((time.monotonic() + self.round_trip / 2, data))
        on_the_way.put(None)
        delivering.join()


def far_away(lab, round_trip):
    """A client that is `round_trip` from the tracker and from a new worker, whose key is `far`."""
    tracker, to_worker = (
        lab.closing.enter_context(contextlib.closing(SlowLink(lab.tracker.port, round_trip))) for _ in "ab"
    )
    to_worker.target = lab.start_worker("far", "--custom-addr", to_worker.address, key="far").port
    return lab.connect(tracker.address)


def run(lab):
    (lab.folder / "secure").mkdir()
    secure = lab.closing.enter_context(contextlib.closing(Lab(lab.folder / "secure")))
    ways = {}
    for each, name, flags in (lab, "plain", []), (secure, "TLS", secure.make_certificate()):
        os.environ["FLEETRPC_TLS_CA"] = str(secure.ca) if flags else ""
        each.start_tracker(*flags, heartbeat=5)
        for key in "direct", "relayed":
            each.start_worker(key, *["--relay"] * (key == "relayed"), key=key, hidden=["tvm", "tvm_ffi", "numpy"])
            ways[f"{key}, {name}"] = each.client, key
    del os.environ["FLEETRPC_TLS_CA"]
    (source := lab.folder / "source").write_bytes(os.urandom(1 << 20) * 256)

    def call(tracker, key):
        with tracker.request(key) as session:
            return 1e6 * seconds(functools.partial(session.get_function("scale"), 1), 1000)

    def upload(tracker, key):
        with tracker.request(key) as session:
            return 256 / seconds(lambda: session.upload(source))

    def lease(tracker, key):
        return 1e3 * seconds(lambda: cycle(tracker, key), 10)

    for title, unit, measure in (
        ("Lease cycle", "ms", lease),
        ("One small call", "us", call),
        ("256 MiB up", "MiB/s", upload),
    ):
        contenders = {name: functools.partial(measure, *way) for name, way in ways.items()}
        figures = compare(f"{title}, by path", unit, contenders, 7)
        for name, most in (("direct, TLS", 2), ("relayed, TLS", 4)) if measure is lease else ():
            target(f"the time of {name} against plain", figures[name] / figures["direct, plain"], most=most)
        relayed = figures["relayed, plain"] / figures["direct, plain"]
        if measure is call:
            target("the time of a relayed call against a direct one", relayed, most=5)
        elif measure is upload:
            target("the rate of a relayed transfer against a direct one", relayed, least=0.5)
    memory_for_tls(secure)
    beside_a_relayed_transfer(lab)
    over_a_slow_link(lab)


def memory_for_tls(lab, count=500):
    tracker = psutil.Process(lab.tracker.pid)
    before = tracker.memory_info().rss
    with contextlib.ExitStack() as clients:
        for _ in range(count):
            clients.enter_context(connect_tracker(lab.address, token=TOKEN, tls_ca=lab.ca))
        print(f"\n{count} clients connect with TLS")
        target("the tracker's memory for each, in KiB,", (tracker.memory_info().rss - before) / count / 1024, most=80)


def beside_a_relayed_transfer(lab):
    def cycles():
        times = [1e3 * seconds(lambda: cycle(lab.client, "direct")) for _ in range(200)]
        return f"a median {statistics.median(times):.0f} ms, and at most {max(times):.0f}"

    print(f"\nA lease cycle takes {cycles()}")
    sender = lab.python(SENDER)
    sender.says("begun")
    print(f"  beside 256 MiB going back and forth through the relay, {cycles()}")
    assert sender.stop() == -signal.SIGKILL, sender.err


def over_a_slow_link(lab):
    client = far_away(lab, ROUND_TRIP)

    def first_result():
        start = time.perf_counter()
        with client.request("far") as session:
            session.get_function("scale")(1)
            return 1e3 * (time.perf_counter() - start)

    parts = {"the whole": lambda: 1e3 * seconds(lambda: cycle(client, "far")), "to the first result": first_result}
    _, to_result = compare("Lease cycle, 20 ms away", "ms", parts).values()
    target("the whole round trips that fit in the time to the first result", to_result // (1e3 * ROUND_TRIP), most=4)
    for count in 1, 1000:
        (folder := lab.folder / str(count)).mkdir()
        for number in range(count):
            (folder / str(number)).write_bytes(os.urandom(1000))
    near, far = lab.request("direct"), lab.closing.enter_context(client.request("far"))

    def there_and_back(session, name, **options):
        took = seconds(
            lambda: (session.upload(lab.folder / name, **options), session.download(name, lab.folder / "back"))
        )
        session.remove(name)
        shutil.rmtree(lab.folder / "back")
        return 1e3 * took

    cases = {
        f"{name} files, {where}": functools.partial(there_and_back, session, name)
        for name in ("1", "1000")
        for where, session in (("20 ms away", far), ("no delay", near))
    }
    compare("A folder of small files, up and down", "ms", cases)
    for name in "1", "1000":
        before = far._calls._channel.sent
        there_and_back(far, name)
        print(f"  {name} files take {far._calls._channel.sent - before - 1} round trips, not counting their removal")
