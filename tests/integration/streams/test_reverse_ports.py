"""Ports of the device that lead to this host."""

import contextlib
import re
import socket

import pytest

from lab import WAIT_SECONDS, free_port, is_listening, until


def reversal(port, server):
    return "-R", f"{port}:127.0.0.1:{server.getsockname()[1]}"


def dial(port):
    return socket.create_connection(("127.0.0.1", port), WAIT_SECONDS)


def forwarded_port(process):
    process.says("forwarding port")
    return int(re.search(r"port (\d+) on w1", process.out)[1])


@pytest.mark.parametrize("flags", [[], ["--relay"]])
def test_all_that_a_command_sends_just_before_its_end_arrives(lab, server, flags):
    lab.start_worker("w1", *flags)
    script = f"head -c 3000000 /dev/zero > /dev/tcp/127.0.0.1/{(port := free_port())}"
    running = lab.fleetrpc("run", "--key", "board", *reversal(port, server), "bash", "-c", script)
    with server.accept()[0] as near, near.makefile("rb") as reader:
        assert reader.read() == bytes(3_000_000)
    assert (running.wait(WAIT_SECONDS), running.err) == (0, "")


def test_the_port_lasts_only_as_long_as_the_command(shared_lab, server):
    lease, port = shared_lab.acquire(), free_port()
    assert shared_lab.run("run", "--lease", lease, *reversal(port, server), "true").returncode == 0
    assert not is_listening(port)
    shared_lab.client.release(lease)


def test_only_the_devices_loopback_listens(shared_lab, server):
    forwarding = shared_lab.fleetrpc("forward", "--key", "board", *reversal(0, server))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", forwarded_port(forwarding)))
    forwarding.terminate()
    forwarding.wait(WAIT_SECONDS)


def test_hundreds_of_connections_at_once(shared_lab, server):
    forwarding = shared_lab.fleetrpc("forward", "--key", "board", *reversal(0, server))
    port = forwarded_port(forwarding)
    with contextlib.ExitStack() as sockets:
        for number in range(200):
            sockets.enter_context(dial(port)).sendall(b"%03d" % number)
        assert len({sockets.enter_context(server.accept()[0]).recv(3) for _ in range(200)}) == 200
    forwarding.terminate()
    forwarding.wait(WAIT_SECONDS)


def test_a_port_that_this_host_refuses_is_reset_and_named(shared_lab):
    forwarding = shared_lab.fleetrpc("forward", "--key", "board", "-R", f"0:127.0.0.1:{free_port()}")
    with pytest.raises(ConnectionResetError), dial(forwarded_port(forwarding)) as far:
        far.recv(1)
    forwarding.says("from this host")
    forwarding.terminate()
    forwarding.wait(WAIT_SECONDS)


def test_a_port_that_is_taken_on_the_device_keeps_the_command_from_running(shared_lab, server):
    refused = shared_lab.run("run", "--key", "board", "-R", server.getsockname()[1], "echo", "ran")
    assert (refused.returncode, refused.out) == (2, "")
    assert "of the device: Address already in use" in refused.err


def test_it_listens_again_after_an_outage(lab, server):
    _, _, to_worker = lab.start_forwarded_worker()
    port = forwarded_port(lab.fleetrpc("forward", "--lease", lab.acquire(), *reversal(0, server)))
    to_worker.cut()
    until(lambda: not is_listening(port))
    to_worker.restore()
    until(lambda: is_listening(port))
    server.accept()[0].close()


@pytest.mark.parametrize("text", ["8080:80", "host", "0.0.0.0:80:host:80", "70000:host:80"])
def test_a_bad_one_is_refused(shared_lab, text):
    refused = shared_lab.run("forward", "-R", text)
    assert refused.returncode == 2
    assert text in refused.err
