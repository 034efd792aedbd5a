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


def openers(gpus):
    return [int(pid) for pid, word in gpus.log() if word == "context"]


def test_each_session_finds_its_context_open(lab, gpus):
    worker = gpus.start_worker("--warm-gpu")
    for _ in range(2):
        with lab.request() as session:
            assert session.get_function("evaluate")("os.getpid()") == openers(gpus)[-1]
    assert "--no-fork" not in worker.err


def test_no_context_is_opened_while_a_lease_is_held(lab, gpus):
    gpus.start_worker("--warm-gpu")
    lab.request().close()
    session = lab.request()
    session.load_module(source=fake_gpu.LAUNCHER).time_evaluator("launch")(1000)
    assert len(openers(gpus)) == 2


def test_pytorch_is_imported_once_and_warmed_in_each_session(lab, gpus):
    (gpus.folder / "torch.py").write_text(TORCH + "torch.importer = __import__('os').getpid()")
    gpus.start_worker("--warm-gpu", hidden=(), env={"PYTHONPATH": str(gpus.folder)})
    lab.request().close()
    evaluate = lab.request().get_function("evaluate")
    assert evaluate("sys.modules['torch'].importer == os.getppid()")
    assert evaluate("sys.modules['torch'].ones.call_count") == 1


def test_a_gpu_worker_that_is_not_warm_gives_a_hint(lab, gpus):
    gpus.start_worker("--gpus", 0, state=None).says("--warm-gpu does that ahead")


def test_workers_that_share_a_gpu_cannot_warm_it(lab):
    assert "would disturb" in lab.run("worker", "--count", 2, "--warm-gpu").err


def test_a_gpu_that_admits_one_process_is_left_for_commands(lab, gpus):
    gpus.set(compute_mode=3)
    assert "EXCLUSIVE_PROCESS" in gpus.start_worker("--warm-gpu").err
    lab.request()
    assert openers(gpus) == []
