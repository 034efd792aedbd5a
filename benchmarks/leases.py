"""Request, connect, make one call, close: with tokens, and a fresh process for each lease."""

import psutil
from tvm import rpc
from tvm.s_tir.meta_schedule.arg_info import TensorInfo
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig, RPCConfig, RPCRunner, RunnerInput

import tvm_peers

from . import peers
from .report import compare, seconds, target


def cycle(tracker, key):
    with tracker.request(key) as session:
        session.get_function("scale")(1)


def run(lab):
    lab.start_tracker(*tvm_peers.OPEN, heartbeat=5)
    with_tvm = lab.start_worker("with-tvm", hidden=())
    base = lab.start_worker("base", key="base", hidden=["tvm", "tvm_ffi", "numpy"])
    ports = {"TVM": peers.start_tvm(lab), "fleetrpc": lab.tracker.port}
    theirs, ours = (rpc.connect_tracker("127.0.0.1", port) for port in ports.values())
    times = compare(
        "Lease cycle",
        "ms",
        {
            "TVM": lambda: 1e3 * seconds(lambda: theirs.request("board").get_function("rpc.test.addone")(1), 5),
            "fleetrpc": lambda: 1e3 * seconds(lambda: cycle(lab.client, "base"), 100),
            "fleetrpc, worker with TVM": lambda: 1e3 * seconds(lambda: cycle(lab.client, "board"), 100),
            "TVM client on fleetrpc": lambda: (
                1e3 * seconds(lambda: ours.request("board").get_function("scale")(1), 100)
            ),
        },
    )
    target("the speed-up over TVM", times["TVM"] / times["fleetrpc"], least=15)
    target("that of a TVM client", times["TVM"] / times["TVM client on fleetrpc"], least=15)
    profile("fleetrpc", lab, base, lambda: cycle(lab.client, "base"))
    profile("a TVM client", lab, with_tvm, lambda: ours.request("board").get_function("scale")(1))
    attaching(lab)
    for suffix, least in (".so", 6), (".tar", 2.5):
        tvm_peers.add_one().export_library(path := lab.folder / f"tvm_tmp_mod{suffix}")
        times = compare(
            f"RPCRunner trial, {suffix}", "ms", {name: trial(lab, port, path) for name, port in ports.items()}
        )
        target("the speed-up over TVM", times["TVM"] / times["fleetrpc"], least=least)


def attaching(lab):
    lab.start_worker("held", key="held", hidden=["tvm", "tvm_ffi", "numpy"])
    lease = lab.client.acquire("held", duration=3600)

    def attach():
        with lab.client.attach(lease) as session:
            session.get_function("scale")(1)

    contenders = {
        "a fresh lease": lambda: 1e3 * seconds(lambda: cycle(lab.client, "base"), 100),
        "attaching to a held one": lambda: 1e3 * seconds(attach, 100),
    }
    fresh, attached = compare("One call, with opening and closing", "ms", contenders).values()
    target("attaching's share of a fresh lease's time", attached / fresh, most=1)


def profile(name, lab, worker, work, times=500):
    supervisor = psutil.Process(worker.pid)
    (template,) = supervisor.children()
    parts = {"client": psutil.Process(), "tracker": psutil.Process(lab.tracker.pid), "supervisor": supervisor}

    def spent():
        own = {part: sum(process.cpu_times()[:2]) for part, process in (parts | {"fork": template}).items()}
        return own | {"session's start, call and exit": sum(template.cpu_times()[2:4])}

    before, _, after = spent(), seconds(work, times), spent()
    shares = (f"{part} {1e3 * (after[part] - before[part]) / times:.1f}" for part in before)
    print(f"  ms of CPU in a cycle of {name}: {', '.join(shares)}")


def trial(lab, port, path):
    runner = RPCRunner(RPCConfig("127.0.0.1", port, "board"), EvaluatorConfig(number=1, repeat=1, min_repeat_ms=0))
    lab.closing.callback(runner.pool.shutdown)
    inputs = [RunnerInput(str(path), "cpu", [TensorInfo("float32", (1024,))] * 2)]

    def once():
        result = runner.run(inputs)[0].result()
        assert result.error_msg is None, result.error_msg

    return lambda: 1e3 * seconds(once, 8)
