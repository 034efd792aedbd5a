"""The stand-in's events are exact. Of the host's clock, only lower bounds are checked."""

import pytest

import c_kernels
import fake_gpu
from fleetrpc.client import ConfigError, RemoteError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FUNCTIONS = (
    fake_gpu.LAUNCHER
    + """
import time
def slow_to_launch():
    time.sleep(0.002)
    launch(20)
def launch_many(count):
    for _ in range(count):
        launch(1)
def wait_inside():
    launch(3000)
    synchronise()
def wait_inside_with_pythons_lock():
    launch(3000)
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
def on_two_streams(microseconds):
    launch(5)
    launch(microseconds, stream=1)
def on_two_gpus():
    launch(5)
    launch(50_000, stream=1, device=1)
def beside_work_of_the_host():
    on_two_streams(2000)
    time.sleep(0.003)
def briefly_on_two_gpus():
    launch(5)
    launch(10, stream=1, device=1)
def reset():
    launch(5)
    ctypes.CDLL("libcuda.so.1").fake_reset()
calls = []
def load_a_kernel_late():
    calls.append(None)
    if len(calls) == 2:
        synchronise()
    slow_to_launch()
def load_driver():
    ctypes.CDLL("libcuda.so.1").cuInit(0)
"""
)
COMPILED = """
#include <dlfcn.h>
EXPORT(on_own_stream) {
    int (*launch)(int, int, int) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "fake_launch");
    return launch(20000, 1, 0);
}
"""


def load(lab):
    return lab.request().load_module(source=FUNCTIONS)


@pytest.fixture
def module(lab, gpus):
    gpus.start_worker()
    return load(lab)


@pytest.fixture
def module_with_old_driver(lab, gpus):
    fake_gpu.build(gpus.folder, "-DOLD_DRIVER")
    gpus.start_worker()
    return load(lab)


@pytest.mark.parametrize(("stream", "device", "warmup"), [(0, 0, 1), (1, 0, 1), (0, 1, 1), (0, 0, 0)])
def test_the_host_clock_waits_for_the_gpu(module, stream, device, warmup):
    timing = module.time_evaluator("launch", number=2, repeat=2, warmup=warmup)(20_000, stream, device)
    assert timing.min >= 0.02
    assert timing.clock == "host"


def test_tvms_loop_is_not_trusted_with_a_kernel_on_its_own_stream(lab, gpus):
    gpus.start_worker(hidden=())
    module = c_kernels.load(lab.request(), c_kernels.build(lab.folder / "k.so", c_kernels.SOURCE + COMPILED))
    timing = module.time_evaluator("on_own_stream", number=2)()
    assert timing.min >= 0.02
    assert timing.loop == "python"


def test_timing_opens_no_context(module, gpus):
    timing = module.time_evaluator("load_driver", cache_flush_bytes=64)()
    assert gpus.log() == []
    assert timing.gpu_temperature is None


