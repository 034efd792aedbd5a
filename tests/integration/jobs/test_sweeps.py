"""Tags, and several jobs at once."""

import json

import pytest

from fleetrpc.client import NotFoundError, RefusedError, aio
from lab import TOKEN, WAIT_SECONDS

ODD = {'a"b.c': "x=' OR 1 --"}


def sweep(lab, name, *scripts, key="board"):
    return [lab.client.submit(key, ["sh", "-c", each], download="out", tags={"sweep": name}).id for each in scripts]


def test_a_leases_tags_are_shown_and_filtered(shared_lab):
    with shared_lab.client.request("board", tags={"run": 77, **ODD}) as session:
        assert "run=77" in shared_lab.run("status", "--tag", "run=77").out
        assert "w1" not in shared_lab.run("status", "--tag", "run=78").out
    assert [each["id"] for each in shared_lab.client.leases(tags=ODD)] == [session.lease_id]
    assert shared_lab.client.leases(tags={**ODD, "run": 78}) == []


def test_a_jobs_tags_are_filtered_and_reach_its_lease(shared_lab):
    job = shared_lab.run("submit", "--key", "board", "--tag", "trial=1", "true").out.strip()
    shared_lab.client.job(job).wait(WAIT_SECONDS)
    assert [each["id"] for each in json.loads(shared_lab.run("job", "list", "--tag", "trial=1", "--json").out)] == [job]
    assert len(shared_lab.client.leases(tags={"trial": 1})) == 1


def test_waiting_for_a_tag_exits_with_the_highest_code(shared_lab):
    ids = sweep(shared_lab, "codes", "exit 0", "exit 3", "exit 1")
    waited = shared_lab.run("job", "wait", "--tag", "sweep=codes")
    assert waited.returncode == 3
    assert [line.split()[1] for line in waited.out.splitlines()] == ids


def test_each_job_is_fetched_into_a_folder_of_its_own(shared_lab, tmp_path):
    ids = sweep(shared_lab, "files", "echo 1 > out", "echo 2 > out")
    shared_lab.run("job", "wait", *ids)
    shared_lab.run("job", "fetch", *ids, "--to", tmp_path)
    assert [(tmp_path / each / "out").read_text() for each in ids] == ["1\n", "2\n"]


def test_an_unfinished_job_does_not_keep_the_others_from_being_fetched(shared_lab, tmp_path):
    sweep(shared_lab, "mixed", "true", key="nobody")
    (finished,) = sweep(shared_lab, "mixed", "touch out")
    shared_lab.client.job(finished).wait(WAIT_SECONDS)
    with pytest.raises(RefusedError, match="still queued"):
        shared_lab.client.job_set(tags={"sweep": "mixed"}).fetch(tmp_path)
    assert (tmp_path / finished / "out").exists()


def test_cancelling_a_tag_leaves_other_users_jobs(shared_lab):
    ours = sweep(shared_lab, "shared", "true", "true", key="nobody")
    with shared_lab.connect(user="other") as other:
        theirs = other.submit("nobody", ["true"], tags={"sweep": "shared"}).id
    cancelled = json.loads(shared_lab.run("job", "cancel", "--tag", "sweep=shared", "--json").out)
    assert [(each["id"], each["state"]) for each in cancelled] == [(each, "cancelled") for each in ours]
    assert shared_lab.client.job(theirs).info()["state"] == "queued"


def test_a_tag_that_no_job_has_is_an_error(shared_lab):
    with pytest.raises(NotFoundError, match="has sweep=typo"):
        shared_lab.client.job_set(tags={"sweep": "typo"})


async def test_with_asyncio(shared_lab, tmp_path):
    (job,) = sweep(shared_lab, "asyncio", "touch out")
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker:
        jobs = await tracker.job_set(tags={"sweep": "asyncio"})
        assert [each["state"] for each in await jobs.wait()] == ["succeeded"]
        assert await jobs.fetch(tmp_path) == {job: ["out"]}


def test_waiting_for_two_values_of_a_tag_misses_no_failure(lab):
    lab.start_worker()
    for value, program in ("a", "false"), ("b", "true"):
        lab.client.submit("board", [program], tags={"sweep": value})
    done = lab.run("job", "wait", "--tag", "sweep=a", "--tag", "sweep=b")
    assert (done.returncode, len(done.out.splitlines())) == (1, 2)
