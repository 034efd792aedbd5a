import asyncio
import gc
import os
import signal
import threading

import psutil
import pytest
from hypothesis import settings

from lab import Lab, is_alive, until

settings.register_profile("repeatable", deadline=None, derandomize=True, database=None)
settings.register_profile("exploring", deadline=None, derandomize=False, database=None, print_blob=True)
settings.load_profile("repeatable")  # unless --hypothesis-profile names the other


def pytest_configure():
    """Under nohup, or as a background job, these signals are ignored, and every child would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGHUP, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # a handler is not inherited, and the suite still survives


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section("left out on this machine", yellow=True)
        for report in skipped:
            terminalreporter.line(f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Nothing of the developer's own set-up is read or written."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("FLEETRPC_", "TVM_"))]:
            patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or every child would compile the project anew
        for kind in "CONFIG", "STATE", "CACHE":
            patch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
        yield


def _resources():
    process = psutil.Process()
    children = {child.pid for child in process.children() if is_alive(child.pid)}
    threads = {thread for thread in threading.enumerate() if "pytest_timeout" not in thread.name}
    if any(thread.name == "fleetrpc" for thread in threads):  # its name look-ups' threads end with it
        threads = {thread for thread in threads if not thread.name.startswith("asyncio_")}
    return children, threads, process.num_fds() - sum(lab.idle_connections() for lab in Lab.open_labs)


@pytest.fixture(scope="session", autouse=True)
def no_default_event_loop():
    """The pytest-asyncio that fits our lowest dependencies would make one and leave it open."""
    asyncio.set_event_loop(None)


@pytest.fixture(autouse=True)
def no_leaks():
    children, threads, descriptors = _resources()

    def leaked():
        now = _resources()
        return [leak for leak in (now[0] - children, now[1] - threads, max(0, now[2] - descriptors)) if leak]

    yield
    if leaked():
        gc.collect()
        until(lambda: not leaked(), f"leaks to end: {leaked()}", seconds=10)
