"""Tune a matrix product with MetaSchedule's RPCRunner on two workers, and kill one of them on the way.

The runner leases with the fleet's token, so the tracker needs no --tvm-allow. Needs fleetrpc[tvm].
"""

import os
import tempfile

import psutil
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.measure_callback import MeasureCallback, PyMeasureCallback
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig, RPCConfig, RPCRunner

from fleetrpc.client import LocalFleet
from fleetrpc.client.tvm import create_session

TRIALS = 8


@derived_object
class KillAWorker(PyMeasureCallback):
    """After the first batch. TVM's runner does not repeat a trial that was running on a lost worker."""

    def apply(self, *_):
        for child in psutil.Process().children():
            if child.status() != psutil.STATUS_ZOMBIE and "--name=local-1" in child.cmdline():
                print("killing the worker local-1")
                child.kill()


def matrix_product():
    a, b, k = te.placeholder((32, 32), name="A"), te.placeholder((32, 32), name="B"), te.reduce_axis((0, 32), "k")
    return te.create_prim_func([a, b, te.compute((32, 32), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")])


def main():
    with tempfile.TemporaryDirectory() as folder, LocalFleet(workers=2) as fleet:
        os.environ["FLEETRPC_TOKEN"] = fleet.token
        with fleet.connect() as tracker, tracker.request(fleet.key) as session:
            target = tvm.target.Target(session.targets["cpu"])
        host, port = fleet.address.split(":")
        runner = RPCRunner(
            RPCConfig(host, int(port), fleet.key, session_timeout_sec=60),
            EvaluatorConfig(number=3, repeat=1, min_repeat_ms=10),
            f_create_session=create_session,
            max_workers=2,
        )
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
        with fleet.connect() as tracker:
            offline = tracker.summary()["keys"][fleet.key]["offline"]
    print(f"{offline} worker lost; microseconds of each trial:", *(f"{each * 1e6:.1f}" for each in seconds))
    if not (offline == 1 and len(seconds) == TRIALS and all(0 < each < 1 for each in seconds)):
        raise SystemExit("not every trial was timed")


if __name__ == "__main__":
    main()
