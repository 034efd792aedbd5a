"""The process between `fleetrpc lease` and its script, which must not go on using a device that was given back.

It stops all that the script started: when the script ends, when it is terminated, and when the holder dies.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...common.system import processes
from ...common.system.interpreter import module_command
from ...common.system.programs import CannotRunError, explain_exit, signal_name, start_program
from ..exit_codes import QUIET_SIGNALS, shell_code

STOPPERS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_FLUSH_SECONDS = 0.5  # for the end of a pipeline, such as tee
_WATCH_SECONDS = 0.05


def start(command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([*module_command(__name__), str(os.getpid()), *command], env=environment, close_fds=False)


def stop(reaper: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":  # where being terminated leaves it no time
        _stop_descendants(reaper.pid)
    reaper.terminate()


def on_signals(numbers: list[int], handler: Callable[[], None]) -> None:
    """Call `handler` on each of these signals. A signal that is ignored, as under nohup, stays ignored."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda _number, _frame: handler())


def _run_script(holder: int, command: list[str]) -> int:
    stops: list[None] = []
    on_signals([signal.SIGINT], lambda: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the holder's only way to speak
    on_signals(STOPPERS, lambda: stops.append(None))
    processes.adopt_orphans()  # so that they can be found
    script = start_program(command, Path(), os.environ, close_fds=False)
    while script.poll() is None and not stops and (sys.platform == "win32" or os.getppid() == holder):
        for orphan in processes.children() - {script.pid} if sys.platform == "linux" else ():
            processes.reap(orphan)
        time.sleep(_WATCH_SECONDS)
    if (returncode := script.returncode) is not None:
        if returncode < 0 and (name := signal_name(-returncode)) not in QUIET_SIGNALS:
            print(f"fleetrpc: {command[0]} was killed by {name}", file=sys.stderr)
        elif cause := explain_exit(command[0], Path(), os.environ, returncode):
            print(f"fleetrpc: {cause}", file=sys.stderr)
        processes.wait_until(lambda: not _descendants(os.getpid()), _FLUSH_SECONDS)
    _stop_descendants(os.getpid())
    return -signal.SIGTERM if returncode is None else returncode


def _stop_descendants(pid: int) -> None:
    processes.terminate_all(lambda: _descendants(pid))
    processes.kill_all(lambda: _descendants(pid))


def _descendants(pid: int) -> list[int]:
    """Returns the running descendants of a process that are in this Unix session.

    Daemons with a session of their own, such as adb's server, serve others too, and so are left out.
    """
    running = filter(processes.is_running, processes.descendants(pid))
    return [each for each in running if sys.platform == "win32" or processes.is_in_session(each, os.getsid(0))]


if __name__ == "__main__":
    try:
        sys.exit(shell_code(_run_script(int(sys.argv[1]), sys.argv[2:])))
    except CannotRunError as error:
        print(f"fleetrpc: {error}", file=sys.stderr)
        sys.exit(error.code)
