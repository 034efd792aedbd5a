"""`--label NAME!=VALUE`."""

import pytest

from fleetrpc.client import WaitTimeoutError
from lab import Lab


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("mixed"))
    for name, flags in {"old": ["--label", "rev=1"], "new": ["--label", "rev=2"], "plain": []}.items():
        lab.start_worker(name, *flags)
    yield lab
    lab.close()


def test_a_worker_without_the_label_fits_and_every_exclusion_counts(mixed):
    labels = "--label", "rev!=1", "--label", "rev!=2"
    assert mixed.run("run", "--key", "board", *labels, "printenv", "FLEETRPC_WORKER_NAME").out == "plain\n"


def test_a_listing_leaves_the_excluded_out(mixed):
    assert [each["name"] for each in mixed.client.workers(labels={"rev!": 1})] == ["new", "plain"]


def test_a_job_keeps_off_an_excluded_name(mixed):
    job = mixed.client.submit("board", ["true"], labels={"name!": "plain", "rev!": 1})
    assert job.wait()["attempts"][0]["worker"] == "new"


def test_a_wait_names_the_exclusion(mixed):
    with pytest.raises(WaitTimeoutError, match="no worker named 'old' has rev!=1"):
        mixed.client.request(name="old", labels={"rev!": 1}, wait_timeout=0.1)
