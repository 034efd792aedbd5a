import json
import signal

import pytest

from lab import free_port


def assert_one_line(process, *words):
    assert process.returncode != 0
    assert process.err.count("\n") == 1, process.err
    for word in words:
        assert word in process.err


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        (["scale", "21"], 42),
        (["scale", "-1.5"], -3),
        (["scale", "ab", "3"], "ababab"),
        (["fleetrpc.echo", '{"a": [1, null]}'], {"a": [1, None]}),
        (["evaluate", "__import__('numpy').eye(2), b'a'"], [[[1, 0], [0, 1]], {"base64": "YQ=="}]),
        (["print", "only on stderr"], None),
    ],
)
def test_call(shared_lab, arguments, result):
    assert json.loads(shared_lab.run("call", "--key", "board", *arguments).out) == result


def test_call_explains_failures(shared_lab):
    assert_one_line(shared_lab.run("call", "--key", "board", "nothing"), "w1", "nothing")
    failed = shared_lab.run("call", "--key", "board", "fail")
    assert (failed.returncode, "raise KeyError" in failed.err) == (1, True)
    late = shared_lab.run("call", "--key", "baord", "--wait-timeout", "1", "scale")
    assert late.returncode == 203
    assert "number 1 in the queue: no such key 'baord'; the keys that exist: board" in late.err


def test_status_shows_holders_and_the_queue_as_text(lab, threads):
    lab.start_worker("w1", "--label", "note=[bold]x[/bold]")
    holder = lab.connect(user="holder").request("board")
    waiting = threads.submit(lab.connect(user="waiter").request, "board")
    lab.await_pending(1)
    summary = json.loads(lab.run("status", "--json").out)
    assert {"total": 1, "free": 0, "busy": 1, "pending": 1}.items() <= summary["keys"]["board"].items()
    assert (summary["workers"][0]["lease"]["user"], summary["requests"][0]["position"]) == ("holder", 1)
    assert summary["workers"][0]["lease"]["age"] > 0
    table = lab.run("status").out
    for word in "holder", holder.lease_id, "waiter", "all busy", "[bold]x[/bold]":
        assert word in table
    holder.close()
    waiting.result().close()


def test_mistakes_get_one_line(shared_lab):
    lab, nowhere = shared_lab, f"127.0.0.1:{free_port()}"
    worker = "worker", "--work-dir", lab.folder / "other", "--join-timeout", "0.1"
    assert_one_line(lab.run("tracker", "--port", lab.tracker.port), "already in use", "--port")
    assert_one_line(lab.run("tracker", "--port", 0, "--state-dir", lab.folder / "state"), "--state-dir")
    assert_one_line(lab.run(*worker, "--port", lab.tracker.port), "already in use", "--port")
    for command in ["status"], worker:
        assert_one_line(lab.run(*command, "--tracker", nowhere), nowhere, "refused", "fleetrpc tracker")
        assert_one_line(lab.run(*command, env={"FLEETRPC_TOKEN": "wrong"}), "token", "FLEETRPC_TOKEN")
    assert_one_line(lab.run("drain", "nobody"), "nobody")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_servers_stop_cleanly(lab, number):
    worker = lab.start_worker()
    assert worker.stop(number) == 0
    assert lab.await_state("w1", "offline")["reason"] == "it was stopped"
    assert lab.tracker.stop(number) == 0
    assert "Traceback" not in worker.err + lab.tracker.err


def test_one_machine_needs_no_set_up(lab):
    bare = {"FLEETRPC_TOKEN": "", **{f"XDG_{kind}_HOME": str(lab.folder) for kind in ("CONFIG", "STATE", "CACHE")}}
    bare["FLEETRPC_TRACKER"] = lab.fleetrpc("tracker", "--port", 0, env=bare).address
    for _ in range(2):
        lab.fleetrpc("worker", "--key", "pi", env=bare).says("joined")
    assert lab.run("call", "--key", "pi", "fleetrpc.echo", "1", env=bare).out == "1\n"
    assert json.loads(lab.run("status", "--json", env=bare).out)["keys"]["pi"]["total"] == 2
