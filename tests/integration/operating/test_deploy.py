"""What deploy/ and the docs say must be true of the product. `.ci/check-deploy` checks the files' own formats."""

import json
import os
import re
import shlex
import socket
import subprocess

import click
import pytest
import yaml

from fleetrpc.cli.launch import agent
from fleetrpc.cli.main import fleetrpc
from fleetrpc.cli.options.flags import UPLOAD
from lab import REPOSITORY, TOKEN, WAIT_SECONDS, program

DEPLOY = REPOSITORY / "deploy"


def command_lines():
    for unit in DEPLOY.glob("systemd/*"):
        yield shlex.split(re.search("^ExecStart=(.+)", unit.read_text(), re.M)[1])[1:]
    yield json.loads(re.search("^CMD (.*)", (DEPLOY / "docker/Dockerfile").read_text(), re.M)[1])
    for path in DEPLOY.glob("docker/*.yaml"):
        yield from (service["command"] for service in yaml.safe_load(path.read_text())["services"].values())
    for path in DEPLOY.glob("kubernetes/*"):
        pods = [each["spec"]["template"] for each in yaml.safe_load_all(path.read_text()) if "template" in each["spec"]]
        yield from (container["args"] for pod in pods for container in pod["spec"]["containers"])
    for path in [*DEPLOY.glob("*/*.yaml"), *REPOSITORY.glob("docs/**/*.md"), REPOSITORY / "README.md"]:
        text = path.read_text()
        code = "\n".join(re.findall(r"```sh(?:ell)?\n(.*?)```", text, re.S)) if path.suffix == ".md" else text
        for line in re.findall(r"^[# ]*fleetrpc ([^<>|&\n]*)", code.replace("\\\n", " "), re.M):
            yield shlex.split(line, comments=True)


@pytest.mark.parametrize("words", sorted(command_lines()), ids=" ".join)
def test_a_command_line_is_one_that_the_program_takes(words):
    command, context = fleetrpc, click.Context(fleetrpc)
    while isinstance(command, click.Group) and not words[0].startswith("-"):
        command, words = command.get_command(context, words[0]), words[1:]
    values, surplus, _ = command.make_parser(click.Context(command, **command.context_settings)).parse_args(list(words))
    assert not surplus
    for parameter in command.params:
        # An upload must exist, and those in the manual do not.
        if isinstance(value := values.get(parameter.name), str | list) and parameter.type is not UPLOAD:
            parameter.type_cast_value(context, value)


def test_alerts_use_only_metrics_that_exist(shared_lab):
    shared_lab.client.request("board").close()
    shared_lab.await_state("w1", "free")
    shared_lab.client.drain("w1")
    exposed = set(re.findall(r"^fleetrpc_\w+", shared_lab.http("GET", "/metrics").body.decode(), re.M))
    shared_lab.client.resume("w1")
    assert set() < set(re.findall(r"fleetrpc_\w+", (DEPLOY / "prometheus/alerts.yaml").read_text())) <= exposed


def test_servers_tell_systemd_when_they_are_ready(lab):
    (lab.folder / "credential").write_text(f"{TOKEN}\n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0fleetrpc-test-{os.getpid()}")
        systemd.settimeout(WAIT_SECONDS)
        env = {"NOTIFY_SOCKET": f"@fleetrpc-test-{os.getpid()}", "FLEETRPC_TOKEN": "", **lab.without(lab.hidden)}
        tracker = lab.fleetrpc("tracker", "--port", 0, "--state-dir", "state", "--token-file", "credential", env=env)
        assert systemd.recv(100) == b"READY=1"
        lab.fleetrpc("worker", "--tracker", tracker.address, "--token-file", "credential", "--key", "k", env=env)
        assert systemd.recv(100) == b"READY=1"
    assert "NOTIFY_SOCKET" not in lab.run("run", "--tracker", tracker.address, "--key", "k", "env").out


@pytest.mark.slow
def test_launch_writes_a_valid_unit(tmp_path):
    unit = tmp_path / "launched.service"
    unit.write_text(agent.Systemd(tmp_path / "it's 100% mine").unit_text())
    verified = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert unit.name not in verified.stdout + verified.stderr


def test_completion_and_version(lab):
    assert "_FLEETRPC_COMPLETE" in lab.run("completion", "bash").out
    asked = {"_FLEETRPC_COMPLETE": "bash_complete", "COMP_WORDS": "fleetrpc worker --cache-s", "COMP_CWORD": "2"}
    assert lab.run(env=asked).out == "plain,--cache-size\n"
    assert lab.run("--version").out.startswith("fleetrpc, version ")
