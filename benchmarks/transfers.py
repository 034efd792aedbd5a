"""A large file and a large array, each way."""

import functools
import os

import numpy as np
import tvm
from tvm import rpc

from . import peers
from .peers import MIB
from .report import compare, seconds, target

FILE_MIB, ARRAY_MIB = 256, 64


def run(lab):
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    session, remote = lab.request(), rpc.connect_tracker("127.0.0.1", peers.start_tvm(lab)).request("board")
    others = {name: peers.start(lab, name.lower()) for name in ("bare", "gRPC", "RPyC")}
    source, copy, array, kept = lab.folder / "source", lab.folder / "copy", np.ones(ARRAY_MIB * MIB, np.uint8), {}
    source.write_bytes(os.urandom(MIB) * FILE_MIB)

    def race(title, mib, least, method, arguments, ours, tvms):
        works = {name: functools.partial(getattr(peer, method), *arguments) for name, peer in others.items()}
        works = {"bare": works.pop("bare"), "fleetrpc": ours, "TVM": tvms, **works}

        def rate(name):
            # Memory that another contender has just freed can be slow to touch. TVM is too slow to notice.
            for _ in range(1 if name == "TVM" else 3):
                copy.unlink(missing_ok=True)
                os.sync()  # or one contender would wait for the disk to take another's file
                took = seconds(works[name])
            return mib / took

        rates = compare(title, "MiB/s", {name: functools.partial(rate, name) for name in works}, 5)
        target("the share of the bare rate", rates["fleetrpc"] / rates["bare"], least=least)

    uploads = (lambda: session.upload(source)), lambda: remote.upload(str(source))
    race(f"{FILE_MIB} MiB file, up", FILE_MIB, 0.7, "upload", [source], *uploads)
    downloads = (lambda: session.download("source", copy)), lambda: copy.write_bytes(remote.download("source"))
    race(f"{FILE_MIB} MiB file, down", FILE_MIB, 0.7, "download", [copy, FILE_MIB * MIB], *downloads)
    puts = (
        (lambda: kept.update(ours=session.tensor(array))),
        lambda: kept.update(tvms=tvm.runtime.tensor(array, remote.cpu())),
    )
    race(f"{ARRAY_MIB} MiB array, up", ARRAY_MIB, 0.75, "put", [array], *puts)
    race(f"{ARRAY_MIB} MiB array, down", ARRAY_MIB, 0.75, "get", [array.nbytes], kept["ours"].numpy, kept["tvms"].numpy)
