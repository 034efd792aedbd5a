"""Small calls of a Python function, one at a time and many together."""

import functools

import rpyc
from tvm import rpc

from . import peers
from .report import compare, seconds, target


def run(lab):
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    scale = lab.request().get_function("scale")
    remote = rpc.connect_tracker("127.0.0.1", peers.start_tvm(lab)).request("board")
    others = {name: peers.start(lab, name.lower()) for name in ("gRPC", "RPyC", "bare")}
    calls = {
        "TVM": functools.partial(remote.get_function("rpc.test.addone"), 1),
        "fleetrpc": functools.partial(scale, 1),
        **{name: peer.call for name, peer in others.items()},
    }
    times = compare(
        "One small call", "us", {name: lambda call=call: 1e6 * seconds(call, 3000) for name, call in calls.items()}, 15
    )
    target("the time against TVM's", times["fleetrpc"] / times["TVM"], most=1.25)

    def grpc_futures():
        return [each.result() for each in [others["gRPC"]._echo.future(b"1") for _ in range(200)]]

    def rpyc_async():
        return [each.value for each in list(map(rpyc.async_(others["RPyC"].echo), range(200)))]

    rates = compare(
        "Many small calls",
        "calls/s",
        {
            "TVM, one by one": lambda: 1 / seconds(calls["TVM"], 5000),
            "fleetrpc, map": lambda: 200_000 / seconds(lambda: list(scale.map(range(200_000)))),
            "gRPC, futures": lambda: 200 / seconds(grpc_futures, 5),
            "RPyC, async": lambda: 200 / seconds(rpyc_async, 5),
        },
    )
    target("the rate against TVM's", rates["fleetrpc, map"] / rates["TVM, one by one"], least=8)
