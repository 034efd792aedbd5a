"""Several workers from one command. Each is a process, since each adopts and kills its own orphans."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from ...common.system import processes

log = logging.getLogger("fleetrpc")

_RESTART_SECONDS = 1.0
_AFTER_ERROR_SECONDS = 10.0
_STOPPERS = (signal.SIGINT, signal.SIGTERM)


def run_workers(jobs: Sequence[Callable[[], None]], names: Sequence[str]) -> int:
    """Run each worker in a process of its own, and return the highest exit code.

    Signals to stop are passed on. A worker that dies is started again, unless all fail.
    """
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    running: dict[BaseProcess, int] = {}
    codes: dict[int, int] = {}
    stopping = False

    def start(index: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPERS)  # until the child is known, and has its own handlers
        if not stopping:
            process = context.Process(target=_run_worker, args=(jobs[index],), name=names[index])
            process.start()
            running[process] = index
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPERS)

    def pass_on(_number: int, _frame: object) -> None:
        nonlocal stopping
        stopping = True
        for process in running:
            process.terminate()

    for number in _STOPPERS:
        signal.signal(number, pass_on)
    for index in range(len(jobs)):
        start(index)
    due: dict[int, float] = {}
    while running or (not stopping and any(codes[index] < 0 for index in due)):
        ended = wait([process.sentinel for process in running], _RESTART_SECONDS if due else None)
        for process in [each for each in running if each.sentinel in ended]:
            process.join()
            index, code = running.pop(process), process.exitcode or 0
            codes[index] = code
            if code and not stopping:
                log.warning("worker %s ended with code %d", process.name, code)
                due[index] = time.monotonic() + (_AFTER_ERROR_SECONDS if code > 0 else 0)
        for index in [each for each, moment in due.items() if moment <= time.monotonic()]:
            del due[index]
            start(index)
    return max([0, *codes.values()])


def _run_worker(job: Callable[[], None]) -> None:
    os.setsid()  # or the terminal's Ctrl-C would reach it twice, which means "at once"
    processes.die_with_parent()
    for number in _STOPPERS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPERS)
    job()
