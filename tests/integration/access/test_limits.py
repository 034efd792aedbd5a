"""Limits on tokens."""

import json
import re
import signal

import pytest

from fleetrpc.client import (
    AuthError,
    LeaseRevokedError,
    LimitError,
    RefusedError,
    SessionTimeoutError,
    WaitTimeoutError,
)
from lab import WAIT_SECONDS, Lab, until


@pytest.fixture(scope="module")
def boards(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("boards"))
    lab.start_workers(2)
    yield lab
    lab.close()


@pytest.fixture
def limited(boards, request):
    """Connects with a token that has these limits. Revoking it afterwards ends its work."""
    name = request.node.name[:100]
    clients = []

    def connect(**limits):
        clients.append(boards.connect(token=boards.token(name, **limits)))
        clients[-1].name = name
        return clients[-1]

    yield connect
    boards.http("DELETE", f"/api/v1/tokens/{name}")
    for client in clients:
        client.close()
    until(lambda: boards.client.summary()["keys"]["board"]["free"] == 2)


def update(lab, name, **limits):
    assert lab.http("PATCH", f"/api/v1/tokens/{name}", limits).status == 200


def waiting_job(client):
    job = client.submit("board", ["true"])
    assert "(--max-devices)" in job.info()["waiting"]
    return job


NEVER_ALLOWED = {
    "priority": ({"max_priority": 2}, lambda client: client.request("board", priority=3)),
    "job-priority": ({"max_priority": 2}, lambda client: client.submit("board", ["true"], priority=3)),
    "count": ({"max_devices": 1}, lambda client: client.request_many("board", 2)),
    "key": ({"keys": ["gpu"]}, lambda client: client.request("board")),
    "name": ({"keys": ["gpu"]}, lambda client: client.request(name="w1")),
    "job-name": ({"keys": ["gpu"]}, lambda client: client.submit(None, ["true"], name="w1")),
    "pool": ({"keys": ["gpu"]}, lambda client: client.request_and_run("board", repr)),
    "time": ({"max_time": 60}, lambda client: client.acquire("board", duration=61)),
}


@pytest.mark.parametrize("case", NEVER_ALLOWED)
def test_what_can_never_be_allowed_is_refused_at_once(limited, case):
    limits, ask = NEVER_ALLOWED[case]
    with pytest.raises(RefusedError, match=f"--{min(limits).replace('_', '-')}"):
        ask(limited(**limits))


def test_a_request_over_the_count_says_why_it_waits(limited):
    client = limited(max_devices=1)
    lease = client.acquire("board", duration=60)
    with pytest.raises(WaitTimeoutError, match=f"--max-devices.*{lease}") as caught:
        client.request("board", wait_timeout=0.1)
    assert caught.value.reason == "over_limit"


def test_work_over_the_count_blocks_nobody_and_runs_later(boards, limited):
    client = limited(max_devices=1)
    with client.request("board"):
        job = waiting_job(client)
        boards.client.request("board", priority=0, wait_timeout=WAIT_SECONDS).close()
        assert job.info()["state"] == "queued"
    assert job.wait()["state"] == "succeeded"


def test_raising_the_count_serves_what_waits(boards, limited):
    client = limited(max_devices=1)
    with client.request("board"):
        job = waiting_job(client)
        update(boards, client.name, max_devices=None)
        assert job.wait()["state"] == "succeeded"


def test_an_update_refuses_what_waits_and_ends_what_runs_on_a_lost_key(boards, limited):
    client = limited(max_devices=1)
    with client.request("board") as session:
        job = waiting_job(client)
        update(boards, client.name, keys=["gpu"])
        assert "(--keys)" in job.wait()["result"]["detail"]
        with pytest.raises(LeaseRevokedError, match="--keys"):
            session.run(["sleep", "60"])


def test_a_session_ends_at_the_time_limit(limited):
    with limited(max_time=0.5).request("board") as session, pytest.raises(SessionTimeoutError, match="--max-time"):
        session.run(["sleep", "60"])


def test_a_job_ends_at_the_time_limit(limited):
    assert "(--max-time)" in limited(max_time=0.5).submit("board", ["sleep", "60"]).wait()["result"]["detail"]


