import pytest

from browser import act, download, shows, visit
from lab import WAIT_SECONDS

pytestmark = pytest.mark.slow

MAKES = 'mkdir -p ck; touch ck/state; head -c 2000000 /dev/zero > large; [ "$FLEETRPC_ATTEMPT" = 2 ]'


def test_a_jobs_page_has_what_it_follows_its_checkpoint_and_the_outputs_on_its_worker(lab, page):
    lab.tracker.stop()
    lab.start_tracker("--max-job-size", "1M")
    lab.start_worker()
    earlier = lab.client.submit("board", ["true"])
    job = lab.client.submit("board", ["sh", "-c", MAKES], checkpoint="ck", download=["large"], after=earlier)
    job.wait(WAIT_SECONDS)
    visit(page, lab, f"jobs/{job.id}")
    for text in earlier.id, "succeeded", "ck: number 1 of attempt 1", "large (1.91 MiB), kept on w1 until":
        shows(page, text)
    assert b"ck/state" in download(page, "ck").read_bytes()


def test_a_failed_job_is_retried_from_its_page(lab, page):
    lab.start_worker()
    (job := lab.client.submit("board", ["sh", "-c", MAKES])).wait(WAIT_SECONDS)
    visit(page, lab, f"jobs/{job.id}")
    act(page, "Retry job")
    shows(page, "succeeded")
