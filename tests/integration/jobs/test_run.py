import gzip
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fleetrpc.client import CommandTimeoutError, ConfigError
from lab import FLEETRPC, WAIT_SECONDS, is_alive, until


def run(lab, *arguments, **options):
    return lab.run("run", "--key", "board", *arguments, **options)


def test_from_python(session):
    script = "cat; echo $COLOUR >&2; exit 3"
    result = session.run(["sh", "-c", script], input=b"\0\xff" * 300_000, env={"COLOUR": "red"})
    assert (result.returncode, result.stdout, result.stderr) == (3, b"\0\xff" * 300_000, b"red\n")
    assert session.run(["echo", "$HOME", "a b;*"], text=True).stdout == "$HOME a b;*\n"
    assert session.run(["cat"], input=io.BytesIO(b"piped"), stdout=(sink := io.BytesIO())).stdout is None
    assert sink.getvalue() == b"piped"
    assert session.run(["sh", "-c", "kill -SEGV $$"]).returncode == -signal.SIGSEGV
    assert session.run(["sh", "-c", "sleep 600 & echo done"]).stdout == b"done\n"
    missing = session.run(["no-such-program"], text=True)
    assert (missing.returncode, "cannot run no-such-program" in missing.stderr) == (127, True)
    with pytest.raises(ConfigError, match="list of arguments"):
        session.run("ls -l")


def test_any_kind_of_input_arrives_or_says_why_not(session):
    for given, expected in (None, b""), (bytearray(b"a"), b"a"), ("é", "é".encode()), (io.StringIO("b"), b"b"):
        assert session.run(["cat"], input=given).stdout == expected
    with pytest.raises(EOFError), gzip.open(io.BytesIO(gzip.compress(b"text")[:-9])) as cut_off:
        session.run(["cat"], input=cut_off)
    with pytest.raises(ConfigError, match="not int"):
        session.run(["cat"], input=3)
    assert session.run(["echo", b"caf\xe9", 1]).stdout == b"caf\xe9 1\n"


def test_a_time_limit_holds_while_the_session_does_other_work(session):
    command = session.get_function("fleetrpc.run")({"args": ["sh", "-c", "echo $$; exec sleep 600"], "timeout": 1})
    pid = int(until(lambda: command.exchange(b"", True, [])["stdout"]))
    until(lambda: not is_alive(pid))
    assert command.exchange(b"", True, [])["timed_out"]


def test_a_timeout_kills_the_command_and_keeps_the_session(session):
    with pytest.raises(CommandTimeoutError, match=r"worker w1: .* 0\.5 s") as caught:
        session.run(["sh", "-c", "trap '' TERM INT; sleep 600 & echo $!; wait"], timeout=0.5)
    until(lambda: not is_alive(int(caught.value.stdout)))
    assert session.run(["true"]).returncode == 0


def test_files_streams_and_the_exit_code(shared_lab, tmp_path):
    (tmp_path / "build" / "bin").mkdir(parents=True)
    (tmp_path / "notes").write_text("n")
    script = tmp_path / "build" / "bin" / "bench"
    script.write_text(
        '#!/bin/sh\nmkdir out; cat - etc/notes > out/a.json; touch out/b.txt; echo "$1"; echo $E >&2; exit 7'
    )
    script.chmod(0o755)
    flags = "--upload", "./build/bin/", "--upload", "notes:etc/", "--cache", "--env", "E=a=b"
    downloads = "--download", "out/*.json", "--download", "nothing*"
    with (tmp_path / "notes").open() as stdin:
        done = run(shared_lab, *flags, *downloads, "build/bin/bench", "--key $x", cwd=tmp_path, stdin=stdin)
    assert (done.returncode, done.out) == (7, "--key $x\n")
    assert done.err == "a=b\nfleetrpc: worker w1: no file matches 'nothing*'\n"
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [("a.json", "nn")]


