"""Search for the quickest dot product over a pool that keeps its sessions. Needs fleetrpc[arrays,remote].

Some candidates are wrong, one crashes and one hangs. Each of those costs only itself.
"""

import ctypes

import numpy as np

from fleetrpc.client import FleetError, LocalFleet


def with_dot(a, b):
    return np.dot(a, b)


def with_sum(a, b):
    return np.sum(a * b)


def in_a_loop(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def drops_the_tail(a, b):
    return np.dot(a[:1024], b[:1024])


def reads_a_bad_address(a, b):
    return ctypes.string_at(0)


def never_ends(a, b):
    while True:
        pass


CANDIDATES = [in_a_loop, reads_a_bad_address, drops_the_tail, with_sum, never_ends, with_dot]
INPUTS = np.random.default_rng(0).random((2, 20_000))


def set_up(session):
    """Once for each process, and so again after a crash."""
    session.inputs = [session.tensor(each) for each in INPUTS]


def measure(session, candidate):
    kernel = session.remote(candidate)
    if not np.isclose(kernel(*session.inputs), np.dot(*INPUTS)):
        raise ValueError("its result is wrong")
    return session.time_evaluator(kernel, repeat=5)(*session.inputs).median


with (
    LocalFleet(workers=2) as fleet,
    fleet.connect() as tracker,
    tracker.pool(fleet.key, reuse=True, initializer=set_up, item_timeout=5) as pool,
):
    results = dict(zip(CANDIDATES, pool.map(measure, CANDIDATES, return_exceptions=True), strict=True))

for candidate, result in results.items():
    failed = isinstance(result, FleetError | ValueError)
    print(f"{candidate.__name__:<22}", str(result).splitlines()[0] if failed else f"{result * 1e6:.1f} µs")
times = {candidate: result for candidate, result in results.items() if isinstance(result, float)}
print(f"{len(times)} of {len(results)} are right, and the quickest is {min(times, key=times.get).__name__}")