def test_a_held_lease_cannot_be_extended_past_the_limit(limited):
    client = limited(max_time=60)
    with pytest.raises(LimitError, match="--max-time"):
        client.extend(client.acquire("board", duration=50), 20)


def test_a_new_time_limit_reaches_a_held_lease(boards, limited):
    client = limited()
    lease = client.acquire("board", duration=600)
    update(boards, client.name, max_time=0.1)
    assert "(--max-time)" in boards.await_end(lease)["detail"]


def test_sharing_opens_no_other_key(boards, limited):
    client, lease = limited(keys=["gpu"]), boards.acquire()
    boards.client.share(lease, client.name)
    with pytest.raises(AuthError, match="--keys"):
        client.attach(lease)
    boards.client.release(lease)


def test_losing_a_key_ends_an_attachment_to_a_shared_lease(boards, limited):
    client, lease = limited(), boards.acquire()
    boards.client.share(lease, client.name)
    with client.attach(lease) as session:
        until(lambda: boards.api(f"leases/{lease}")["attached"])
        update(boards, client.name, keys=["gpu"])
        with pytest.raises(LeaseRevokedError, match="--keys"):
            session.run(["sleep", "60"])
    boards.client.release(lease)


def test_the_command_changes_only_the_limits_that_it_is_given(boards):
    boards.run("token", "create", "ci", "--max-devices", 2, "--max-time", "30m", "--keys", "a, b")
    changed = boards.run("token", "update", "ci", "--max-time", "none", "--max-priority", 0, "--json")
    assert json.loads(changed.out)["limits"] == {
        "max_devices": 2,
        "max_priority": 0,
        "max_time": None,
        "keys": ["a", "b"],
    }


@pytest.mark.parametrize(
    ("role", "limits"), [("worker", {"max_devices": 1}), ("user", {"max_devices": -1}), ("user", {"max_device": 1})]
)
def test_a_limit_that_makes_no_sense_is_refused(boards, role, limits):
    assert boards.http("POST", "/api/v1/tokens", {"name": "odd", "role": role, "limits": limits}).status == 400


@pytest.mark.parametrize(("name", "key"), [("new", "board"), ("w1", "gpu")])
def test_a_workers_token_gets_neither_another_key_nor_its_names(boards, name, key):
    token = boards.token(f"for-{name}", "worker", keys=["gpu"])
    worker = boards.run(
        "worker", "--name", name, "--key", key, env={"FLEETRPC_TOKEN": token, **boards.without(boards.hidden)}
    )
    assert "(--keys)" in worker.err


def test_all_leaves_out_the_workers_that_the_token_may_not_use(lab):
    lab.start_worker("w1", key="gpu")
    lab.start_worker("w2")
    done = lab.run("submit", "--all", "true", env={"FLEETRPC_TOKEN": lab.token("ci", keys=["board"])})
    assert [lab.client.job(each).wait()["attempts"][0]["worker"] for each in done.out.split()] == ["w2"]
    assert "leaving out w1" in done.err


def test_a_worker_is_dropped_when_its_token_loses_its_key(lab):
    lab.start_tracker()
    lab.start_worker(env={"FLEETRPC_TOKEN": lab.token("lab", "worker")})
    update(lab, "lab", keys=["gpu"])
    assert "(--keys)" in lab.await_state("w1", "offline")["reason"]


@pytest.mark.slow
def test_the_count_holds_through_a_restart_while_the_leased_worker_is_silent(lab):
    first, _ = lab.start_workers(2)
    client = lab.connect(token=lab.token("ci", max_devices=1))
    client.acquire(name="w1", duration=600)
    first.send_signal(signal.SIGSTOP)
    lab.restart_tracker()
    lab.request(name="w2").close()
    with pytest.raises(WaitTimeoutError, match="--max-devices"):
        client.request("board", wait_timeout=1)


@pytest.mark.slow
def test_the_time_limit_holds_without_the_tracker(lab):
    lab.start_worker()
    with lab.connect(token=lab.token("ci", max_time=2)).request("board") as session:
        until(session.extend, "the worker to know its limit")
        lab.tracker.stop()
        with pytest.raises(SessionTimeoutError, match="--max-time"):
            session.run(["sleep", "60"])