def test_awkward_outputs_cost_neither_the_others_nor_the_exit_code(shared_lab, tmp_path):
    script = "mkdir out; cd out; : > good; ln -s ../gone dangling; ln -s /etc outward; mkfifo pipe; exit 3"
    done = run(shared_lab, "--download", "out", "--download", "out/outward/host*", "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, [path.name for path in (tmp_path / "out").iterdir()]) == (3, ["good"])
    assert all(word in done.err for word in ("dangling", "outward", "pipe"))


@pytest.mark.parametrize(
    ("flags", "ending", "code"), [(["--timeout", "1"], "", 124), ([], "close", 141), ([], "term", 143)]
)
def test_a_reader_that_stalls_or_leaves_keeps_no_device(shared_lab, flags, ending, code):
    command = [*FLEETRPC, "run", "--key", "board", *flags, "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=shared_lab.environment()) as running:
        assert running.stdout.readline() == b"y\n"
        {"close": running.stdout.close, "term": running.terminate}.get(ending, bool)()
        shared_lab.await_state("w1", "free")
        running.stdout.close()
    assert running.returncode == code


def test_outputs_are_fetched_after_a_timeout(shared_lab, tmp_path):
    done = run(shared_lab, "--timeout", 1, "--download", "part", "--", "sh", "-c", ": > part; sleep 600", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "part").exists()) == (124, True)


def test_output_is_live_and_ctrl_c_is_the_commands(shared_lab):
    script = "trap 'echo caught; exit 9' INT; read line; echo got $line; while :; do sleep 0.1; done"
    running = shared_lab.fleetrpc("run", "--name", "w1", "--", "sh", "-c", script, stdin=subprocess.PIPE)
    with running.stdin:
        running.stdin.write(b"this\n")
        running.stdin.flush()
        running.says("got this")
        assert (running.stop(signal.SIGINT), running.out) == (9, "got this\ncaught\n")


def test_mistakes_show_before_any_wait(shared_lab):
    for flags in ["--upload", "absent"], ["--download", "../x"], ["--timeout", "soon"]:
        refused = shared_lab.run("run", "--key", "nobody", *flags, "true")
        assert (refused.returncode, flags[1] in refused.err) == (2, True)


def test_a_lost_worker_has_its_own_exit_code(lab):
    worker = lab.start_worker()
    running = lab.fleetrpc("run", "--key", "board", "--", "sh", "-c", "echo started; sleep 600")
    running.says("started")
    worker.stop()
    assert (running.wait(), "worker w1" in running.err) == (204, True)


def test_on_every_worker(lab):
    lab.start_workers(3)
    lab.client.drain("w3")
    script = "echo $FLEETRPC_WORKER_NAME | tee name; printf end; [ $FLEETRPC_WORKER_NAME = w1 ]"
    done = run(lab, "--all", "--download", "name", "--", "sh", "-c", script)
    assert sorted(done.out.splitlines()) == ["[w1] end", "[w1] w1", "[w2] end", "[w2] w2"]
    assert (done.returncode, "w2: exit code 1" in done.err, "leaving out w3" in done.err) == (1, True, True)
    assert [(lab.folder / name / "name").read_text() for name in ("w1", "w2")] == ["w1\n", "w2\n"]


LEASED = """
import json, os, subprocess, sys, time
def fleetrpc(*words):
    return subprocess.run([*json.loads(sys.argv[1]), *words], capture_output=True, text=True)
open("image", "wb").write(bytes(3_000_000))
fleetrpc("run", "--upload", "image", "--", "cp", "image", "flashed")
monitor = subprocess.Popen([*json.loads(sys.argv[1]), "run", "sh", "-c", "echo $$; sleep 600"], stdout=subprocess.PIPE)
pid = int(monitor.stdout.readline())
print(fleetrpc("run", "--key", "board", "--download", "flashed", "ls").stdout.split())
monitor.kill()
print(fleetrpc("run", "sh", "-c", f"while kill -0 {pid}; do sleep 0.1; done").returncode)
print(fleetrpc("call", "scale", "21").stdout, fleetrpc("call", "nothing").stderr, fleetrpc("call", "Counter").stdout)
stuck = subprocess.Popen([*json.loads(sys.argv[1]), "call", "wait_for", "never", os.path.abspath("began")])
while not os.path.exists("began"):
    time.sleep(0.05)
stuck.kill()
sys.exit(fleetrpc("run", "--device", "cpu:0", "sh", "-c", "exit 5").returncode)
"""


def test_commands_inside_a_lease_share_its_device(shared_lab, tmp_path):
    done = shared_lab.run("lease", "--key", "board", sys.executable, "-c", LEASED, json.dumps(FLEETRPC), cwd=tmp_path)
    assert done.out.startswith("['flashed', 'image']\n0\n42\n fleetrpc: worker w1: no global function"), done.err
    assert (done.returncode, "Counter on w1" in done.out, (tmp_path / "flashed").stat().st_size) == (5, True, 3_000_000)


@pytest.mark.parametrize(
    ("ending", "code"), [("revoked", 206), (signal.SIGTERM, 143), (signal.SIGHUP, 143), (signal.SIGKILL, -9)]
)
def test_a_script_does_not_outlive_its_lease(shared_lab, ending, code):
    script = "(sleep 600 & echo $!); sleep 600 & echo $! $$ started; wait"
    holder = shared_lab.fleetrpc("lease", "--key", "board", "--", "sh", "-c", script)
    holder.says("started")
    if ending == "revoked":
        shared_lab.client.revoke(shared_lab.worker()["lease"]["id"])
    else:
        holder.send_signal(ending)
    assert holder.wait() == code
    seconds = WAIT_SECONDS if ending == signal.SIGKILL else 0
    until(lambda: not any(is_alive(int(pid)) for pid in holder.out.split()[:3]), seconds=seconds)


def test_a_command_finds_its_lease_whatever_the_defaults_and_spelling(shared_lab):
    inside = *FLEETRPC, "run", "--tracker", f"localhost:{shared_lab.tracker.port}", "--wait-timeout", 1, "true"
    assert shared_lab.run("lease", "--key", "board", *inside, env={"TVM_TRACKER_KEY": "other"}).returncode == 0
    nested = shared_lab.run(
        "lease", "--key", "board", *FLEETRPC, "lease", "--key", "board", "--wait-timeout", 2, "true"
    )
    assert (nested.returncode, "does not share w1" in nested.err) == (203, True)
    assert shared_lab.run("lease", "--key", "board", "no-such-script").returncode == 127


def test_run_on_all_inside_a_lease_shares_that_device(shared_lab):
    assert (
        shared_lab.run("lease", "--key", "board", *FLEETRPC, "run", "--key", "board", "--all", "echo").out == "[w1] \n"
    )


def test_what_is_excluded_stays_behind(shared_lab, tmp_path):
    for name in "src/main.c", "src/main.o", "src/tmp/x", "tmp/y":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "python").symlink_to(sys.executable)
    listing = "--upload", ".", "--", "sh", "-c", "find . -type f | sort"
    refused = run(shared_lab, *listing, cwd=tmp_path)
    assert (refused.returncode, ".venv/python" in refused.err, "--exclude" in refused.err) == (2, True, True)
    flags = "--exclude", ".venv/", "--exclude", "*.o", "--exclude", "src/tmp"
    assert run(shared_lab, *flags, *listing, cwd=tmp_path).out == "./src/main.c\n./tmp/y\n"
    job = shared_lab.run("submit", "--key", "board", *flags, *listing, cwd=tmp_path).out.strip()
    assert shared_lab.run("job", "logs", "--follow", job).out == "./src/main.c\n./tmp/y\n"
    with shared_lab.client.request("board") as session:
        session.upload(tmp_path / "src", exclude="main.*")
        assert session.listdir("src") == ["tmp"]


