"""OpenSSH's own programs, and those that use them, in a held lease."""

import contextlib
import os
import random
import re
import socket
import subprocess
from pathlib import Path

import pexpect
import psutil
import pytest

from fleetrpc.client import NotFoundError
from lab import WAIT_SECONDS, free_port, is_listening, program, until


class Remote:
    """A held lease, as ssh knows it."""

    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        self.lease = lab.acquire()
        self.host = f"{self.lease}.fleetrpc"
        self.config = folder / "config"
        self.config.write_text(lab.run("ssh-config").out)
        self.ssh = [program("ssh"), "-F", str(self.config)]

    def tool(self, *command, env=None, **options):
        env = self.lab.environment(**env or {})
        return subprocess.run(command, env=env, cwd=self.folder, capture_output=True, timeout=WAIT_SECONDS, **options)

    def run(self, command, *flags, input=b"", **options):
        return self.tool(*self.ssh, *flags, self.host, command, input=input, **options)

    def start(self, *flags, command=()):
        return self.lab.spawn(*self.ssh, *flags, self.host, *command, stdin=subprocess.DEVNULL)

    @property
    def device_folder(self):
        return Path(self.lab.run("run", "--lease", self.lease, "pwd").out.strip())


@pytest.fixture
def remote(shared_lab, tmp_path, no_leaks):
    yield (remote := Remote(shared_lab, tmp_path))
    with contextlib.suppress(NotFoundError):
        shared_lab.client.release(remote.lease)


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def tree_of(folder):
    return {
        path.relative_to(folder): (path.stat().st_mode, int(path.stat().st_mtime), path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def make_tree(folder):
    chance = random.Random(1)
    (folder / "deep" / "empty").mkdir(parents=True)
    sizes = {"nothing": 0, "a b 'c'": 1, "größe": 261_120, os.fsdecode(b"\xff"): 5, "deep/large": 5_000_001}
    for name, size in (sizes | {f"deep/{number}": number for number in range(150)}).items():
        (folder / name).write_bytes(chance.randbytes(size))
        (folder / name).chmod(chance.choice([0o600, 0o644, 0o755]))
    for path in folder.rglob("*"):
        os.utime(path, (0, chance.randrange(1, 2_000_000_000)))
    return tree_of(folder)


def test_a_command_runs_in_the_leases_folder_with_its_streams_and_its_code(remote):
    done = remote.run("pwd; cat; echo wrong >&2; exit 7", input=b"\xff\0in")
    assert outcome(done) == (7, b"%s\n\xff\0in" % bytes(remote.device_folder), b"wrong\n")


def test_much_input_comes_back_whole(remote):
    assert remote.run("cat", input=(data := random.randbytes(20_000_000))).stdout == data


def test_output_that_comes_after_the_shell_has_ended_is_waited_for(remote):
    assert outcome(remote.run("(sleep 1.5; echo late) &")) == (0, b"late\n", b"")


def test_a_command_that_a_signal_ends_is_reported_as_by_sshd(remote):
    done = remote.run("kill -TERM $$", "-v")
    assert done.returncode == 255
    assert b"rtype exit-signal" in done.stderr


def test_variables_that_ssh_sends_arrive(remote):
    assert remote.run("echo $COLOUR", "-o", "SetEnv=COLOUR=a=b").stdout == b"a=b\n"


def test_a_terminal_has_its_size_and_takes_ctrl_c(remote):
    ssh, *flags = remote.ssh
    env = remote.lab.environment(TERM="vt220")
    with pexpect.spawn(ssh, [*flags, remote.host], env=env, dimensions=(31, 97), timeout=WAIT_SECONDS) as terminal:
        terminal.sendline("echo $TERM $(stty size)")
        terminal.expect("vt220 31 97")
        terminal.sendline(
            'sh -c \'while [ "$(stty size)" != "40 120" ]; do sleep .05; done; echo $((6*7))x; exec cat\''
        )
        terminal.setwinsize(40, 120)
        terminal.expect("42x")
        terminal.sendintr()
        terminal.expect_exact("^C")
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 130


def test_a_kept_connection_serves_many_commands_at_once(remote, threads):
    control = "-S", f"/tmp/fleetrpc-test-{remote.lease}"
    master = remote.start("-M", "-N", *control)
    until(lambda: os.path.exists(control[1]))
    alone = (*control, "-o", "ProxyCommand=false")
    outcomes = threads.map(lambda code: outcome(remote.run(f"exit {code}", *alone)), range(20))
    assert list(outcomes) == [(code, b"", b"") for code in range(20)]
    remote.run("", *control, "-O", "exit")
    master.wait(WAIT_SECONDS)


def test_a_local_port_leads_to_the_device_and_passes_a_half_close(remote, server):
    ssh = remote.start("-N", "-L", f"{(port := free_port())}:127.0.0.1:{server.getsockname()[1]}")
    until(lambda: any(each.status == "LISTEN" for each in psutil.Process(ssh.pid).net_connections()))
    with socket.create_connection(("localhost", port), WAIT_SECONDS) as near:
        near.sendall(question := random.randbytes(100_000))
        near.shutdown(socket.SHUT_WR)
        with server.accept()[0] as far:
            assert far.recv(100_001, socket.MSG_WAITALL) == question
            far.sendall(b"answer")
        assert near.recv(7, socket.MSG_WAITALL) == b"answer"
    ssh.terminate()
    ssh.wait(WAIT_SECONDS)


def test_a_connection_on_standard_streams_ends_with_both_of_its_directions(remote, server, threads):
    asking = threads.submit(remote.run, "", "-W", f"127.0.0.1:{server.getsockname()[1]}", input=b"question")
    with server.accept()[0] as far:
        assert far.recv(9, socket.MSG_WAITALL) == b"question"
        far.sendall(b"answer")
    assert outcome(asking.result()) == (0, b"answer", b"")


def test_a_connection_that_the_workers_death_cuts_short_fails(lab, tmp_path, server):
    worker = lab.start_worker("w1", "--relay")
    remote = Remote(lab, tmp_path)
    with open("/dev/zero") as zeros:
        ssh = lab.spawn(*remote.ssh, "-W", f"127.0.0.1:{server.getsockname()[1]}", remote.host, stdin=zeros)
    with server.accept()[0] as far:
        far.recv(1)
        worker.stop()
        assert ssh.wait(WAIT_SECONDS) == 255


def test_a_command_whose_reader_has_gone_ends(remote):
    assert remote.tool("sh", "-c", '"$@" yes | head -1', "sh", *remote.ssh, "-n", remote.host).stdout == b"y\n"


def test_a_port_that_the_device_refuses_is_named(remote):
    done = remote.run("", "-W", f"127.0.0.1:{free_port()}")
    assert done.returncode == 255
    assert b"from the device" in done.stderr


def test_a_port_of_the_device_leads_here_until_ssh_ends(remote, server):
    script = f"echo hello > /dev/tcp/127.0.0.1/{(port := free_port())}"
    ssh = remote.start("-R", f"{port}:127.0.0.1:{server.getsockname()[1]}", command=[f"bash -c '{script}; sleep 600'"])
    with server.accept()[0] as near:
        assert near.recv(7, socket.MSG_WAITALL) == b"hello\n"
    ssh.terminate()
    ssh.wait(WAIT_SECONDS)
    until(lambda: not is_listening(port))


def test_the_device_listens_only_on_its_loopback(remote):
    done = remote.run("echo ran", "-o", "ExitOnForwardFailure=yes", "-R", f"0.0.0.0:{free_port()}:localhost:1")
    assert done.returncode == 255
    assert b"only the device's loopback" in done.stderr


def test_the_agent_is_forwarded_and_its_socket_goes_with_ssh(remote):
    agent = {"SSH_AUTH_SOCK": f"/tmp/fleetrpc-test-{remote.lease}"}
    running = remote.lab.spawn(program("ssh-agent"), "-D", "-a", agent["SSH_AUTH_SOCK"])
    until(lambda: os.path.exists(agent["SSH_AUTH_SOCK"]))
    remote.tool("ssh-keygen", "-t", "ed25519", "-N", "", "-C", "my-key", "-f", "key", check=True)
    remote.tool("ssh-add", "key", env=agent, check=True)
    path, listed = remote.run("echo $SSH_AUTH_SOCK; ssh-add -l", "-A", env=agent).stdout.decode().splitlines()
    assert "my-key" in listed
    assert path != agent["SSH_AUTH_SOCK"]
    until(lambda: not os.path.exists(path))
    running.terminate()
    running.wait(WAIT_SECONDS)


@pytest.mark.parametrize("tool", [["scp", "-rp"], ["scp", "-rpO"], ["rsync", "-a"]], ids=" ".join)
def test_a_tree_goes_there_and_back_unchanged(remote, tool):
    tree = make_tree(remote.folder / "tree")
    copy = [program(tool[0]), tool[1], *(["-e", " ".join(remote.ssh)] if tool[0] == "rsync" else remote.ssh[1:])]
    (remote.folder / "back").mkdir()
    remote.tool(*copy, "tree", f"{remote.host}:", check=True)
    remote.tool(*copy, f"{remote.host}:tree", "back", check=True)
    assert tree_of(remote.device_folder / "tree") == tree_of(remote.folder / "back" / "tree") == tree


def test_sftp_does_what_opensshs_own_server_does(remote):
    steps = [
        *("put small a", "put small b", "mkdir d", "rename a d/c", "rename -l b d/c", "rename b d/c", "ln -s d/c s"),
        *("ln d/c h", "chmod 640 h", "reput large h", "put -f large l", "get s got", "rmdir d", "rm missing", "cd h"),
        *("get missing", "ls -1a", "ls -1 d/*", "rm s", "mkdir d", "mkdir e", "rmdir e", "cd d", "ls -1 ..", "cd .."),
    ]
    (remote.folder / "steps").write_text("".join(f"-{step}\n" for step in steps))
    (remote.folder / "small").write_bytes(b"ab")
    (remote.folder / "large").write_bytes(b"abc" * 200_000)
    (theirs := remote.folder / "theirs").mkdir()

    def results(folder, *flags):
        done = remote.tool(program("sftp"), "-b", "steps", *flags)
        files = {name: (mode, data) for name, (mode, _, data) in tree_of(folder).items()}
        return [re.sub(rb'/[^\s"]*/', b"", each) for each in (done.stdout, done.stderr)], files

    expected = results(theirs, "-D", f"/usr/lib/openssh/sftp-server -d {theirs}")
    assert len(expected[1]) == 4
    assert results(remote.device_folder, *remote.ssh[1:], remote.host) == expected


def test_git_pushes_and_clones(remote):
    def git(*arguments):
        settings = f"core.sshCommand={' '.join(remote.ssh)}", "user.name=test", "user.email=test@example.com"
        flags = [flag for each in settings for flag in ("-c", each)]
        return remote.tool(program("git"), *flags, *arguments, check=True).stdout

    remote.run("git init -q --bare -b main repo", check=True)
    git("init", "-b", "main", "mine")
    git("-C", "mine", "commit", "--allow-empty", "-m", "through a lease")
    git("-C", "mine", "push", f"{remote.host}:repo", "main")
    git("clone", f"{remote.host}:repo", "copy")
    assert git("-C", "copy", "log", "--format=%s") == b"through a lease\n"


def test_a_daemon_outlives_ssh_but_not_the_lease(remote):
    daemon = psutil.Process(int(remote.run("setsid sleep 600 > /dev/null 2>&1 & echo $!").stdout))
    assert remote.run(f"kill -0 {daemon.pid}").returncode == 0
    remote.lab.client.release(remote.lease)
    until(lambda: not daemon.is_running())


def test_a_command_that_the_leases_end_cuts_short_fails_and_says_why(remote):
    ssh = remote.start(command=["trap 'exit 0' TERM; echo begun; sleep 600 & wait"])
    ssh.says("begun")
    remote.lab.client.revoke(remote.lease)
    assert ssh.wait(WAIT_SECONDS) == 255
    assert "revoked" in ssh.err


def test_a_lease_that_does_not_exist_is_named_also_where_ssh_hides_the_proxys_output(remote):
    kept = "-M", "-S", f"/tmp/fleetrpc-test-{remote.lease}", "-o", "ControlPersist=1"
    done = remote.tool(*remote.ssh, *kept, "0123456789ab.fleetrpc", "true")
    assert done.returncode == 255
    assert re.search(rb"fleetrpc: .*0123456789ab", done.stderr)


def test_it_works_through_the_relay_with_tls(lab, tmp_path, monkeypatch):
    flags = lab.make_certificate()
    monkeypatch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
    lab.start_tracker(*flags)
    lab.start_worker("w1", "--relay")
    assert outcome(Remote(lab, tmp_path).run("cat", input=b"through")) == (0, b"through", b"")
