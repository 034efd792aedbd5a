"""A runner for TVM's MetaSchedule on a pool. Importing this imports TVM."""

import importlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...common.errors import FleetError, FunctionNotFoundError
from ..operations.python.timing import TimingOptions
from ..session import Session
from .blocking import Pool

_runners: Any = importlib.import_module("tvm.s_tir.meta_schedule.runner")
_derived_object: Any = importlib.import_module("tvm.ir.utils").derived_object


def runner_on(pool: Pool, evaluator_config: Any) -> Any:
    config = evaluator_config or _runners.EvaluatorConfig()
    options = TimingOptions(number=config.number, repeat=config.repeat, min_repeat_ms=config.min_repeat_ms)
    if config.enable_cpu_cache_flush:
        options["f_preproc"] = "cache_flush_cpu_non_first_arg"

    def start(trial: Any) -> Any:
        tensors = [(str(each.dtype), [*map(int, each.shape)]) for each in trial.args_info]
        return _Trial(pool.submit(_measure, Path(trial.artifact_path), str(trial.device_type), tensors, options))

    @_derived_object
    class PoolRunner(_runners.PyRunner):
        def run(self, runner_inputs: list[Any]) -> list[Any]:
            return [*map(start, runner_inputs)]

    return PoolRunner()


@_derived_object
class _Trial(_runners.PyRunnerFuture):
    def __init__(self, future: Future[list[float]]) -> None:
        self.future = future

    def done(self) -> bool:
        return self.future.done()

    def result(self) -> Any:
        try:
            return _runners.RunnerResult(self.future.result(), None)
        except FleetError as error:
            return _runners.RunnerResult(None, f"{type(error).__name__}: {error}")


def _measure(
    session: Session, artifact: Path, device: str, tensors: list[tuple[str, list[int]]], options: TimingOptions
) -> list[float]:
    device = "cpu" if device == "llvm" else device
    session.upload(artifact, f"trial/{artifact.name}")
    module = session.load_module(f"trial/{artifact.name}")
    timing = module.time_evaluator("main", device, **options)(*(_random(session, *each, device) for each in tensors))
    session.remove("trial")
    return list(timing.results)


def _random(session: Session, dtype: str, shape: list[int], device: str) -> Any:
    """Returns a random tensor. The device fills it if it can, since sending it may take longer than the trial."""
    try:
        fill = session.get_function("tvm.contrib.random.random_fill_for_measure")
    except FunctionNotFoundError:
        numpy = importlib.import_module("numpy")
        return session.tensor(numpy.random.default_rng().uniform(1, 10, shape).astype(dtype), device)
    fill(tensor := session.empty(shape, dtype, device))
    return tensor
