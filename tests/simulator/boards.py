"""The processes that a supervisor starts: its template, session processes, users' commands and the operator's hooks.

They speak worker/ipc.py to the real supervisor, run no code, and tell `truth` what they do.
"""

import asyncio
import contextlib
import hashlib
import io
import json
import math
import os
import signal
import tarfile
from pathlib import Path

from fleetrpc.common.errors import FleetError
from fleetrpc.common.files.entries import Entry
from fleetrpc.common.wire.framing import HEADER
from fleetrpc.common.wire.parts import HostShare
from fleetrpc.common.wire.schema import from_plain
from fleetrpc.common.wire.states import Outcome
from fleetrpc.common.wire.streams import Opened
from fleetrpc.worker import ipc, job_talk

from . import network
from .promises import CHECKPOINT, FOLLOWING, ONE_HOLDER
from .truth import truth
from .world import Host, Process, world

children = {}  # by pid


class Board(Host):
    def __init__(self, name):
        super().__init__(name)
        self.settings = None
        self.worker = None  # the product's, and its process
        self.process = None
        self.died = math.inf  # that process
        self.task = None
        self.fit_since = math.inf  # its first offer after anything that could quarantine it
        self.signals = 0
        self.deaths = []
        self.wipes = []
        self.forgettings = []  # when an admin asked for one
        self.stays_away = False  # for long, after its next death
        self.unfit_since = math.inf  # its probe has failed ever since, under that process
        self.warm_up_seconds = 0
        self.hook_seconds = 0.3
        self.flashing_seconds = 0.0  # which --before-lease takes beyond that
        self.failing_until = {}  # by hook
        self.stuck_until = 0  # a process will not die before then
        self.switched_off_by = None  # the hook, during a power cycle
        self.running = {}  # the hooks and users' work that are alive, as keys

    def is_failing(self, hook):
        return self.failing_until.get(hook, 0) > world.now

    def survivors(self):
        return [99] if self.stuck_until > world.now else []


class Child:
    """As `asyncio.subprocess.Process`."""

    def __init__(self):
        self.pid = next(world.numbers)
        self.parent = world.current
        self.board = self.parent.host
        self.returncode = None
        self._exited = asyncio.Event()
        children[self.pid] = self

    async def wait(self):
        await self._exited.wait()
        return self.returncode

    def signal(self, number):
        if number == signal.SIGKILL:
            self.exit(-number)

    def exit(self, code):
        if self.returncode is None:
            self.returncode = code
            self.board.running.pop(self, None)
            del children[self.pid]
            self.parent.soon(self._exited.set)
            self.ended()

    def ended(self):
        pass


class Hook(Child):
    lease = None

    def __init__(self, name, stdout, **_):
        super().__init__()
        self.name = name
        self.board.running[self] = None
        self._output = stdout
        self._boot = self.board.boot_id
        self._could_be_noted = not self.board.is_disk_full
        world.note(f"runs the hook {name}", is_detail=name == "probe")
        if name == "off":
            self.board.switched_off_by = self
        seconds = self.board.hook_seconds + (self.board.flashing_seconds if name == "before" else 0)
        world.after(world.about(seconds), self._finish)

    def is_known(self):
        """Whether the supervisor that is running can know that it was started."""
        return self.parent is world.current or self._could_be_noted

    def is_alive(self):
        return self._boot == self.board.boot_id

    def bars_an_offer(self):
        return self.is_alive() and self.is_known() and not (self.name == "probe" and self.parent is world.current)

    def _finish(self):
        if self.returncode is None and self.board.is_failing(self.name) and not self._output.closed:
            self._output.write(b"no board at %.1f" % world.now)
            if self.name == "probe":
                self.board.unfit_since = min(self.board.unfit_since, world.now)
            self.exit(1)
        elif self.returncode is None:
            self.board.unfit_since = math.inf
            if self.name == "on":
                self.board.switched_off_by = None
            self.exit(0)


class Work(Child):
    """A user's command or job. Its arguments are a name, its seconds, and what it does on SIGTERM."""

    def __init__(self, lease, arguments):
        super().__init__()
        self.lease = lease
        self.name, seconds, self._on_sigterm = map(os.fsdecode, arguments)
        truth.device_used(self.board, lease)
        self.board.running[self] = None
        truth.on_work(truth.leases[lease])
        world.note(f"starts {self.name} in {lease}")
        world.after(float(seconds), self._finish)

    def _finish(self):
        if self.returncode is None:
            truth.finished_work.add(self.name)
            self.exit(0)

    def terminate(self):
        if self._on_sigterm != "ignores":
            self.exit(0 if self._on_sigterm == "traps" else -signal.SIGTERM)


