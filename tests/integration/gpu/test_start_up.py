"""Sessions that are forked, and warm, on a worker with a GPU."""

import fake_gpu

# As much of a CUDA build of PyTorch as tvm-ffi touches when it is imported.
TORCH = """
import ctypes, sys, types
from unittest.mock import MagicMock
torch = sys.modules["torch"] = MagicMock(__spec__=__spec__, __version__="2.11.0")
torch.version.cuda = "13.0"
torch.cuda.is_available = lambda: ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
torch.Tensor = type("Tensor", (), {"__dlpack_c_exchange_api__": None})
torch.dtype = type("dtype", (), {})
"""


def test_a_preload_that_opens_cuda_is_named_and_still_works(lab, gpus):
    (lab.folder / "model.py").write_text(fake_gpu.LAUNCHER + "launch(1)")
    worker = gpus.start_worker("--preload", "model.py")
    assert "--preload model.py initialised CUDA" in worker.err
    lab.request().load_module(source=fake_gpu.LAUNCHER)["launch"](1)


def test_tvm_beside_pytorch_does_not_stop_forking(lab, gpus):
    (gpus.folder / "torch.py").write_text(TORCH)
    worker = gpus.start_worker(env={"PYTHONPATH": str(gpus.folder)})
    session = lab.request()
    assert "tvm" in session.versions
    assert "--no-fork" not in worker.err
    assert session.get_function("evaluate")("sys.modules['torch'].cuda.is_available()")
