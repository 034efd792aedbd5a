"""Tune a matrix product with MetaSchedule on a pool of two workers, and kill one of them on the way.

Needs fleetrpc[tvm].
"""

import tempfile

import psutil
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.measure_callback import MeasureCallback, PyMeasureCallback
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig

from fleetrpc.client import LocalFleet
from fleetrpc.client.tvm import pool_runner

TRIALS = 8


@derived_object
class KillAWorker(PyMeasureCallback):
    """After the first batch. The pool repeats a trial that was running there."""

    def apply(self, *_):
        for child in psutil.Process().children():
            if child.status() != psutil.STATUS_ZOMBIE and "--name=local-1" in child.cmdline():
                print("killing the worker local-1")
                child.kill()


def matrix_product():
    a, b, k = te.placeholder((32, 32), name="A"), te.placeholder((32, 32), name="B"), te.reduce_axis((0, 32), "k")
    return te.create_prim_func([a, b, te.compute((32, 32), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")])


def main():
    with tempfile.TemporaryDirectory() as folder, LocalFleet(workers=2) as fleet, fleet.connect() as tracker:
        with tracker.request(fleet.key) as session:
            target = tvm.target.Target(session.targets["cpu"])
        pool = tracker.pool(fleet.key, reuse=True, item_timeout=60)
        runner = pool_runner(pool, EvaluatorConfig(number=3, repeat=1, min_repeat_ms=10))
        database = meta_schedule.tune_tir(
            matrix_product(),
            target,
            folder,
            max_trials_global=TRIALS,
            num_trials_per_iter=TRIALS // 2,
            builder=meta_schedule.builder.LocalBuilder(max_workers=1, timeout_sec=300),
            runner=runner,
            measure_callbacks=[*MeasureCallback.create("default"), KillAWorker()],
            cost_model="random",
            strategy="replay-trace",
            num_tuning_cores=1,
        )
        seconds = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
        pool.close()
        offline = tracker.summary()["keys"][fleet.key]["offline"]
    print(f"{offline} worker lost; microseconds of each trial:", *(f"{each * 1e6:.1f}" for each in seconds))
    if not (offline == 1 and len(seconds) == TRIALS and all(0 < each < 1 for each in seconds)):
        raise SystemExit("not every trial was timed")


if __name__ == "__main__":
    main()
