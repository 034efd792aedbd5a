"""Forwarded TCP ports."""

import contextlib
import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from subprocess import PIPE

import pytest

from fleetrpc.client import ConfigError, aio
from lab import FLEETRPC, TOKEN, WAIT_SECONDS, free_port, is_listening, program, until

WEB_SERVER = [sys.executable, "-um", "http.server", "--bind", "127.0.0.1"]


def port_of(sock):
    return sock.getsockname()[1]


def dial(port):
    return socket.create_connection(("127.0.0.1", port), WAIT_SECONDS)


def fetch(port, name):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/{name}") as answer:
        return answer.read()


def test_a_web_server_with_many_requests_at_once(session, threads):
    session.upload(content := b"page" * 100_000, "page")
    with session.popen([*WEB_SERVER, 0], stdout=PIPE, stderr=subprocess.DEVNULL, text=True) as web:
        with session.forward(int(re.search(r"port (\d+)", web.stdout.readline())[1])) as tunnel:
            assert set(threads.map(fetch, [tunnel.port] * 40, ["page"] * 40)) == {content}
        web.kill()


def test_gdb_debugs_through_a_tunnel(session):
    port = free_port()
    with session.popen([program("gdbserver"), f"127.0.0.1:{port}", "/bin/false"], stderr=PIPE, text=True) as stub:
        until(lambda: "Listening" in stub.stderr.readline())
        with session.forward(port, "127.0.0.1") as tunnel:
            steps = "-ex", "set sysroot /", "-ex", f"target remote 127.0.0.1:{tunnel.port}", "-ex", "continue"
            gdb = subprocess.run([program("gdb"), "-nx", "-batch", *steps], capture_output=True, text=True)
    assert "exited with code 01" in gdb.stdout, gdb.stderr


@pytest.mark.parametrize("flags", [[], ["--relay"]])
def test_a_half_close_passes_and_the_reply_still_comes(lab, server, flags):
    lab.start_worker("w1", *flags)
    with lab.request().forward(port_of(server)) as tunnel, dial(tunnel.port) as near:
        near.sendall(b"question")
        near.shutdown(socket.SHUT_WR)
        with server.accept()[0] as far, far.makefile("rb") as reader:
            assert reader.read() == b"question"
            far.sendall(b"answer")
        assert near.recv(7, socket.MSG_WAITALL) == b"answer"


def test_a_reader_that_stalls_holds_the_sender_back_and_no_other_connection(session, server):
    with session.forward(port_of(server)) as tunnel, dial(tunnel.port) as stalled, server.accept()[0]:
        stalled.settimeout(1)
        with pytest.raises(TimeoutError):
            stalled.sendall(bytes(200_000_000))
        with dial(tunnel.port) as near, server.accept()[0] as far:
            near.sendall(b"x")
            assert far.recv(1) == b"x"


def test_hundreds_of_connections_at_once(session, server):
    with session.forward(port_of(server), "127.0.0.1") as tunnel, contextlib.ExitStack() as sockets:
        for number in range(200):
            sockets.enter_context(dial(tunnel.port)).sendall(b"%03d" % number)
        heard = {sockets.enter_context(server.accept()[0]).recv(3) for _ in range(200)}
    assert len(heard) == 200


def test_a_refused_port_says_so(session, caplog):
    with session.forward(free_port()) as tunnel, pytest.raises(ConnectionResetError), dial(tunnel.port) as near:
        near.recv(1)
    assert "Connection refused" in caplog.text


def test_a_local_port_that_is_taken_is_named(session, server):
    with pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port_of(server)}"):
        session.forward(80, local_port=port_of(server))


def test_nothing_outlives_the_lease(shared_lab, session, server):
    tunnel = session.forward(port_of(server))
    with dial(tunnel.port) as near, server.accept()[0] as far:
        shared_lab.client.revoke(session.lease_id)
        for end in near, far:
            with pytest.raises(ConnectionResetError):
                end.recv(1)
    until(lambda: not is_listening(tunnel.port))


