"""The labels that workers give themselves."""

import socket
import sys

import pytest

from fleetrpc.client import WaitTimeoutError
from lab import Lab

HERE = socket.gethostname().partition(".")[0]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("mixed"))
    lab.start_worker("plain")
    lab.start_worker("named", "--label", "host=rack-2", "--label", "python=pypy")
    yield lab
    lab.close()


def test_a_worker_has_its_host_and_its_python(mixed):
    assert mixed.worker("plain")["labels"] == {"host": HERE, "python": "{}.{}".format(*sys.version_info)}


def test_the_admins_labels_stay(mixed):
    assert mixed.worker("named")["labels"] == {"host": "rack-2", "python": "pypy"}


@pytest.mark.parametrize(("labels", "name"), [({"host": "rack-2"}, "named"), ({"host!": "rack-2"}, "plain")])
def test_a_request_and_a_listing_choose_by_host(mixed, labels, name):
    assert [each["name"] for each in mixed.client.workers(labels=labels)] == [name]
    with mixed.client.request("board", labels=labels) as session:
        assert session.worker == name


def test_a_request_for_a_busy_host_gets_no_other(mixed):
    with mixed.client.request(name="named"), pytest.raises(WaitTimeoutError, match=r"all busy .*: 1 busy\)"):
        mixed.client.request("board", labels={"host": "rack-2"}, wait_timeout=0.1)


def test_a_wait_names_a_host_that_has_no_worker(mixed):
    with pytest.raises(WaitTimeoutError, match="no worker with key 'board' has host=nowhere"):
        mixed.client.request("board", labels={"host": "nowhere"}, wait_timeout=0.1)