@pytest.mark.slow
def test_a_lost_worker_does_not_use_up_the_count(lab):
    first, _ = lab.start_workers(2)
    client = lab.connect(token=lab.token("ci", max_devices=1))
    with client.request(name="w1"):
        first.stop()
        client.request("board", wait_timeout=WAIT_SECONDS).close()


def test_only_a_worker_with_an_admin_token_warns_and_only_once_there_are_other_users(lab):
    careless = lab.start_worker("w1")
    careful = lab.start_worker("w2", env={"FLEETRPC_TOKEN": lab.token("lab", "worker")})
    assert "admin token" not in careless.err
    lab.token("ann")
    careless.says("holds an admin token")
    assert "admin token" not in careful.err


def start_work_of_alice(lab):
    """She holds one board, runs a job on the other, and has a job waiting for a GPU with another after it."""
    lab.start_workers(2)
    alice = lab.connect(token=lab.token("alice"))
    lease = alice.acquire("board", duration=600)
    running = alice.submit("board", ["sleep", "600"])
    until(lambda: running.info()["state"] == "running")
    queued = alice.submit("gpu", ["true"])
    return lease, running, queued, alice.submit("board", ["true"], after=queued)


@pytest.mark.parametrize("keys", ["board gpu", "board", "gpu", "board,gpu"])
def test_new_limits_end_what_was_named_first_and_nothing_else(lab, keys):
    lease, *jobs = start_work_of_alice(lab)

    def ended():
        return {job.id for job in jobs if job.info()["result"]} | (
            {lease} if lab.api(f"leases/{lease}")["ended"] else set()
        )

    effects = json.loads(lab.run("token", "update", "alice", "--keys", keys, "--dry-run", "--json").out)
    assert effects["unknown_keys"] == [key for key in keys.split(",") if key != "board"]
    assert ended() == set()
    named = {each["id"] for each in effects["endings"]}
    assert len(named) == {"board gpu": 4, "board": 2, "gpu": 3, "board,gpu": 0}[keys]
    told = lab.run("token", "update", "alice", "--keys", keys).err
    assert all(each in told for each in named)
    if keys == "gpu":  # the last job is refused only after the one that it follows
        lab.start_worker("w3", key="gpu", state=None)
    until(lambda: ended() - {jobs[1].id} == named - {jobs[1].id})
    assert (jobs[1].info()["state"] == "failed") == (jobs[1].id in named)


def test_a_dry_run_names_a_held_lease_that_would_be_shortened_with_all_its_workers(lab):
    lab.start_workers(2)
    lease = lab.connect(token=lab.token("alice")).acquire("board", duration=3600, same_host=2)
    told = lab.run("token", "update", "alice", "--max-time", "15m", "--dry-run").out
    assert re.search(rf"alice's lease {lease} on w\d, w\d: it may last only", told)
    assert "would end nothing" in lab.run("token", "update", "alice", "--max-time", "2h", "--dry-run").out


def test_a_dry_run_names_the_work_on_workers_that_would_be_cut_off(lab):
    lab.start_tracker()
    boards = {"FLEETRPC_TOKEN": lab.token("boards", "worker")}
    for name in "w1", "w2":
        lab.start_worker(name, env=boards)
    lease = lab.connect(user="alice").acquire("board", duration=600)
    job = lab.connect(user="bob").submit("board", ["sleep", "600"])
    until(lambda: job.info()["state"] == "running")
    told = lab.run("token", "update", "boards", "--keys", "gpu", "--dry-run").out
    assert f"connections to alice's lease {lease}" in told
    assert f"the attempt of bob's job {job.id}" in told


@pytest.mark.parametrize("name", ["alice ", " ", ".", ".."])
def test_a_token_cannot_have_a_name_that_would_be_hard_to_revoke(lab, name):
    lab.start_tracker()
    assert "a token cannot be named" in lab.run("token", "create", name).err
    assert lab.api("tokens")["items"] == []
