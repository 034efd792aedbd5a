"""The process between `fleetrpc lease` and its script, which must not go on using a device that was given back.

It stops all that the script started: when the script ends, when it is terminated, and when the holder dies.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from ...common.system.interpreter import module_command
from ...common.system.programs import CannotRunError, explain_exit, signal_name, start_program
from ..exit_codes import QUIET_SIGNALS, shell_code

STOPPERS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE_SECONDS = 5.0
_FLUSH_SECONDS = 0.5  # for the end of a pipeline, such as tee
_KILLS = 3
_WATCH_SECONDS = 0.05


def start(command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([*module_command(__name__), str(os.getpid()), *command], env=environment, close_fds=False)


def stop(reaper: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":  # where being terminated leaves it no time
        _stop_descendants(reaper.pid)
    reaper.terminate()


def on_signals(numbers: list[int], handler: Callable[[], None]) -> None:
    """One that is ignored, as under nohup, stays so."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda _number, _frame: handler())


def _run_script(holder: int, command: list[str]) -> int:
    stops: list[None] = []
    on_signals([signal.SIGINT], lambda: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the holder's only way to speak
    on_signals(STOPPERS, lambda: stops.append(None))
    reap_orphans = _adopt_orphans()
    script = start_program(command, Path(), os.environ, close_fds=False)
    while script.poll() is None and not stops and (sys.platform == "win32" or os.getppid() == holder):
        reap_orphans(script.pid)
        time.sleep(_WATCH_SECONDS)
    if (returncode := script.returncode) is not None:
        if returncode < 0 and (name := signal_name(-returncode)) not in QUIET_SIGNALS:
            print(f"fleetrpc: {command[0]} was killed by {name}", file=sys.stderr)
        elif cause := explain_exit(command[0], Path(), os.environ, returncode):
            print(f"fleetrpc: {cause}", file=sys.stderr)
        psutil.wait_procs(_descendants(os.getpid()), _FLUSH_SECONDS)
    _stop_descendants(os.getpid())
    return -signal.SIGTERM if returncode is None else returncode


def _adopt_orphans() -> Callable[[int], object]:
    """So that they can be found. Gives what collects the dead ones."""
    if sys.platform != "linux":
        return lambda _: None
    from ...common.system import processes

    processes.adopt_orphans()
    return lambda script: list(map(processes.reap, processes.children() - {script}))


def _stop_descendants(pid: int) -> None:
    """They are listed afresh each time, since a shell's traps start more."""
    for end in psutil.Process.terminate, *[psutil.Process.kill] * _KILLS:
        if not (family := _descendants(pid)):
            return
        for process in family:
            with contextlib.suppress(psutil.Error):
                end(process)
        psutil.wait_procs(family, _GRACE_SECONDS)


def _descendants(pid: int) -> list[psutil.Process]:
    """Daemons with a session of their own, such as adb's server, serve others too, and are left out."""
    with contextlib.suppress(psutil.Error):
        return list(filter(_is_in_our_session, psutil.Process(pid).children(recursive=True)))
    return []


def _is_in_our_session(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "win32" or os.getsid(process.pid) == os.getsid(0)
    return False


if __name__ == "__main__":
    try:
        sys.exit(shell_code(_run_script(int(sys.argv[1]), sys.argv[2:])))
    except CannotRunError as error:
        print(f"fleetrpc: {error}", file=sys.stderr)
        sys.exit(error.code)
