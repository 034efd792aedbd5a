"""Generated commands run by every route, and must end as they do under `subprocess`."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleetrpc.client import CommandTimeoutError, FleetError, aio
from lab import TOKEN, WAIT_SECONDS, is_alive, until

EXAMPLES = int(os.environ.get("EXAMPLES", 12))
TIMEOUT = 1.0
TIMED_OUT = "timed out"
FOR_EVER = "exec sleep 600"


class Program(NamedTuple):
    script: str
    argument: str
    variable: str
    input: bytes

    @property
    def args(self):
        return ["sh", "-c", self.script, "name", self.argument]

    @property
    def options(self):
        return {"env": {"GIVEN": self.variable}, "timeout": TIMEOUT if self.script.endswith(FOR_EVER) else None}


class Ending(NamedTuple):
    returncode: int | str
    stdout: bytes
    stderr: bytes


def printing(data):
    return "printf '" + "".join(f"\\{byte:03o}" for byte in data) + "'"


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
writers = st.binary(max_size=12).map(printing) | st.sampled_from(
    ["cat", "wc -c", "seq 30000", 'printf %s "$1"', 'printf %s "$GIVEN"', "yes | head -n 3", "no-such-program", "umask"]
)
steps = st.tuples(writers, st.sampled_from(["{}", "{}", "{{ {}; }} >&2", "({}) & wait", "({}) | cat"])).map(
    lambda step: step[1].format(step[0])
) | st.sampled_from(["exec <&-", "exec 2>&-", "(sleep 600 >/dev/null 2>&1 &)", "trap '' INT"])
last_steps = st.sampled_from(
    [f"exit {code}" for code in (0, 0, 1, 124, 127, 255)]
    + [f"kill -{name} $$" for name in ("TERM", "KILL", "SEGV", "USR1", "PIPE", "HUP")]
    + [FOR_EVER]
)
programs = st.builds(
    Program,
    st.builds(lambda first, last: "\n".join(["ulimit -c 0", *first, last]), st.lists(steps, max_size=4), last_steps),
    texts,
    texts,
    st.binary(max_size=20) | st.just(bytes(range(256)) * 1000),
)


def locally(program):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, "GIVEN": program.variable}
    with subprocess.Popen(program.args, env=environment, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(program.input, program.options["timeout"])
        except subprocess.TimeoutExpired as error:
            return Ending(TIMED_OUT, error.stdout or b"", error.stderr or b"")
        finally:
            kill_group(process.pid)
        return Ending(process.returncode, *output)


def by_run(lab, program):
    with lab.request() as session:
        try:
            done = session.run(program.args, input=program.input, **program.options)
        except CommandTimeoutError as error:
            return Ending(TIMED_OUT, error.stdout, error.stderr)
    return Ending(done.returncode, done.stdout, done.stderr)


def by_asyncio(lab, program):
    async def run():
        async with aio.connect_tracker(lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
            return await session.run(program.args, input=program.input, **program.options)

    try:
        done = asyncio.run(run())
    except CommandTimeoutError as error:
        return Ending(TIMED_OUT, error.stdout, error.stderr)
    return Ending(done.returncode, done.stdout, done.stderr)


def by_popen(lab, program):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with lab.request() as session, session.popen(program.args, env=program.options["env"], **pipes) as process:
        try:
            output = process.communicate(program.input, program.options["timeout"])
        except subprocess.TimeoutExpired:
            process.kill()
            return Ending(TIMED_OUT, *process.communicate())
    return Ending(process.returncode, *output)


def by_command(lab, program, command="run"):
    with tempfile.TemporaryDirectory() as name:
        folder, timeout = Path(name), program.options["timeout"]
        (folder / "input").write_bytes(program.input)
        (folder / "launcher").write_text('#!/bin/sh\nexec "$@"')
        (folder / "launcher").chmod(0o755)
        flags = ["--key", "board", "--env", "GIVEN", "--result", "result", *["--timeout", timeout] * bool(timeout)]
        words = [command, *flags, *["launcher"] * (command == "exec"), *program.args]
        with (folder / "input").open("rb") as source:
            done = lab.run(*words, cwd=folder, stdin=source, env={"GIVEN": program.variable})
        result = json.loads((folder / "result").read_text())
    if result["outcome"] not in ("exited", "timeout"):
        assert done.returncode >= 200
        raise FleetError(result["detail"])
    code = result["returncode"]
    assert done.returncode == (124 if code is None else code if code >= 0 or command == "exec" else 128 - code)
    stdout, stderr = done.output_bytes()
    return Ending(TIMED_OUT if code is None else code, stdout, stderr.partition(b"fleetrpc: ")[0])


def by_exec(lab, program):
    return by_command(lab, program, "exec")


def by_job(lab, program):
    args = ["sh", "-c", 'exec "$@" < input', "-", *program.args]
    job = lab.client.submit("board", args, upload=[(program.input, "input")], retries=0, **program.options)
    result = job.wait(WAIT_SECONDS)["result"]
    if result["outcome"] not in ("exited", "timeout"):
        raise FleetError(result["detail"])
    logs = list(job.logs())
    output = ["".join(text for name, text in logs if name == stream) for stream in ("stdout", "stderr")]
    code = TIMED_OUT if result["returncode"] is None else result["returncode"]
    return Ending(code, *(each.encode(errors="surrogateescape") for each in output))


def kill_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


ROUTES = [by_run, by_asyncio, by_popen, by_command, by_exec, by_job]


@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(programs)
def test_every_route_gives_the_same_output_and_code(shared_lab, program):
    expected = locally(program)
    for route in ROUTES:
        assert route(shared_lab, program) == expected, route.__name__


@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(ROUTES),
    st.lists(steps, max_size=2),
    st.sampled_from(["", "trap 'exit 0' TERM", "trap 'echo saved; exit 0' TERM HUP"]),
    st.sampled_from(["revoke", "drain"]),
)
def test_a_command_whose_lease_ends_never_looks_finished(shared_lab, route, first_steps, trap, ending):
    with tempfile.NamedTemporaryFile("r") as note, ThreadPoolExecutor(1) as thread:
        script = "\n".join([*first_steps, trap, f"sleep 600 & echo $! > {note.name}; wait"])
        running = thread.submit(route, shared_lab, Program(script, "", "", b""))
        child = int(until(lambda: Path(note.name).read_text()))
        if ending == "revoke":
            shared_lab.client.revoke(shared_lab.worker()["lease"]["id"], reason="it is needed")
        else:
            shared_lab.client.drain("w1", reason="it is needed", deadline=0.01)
        try:
            with pytest.raises(FleetError, match="it is needed"):
                running.result(WAIT_SECONDS)
        finally:
            shared_lab.client.resume("w1")
    until(lambda: not is_alive(child))
