"""Work on a device, beside OpenSSH and rsync over it."""

import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pexpect

from tests.lab import free_port, is_listening, program, until

from .report import compare, seconds, target

GIGABYTE = 10**9
FLEETRPC = str(Path(sys.executable).with_name("fleetrpc"))
SSH = "ssh", "-F", "ssh_config"
SOURCE_OF_ZEROS = f"""
import socket, sys
server, piece = socket.create_server(("127.0.0.1", int(sys.argv[1]))), bytes(10**6)
while True:
    with server.accept()[0] as sock:
        if sock.recv(1):
            for _ in range({GIGABYTE} // len(piece)):
                sock.sendall(piece)
"""


def run(lab):
    """fleetrpc is measured with TLS too, since ssh always encrypts."""
    lab.start_sshd(variables=f"HOME={lab.folder}")  # or the time of the user's .bashrc would count against ssh
    lab.start_tracker(heartbeat=5)
    lab.start_workers(2)
    secure = type(lab)(lab.folder / "secure")
    secure.folder.mkdir()
    lab.closing.callback(secure.close)
    flags = secure.make_certificate()
    os.environ["FLEETRPC_TLS_CA"] = str(secure.ca)
    secure.start_tracker(*flags, heartbeat=5)
    secure.start_workers(2)
    with_tls = secure.environment(FLEETRPC_LEASE=secure.acquire(3600))
    del os.environ["FLEETRPC_TLS_CA"]
    environments = {"fleetrpc": lab.environment(FLEETRPC_LEASE=lab.acquire(3600)), "fleetrpc, TLS": with_tls}
    for environment in environments.values():
        del environment["SSL_CERT_FILE"]  # which the lab sets to start quicker than a user would
    for section in keystrokes, bulk_output, forwarded_port, starting, through_ssh, syncing:
        section(lab, environments)


def timed(lab, *command, env=None):
    options = {"cwd": lab.folder, "env": env, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    return lambda: 1e3 * seconds(lambda: subprocess.run(command, check=True, **options))


def keystrokes(lab, environments):
    def echo_time(*command, env=None):
        child = pexpect.spawn(command[0], [*command[1:]], cwd=lab.folder, env=env)
        lab.closing.callback(child.close, force=True)
        child.expect("ready")

        def press():
            time.sleep(0.005)
            return seconds(lambda: (os.write(child.child_fd, b"x"), os.read(child.child_fd, 100)))

        return lambda: 1e3 * statistics.median(press() for _ in range(100))

    echo = "stty raw -echo; printf ready; exec cat"
    contenders = {"ssh": echo_time(*SSH, "-tt", "good", echo)}
    contenders |= {
        name: echo_time(FLEETRPC, "run", "-t", "sh", "-c", echo, env=env) for name, env in environments.items()
    }
    ssh, *ours = compare("A keystroke's echo", "ms", contenders).values()
    target("the slower one's time over ssh's", max(ours) / ssh, most=2)


def bulk_output(lab, environments):
    command = "head", "-c", str(GIGABYTE), "/dev/zero"
    contenders = {"ssh": timed(lab, *SSH, "good", *command)}
    contenders |= {name: timed(lab, FLEETRPC, "run", *command, env=env) for name, env in environments.items()}
    ssh, *ours = compare("A gigabyte of output", "ms", contenders, rounds=3).values()
    target("the slower one's time over ssh's", max(ours) / ssh, most=1)


def forwarded_port(lab, environments):
    def fetch_time(*command, env=None):
        local = free_port()
        lab.spawn(*command, f"{local}:127.0.0.1:{remote}", *["good"] * (command[0] == "ssh"), env=env)
        until(lambda: is_listening(local))

        def fetch(buffer=bytearray(1 << 20)):  # noqa: B008 - a warm buffer is the point
            with socket.create_connection(("127.0.0.1", local)) as sock:
                sock.sendall(b"x")
                assert sum(iter(lambda: sock.recv_into(buffer), 0)) == GIGABYTE

        return lambda: 1e3 * seconds(fetch)

    remote = free_port()
    lab.python(SOURCE_OF_ZEROS, remote)
    until(lambda: is_listening(remote))
    contenders = {"ssh": fetch_time(*SSH, "-N", "-L")}
    contenders |= {name: fetch_time(FLEETRPC, "forward", env=env) for name, env in environments.items()}
    ssh, *ours = compare("A gigabyte through a forwarded port", "ms", contenders, rounds=3).values()
    target("the slower one's time over ssh's", max(ours) / ssh, most=1)


def starting(lab, environments):
    contenders = {
        "ssh": timed(lab, *SSH, "good", "true"),
        "Python with its imports": timed(lab, sys.executable, "-c", "import asyncio, click, msgpack"),
    }
    for name, env in environments.items():
        contenders[name] = timed(lab, FLEETRPC, "run", "--key", "board", "true", env={**env, "FLEETRPC_LEASE": ""})
        contenders[f"{name}, in a lease"] = timed(lab, FLEETRPC, "run", "true", env=env)
    times = compare("Running `true`", "ms", contenders, rounds=15)
    target("a fresh lease's time over ssh's", times["fleetrpc"] / times["ssh"], most=1)
    target("its time over Python's", times["fleetrpc"] / times["Python with its imports"], most=1.8)


def through_ssh(lab, environments):
    def kept(config, host, env=None):
        ssh = "ssh", "-F", config, "-S", host
        lab.spawn(*ssh, "-MN", host, env=env)
        until((lab.folder / host).exists)
        return timed(lab, *ssh, host, "true")

    env = environments["fleetrpc"]
    host = f"{env['FLEETRPC_LEASE']}.fleetrpc"
    (lab.folder / "lease_config").write_text(lab.run("ssh-config").out)
    contenders = {
        "sshd, kept": kept("ssh_config", "good"),
        "a lease, kept": kept("lease_config", host, env),
        "a lease, connecting": timed(lab, "ssh", "-F", "lease_config", host, "true", env=env),
    }
    times = compare("`ssh HOST true`", "ms", contenders, rounds=15)
    target("a lease's time over sshd's, with a kept connection", times["a lease, kept"] / times["sshd, kept"], most=2)


def syncing(lab, environments):
    def after_a_change(work):
        def measure():
            (tree / "0/0").write_text(str(next(changes)))
            return work()

        return measure

    tree, changes = lab.folder / "tree", itertools.count()
    for number in range(5000):
        (tree / str(number // 50)).mkdir(parents=True, exist_ok=True)
        (tree / str(number // 50) / str(number)).write_bytes(os.urandom(2000))
    session, rsync = lab.attach(environments["fleetrpc"]["FLEETRPC_LEASE"]), (program("rsync"), "-a", "tree")
    contenders = {
        "rsync over ssh": timed(lab, *rsync, "-e", " ".join(SSH), f"good:{lab.folder}/over-ssh"),
        "rsync to a local folder": timed(lab, *rsync, "local"),
        "fleetrpc sync": timed(lab, FLEETRPC, "sync", "tree", env=environments["fleetrpc"]),
        "session.sync": lambda: 1e3 * seconds(lambda: session.sync(tree)),
    }
    times = compare(
        "5,000 files again, after one change", "ms", {name: after_a_change(work) for name, work in contenders.items()}
    )
    target("the command's time over rsync's", times["fleetrpc sync"] / times["rsync over ssh"], most=3)
