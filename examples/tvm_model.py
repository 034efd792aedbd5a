"""Compile a small model for the leased device, and run it with weights fetched by name. Needs fleetrpc[tvm]."""

import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm.contrib import tvmjs
from tvm.relax.frontend import nn

from fleetrpc.client import LocalFleet


class Model(nn.Module):
    def __init__(self):
        self.hidden, self.output = nn.Linear(64, 128, bias=False), nn.Linear(128, 10, bias=False)

    def forward(self, x):
        return self.output(nn.relu(self.hidden(x)))


model, parameters = Model().export_tvm({"forward": {"x": nn.spec.Tensor((1, 64), "float32")}})
random = np.random.default_rng(0)
weights = {name: random.standard_normal([*map(int, each.shape)], "float32") for name, each in parameters}
x = random.standard_normal((1, 64), "float32")

with tempfile.TemporaryDirectory() as folder, LocalFleet(workers=1) as fleet, fleet.connect() as tracker:
    tvmjs.dump_tensor_cache(weights, folder, encode_format="raw", show_progress=False)

    with tracker.request(fleet.key) as session:
        print("compiling for", session.targets["cpu"])
        tvm.compile(model, tvm.target.Target(session.targets["cpu"])).export_library(Path(folder, "model.tar"))
        session.upload(Path(folder, "model.tar"))
        vm = session.virtual_machine(session.load_module("model.tar"), "cpu")

        session.params.load(folder)
        arguments = session.tensor(x), *session.params.by_name(name for name, _ in parameters)
        expected = np.maximum(x @ weights["hidden.weight"].T, 0) @ weights["output.weight"].T
        np.testing.assert_allclose(vm["forward"](*arguments).numpy(), expected, rtol=1e-3)
        print("the model agrees with numpy:", vm.time_evaluator("forward", repeat=5, min_repeat_ms=20)(*arguments))
