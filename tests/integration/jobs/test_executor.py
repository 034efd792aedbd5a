"""A pool as a `concurrent.futures.Executor`."""

import asyncio
import collections
import dataclasses
import os
import threading
import types

import numpy as np
import pytest

from fleetrpc.client import UnsendableError, aio
from lab import TOKEN


@dataclasses.dataclass
class Fit:
    weights: np.ndarray
    names: set


@pytest.fixture(params=[False, True], ids=["a lease for each", "reuse"])
def executor(shared_lab, request):
    with shared_lab.client.pool("board", reuse=request.param) as pool, pool.executor() as executor:
        yield executor


def test_functions_run_on_the_device(executor):
    assert list(executor.map(lambda x: (x * x, os.environ["FLEETRPC_WORKER_NAME"]), [2, 3])) == [(4, "w1"), (9, "w1")]


def test_a_result_of_the_users_class_is_a_copy_that_outlives_the_lease(executor):
    fit = executor.submit(Fit, np.ones(2), names={"a"}).result()
    assert type(fit) is Fit
    assert (fit.weights.tolist(), fit.names) == ([1, 1], {"a"})


def test_a_result_that_cannot_be_copied_is_refused(executor):
    with pytest.raises(UnsendableError, match="holds a lock"):
        executor.submit(lambda: threading.Lock()).result()


def test_an_exception_is_the_futures(executor):
    assert isinstance(executor.submit(divmod, 1, 0).exception(), ZeroDivisionError)


def test_shutting_down_waits_and_then_refuses_more(executor):
    future = executor.submit(abs, -1)
    executor.shutdown()
    assert future.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, -1)


async def test_run_in_executor(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.pool("board") as pool:
        assert await asyncio.get_running_loop().run_in_executor(pool.executor(), pow, 2, 5) == 32


def test_ordinary_objects_of_pythons_and_numpys_are_copied(executor):
    values = [range(3), slice(1), collections.deque([1], 2), types.SimpleNamespace(a=1), np.array(["a"], object)]
    values.append(np.dtype("float32"))
    assert repr(executor.submit(list, values).result()) == repr(values)