class Session(Child):
    def __init__(self, template):
        super().__init__()
        self.lease = None
        self._template = template
        self._descriptors = []

    def ready(self):
        return ipc.Ready(self.pid, ["fleetrpc", "job"], has_hooks=bool(self.board.warm_up_seconds))

    def receive(self, message, descriptors):
        self._descriptors += descriptors
        if isinstance(message, ipc.WarmUp):
            world.after(world.about(self.board.warm_up_seconds), self._warmed_up)
            return
        self.lease = message.folder.rpartition("session-")[2]
        truth.device_used(self.board, self.lease, Path(message.folder))
        self.board.running[self] = None
        data = network.Socket(fileno=descriptors[0])
        serve = self._run_job(data) if message.protocol == "job" else self._serve(data, message.slot)
        self._template.process.start(serve)

    def ended(self):
        for descriptor in self._descriptors:
            network.close_descriptor(descriptor)
        if self._template.session is self:
            self._template.session = None
            self._template.report(ipc.Exited(self.returncode))

    def _report(self, message):
        if self.returncode is None:
            self._template.report(message)

    def _warmed_up(self):
        self._report(ipc.WarmUpFailed("no GPU") if self.board.is_failing("warm-up") else self.ready())

    async def _serve(self, data, slot):
        """Users make no calls here, so all that can come is the connection's end."""
        closed = asyncio.Event()
        asyncio.get_running_loop().add_reader(data, closed.set)
        await closed.wait()
        data.close()
        self._report(ipc.HungUp(Outcome.DISCONNECTED, "the data connection closed", slot=slot))

    async def _run_job(self, data):
        """It has no inputs and no outputs, but its checkpoint has a step."""
        descriptors = dict(zip(job_talk.FILES, data.end.inbox.popleft()[1], strict=True))
        files = {name: io.FileIO(each, "r+" if name == "changes" else "r") for name, each in descriptors.items()}
        progress = Progress(from_plain(job_talk.JobPlan, json.load(files["plan"])), files)
        with contextlib.suppress(OSError):  # it has been killed
            data.send(b"u")
            while line := await asyncio.get_running_loop().sock_recv(data, 10_000):
                if (wish := from_plain(job_talk.Wish, json.loads(line))).result:
                    return self._report(ipc.HungUp(wish.result.outcome, wish.result.detail, wish.result.returncode))
                data.send(job_talk.line_of(progress.snapshot()))
            self._report(ipc.HungUp(Outcome.REVOKED, "it never began"))
        return None


class Progress:
    """An attempt at a job, whose one file has a step that each snapshot finds higher."""

    def __init__(self, plan, files):
        order, self._changes = plan.order, files["changes"]
        self._job, self._attempt = order.job, int(order.spec.command.env["FLEETRPC_ATTEMPT"])
        self._number = self._step = 0
        if order.has_checkpoint:
            with tarfile.open(fileobj=files["inputs"]) as archive:
                self._step = int(archive.extractfile("ck/step").read())
        attempt, number = shown = truth.checkpoints.get(self._job, (0, 0))
        least = truth.saved_steps.get((self._job, attempt, number), 0) if attempt < self._attempt else 0
        world.check(self._step >= least, CHECKPOINT, f"job {self._job} resumes at {self._step}, before {shown}")
        waits_for = [each for each in truth.follows.get(self._job, ()) if each not in truth.finished_work]
        world.check(not waits_for, FOLLOWING, f"job {self._job} starts before {waits_for}")

    def snapshot(self):
        self._number += 1
        self._step += 1
        truth.saved_steps[self._job, self._attempt, self._number] = self._step
        contents = b"%d" % self._step
        os.pwrite(self._changes.fileno(), contents, 0)
        entry = Entry("ck/step", len(contents), digest=hashlib.sha256(contents).hexdigest())
        return job_talk.Snapshot([entry], {entry.digest: 0})


