"""Time an ONNX Runtime model on a worker's CPU, with no TVM. Needs onnx here and onnxruntime on the worker."""

import numpy as np
from onnx import numpy_helper, parser

from fleetrpc.client import LocalFleet

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
layer (float[8, 512] x) => (float[8, 512] y) {
    product = MatMul(x, weight)
    y = Relu(product)
}
"""

RUNNER = """
import os
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])  # set by request(threads=...)
model = onnxruntime.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"])

def run(x):
    return model.run(None, {"x": x})[0]
"""

random = np.random.default_rng(0)
weight, x = random.standard_normal((512, 512), "float32"), random.standard_normal((8, 512), "float32")
model = parser.parse_model(MODEL)
model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))

with LocalFleet(workers=1) as fleet, fleet.connect() as tracker, tracker.request(fleet.key, threads=1) as session:
    session.upload(model.SerializeToString(), "model.onnx", cache=True)
    runner = session.load_module(source=RUNNER)
    np.testing.assert_allclose(runner["run"](x), np.maximum(x @ weight, 0), atol=1e-3)
    timing = runner.time_evaluator("run", repeat=5, min_repeat_ms=20)(x)
    print(f"the model agrees with numpy: {timing}, on {timing.threads} thread")
