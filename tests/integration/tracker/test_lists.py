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
