"""`fleetrpc ssh-config`, and the ProxyCommand that it names."""

import contextlib
import functools
import importlib.util
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading

import click

from ...client.internal import attach, background, calls_of
from ...common.errors import ConfigError
from ...common.net.addresses import tracker_from_environment
from ...common.net.stream import PIECE_BYTES
from ...common.tasks import on_daemon_thread
from ..options.flags import tracker_option

_SUFFIX = ".fleetrpc"
# The server is a child of ssh, on its pipes, so there is nobody whom a host key or a password could keep out.
_BLOCK = """\
Host *{suffix}
    ProxyCommand {command} {host}
    StrictHostKeyChecking no
    UserKnownHostsFile {nowhere}
    LogLevel ERROR"""


@click.command("ssh-config")
@tracker_option
def ssh_config(tracker: str | None) -> None:
    """Print a block for ~/.ssh/config, with which `ssh LEASE_ID.fleetrpc` lands in that held lease.

    scp, sftp, rsync, git and editors then work too. The device needs no sshd and no account.
    """
    _require_asyncssh()
    words = [sys.executable, "-m", "fleetrpc.cli", "ssh-proxy"]
    # An editor that starts ssh may lack this shell's variables.
    named = {"--tracker": tracker or tracker_from_environment(), "--tls-ca": os.environ.get("FLEETRPC_TLS_CA")}
    words += [f"{flag}={value}" for flag, value in named.items() if value]
    join, host = (subprocess.list2cmdline, "%h") if sys.platform == "win32" else (shlex.join, "'%h'")
    click.echo(_BLOCK.format(suffix=_SUFFIX, command=join(words).replace("%", "%%"), host=host, nowhere=os.devnull))


@click.command("ssh-proxy", hidden=True)
@tracker_option
@click.argument("host")
def ssh_proxy(tracker: str | None, host: str) -> None:
    """Speak SSH on standard input and output, for the block of `fleetrpc ssh-config`."""
    _require_asyncssh()
    attaching = on_daemon_thread(functools.partial(attach, tracker, host.removesuffix(_SUFFIX), False, None))
    from .server import serve

    ours, theirs = socket.socketpair()
    on_daemon_thread(functools.partial(_pass_input, ours))
    output = threading.Thread(target=_pass_output, args=(ours,), daemon=True)
    output.start()
    if sys.platform != "win32":  # ssh sends it as it leaves, and the end of the input follows
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    background.wait(background.submit(serve(theirs, attaching)))
    output.join()
    if attaching.done() and not attaching.exception():
        calls_of(attaching.result()).close()


def _require_asyncssh() -> None:
    if not importlib.util.find_spec("asyncssh"):
        raise ConfigError("ssh into a lease needs asyncssh on this host: install fleetrpc[ssh]")


def _pass_input(sock: socket.socket) -> None:
    try:
        while data := os.read(0, PIECE_BYTES):
            sock.sendall(data)
    finally:
        sock.shutdown(socket.SHUT_WR)


def _pass_output(sock: socket.socket) -> None:
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as output:  # ssh has gone
        while data := sock.recv(PIECE_BYTES):
            output.write(data)
            output.flush()
