"""Real trackers and workers as child processes, and the means to hurt them."""

import contextlib
import getpass
import http.client
import itertools
import json
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

import psutil
import pytest

from fleetrpc.client import connect_tracker

TOKEN = "token-of-the-test-lab"
WAIT_SECONDS = 40
REPOSITORY = Path(__file__).parents[1]
FUNCTIONS = Path(__file__).with_name("device_functions.py")
WITHOUT_TVM = ("tvm", "tvm_ffi")  # which take most of a worker's time to start
WORKER_PYTHON = os.environ.get("WORKER_PYTHON", sys.executable)  # which `make matrix` varies
FLEETRPC = [sys.executable, "-m", "fleetrpc.cli"]


def until(condition, what=None, seconds=WAIT_SECONDS):
    """Wait for `condition()` to be true, and give its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what or condition}"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def inside(process, path):
    """A path as a process in another mount namespace sees it."""
    return Path(f"/proc/{process.pid}/root{path}")


def fill(path):
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def leave_out(why):
    """Skip this test on a machine that cannot run it. In CI, every test must run."""
    if os.environ.get("CI"):
        pytest.fail(why)
    pytest.skip(why)


def program(*names):
    """The path of the first of these programs that is installed."""
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or leave_out(f"{names[0]} is not installed")


def need_namespace(kind):
    if subprocess.run([program("unshare"), f"--{kind}", "true"], capture_output=True).returncode:
        leave_out(f"this user may not make {kind} namespaces")


class Process(subprocess.Popen):
    """A child whose output goes to files, which can be read at any time."""

    def __init__(self, command, stem, **options):
        self._files = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
            super().__init__([str(word) for word in command], stdout=out, stderr=err, **options)

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text(errors="backslashreplace")

    def output_bytes(self):
        return [file.read_bytes() for file in self._files]

    def says(self, text):
        """Wait until it has printed `text`."""
        until(lambda: self.poll() is not None or text in self.out + self.err, repr(text))
        assert text in self.out + self.err, self.out + self.err

    @property
    def address(self):
        self.says("listening on")
        return until(lambda: self.out.endswith("\n") and self.out.split()[-1])

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def stop(self, number=signal.SIGKILL):
        self.send_signal(number)
        return self.wait(WAIT_SECONDS)


class Lab:
    open_labs: ClassVar = set()

    def __init__(self, folder, hidden=WITHOUT_TVM):
        Lab.open_labs.add(self)
        self.folder, self.hidden = folder, hidden
        self.work_dir = folder / "work"
        self.tracker = self.address = self.client = None
        self.closing = contextlib.ExitStack()
        self._numbers = itertools.count()
        self._tracker_flags = ()

    def environment(self, **more):
        named = {"FLEETRPC_TRACKER": self.address} if self.address else {}
        # Reading the system's authorities takes a quarter of a tracker's start.
        return {**os.environ, "SSL_CERT_FILE": os.devnull, "FLEETRPC_TOKEN": TOKEN, **named, **more}

    def spawn(self, *command, env=None, **options):
        options.setdefault("cwd", self.folder)
        stem = self.folder / f"process-{next(self._numbers)}"
        process = Process(command, stem, env=self.environment(**env or {}), **options)
        self.closing.callback(self._reap, process)
        return process

    def fleetrpc(self, *arguments, python=sys.executable, under=(), **options):
        return self.spawn(*under, python, "-m", "fleetrpc.cli", *arguments, **options)

    def run(self, *arguments, **options):
        process = self.fleetrpc(*arguments, **options)
        process.wait(WAIT_SECONDS)
        return process

    def python(self, code, *arguments, **options):
        return self.spawn(sys.executable, "-u", "-c", code, *arguments, **options)

    def start_tracker(self, *flags, heartbeat=1, port=0, **options):
        self._tracker_flags = ("--heartbeat", heartbeat, "--state-dir", self.folder / "state", *flags)
        self.tracker = self.fleetrpc("tracker", "--port", port, *self._tracker_flags, **options)
        self.address = self.tracker.address
        self.client = self.connect()
        return self.tracker

    def make_certificate(self, *other_names, **validity):
        """Gives a tracker's flags for TLS. `ca` is then the file of the authority that its peers must trust."""
        import trustme  # which the environment for PyTorch's tests lacks

        authority, self.ca = trustme.CA(), self.folder / "ca.pem"
        certificate = authority.issue_cert("127.0.0.1", *other_names, **validity)
        authority.cert_pem.write_to_path(self.ca)
        certificate.cert_chain_pems[0].write_to_path(self.folder / "cert.pem")
        certificate.private_key_pem.write_to_path(self.folder / "key.pem")
        return "--tls-cert", "cert.pem", "--tls-key", "key.pem"

    def restart_tracker(self, meanwhile=lambda: None, **options):
        self.tracker.stop()
        meanwhile()
        self.tracker = self.fleetrpc("tracker", "--port", self.tracker.port, *self._tracker_flags, **options)
        assert self.tracker.address == self.address

    def start_worker(self, name="w1", *flags, key="board", state="free", hidden=None, env=None, **options):
        if not self.tracker:
            self.start_tracker()
        env = {**self.without(self.hidden if hidden is None else hidden), **(env or {})}
        options.setdefault("python", WORKER_PYTHON)
        worker = self.fleetrpc("worker", *self.worker_flags(name), "--key", key, *flags, env=env, **options)
        if state:
            until(lambda: worker.poll() is not None or self.worker(name).get("state") == state, f"{name} to be {state}")
            assert worker.poll() is None, worker.err
        return worker

    def without(self, modules):
        """The environment of a device on which these are not installed."""
        folder = self.folder / "-".join(["without", *modules])
        if not folder.exists():
            folder.mkdir()
            (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules!r}))")
        return {"PYTHONPATH": str(folder)}

    def start_workers(self, count, *flags, **options):
        workers = [self.start_worker(f"w{number + 1}", *flags, state=None, **options) for number in range(count)]
        for number in range(count):
            self.await_state(f"w{number + 1}", "free")
        return workers

    def worker_flags(self, name):
        return "--name", name, "--work-dir", self.work_dir, "--cache-dir", self.folder / "cache", "--preload", FUNCTIONS

    def connect(self, address=None, **options):
        return self.closing.enter_context(connect_tracker(address or self.address, **{"token": TOKEN, **options}))

    def request(self, key="board", **options):
        return self.closing.enter_context(self.client.request(key, **{"wait_timeout": WAIT_SECONDS, **options}))

    def acquire(self, duration=600, **options):
        return self.client.acquire("board", duration=duration, **{"wait_timeout": WAIT_SECONDS, **options})

    def attach(self, lease, **options):
        return self.closing.enter_context(self.client.attach(lease, **options))

    def await_end(self, lease):
        return until(lambda: (found := self.api(f"leases/{lease}"))["ended"] and found, f"lease {lease} to end")

    def token(self, name, role="user", **limits):
        wanted = {"name": name, "role": role, **({"limits": limits} if limits else {})}
        return self.http("POST", "/api/v1/tokens", wanted).json["token"]

    def http(self, method, path, body=None, token=TOKEN, headers=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=WAIT_SECONDS)) as connection:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            is_endless = response.status == 101 or response.headers.get_content_type() == "text/event-stream"
            response.body = b"" if is_endless else response.read()
            response.close()
        is_json = response.headers.get_content_type() == "application/json"
        response.json = json.loads(response.body) if is_json else None
        return response

    def api(self, path):
        response = self.http("GET", f"/api/v1/{path}")
        assert response.status == 200, response.body
        return response.json

    def worker(self, name="w1"):
        return next((each for each in self.client.summary()["workers"] if each["name"] == name), {})

    def await_state(self, name, state):
        return until(lambda: (worker := self.worker(name)).get("state") == state and worker, f"{name} to be {state}")

    def await_pending(self, count, key="board"):
        until(lambda: self.client.summary()["keys"].get(key, {}).get("pending", 0) == count, f"{count} pending")

    def session_files(self):
        return [path for path in self.work_dir.glob("*/*") if path.name.startswith(("session-", "tmp"))]

    def forward(self, port):
        return self.closing.enter_context(contextlib.closing(Forwarder(port)))

    def with_own_disk(self, folder, mount_options):
        """The start of a command that sees a disk of its own at `folder`. `inside` gives that disk's path here."""
        need_namespace("mount")
        folder.mkdir(exist_ok=True)
        return "unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {mount_options} none "$0" && exec "$@"', folder

    def behind_nginx(self, *, tls=False):
        """The tracker's URL through nginx, set up as deploy/ has it."""
        port, folder = free_port(), self.folder / "nginx"
        location = (REPOSITORY / "deploy/nginx/fleetrpc.conf").read_text().replace("127.0.0.1:9190", self.address)
        paths = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        securing = ""
        if tls:
            self.make_certificate()
            securing = f"ssl; ssl_certificate {self.folder}/cert.pem; ssl_certificate_key {self.folder}/key.pem"
        server = f"access_log off; {paths} server {{ listen 127.0.0.1:{port} {securing}; {location} }}"
        folder.mkdir()
        (folder / "conf").write_text(f"daemon off; master_process off; pid pid; events {{}} http {{ {server} }}")
        self.spawn(program("nginx"), "-p", folder, "-c", "conf", "-e", "stderr")
        until(lambda: is_listening(port))
        return f"{'https' if tls else 'http'}://127.0.0.1:{port}/fleet/"

    def start_sshd(self, under=(), variables=""):
        """Gives its port. The lab's `ssh_config` names it `good`. Its sessions find no package index."""
        folder, port = self.folder, free_port()
        for name in "host_key", "user_key":
            subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        settings = (
            f"ListenAddress 127.0.0.1:{port}",
            f"HostKey {folder}/host_key",
            f"AuthorizedKeysFile {folder}/user_key.pub",
        )
        settings += "StrictModes no", "PidFile none", "UsePAM yes" if os.getuid() == 0 else ""
        offline = f"SetEnv PIP_NO_INDEX=1 PIP_CONFIG_FILE=/dev/null XDG_CONFIG_HOME={folder} {variables}"
        (folder / "sshd_config").write_text("\n".join([*settings, offline]))
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh_config").write_text(
            f"Host good\n Port {port}\nHost dead\n Port {free_port()}\nHost *\n HostName 127.0.0.1\n"
            f" User {getpass.getuser()}\n IdentityFile {folder}/user_key\n UserKnownHostsFile {folder}/known_hosts\n"
        )
        self.spawn(*under, program("sshd"), "-D", "-e", "-f", folder / "sshd_config")
        until(lambda: is_listening(port))
        return port

    def start_forwarded_worker(self, name="w1", *flags):
        """A worker whose link to the tracker, and whose clients' links to it, can stall or be cut."""
        if not self.tracker:
            self.start_tracker()
        to_tracker, to_worker = self.forward(self.tracker.port), self.forward(0)
        worker = self.start_worker(name, "--tracker", to_tracker.address, "--custom-addr", to_worker.address, *flags)
        to_worker.target = 0 if "--relay" in flags else worker.port
        return worker, to_tracker, to_worker

    def idle_connections(self):
        """How many HTTP connections the lab's client keeps for reuse. It closes them after 15 s, so in a lab that
        tests share, one test may open again what expired during another. That is not a leak."""
        return sum(each.is_open for each in list(self.client._api.link.endpoint.pool.idle)) if self.client else 0

    def close(self):
        Lab.open_labs.discard(self)
        self.closing.close()
        for record in self.work_dir.glob("*/short-link"):  # which a worker that was killed has left in /tmp
            record.readlink().unlink(missing_ok=True)

    def _reap(self, process):
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
            process.stop()
            until(lambda: not any(is_alive(each.pid) for each in family), f"the children of {process.args} to die")
        for pipe in filter(None, [process.stdin]):
            with contextlib.suppress(OSError):
                pipe.close()
        assert "ERROR internal error" not in process.err, process.err
        assert "Error handling request" not in process.err, process.err
        assert "Exception in callback" not in process.err, process.err


