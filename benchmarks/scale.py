"""One tracker under thousands of simulated workers and clients."""

import asyncio
import collections
import contextlib
import gc
import random
import resource
import signal
import statistics
import time

import psutil

import tvm_peers
from tests.lab import TOKEN

from . import peers, simulated
from .dashboard import open_overview
from .report import compare, target

CLIENTS = 200
LABEL_SETS = [{"ram": ram, "os": system} for ram in ("2g", "4g", "8g") for system in ("debian", "android")]
SAMPLER = """
import sys, time, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"Authorization": f"Bearer {sys.argv[2]}"})
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(500):
    time.sleep(0.04)
    start = time.perf_counter()
    opener.open(request).read()
    print(1e3 * (time.perf_counter() - start))
"""


def run(lab):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # the simulator's pauses would be blamed on the tracker
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        grant_rates(lab, loop.run_until_complete)
        small, large = (loop.run_until_complete(crowd(lab, size)) for size in (1000, 10_000))
    target("the cost of a grant against that at 1,000", large / small, most=2)
    gc.enable()


def fresh_tracker(lab):
    if lab.tracker:
        lab.client.close()
        lab.tracker.stop(signal.SIGTERM)
    return lab.start_tracker(
        *tvm_peers.OPEN, "--silent", "--state-dir", lab.folder / str(next(simulated.numbers)), heartbeat=5
    )


async def connected(port, peers):
    return await asyncio.gather(*(peer.connect(port) for peer in peers))


async def disconnect(peers):
    for peer in peers:
        peer.transport.abort()
    await asyncio.sleep(0.2)


def grant_rates(lab, wait):
    async def rate(port, native):
        granted, by_port = [], {}

        def again(client):
            granted.append(None)
            client.ask()

        workers = [simulated.Worker() if native else simulated.TvmServer(by_port) for _ in range(CLIENTS)]
        clients = [
            simulated.Client(f"u{n % 10}", again) if native else simulated.TvmClient(by_port, again)
            for n in range(CLIENTS)
        ]
        for peer in [*workers, *clients]:  # one by one, for the sake of TVM's short backlog
            await peer.connect(port)
        start = time.perf_counter()
        for client in clients:
            client.ask()
        await asyncio.sleep(2)
        result = len(granted) / (time.perf_counter() - start)
        await disconnect([*clients, *workers])
        return result

    theirs, ours = peers.start_tvm(lab, with_server=False), fresh_tracker(lab).port
    protocols = {"TVM": (theirs, False), "fleetrpc": (ours, True), "fleetrpc, TVM's protocol": (ours, False)}
    title = f"Grants to {CLIENTS} clients of as many workers"
    rates = compare(
        title,
        "per second",
        {name: lambda protocol=protocol: wait(rate(*protocol)) for name, protocol in protocols.items()},
        5,
    )
    for name in list(protocols)[1:]:
        target(f"{name} against TVM", rates[name] / rates["TVM"], least=1)


async def crowd(lab, size):
    """`size` busy workers and as many waiting requests. Gives the tracker's CPU time for each grant."""
    print(f"\n{size:,} workers and {size:,} waiting requests")
    tracker, chance, held = fresh_tracker(lab), random.Random(1), collections.deque()
    process, keys, granted = psutil.Process(tracker.pid), [f"key-{number}" for number in range(10)], []
    workers = [simulated.Worker(chance.choice(keys), chance.choice(LABEL_SETS), held) for _ in range(size)]
    start = time.perf_counter()
    await connected(tracker.port, workers)
    target("the seconds for all to connect at once", time.perf_counter() - start, most=20)

    def ask(client):
        labels = chance.sample(sorted(chance.choice(LABEL_SETS).items()), chance.randrange(3))
        client.ask({"key": chance.choice(keys), **dict(labels)})

    def again(client):
        granted.append(None)
        ask(client)

    clients = await connected(tracker.port, [simulated.Client(f"u{n % 20}", again) for n in range(CLIENTS)])
    for number in range(size):
        ask(clients[number % CLIENTS])
    while len(held) < 0.97 * size:  # noqa: ASYNC110
        await asyncio.sleep(0.1)

    async def churn(count, pause):
        for _ in range(count):
            for _ in range(min(20, len(held))):
                held.popleft().release()
            await asyncio.sleep(pause)

    await asyncio.sleep(1)
    before, spent = len(granted), sum(process.cpu_times()[:2])
    await churn(1000, 0.005)
    cost = (sum(process.cpu_times()[:2]) - spent) / (len(granted) - before)
    print(f"  a grant costs the tracker {cost * 1e6:.0f} us of CPU, heartbeats included")
    for rate in 100, 500:
        churning = asyncio.create_task(churn(10**9, 20 / rate))
        times = await summaries_with_a_dashboard_open(lab)
        churning.cancel()
        print(f"  at up to {rate} grants a second, a summary takes a median {statistics.median(times):.1f} ms")
        target("its 99th percentile in ms", statistics.quantiles(times, n=100)[-1], most=100)
    counts = (await asyncio.to_thread(lab.client.summary))["keys"].values()
    online, waiting = sum(each["total"] - each["offline"] for each in counts), sum(each["pending"] for each in counts)
    print(f"  {online:,} online, {waiting:,} waiting")
    target("the tracker's memory in MB", process.memory_info().rss / 1e6, most=350)
    await disconnect([*clients, *workers])
    return cost


async def summaries_with_a_dashboard_open(lab):
    async def sample():
        """From a process of its own, since here it would wait for the simulator."""
        asking = lab.python(SAMPLER, f"http://{lab.address}/api/v1/summary", TOKEN)
        await asyncio.to_thread(asking.wait)
        return list(map(float, asking.out.split()))

    async with open_overview(lab):
        busy = psutil.Process(lab.tracker.pid)
        busy.cpu_percent()
        times = await sample()
        print(f"  the tracker used {busy.cpu_percent():.0f}% of a core")
    return times
