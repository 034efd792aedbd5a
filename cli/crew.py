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

from ..common.errors import FleetError
from ..worker import processes
from .exit_codes import exit_for

log = logging.getLogger("fleetrpc")

_RESTART_SECONDS = 1.0
_STOPPERS = (signal.SIGINT, signal.SIGTERM)


def run_crew(jobs: Sequence[Callable[[], None]], names: Sequence[str]) -> int:
    """Signals are passed on. A member that is killed is started again. Gives the highest exit code."""
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    running: dict[BaseProcess, int] = {}
    stopping, worst = False, 0

    def start(index: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPERS)  # until the child is known, and has its own handlers
        if not stopping:
            process = context.Process(target=_member, args=(jobs[index],), name=names[index])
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
    while running:
        ended = wait([process.sentinel for process in running])
        for process in [each for each in running if each.sentinel in ended]:
            process.join()
            index, code = running.pop(process), process.exitcode or 0
            worst = max(worst, code)
            if code < 0 and not stopping:
                log.warning("worker %s was killed by signal %d; starting it again", process.name, -code)
                time.sleep(_RESTART_SECONDS)
                start(index)
    return worst


def _member(job: Callable[[], None]) -> None:
    os.setsid()  # or the terminal's Ctrl-C would reach it twice, which means "at once"
    processes.die_with_parent()
    for number in _STOPPERS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPERS)
    try:
        job()
    except (FleetError, OSError) as error:
        exit_for(error)
