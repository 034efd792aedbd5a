"""`fleetrpc shell` and `run -t`, on a real terminal."""

import shlex
import signal
import subprocess
import sys
import termios

import pexpect
import pytest

from lab import FLEETRPC, WAIT_SECONDS, is_alive, program, until

PROMPT = "ready> "


@pytest.fixture
def on_terminal(shared_lab, no_leaks):
    """Starts a command of fleetrpc's on a terminal of 30 by 100."""
    children = []

    def start(*arguments, command=FLEETRPC):
        words = [*command, *map(str, arguments)]
        environment = shared_lab.environment(TERM="xterm")
        options = {"env": environment, "encoding": "utf-8", "timeout": WAIT_SECONDS, "dimensions": (30, 100)}
        children.append(pexpect.spawn(words[0], words[1:], **options))
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


@pytest.fixture
def bash(on_terminal):
    child = on_terminal("run", "--key", "board", "-t", "--env", f"PS1={PROMPT}", "bash", "--norc")
    child.expect_exact(PROMPT)
    return child


def exit_code(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def test_a_shell_has_a_terminal_of_this_kind_and_size(on_terminal):
    shell = on_terminal("shell", "--key", "board")
    shell.sendline('echo "<$TERM $(stty size) $(basename $PWD)>"; exit 3')
    shell.expect("<xterm 30 100 session-")
    assert exit_code(shell) == 3


def test_a_change_of_size_arrives(bash):
    bash.sendline("""sh -c 'trap "stty size; exit" WINCH; echo wai""ting; while :; do sleep 0.05; done'""")
    bash.expect("waiting")
    bash.setwinsize(41, 123)
    assert bash.expect("41 123") == 0


def test_job_control(bash):
    bash.sendline("sh -c 'echo $((6*7)); exec sleep 600'")
    bash.expect("42")
    bash.sendcontrol("z")
    bash.expect("Stopped")
    bash.sendline("kill %1; fg; exit 4")
    assert exit_code(bash) == 4


def test_ctrl_c_is_the_remote_programs_however_often(bash):
    for _ in range(5):
        bash.sendline("sh -c 'echo $((6*7)); exec sleep 600'")
        bash.expect("42")
        bash.sendcontrol("c")
        bash.expect_exact(PROMPT)
    assert bash.isalive()


def test_top(on_terminal):
    top = on_terminal("run", "--key", "board", "-t", program("top"))
    top.expect("load average")
    top.send("q")
    assert exit_code(top) == 0


def test_an_editor(on_terminal, tmp_path):
    editor = on_terminal("run", "--key", "board", "-t", program("nano"), tmp_path / "note")
    editor.expect("New File")
    editor.send("typed\x13")
    editor.expect("Wrote 1 line")
    editor.send("\x18")
    assert exit_code(editor) == 0
    assert (tmp_path / "note").read_text() == "typed\n"


@pytest.mark.parametrize("flags", [["-t"], []])
def test_gdb_outlives_many_interruptions(on_terminal, flags):
    loop = "import time\nwhile True: print('tick'); time.sleep(0.1)"
    gdb = on_terminal(
        "run", "--key", "board", *flags, program("gdb"), "-q", "-nx", "--args", sys.executable, "-uc", loop
    )
    for command in "run", *["continue"] * 4:
        gdb.expect_exact("(gdb)")
        gdb.sendline(command)
        gdb.expect("tick\r")
        gdb.sendcontrol("c")
        gdb.expect("SIGINT")
    assert gdb.isalive()


def test_tmux_keeps_its_programs_between_shells_and_not_beyond_the_lease(shared_lab, on_terminal):
    lease = shared_lab.acquire()
    first = on_terminal("run", "--lease", lease, "-t", program("tmux"), "new", "echo pid=$$.; exec sleep 600")
    first.expect(r"pid=(\d+)\.")
    pid = int(first.match[1])
    first.close(force=True)
    on_terminal("run", "--lease", lease, "-t", "tmux", "attach").expect(f"pid={pid}")
    shared_lab.client.release(lease)
    until(lambda: not is_alive(pid))


@pytest.mark.parametrize("ending", ["exit", "revoked", signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_the_terminal_is_restored(shared_lab, on_terminal, ending):
    inner = shlex.join([*FLEETRPC, "run", "--key", "board", "-t", "sh", "-c", "echo started; read line"])
    script = f"sh -c {shlex.quote(f'echo pid=$$.; exec {inner}')}; echo over; exec sleep 600"
    child = on_terminal("-c", script, command=["sh"])
    child.expect(r"pid=(\d+)\.")
    pid = child.match[1]
    child.expect("started")
    assert not termios.tcgetattr(child.child_fd)[3] & termios.ICANON
    if ending == "exit":
        child.sendline()
    elif ending == "revoked":
        shared_lab.client.revoke(shared_lab.worker()["lease"]["id"])
    else:
        subprocess.run(["kill", f"-{ending.value}", pid], check=True)
    child.expect("over")
    assert termios.tcgetattr(child.child_fd)[3] & termios.ICANON


def test_piped_input_ends_for_a_command_with_a_terminal(shared_lab):
    done = subprocess.run(
        [*FLEETRPC, "run", "--key", "board", "-t", "wc", "-c"],
        input=b"abc",
        capture_output=True,
        env=shared_lab.environment(),
    )
    assert done.stdout == b"abc3\r\n"


def test_a_shell_works_during_another_attachments_call(shared_lab, on_terminal, threads, tmp_path):
    lease = shared_lab.acquire()
    with shared_lab.client.attach(lease) as session:
        call = threads.submit(session.get_function("wait_for"), "gate", str(tmp_path / "began"))
        until((tmp_path / "began").exists)
        on_terminal("shell", "--lease", lease).sendline("touch gate")
        assert call.result() is None
    shared_lab.client.release(lease)
