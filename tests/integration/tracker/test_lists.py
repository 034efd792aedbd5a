"""What the lists of leases and jobs say, and how they are searched."""

import pytest

from lab import until


@pytest.mark.parametrize(
    ("arguments", "failure"),
    [
        (["--", "true"], None),
        (["--", "false"], "the command exited with code 1"),
        (["--", "sh", "-c", "kill -SEGV $$"], "the command was killed by SIGSEGV"),
        (["--timeout", "0.1", "--", "sleep", "60"], "the command passed its time limit"),
    ],
)
def test_a_lease_says_how_its_command_failed(lab, arguments, failure):
    lab.start_worker()
    lab.run("run", "--key", "board", *arguments)
    (lease,) = until(lambda: lab.api("leases?state=past")["items"])
    assert (lease["outcome"], lease["failure"]) == ("released", failure)


def test_a_jobs_lease_says_how_its_command_failed(lab):
    lab.start_worker()
    lab.client.submit("board", ["false"])
    (lease,) = until(lambda: lab.api("leases?state=past")["items"])
    assert (lease["outcome"], lease["failure"]) == ("exited", "the command exited with code 1")


def test_leases_are_listed_as_held_or_failed(lab):
    lab.start_worker()
    for command in "true", "false":
        lab.run("run", "--key", "board", "--", command)
    held = lab.acquire()
    assert [each["id"] for each in lab.api("leases?state=held")["items"]] == [held]
    assert [each["failure"] for each in lab.api("leases?state=failed")["items"]] == ["the command exited with code 1"]


def test_a_mistyped_outcome_is_refused(lab):
    lab.start_tracker()
    assert "'crahsed' is not" in lab.http("GET", "/api/v1/leases?outcome=crahsed").json["message"]


@pytest.mark.parametrize("text", ["LIC", "python%20tr%C3%A4in", "sweep=l", "50%25"])
def test_jobs_are_searched_by_part_of_a_user_command_or_tag(lab, text):
    lab.start_tracker()
    wanted = lab.connect(user="alice").submit("board", ["python", "träin", "50%"], tags={"sweep": "lr"})
    lab.connect(user="bob").submit("board", ["make", "50"])
    assert [each["id"] for each in lab.api(f"jobs?search={text}")["items"]] == [wanted.id]


def test_a_user_cancels_their_own_jobs_of_a_sweep(lab):
    lab.start_tracker()
    token = lab.token("alice")
    for client, sweep in (lab.connect(token=token), "a"), (lab.connect(token=token), "b"), (lab.client, "a"):
        client.submit("board", ["true"], tags={"sweep": sweep})
    assert lab.http("POST", "/api/v1/jobs/cancel?tag=sweep=a", token=token).json == {"cancelled": 1, "of_others": 1}
    assert lab.api("job-counts?user=alice") == {"queued": 1, "running": 0, "succeeded": 0, "failed": 0, "cancelled": 1}


def test_cancelling_all_needs_a_filter(lab):
    lab.start_tracker()
    assert "say which jobs" in lab.http("POST", "/api/v1/jobs/cancel?search=").json["message"]


def test_leases_in_any_of_several_states_are_listed(lab):
    lab.start_worker()
    lab.client.release(past := lab.acquire())
    held = lab.acquire()
    assert [each["id"] for each in lab.api("leases?state=held&state=past")["items"]] == [held, past]


def test_the_highest_priorities_do_not_tie(lab):
    lab.start_tracker()
    lower, higher = (lab.client.submit("board", ["true"], priority=2**40 + more) for more in (0, 1))
    assert [each["id"] for each in lab.api("requests")["items"]] == [f"job {higher.id}", f"job {lower.id}"]
