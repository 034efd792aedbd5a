"""Empty items on two workers, beside Ray and Dask. Run as a module, this measures one of them."""

import os
import subprocess
import sys

from tests.lab import REPOSITORY

from .confinement import confine
from .report import compare, seconds, target

WORKERS = 2


def run(lab):
    def rate_of(name):
        def measure():
            environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
            printed = subprocess.check_output([sys.executable, "-m", __name__, name], cwd=REPOSITORY, env=environment)
            return float(printed.split()[-1])

        return measure

    rates = compare("Empty items on two workers", "a second", {name: rate_of(name) for name in CONTENDERS}, rounds=3)
    target("the rate with reuse over Ray's", rates["fleetrpc, reuse"] / rates["Ray"], least=3)


def nothing(_):
    return None


def rate(work, count):
    work(count // 5)
    return count / seconds(lambda: work(count))


def with_ray(count=3000, **options):
    import ray

    ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
    task = ray.remote(**options)(nothing) if options else ray.remote(nothing)
    return rate(lambda items: ray.get([task.remote(each) for each in range(items)]), count)


def with_dask():
    from distributed import Client

    with Client(n_workers=WORKERS, threads_per_worker=1, dashboard_address=None, silence_logs=50) as client:
        return rate(lambda items: client.gather(client.map(nothing, range(items), pure=False)), 2000)


def with_fleetrpc(count, reuse):
    from fleetrpc.client import LocalFleet

    def set_up(session):
        session.nothing = session.get_function("fleetrpc.echo")

    with (
        LocalFleet(WORKERS) as fleet,
        fleet.connect() as tracker,
        tracker.pool(fleet.key, reuse=reuse, initializer=set_up) as pool,
    ):
        return rate(lambda items: list(pool.map(lambda session, each: session.nothing(each), range(items))), count)


CONTENDERS = {
    "Ray": with_ray,
    "Dask": with_dask,
    "fleetrpc, reuse": lambda: with_fleetrpc(10_000, reuse=True),
    "Ray, a fresh process for each": lambda: with_ray(15, max_calls=1),
    "fleetrpc, a fresh lease for each": lambda: with_fleetrpc(300, reuse=False),
}

if __name__ == "__main__":
    confine()
    print(CONTENDERS[sys.argv[1]]())
