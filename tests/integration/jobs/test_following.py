"""Jobs that follow others."""

import pytest

from fleetrpc.client import AuthError, NotFoundError, RefusedError
from lab import WAIT_SECONDS


def submit(lab, script, **options):
    return lab.client.submit("board", ["sh", "-c", script], **options)


def printed(job):
    job.wait(WAIT_SECONDS)
    return "".join(text for _, text in job.logs())


def test_it_waits_across_a_restart_and_gets_the_outputs(lab):
    lab.start_tracker()
    one, two = (submit(lab, f"mkdir out; echo {name} > out/{name}", download=["out"]) for name in ("one", "two"))
    done = lab.run("submit", "--key", "board", "--priority", 9, "--after", one.id, "--after", two.id, "cat", "out/one")
    last = lab.client.job(done.out.strip())
    assert f"it follows {one.id}, {two.id}" in last.info()["waiting"]
    lab.restart_tracker()
    lab.start_worker(state=None)
    assert printed(last) == "one\n"


def test_a_failure_ends_the_whole_chain_with_its_reason_and_a_retry_runs_it(shared_lab):
    tags = {"chain": "1"}
    first = submit(shared_lab, '[ "$FLEETRPC_ATTEMPT" = 2 ] || exit 7', tags=tags)
    last = submit(shared_lab, "true", after=submit(shared_lab, "true", after=first, tags=tags), tags=tags)
    record = last.wait(WAIT_SECONDS)
    assert (record["state"], record["attempts"]) == ("failed", [])
    assert f"job {first.id}, which it follows, failed: the command exited with code 7" in record["result"]["detail"]
    with pytest.raises(RefusedError, match="cannot run again"):
        last.retry()
    assert shared_lab.run("job", "retry", "--tag", "chain=1").returncode == 0
    assert last.wait(WAIT_SECONDS)["state"] == "succeeded"


def test_two_outputs_of_one_name_are_refused_unless_they_are_the_same(shared_lab):
    earlier = [submit(shared_lab, f"echo {text} > out", download=["out"]) for text in "aab"]
    assert printed(submit(shared_lab, "cat out", after=earlier[:2])) == "a\n"
    detail = submit(shared_lab, "cat out", after=earlier).wait(WAIT_SECONDS)["result"]["detail"]
    assert f"jobs {earlier[0].id} and {earlier[2].id} have each made another 'out'" in detail


def test_its_own_upload_replaces_an_output_with_a_note(shared_lab):
    earlier = submit(shared_lab, "echo made > out", download=["out"])
    text = printed(submit(shared_lab, "cat out", after=earlier, upload=[(b"sent", "out")]))
    assert "sent" in text
    assert f"the upload 'out' replaces that of job {earlier.id}" in text


def test_a_job_cannot_be_deleted_while_its_outputs_are_needed(shared_lab):
    (earlier := submit(shared_lab, "true")).wait(WAIT_SECONDS)
    later = submit(shared_lab, "true", after=earlier, name="nobody")
    with pytest.raises(RefusedError, match=f"job {later.id} follows"):
        earlier.delete()
    later.cancel()
    earlier.delete()


def test_only_its_owner_can_follow_a_job(lab):
    lab.start_tracker()
    other = lab.connect(token=lab.token("other"))
    with pytest.raises(AuthError):
        other.submit("board", ["true"], after=submit(lab, "true").id)
    with pytest.raises(NotFoundError, match="there is no job 'nothing'"):
        other.submit("board", ["true"], after="nothing")