def test_a_kernels_fault_is_an_error_and_not_a_time(module):
    with pytest.raises(RemoteError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        module.time_evaluator("launch")(-1)


def test_the_gpu_clock_leaves_out_the_gaps_between_launches(module):
    timing = module.time_evaluator("slow_to_launch", clock="gpu", repeat=7)()
    assert timing.median == pytest.approx(20e-6, abs=1e-6)
    assert timing.clock == "gpu"
    assert "GPU clock" in str(timing)


def test_more_launches_than_the_queue_holds_are_timed_in_batches(module):
    timing = module.time_evaluator("launch_many", clock="gpu", number=12, repeat=7)(300)
    assert timing.median == pytest.approx(300e-6, abs=2e-6)


@pytest.mark.parametrize("name", ["wait_inside", "wait_inside_with_pythons_lock"])
def test_a_function_that_waits_for_the_gpu_does_not_deadlock(module, name):
    with pytest.warns(RuntimeWarning, match="includes the gaps between launches: the function waits"):
        timing = module.time_evaluator(name, clock="gpu", repeat=7)()
    assert timing.min >= 0.003


def test_a_driver_that_cannot_compile_the_hold_still_times(module, gpus):
    gpus.set(**{"no-jit": 1})
    with pytest.warns(RuntimeWarning, match="includes the gaps between launches: cuModuleLoadData failed"):
        assert module.time_evaluator("launch", clock="gpu", repeat=7)(1000).min >= 0.001


def test_the_gpu_clock_sees_other_streams(module):
    timing = module.time_evaluator("on_two_streams", clock="gpu", repeat=7)(30)
    assert timing.median == pytest.approx(30e-6, abs=1e-6)


@pytest.mark.parametrize(("name", "arguments"), [("on_two_streams", [50_000]), ("launch", [2, 1])])
def test_streams_that_an_old_driver_hides_are_timed_by_the_host(module_with_old_driver, name, arguments):
    with pytest.warns(RuntimeWarning, match="this is the host's time"):
        timing = module_with_old_driver.time_evaluator(name, clock="gpu", number=1, repeat=5)(*arguments)
    assert timing.min >= arguments[0] / 1e6
    assert timing.clock == "host"


def test_work_on_another_gpu_is_timed_by_the_host(module):
    with pytest.warns(RuntimeWarning, match="this is the host's time"):
        assert module.time_evaluator("on_two_gpus", clock="gpu", number=1, repeat=5)().min >= 0.05


def test_an_old_driver_warns_of_streams_that_not_even_the_host_sees(module_with_old_driver):
    with pytest.warns(RuntimeWarning, match="too short if the function has work on another stream|the host's time"):
        module_with_old_driver.time_evaluator("beside_work_of_the_host", clock="gpu", number=1, repeat=5)()


def test_brief_work_on_another_gpu_earns_a_warning(module):
    with pytest.warns(RuntimeWarning, match="too short if the function has work on another of the GPUs|the host's"):
        module.time_evaluator("briefly_on_two_gpus", clock="gpu", number=1, repeat=5)()


def test_a_kernel_that_is_loaded_late_does_not_spoil_the_timing(module):
    timing = module.time_evaluator("load_a_kernel_late", clock="gpu", repeat=7)()
    assert timing.median == pytest.approx(20e-6, abs=1.5e-6)


def test_timing_goes_on_after_a_reset_of_the_device(module):
    module["reset"]()
    assert module.time_evaluator("reset")().min > 0
    assert module.time_evaluator("launch", clock="gpu", repeat=7)(20).median == pytest.approx(20e-6, abs=1e-6)


def test_the_gpu_clock_refuses_a_function_that_uses_no_gpu(session):
    with pytest.raises(ConfigError, match="needs a function that runs on a CUDA GPU"):
        session.time_evaluator("scale", clock="gpu")(1)


def test_an_unknown_clock_is_refused(session):
    with pytest.raises(ConfigError, match='clock must be "host" or "gpu"'):
        session.time_evaluator("scale", clock="cuda")


def test_the_flush_is_on_the_gpu_and_off_the_clock(module, gpus):
    timing = module.time_evaluator("launch", clock="gpu", number=1, repeat=7, cache_flush_bytes=64 << 20)(5)
    assert timing.median == pytest.approx(5e-6, abs=1.5e-6)
    words = [word for _, word in gpus.log()]
    assert words.count("fill") >= 7
    assert words.count("allocate") == words.count("free") == 1


def test_a_result_tells_of_the_gpu(module):
    timing = module.time_evaluator("launch")(5)
    assert (timing.gpu_temperature, timing.gpu_clock_mhz) == (60, 1980)
    assert timing.throttled is False
    assert timing.shared is False


def test_a_result_says_that_the_gpu_was_throttled(module, gpus):
    gpus.set(throttle_reasons=0x20)
    assert "throttled" in str(module.time_evaluator("launch")(5))


def test_a_timing_on_a_shared_gpu_warns(module, gpus):
    gpus.start_outsider()
    with pytest.warns(RuntimeWarning, match="on w1: this may be too long: another process is using the GPU"):
        assert module.time_evaluator("launch")(5).shared


def test_a_result_of_jaxs_is_waited_for(session):
    module = session.load_module(
        source="""
        import sys, time, types
        sys.modules["jax"] = types.SimpleNamespace(block_until_ready=time.sleep)
        def dispatch(): return 0.02
        """
    )
    assert module.time_evaluator("dispatch", number=1)().min >= 0.02


def test_comparing_on_the_gpu_clock(lab, gpus):
    gpus.start_worker()
    session = lab.request()
    module = session.load_module(source=FUNCTIONS + "def old(): launch(400)\ndef new(): launch(100)")
    ratios = session.compare({"old": module["old"], "new": module["new"]}, clock="gpu")()
    assert ratios["new"].ratio == pytest.approx(0.25, abs=0.001)