class Forwarder:
    """A link that can be slow, stall or be cut."""

    def __init__(self, target):
        self.target, self.carried = target, 0
        self.bytes_per_second = None
        self.stall_one_after = None  # bytes; the first connection to carry that many stalls for good
        self.idle_limit = None  # seconds, after which a silent connection is forgotten, as by a NAT
        self.heard = None  # a list, to record what passes
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._flowing, self._refusing, self._closed = threading.Event(), False, False
        self._flowing.set()
        self._stalled_for_good = threading.Event()  # set only at the end
        self._sockets, self._threads = [], []
        self._start(self._accept)

    def stall(self):
        self._flowing.clear()

    def cut(self):
        self._refusing = True
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def restore(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self._closed = True
        self._threads[0].join()
        self.cut()
        self._flowing.set()
        self._stalled_for_good.set()
        for thread in self._threads:
            thread.join()
        for sock in [self._server, *self._sockets]:
            sock.close()

    def _start(self, work, *arguments):
        self._threads.append(threading.Thread(target=work, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        while not self._closed:
            if select.select([self._server], [], [], 0.05)[0]:
                near, far = self._server.accept()[0], socket.socket()
                if self._refusing or far.connect_ex(("127.0.0.1", self.target)):
                    near.close()
                    far.close()
                    continue
                self._sockets += near, far
                self._start(self._join, near, far)

    def _join(self, near, far):
        last_heard = [time.monotonic()]
        with near, far:
            for sock in near, far:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pump, args=(far, near, last_heard), daemon=True)
            back.start()
            self._pump(near, far, last_heard)
            back.join()

    def _pump(self, source, sink, last_heard):
        how, carried = socket.SHUT_WR, 0
        try:
            while data := source.recv(4096 if self.bytes_per_second else 1 << 18):
                self._flowing.wait()
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
                carried += len(data)
                if carried > (self.stall_one_after or math.inf):
                    self.stall_one_after = None
                    self._stalled_for_good.wait()
                if time.monotonic() - last_heard[0] > (self.idle_limit or math.inf):
                    break
                last_heard[0] = time.monotonic()
                self.carried += len(data)
                if (heard := self.heard) is not None:
                    heard.append(data)
                sink.sendall(data)
        except OSError:
            how = socket.SHUT_RDWR
        self._flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(how)
