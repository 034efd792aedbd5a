import json
import os
import signal

import psutil
import pytest
from click.testing import CliRunner

from fleetrpc.cli.main import fleetrpc
from lab import TOKEN, is_alive, until

BOARDS = """
tracker = "{address}"
token-file = "token"
key = "phone"
max_session_time = "10m"
cache_size = "2G"
labels = {{ site = "lab", ram = 4 }}

[[worker]]
name = "left"
env = {{ ANDROID_SERIAL = "L1" }}
after_lease = "echo $ANDROID_SERIAL > {folder}/reset"

[[worker]]
name = "right"
key = "tablet"
port = "0"
label = {{ ram = 8 }}
"""


def start(lab, *flags, env=None):
    return lab.fleetrpc("worker", "--work-dir", lab.work_dir, *flags, env={**lab.without(lab.hidden), **(env or {})})


def test_each_board_has_its_own_settings(lab):
    lab.start_tracker()
    (folder := lab.folder / "etc").mkdir()
    text = BOARDS.format(address=lab.address, folder=lab.folder)
    (folder / "boards.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (folder / "token").write_bytes(f"{TOKEN}\r\n".encode())
    manager = start(lab, "--config", "etc/boards.toml", env={"FLEETRPC_TOKEN": "", "FLEETRPC_TRACKER": ""})
    with lab.client.request("phone", labels={"ram": 4, "site": "lab"}) as session:
        assert (session.run(["printenv", "ANDROID_SERIAL"]).stdout, 590 < session.extend() <= 600) == (b"L1\n", True)
    until(lambda: (lab.folder / "reset").exists() and (lab.folder / "reset").read_text() == "L1\n")
    before = lab.await_state("right", "free")
    psutil.Process(manager.pid).children()[1].kill()
    until(lambda: lab.worker("right")["joined"] != before["joined"])
    session = lab.request("tablet", labels={"ram": 8, "site": "lab"})
    assert session.run(["printenv", "ANDROID_SERIAL"]).returncode == 1
    manager.send_signal(signal.SIGTERM)
    lab.await_state("left", "offline")
    assert session.listdir() == []
    session.close()
    assert manager.wait() == 0


def test_flags_beat_the_environment_which_beats_the_file(shared_lab, tmp_path):
    (tmp_path / "fleetrpc").mkdir()
    config, home = tmp_path / "fleetrpc" / "config.toml", {"XDG_CONFIG_HOME": str(tmp_path)}
    config.write_text('tracker = "127.0.0.1:1"\nheartbeat = 1\n[status]\njson = true\n[call]\nkey = "board"')
    assert "board" in json.loads(shared_lab.run("status", env=home).out)["keys"]
    assert shared_lab.run("call", "scale", "1", env=home).out == "2\n"
    assert "127.0.0.1:1 " in shared_lab.run("status", env={**home, "FLEETRPC_TRACKER": ""}).err
    assert "127.0.0.1:2 " in shared_lab.run("status", "--tracker", "127.0.0.1:2", env=home).err


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("worker", "kye = 'a'", "kye is not a setting; did you mean 'key'"),
        ("worker", "[[worker]]\n[[worker]]\nlables = []", "[[worker]] 2: lables is not a setting; did you mean"),
        ("worker", "[[workers]]", "[[workers]] is not a setting; did you mean 'worker'"),
        ("worker", "[wroker]", "[wroker] is not a command; did you mean 'worker'"),
        ("launch", "[[host]]\nssh = 'a'\n[[host]]\nssh = 'a'\nname = 'b'", "use [[host.worker]]"),
        ("worker", "port = true", "port cannot be true or false"),
        ("worker", "[worker]\nport = 'http'", "[worker] port: 'http' is not a valid integer"),
        ("worker", "key = ['a']", "key cannot be a list"),
        ("worker", "idle-timeout = 'soon'", "idle-timeout: 'soon' is not a duration"),
        ("worker", "key = ", "is not valid TOML"),
        ("tracker", "[tracker]\nkey = 'a'", "[tracker] key is not a setting"),
        ("launch", "[[hosts]]\nssh = 'a'", "hosts is not a setting; did you mean 'host'"),
        (
            "launch",
            "[[host]]\nssh = 'a'\npakages = []",
            "[[host]] 1: pakages is not a setting; did you mean 'packages'",
        ),
        ("launch", "[[host]]\nssh = 'a'\noffline = 'no'", "offline must be true or false"),
        ("launch", "[[host]]\nkey = 'a'", "needs ssh"),
        ("launch", "[[host]]\nssh = 'a'\n[[host]]\nssh = 'b@a'", "two hosts are named 'a'"),
        ("launch", "[[host]]\nssh = 'a'\npackages = ['--index-url=x']", "not a requirement"),
        ("launch", "[[host]]\nssh = 'a'\npreload = 'absent.py'", "absent.py"),
        ("launch", "[[host]]\nssh = 'a'\n[[host.worker]]\ntarget = 'lvm'", "[[host]] 1: --target 'lvm'"),
        ("launch", "[[host]]\nssh = 'a'\nkey = ''", "[[host]] 1: the value of key must be 1 to 200"),
        ("launch", "count = 2\n[[host]]\nssh = 'a'\ngpus = 'all'", "--count and --gpus"),
        ("launch", "[[host]]\nssh = 'a'\nlabels = { key = 'x' }", "'key' is set by fleetrpc itself"),
        ("launch", "[[host]]\nssh = 'a'\nport = 9\nport_end = 8", "--port-end 8 must be above"),
        ("launch", "[[host]]\nssh = 'a'\ncount = 2\ncustom_addr = 'nat:1'", "cannot all be at --custom-addr"),
        ("launch", "[[host]]\nssh = 'a'\nworker = [{ name = 'b' }, { name = 'b' }]", "two workers are named 'b'"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, command, text, message):
    (path := tmp_path / "file.toml").write_text(text)
    result = CliRunner().invoke(fleetrpc, [command, *["--config"] * (command != "launch"), str(path)])
    assert (result.exit_code, str(path) in result.output, message in result.output) == (2, True, True), result.output


def test_count_pins_each_worker_to_its_own_cpus(lab):
    lab.start_tracker()
    manager = start(lab, "--count", 2, "--key", "board", "--name", "host")
    with lab.client.request_many("board", 2) as sessions:
        assert sorted(session.worker for session in sessions) == ["host-1", "host-2"]
        one, other = (set(session.time_evaluator("fleetrpc.echo")().affinity) for session in sessions)
        assert not one & other or len(os.sched_getaffinity(0)) == 1
    family = psutil.Process(manager.pid).children(recursive=True)
    manager.stop()
    until(lambda: not any(is_alive(each.pid) for each in family))


def test_several_workers_cannot_share_one_custom_port(lab):
    refused = lab.run("worker", "--key", "board", "--count", 2, "--custom-addr", "127.0.0.1:9000")
    assert (refused.returncode, "leave its port out" in refused.err) == (2, True)


def test_a_setting_in_another_encoding_is_refused(lab):
    (lab.folder / "old.toml").write_text('env = { OWNER = "Zoë" }', "cp1252")
    refused = lab.run("run", "--config", "old.toml", "--key", "board", "true")
    assert refused.returncode == 2
    assert r"old.toml: b'Zo\xeb' is not UTF-8" in refused.err


def test_labels_of_the_top_the_table_and_the_flags_add_up_as_they_were_typed(lab):
    config = lab.folder / "lab.toml"
    config.write_text('labels = { python = 3.10, rack = "1" }\n[worker]\nlabels = { rack = "2", ram = "4g" }')
    lab.start_worker("w1", "--config", config, "--label", "ram=8g")
    assert lab.worker()["labels"].items() >= {"python": "3.10", "rack": "2", "ram": "8g"}.items()


def test_an_entrys_label_lies_between_those_of_the_top_and_of_the_flags(lab):
    config = lab.folder / "lab.toml"
    config.write_text('labels = { a = "top", b = "top" }\n[[worker]]\nname = "w1"\nlabels = { b = "own", c = "own" }')
    lab.start_worker("w1", "--config", config, "--label", "c=flag")
    assert lab.worker()["labels"].items() >= {"a": "top", "b": "own", "c": "flag"}.items()


def test_a_pattern_to_exclude_adds_to_those_of_the_config_file(lab, tmp_path):
    lab.start_worker()
    (tmp_path / "lab.toml").write_text('exclude = ["a"]')
    for name in "abc":
        (tmp_path / "tree" / name).mkdir(parents=True)
    flags = "--key", "board", "--config", "lab.toml", "--upload", "tree", "--exclude", "b"
    assert lab.run("run", *flags, "ls", "tree", cwd=tmp_path).out == "c\n"


@pytest.mark.parametrize("flags", [("--key", "phone", "--key", "board"), ("--env", "A=1", "--env", "A=2")])
def test_the_last_of_two_values_counts_with_a_warning(shared_lab, flags):
    done = shared_lab.run("run", "--name", "w1", *flags, "true")
    assert done.returncode == 0
    assert "twice, and only the last value counts" in done.err


@pytest.mark.parametrize("command", [("job", "list"), ("leases",), ("acquire", "--for", "1m")])
def test_two_values_of_a_tag_are_refused_where_only_one_can_count(shared_lab, command):
    done = shared_lab.run(*command, "--tag", "sweep=a", "--tag", "sweep=b")
    assert done.returncode == 2
    assert "sweep is given twice" in done.err