class Template(Child):
    """It is its own `stdin`."""

    def __init__(self, *command, **_):
        super().__init__()
        self.stdin = self
        self.session = None
        self.process = Process(self.board, f"{self.board.name} template")
        self._programs = []
        self._commands = asyncio.Queue()
        self._socket = network.Socket(fileno=network.duplicate(json.loads(command[-1])["socket_fd"], self.process))
        self.parent.on_death["template"] = lambda: self.exit(1)
        self.process.start(self._obey())

    def write(self, command):
        self._commands.put_nowait(command)

    def report(self, message):
        if self.returncode is None and self._socket.end.peer.users:
            self._socket.send(ipc.PROTOCOL.framed(message))

    def launch(self, lease, arguments):
        self._programs.append(Work(lease, arguments))
        return self._programs[-1]

    def ended(self):
        self._kill_session()
        if not self.parent.is_alive:  # or they are left for the supervisor to sweep
            self._kill_programs()
        self.process.kill()

    async def _obey(self):
        asyncio.get_running_loop().add_reader(self._socket, self._pass_to_session)
        await asyncio.sleep(world.about(0.3))  # loading
        while True:
            command = await self._commands.get()
            await asyncio.sleep(world.about(0.003))
            if command == ipc.SPAWN:
                world.check(not self.session, ONE_HOLDER, f"{self.board.name} has two session processes")
                self.session = Session(self)
                self.report(self.session.ready())
            elif command.startswith(ipc.USE):
                self.report(ipc.Swept([]))
            elif command == ipc.TERMINATE:
                await self._terminate_programs()
            elif command == ipc.STOP_PROGRAMS:
                await self._terminate_programs()
                self._kill_programs()
                self.report(ipc.Swept([]))
            elif command in (ipc.SWEEP, ipc.KILL, ipc.KILL_ALL):
                self._kill_session()
                if command != ipc.KILL:
                    self._kill_programs()
                if command == ipc.SWEEP:
                    self.session = Session(self)
                survivors = self.board.survivors() if command == ipc.SWEEP else []
                self.report(ipc.Swept(survivors, self.session and self.session.pid))

    def _pass_to_session(self):
        if not self._socket.end.inbox:
            asyncio.get_running_loop().remove_reader(self._socket)
            return
        data, descriptors = self._socket.end.inbox.popleft()
        if self.session:
            self.session.receive(ipc.PROTOCOL.decode(data[HEADER.size :]), descriptors)
        else:
            for descriptor in descriptors:
                network.close_descriptor(descriptor)

    async def _terminate_programs(self):
        for program in self._programs:
            program.terminate()
        await asyncio.sleep(5 if any(each.returncode is None for each in self._programs) else 0.05)

    def _kill_session(self):
        session, self.session = self.session, None
        if session:
            session.exit(-signal.SIGKILL)

    def _kill_programs(self):
        while self._programs:
            self._programs.pop().exit(-signal.SIGKILL)


class Program:
    """The supervisor's hold on a command. It has no input and no output."""

    has_timed_out = is_ending = False
    why_cut_short = None

    def __init__(self, command):
        self.command = command
        self._work = None

    async def start(self, process, attachments):
        await asyncio.sleep(world.about(0.002))
        if cause := attachments.lease.cause:
            raise FleetError(cause.detail)
        self._template = process.template_for_program().process
        if self._template.returncode is not None:
            raise ConnectionError("the template has gone")
        self._work = self._template.launch(attachments.lease.id, self.command.args)
        return Opened(self._work.pid)

    async def wait(self):
        code = await self._work.wait()
        if code == -signal.SIGKILL or self._template.returncode is not None:
            raise ConnectionError("the template reports nothing of what it sweeps")
        return ipc.Finished(code)

    async def why_lost(self):
        return "the command was killed"

    async def terminate(self):
        if self._work:
            self._work.terminate()
            await asyncio.sleep(0.05 if self._work.returncode is not None else 5)
            self._work.exit(-signal.SIGUSR1)  # for a SIGKILL that the template does report

    def pass_output_to(self, _write):
        pass

    async def drain_output(self, _note=""):
        pass

    end_input = drain_output

    def close(self):
        if self._work:
            self._work.exit(-signal.SIGKILL)


def send_signal(pid, number=signal.SIGKILL):
    if child := children.get(pid):
        child.signal(number)


def identity_of(pid):
    child = children.get(pid)
    return str(pid) if child and child.is_alive() else None


def own_share(_gpus):
    """Workers of one host still fail one by one here, which is harder on the rules than a real host is."""
    board = world.current.host
    return HostShare(
        "one" if truth.layout == "host" else board.name, f"{board.name} {len(board.deaths)}", gpus=[board.name]
    )


def is_running(process):
    name, deaths = process.split()
    return truth.boards[name].process.is_alive and len(truth.boards[name].deaths) == int(deaths)


def sweep(_keep=()):
    """As a supervisor's sweep of its own children."""
    board = world.current.host
    for child in [each for each in children.values() if each.board is board and not isinstance(each, Hook)]:
        child.exit(-signal.SIGKILL)
    return board.survivors()