def test_a_script_that_ends_leaves_nothing_on_its_device(shared_lab, tmp_path):
    name = "signal.py" if sys.version_info >= (3, 11) else "file"
    (tmp_path / name).write_text("raise SystemExit('not the standard one')")
    script = "sleep 600 & echo $!; cat <&3; exit 4"
    fleetrpc = "sh", "-c", f'"$@" 3< {name}', "sh", Path(sys.executable).with_name("fleetrpc")
    holder = shared_lab.spawn(*fleetrpc, "lease", "--key", "board", "sh", "-c", script, cwd=tmp_path)
    assert (holder.wait(), is_alive(int(holder.out.split()[0])), "standard one" in holder.out) == (4, False, True)


def test_the_end_of_a_pipeline_is_read(session):
    assert session.run(["bash", "-c", "exec > >(while kill -0 $$ 2>&-; do :; done; cat); echo abc"]).stdout == b"abc\n"


def test_streams_that_do_not_block_or_are_full_lose_nothing_in_silence(shared_lab):
    command, environment = [*FLEETRPC, "run", "--key", "board", "cat"], shared_lab.environment()
    (stdin, feed), (drain, stdout) = os.pipe(), os.pipe()
    for end in stdin, stdout:
        os.set_blocking(end, False)
    with subprocess.Popen(command, stdin=stdin, stdout=stdout, env=environment) as cat, open(drain, "rb") as reader:
        for end in stdin, stdout:
            os.close(end)
        with open(feed, "wb", buffering=0) as writer:
            writer.write(b"one\n")
            assert reader.readline() == b"one\n"
            writer.write(bytes(300_000))
        assert (len(reader.read()), cat.wait()) == (300_000, 0)
    with open("/dev/full", "wb") as full:
        failed = subprocess.run(command, input=b"x", stdout=full, stderr=subprocess.PIPE, env=environment)
    assert (failed.returncode, b"No space left" in failed.stderr) == (200, True)


def test_text_keeps_a_byte_that_is_not_utf8(session):
    assert session.run(["printf", r"a\377"], text=True).stdout == r"a\xff"
