"""The process that loads user code once, and makes a session process ahead of each lease.

It is the parent of all that sessions start, so it can prove them dead. When the supervisor goes, even
by SIGKILL, its standard input closes, and it kills them and exits.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Generator
from typing import NoReturn

from ...common.system import processes
from ...common.system.interpreter import module_command
from ...common.wire.schema import Message, from_plain
from .. import ipc
from ..session import process as session
from ..session.fork_safety import ForkSafety
from ..session.warm_up import warm_up_tls
from .in_environment import exec_session
from .inherited_files import InheritedFiles
from .isolation import Isolation, NoIsolation
from .programs import Programs


class Template:
    def __init__(self, recipe: ipc.Recipe) -> None:
        self._recipe = recipe
        self._supervisor = socket.socket(fileno=recipe.socket_fd)
        user = recipe.user
        self._isolation = Isolation(user, recipe) if user else NoIsolation()
        self._programs = Programs(recipe.launches_fd, self._isolation)
        self._commands = os.dup(0)
        with open(os.devnull) as nothing:  # user code must not read the commands
            os.dup2(nothing.fileno(), 0)
        self._session: int | None = None
        self._serve: Callable[[bool], NoReturn] | None = None
        self._wakers: tuple[socket.socket, ...] = ()
        self._keep: set[int] = set()
        self._obstacle = ""  # to forking
        self._environment: ipc.UseEnvironment | None = None  # of the present lease
        self._undo_at_sweep = contextlib.ExitStack()

    def load(self) -> None:
        safety = ForkSafety()
        self._serve = session.prepare(self._recipe, self._supervisor, safety)
        self._obstacle = safety.obstacle()
        self._keep = processes.children()  # helpers that a preload started

    def run(self) -> None:
        inherited = InheritedFiles()
        child_died, wake = self._wakers = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda _number, _frame: None)
        signal.signal(signal.SIGINT, lambda _number, _frame: None)  # programs would inherit an ignored signal
        while True:
            ready = _await_input([self._commands, child_died.fileno(), *self._programs.watched])
            if child_died.fileno() in ready:
                child_died.recv(4096)
                self._reap()
            elif self._commands not in ready:
                self._programs.serve(ready[0])
            elif not (command := os.read(self._commands, 1)):
                return
            elif command == ipc.SWEEP:
                self._sweep(inherited)
            elif command in (ipc.KILL, ipc.KILL_ALL):
                self._kill_within_lease(inherited, with_programs=command == ipc.KILL_ALL)
            elif command == ipc.TERMINATE:
                self._terminate_programs()
            elif command == ipc.STOP_PROGRAMS:
                self._stop_programs()
            elif command == ipc.USE:
                self._use(ipc.read(self._commands, Message))
            elif command == ipc.PREPARE_TLS:
                warm_up_tls()
            elif command == ipc.SPAWN and self._obstacle:
                ipc.report(self._supervisor, ipc.CannotFork(self._obstacle))
            elif command == ipc.SPAWN:
                self._spawn(announce=True)

    def _use(self, order: Message) -> None:
        if isinstance(order, ipc.UseEnvironment):
            self._environment = order
            self._isolation.show(order)
        elif isinstance(order, ipc.UseDevices):
            self._undo_at_sweep.enter_context(_using(order))
        ipc.report(self._supervisor, ipc.Swept([]))

    def _spawn(self, *, announce: bool) -> None:
        with self._isolation.inside():
            self._session = os.fork()
            if not self._session:
                self._become_session(announce=announce)

    def _become_session(self, *, announce: bool) -> NoReturn:
        try:
            self._isolation.stay_inside()
            self._isolation.set_environment()
            os.setsid()
            processes.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # until it has a call to interrupt
            os.close(self._commands)
            self._programs.close_in_fork()
            for sock in self._wakers:
                sock.close()
            if self._environment and self._environment.venv:
                exec_session(self._recipe, self._environment.venv, self._environment.variables)
            if self._serve:
                self._serve(announce)
            os.execv(sys.executable, [*module_command(session.__name__, "-u"), sys.argv[1]])
        except ConnectionError:
            pass  # the supervisor is stopping
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (dead := os.waitpid(-1, os.WNOHANG))[0]:
                self._keep.discard(dead[0])
                if dead[0] == self._isolation.holder:
                    self._isolation.forget()
                if dead[0] == self._session:
                    ipc.report(self._supervisor, ipc.Exited(os.waitstatus_to_exitcode(dead[1])))
                self._programs.note_exit(dead[0], os.waitstatus_to_exitcode(dead[1]))

    def _terminate_programs(self) -> None:
        """Ask the lease's programs to end.

        The session process is frozen first, so that it answers no more calls but keeps its programs' pipes open.
        """
        if self._session:
            processes.kill(self._session, signal.SIGSTOP)
        processes.terminate_all(self._find_programs)

    def _stop_programs(self) -> None:
        processes.terminate_all(self._find_programs)
        self._reap()
        survivors = processes.kill_all(self._find_programs)
        self._programs.forget_all()
        ipc.report(self._supervisor, ipc.Swept(survivors))

    def _find_programs(self) -> list[int]:
        ours = processes.children() - self._keep
        family = [pid for child in ours for pid in (child, *processes.descendants(child))]
        return [pid for pid in family if pid not in (self._session, self._isolation.holder)]

    def _kill_session(self) -> None:
        if self._session:
            processes.kill_group(self._session)
            processes.kill(self._session)
            self._session = None
        # A session that died early leaves its data sockets here, and the next must not find them.
        with contextlib.suppress(BlockingIOError):
            while self._supervisor.recv(4096, socket.MSG_DONTWAIT):
                pass

    def _kill_within_lease(self, inherited: InheritedFiles, *, with_programs: bool) -> None:
        session = {self._session}
        self._kill_session()
        if with_programs:
            self._programs.forget_all()
        survivors = processes.kill_all(self._find_programs if with_programs else lambda: processes.children() & session)
        inherited.restore()
        ipc.report(self._supervisor, ipc.Swept(survivors))

    def _sweep(self, inherited: InheritedFiles) -> None:
        self._programs.forget_all()
        self._kill_session()
        self._isolation.forget()
        self._environment = None
        self._undo_at_sweep.close()
        # It only waits, so it can be born while the last one dies, unless it must mount the next lease's folders.
        if self._serve and not self._recipe.user:
            self._spawn(announce=False)
        survivors = processes.sweep({*self._keep, self._session or 0})
        inherited.restore()
        ipc.report(self._supervisor, ipc.Swept(survivors, self._session))


@contextlib.contextmanager
def _using(devices: ipc.UseDevices) -> Generator[None]:
    """The template takes them itself, and so all that it starts inherits them."""
    variables = {name: os.environ.get(name) for name in devices.variables}
    os.environ.update(devices.variables)
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux":
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, devices.cpus)
        yield
    for name, value in variables.items():
        del os.environ[name]
        os.environ.update({} if value is None else {name: value})


def _await_input(descriptors: list[int]) -> list[int]:
    poller = select.poll()
    for each in descriptors:
        poller.register(each, select.POLLIN)
    return [each for each, _ in poller.poll()]


def main() -> NoReturn:
    processes.adopt_orphans()
    for number in signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM:  # under nohup, programs would inherit them ignored
        signal.signal(number, signal.SIG_DFL)
    recipe = from_plain(ipc.Recipe, json.loads(sys.argv[1]))
    template = Template(recipe)
    try:
        if recipe.fork:
            template.load()
        with contextlib.suppress(ConnectionError):
            template.run()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        processes.sweep()
        os._exit(1)  # without waiting for a preload's threads


if __name__ == "__main__":
    main()
