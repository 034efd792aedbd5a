"""The process between `fleetrpc lease` and its script, which must not go on using a device that was given back.

It stops all that the script started when it is terminated, and also when the holder dies, even by SIGKILL.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import psutil

from .exit_codes import shell_code

STOPPERS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE_SECONDS = 5.0
_WATCH_SECONDS = 0.05


def start(command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, "-m", __name__, str(os.getpid()), *command], env=environment)


def stop(keeper: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":  # where being terminated leaves it no time
        _stop_descendants(keeper.pid)
    keeper.terminate()


def on_signals(numbers: list[int], handler: Callable[[], None]) -> None:
    """One that is ignored, as under nohup, stays so."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda _number, _frame: handler())


def _keep(holder: int, command: list[str]) -> int:
    stops: list[None] = []
    on_signals([signal.SIGINT], lambda: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the holder's only way to speak
    on_signals(STOPPERS, lambda: stops.append(None))
    reap_orphans = _adopt_orphans()
    script = subprocess.Popen(command)
    while not stops and (sys.platform == "win32" or os.getppid() == holder):
        if script.poll() is not None and not stops:
            return script.returncode
        reap_orphans(script.pid)
        time.sleep(_WATCH_SECONDS)
    _stop_descendants(os.getpid())
    return -signal.SIGTERM


def _adopt_orphans() -> Callable[[int], object]:
    """So that they can be found. Gives what collects the dead ones."""
    if sys.platform != "linux":
        return lambda _: None
    from ..worker import processes

    processes.adopt_orphans()
    return lambda script: list(map(processes.reap, processes.children() - {script}))


def _stop_descendants(pid: int) -> None:
    """Daemons with a session of their own, such as adb's server, serve others too, and stay."""
    with contextlib.suppress(psutil.Error):
        family = list(filter(_is_in_our_session, psutil.Process(pid).children(recursive=True)))
        for end in psutil.Process.terminate, psutil.Process.kill:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    end(process)
            _, family = psutil.wait_procs(family, _GRACE_SECONDS)


def _is_in_our_session(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "win32" or os.getsid(process.pid) == os.getsid(0)
    return False


if __name__ == "__main__":
    try:
        sys.exit(shell_code(_keep(int(sys.argv[1]), sys.argv[2:])))
    except OSError as error:
        print(f"fleetrpc: cannot run {sys.argv[2]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