def test_a_tunnel_into_a_held_lease_outlasts_an_outage(lab, server):
    _, _, to_worker = lab.start_forwarded_worker()
    session = lab.attach(lab.acquire())
    with session.forward(port_of(server)) as tunnel:
        to_worker.cut()
        until(lambda: session._calls.lease.ended)
        to_worker.restore()
        with dial(tunnel.port) as near, server.accept()[0] as far:
            near.sendall(b"x")
            assert far.recv(1) == b"x"


async def test_with_asyncio(shared_lab, server):
    async with (
        aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker,
        tracker.request("board") as session,
        session.forward(port_of(server)) as tunnel,
    ):
        with dial(tunnel.port) as near, server.accept()[0] as far:
            near.sendall(b"x")
            assert far.recv(1) == b"x"


def test_run_forwards_while_its_command_runs(shared_lab):
    local, remote = free_port(), free_port()
    running = shared_lab.fleetrpc("run", "--key", "board", "-L", f"{local}:127.0.0.1:{remote}", *WEB_SERVER, remote)
    running.says("Serving HTTP")
    assert b"Directory listing" in fetch(local, "")
    running.terminate()
    running.wait(WAIT_SECONDS)


def test_a_script_is_told_its_ports(shared_lab, server):
    script = "echo hello > /dev/tcp/127.0.0.1/$FLEETRPC_FORWARDED_PORTS; exec sleep 600"
    holder = shared_lab.fleetrpc("lease", "--key", "board", "-L", f"localhost:{port_of(server)}", "bash", "-c", script)
    with server.accept()[0] as far:
        assert far.recv(6) == b"hello\n"
    holder.terminate()
    holder.wait(WAIT_SECONDS)


def test_the_forward_command_prints_its_port_and_ends_with_the_lease(shared_lab, server):
    lease = shared_lab.acquire()
    forwarding = shared_lab.fleetrpc("forward", "--lease", lease, f"127.0.0.1:{port_of(server)}")
    forwarding.says("on w1")
    with dial(int(re.search(r":(\d+) to", forwarding.out)[1])), server.accept()[0]:
        shared_lab.client.release(lease)
        assert forwarding.wait(WAIT_SECONDS) == 206


def test_gdb_debugs_through_standard_streams(shared_lab):
    port = free_port()
    stub = shared_lab.spawn(program("gdbserver"), f"127.0.0.1:{port}", "/bin/false")
    stub.says("Listening")
    pipe = shlex.join([*FLEETRPC, "forward", "--key", "board", "--stdio", f"127.0.0.1:{port}"])
    steps = "set remotetimeout 40", "set sysroot /", f"target remote | {pipe}", "continue"
    gdb = shared_lab.spawn(program("gdb"), "-nx", "-batch", *(f"-ex={step}" for step in steps))
    gdb.says("exited with code 01")
    for process in gdb, stub:
        process.wait(WAIT_SECONDS)


def test_standard_streams_to_a_refused_port_say_so(shared_lab):
    refused = shared_lab.run("forward", "--key", "board", "--stdio", f"127.0.0.1:{free_port()}")
    assert (refused.returncode, refused.out) == (201, "")
    assert "Connection refused" in refused.err


@pytest.mark.parametrize("text", ["8080:80", "host", "host:0", "70000:host:80"])
def test_a_bad_forwarding_is_refused(shared_lab, text):
    refused = shared_lab.run("forward", text)
    assert refused.returncode == 2
    assert text in refused.err


def test_a_port_that_another_program_has_on_the_other_loopback_is_refused(session):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as other:
        with pytest.raises(ConfigError, match=rf"another program listens on \[::1\]:{port_of(other)}"):
            session.forward(80, local_port=port_of(other))
        assert not is_listening(port_of(other))


def test_a_tunnel_is_reached_on_both_loopbacks(session, server):
    with (
        session.forward(port_of(server)) as tunnel,
        socket.create_connection(("::1", tunnel.port), WAIT_SECONDS) as near,
        server.accept()[0] as far,
    ):
        near.sendall(b"x")
        assert far.recv(1) == b"x"
