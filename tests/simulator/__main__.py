"""Runs seeds, each in a fork of its own, on all cores: python -m tests.simulator"""

import argparse
import gc
import itertools
import multiprocessing
import os
import re
import secrets
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from . import planted, stand_ins
from .world import Violation, world

_TRACE_LINES = 40
_MEMORY_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def run_seed(seed, folder, is_verbose):
    """Returns the simulated seconds, the promise that was broken or None, and the text to print."""
    from . import scenario

    gc.disable()  # a collection would run finalizers at a moment that the seed does not decide
    stand_ins.replace_the_rest()
    promise = detail = None
    try:
        scenario.run(seed, folder)
    except Violation as violation:
        promise, detail = violation.args
    except BaseException:
        promise, detail = "no internal error", traceback.format_exc()
    text = "".join(map(_line, world.trace if is_verbose else _short_trace(detail or "")))
    text = text.replace(str(folder), "") if is_verbose or promise else ""
    if promise:
        text += f"seed {seed} breaks the promise that {promise}: {detail}\n"
        text += f"replay it with: python -m tests.simulator --seed {seed}\n\n"
    return world.now, promise, text.encode(errors="backslashreplace").decode()


def _short_trace(detail):
    """The faults, and the latest events that name a lease, a worker or a piece of work which the failure names."""
    names = re.findall(r"\b(?:[0-9a-f]{12}|w\d|work-\d+)\b", detail)
    events = [each for each in world.trace if not each[3]]
    related = [each for each in events if not names or any(name in each[1] + each[2] for name in ["FAULT", *names])]
    return related[-_TRACE_LINES:]


def _line(event):
    when, who, text, _ = event
    return f"{when:10.3f}  {'' if text.startswith('FAULT') else who:12} {text[:200]}\n"


def _run_in_fork(seed_and_verbosity):
    seed, is_verbose = seed_and_verbosity
    receiving, sending = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(dir=_MEMORY_FOLDER) as folder, receiving:
        with sending:
            if not (child := os.fork()):
                try:
                    sending.send(run_seed(seed, Path(folder), is_verbose))
                finally:
                    os._exit(0)
        try:
            return receiving.recv()
        finally:
            os.waitpid(child, 0)


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--seed", type=int, help="replay this seed, and print all that happens")
    choice.add_argument("--seeds", type=int, default=200, help="run the seeds from 1 to this")
    choice.add_argument("--hours", type=float, help="run fresh seeds until so much time has been simulated")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    parser.add_argument("--plant", choices=planted.FAULTS, help="put this fault in, and look for its own promise")
    return parser.parse_args()


def main():
    options = _arguments()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of texts depends on it
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    stand_ins.replace_clocks()
    if options.plant:
        planted.plant(options.plant)
    from . import scenario  # noqa: F401 - so that no fork has to import the product

    gc.freeze()
    if options.seed is not None:
        seeds = iter([options.seed])
    else:
        seeds = itertools.count(secrets.randbelow(10**12)) if options.hours else iter(range(1, options.seeds + 1))
    hours, runs, broken = 0, 0, Counter()
    with multiprocessing.get_context("fork").Pool() as pool:
        while hours < (options.hours or float("inf")) and (batch := list(itertools.islice(seeds, 200))):
            for seconds, promise, text in pool.imap(_run_in_fork, [(each, options.seed is not None) for each in batch]):
                hours, runs = hours + seconds / 3600, runs + 1
                broken.update([promise] if promise else [])
                print(text, end="", flush=True)
                is_sought = promise and (not options.plant or planted.FAULTS[options.plant].promise in promise)
                if is_sought and not options.keep_going:
                    return 1
    print(f"{runs} seeds, {hours:.1f} simulated hours, {broken.total()} failures", *broken.items(), sep="\n")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
