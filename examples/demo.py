"""Start a local fleet, upload code, run it on two workers, download the results and show the status."""

import os
import subprocess
import sys

from fleetrpc.client import LocalFleet

PRIMES = b"""
def count(start, stop):
    found = [n for n in range(start, stop) if n > 1 and all(n % d for d in range(2, int(n**0.5) + 1))]
    with open("primes.txt", "w") as file:
        print(*found, file=file)
    return len(found)
"""

with (
    LocalFleet(workers=2) as fleet,
    fleet.connect() as tracker,
    tracker.request(fleet.key) as first,
    tracker.request(fleet.key) as second,
):
    for session, start, stop in (first, 0, 50_000), (second, 50_000, 100_000):
        session.upload(PRIMES, "primes.py")
        count = session.load_module("primes.py")["count"](start, stop)
        largest = int(session.download("primes.txt").split()[-1])
        print(f"{session.worker}: {count} primes from {start} to {stop}; the largest is {largest}", flush=True)

    environment = {**os.environ, "FLEETRPC_TRACKER": fleet.address, "FLEETRPC_TOKEN": fleet.token}
    subprocess.run([sys.executable, "-m", "fleetrpc.cli", "status"], env=environment, check=True)
