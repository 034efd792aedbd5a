"""What hooks are told of a lease."""

import json

import pytest

from lab import until

HOSTILE = "a $(touch ran) 'b'"


@pytest.fixture
def told(lab):
    """Gives what a hook has seen, once it has run."""

    def read(hook):
        path = until(lambda: next(lab.folder.glob(hook), None), f"the {hook} hook")
        return dict(line.split("=", 1) for line in path.read_text().splitlines())

    return read


def start(lab, **options):
    record = "env | grep ^FLEETRPC_ > draft && mv draft"
    return lab.start_worker("w1", "--before-lease", f"{record} before", "--after-lease", f"{record} after", **options)


def test_hooks_get_the_user_the_lease_its_tags_and_its_outcome(lab, told):
    start(lab)
    client = lab.connect(token=lab.token("ann"))
    lease = client.acquire("board", duration=60, tags={"pull-request": HOSTILE})
    client.revoke(lease)
    expected = {"FLEETRPC_USER": "ann", "FLEETRPC_LEASE_ID": lease, "FLEETRPC_TAG_PULL_REQUEST": HOSTILE}
    assert expected.items() <= told("before").items()
    assert (expected | {"FLEETRPC_OUTCOME": "revoked"}).items() <= told("after").items()
    assert json.loads(told("after")["FLEETRPC_TAGS"]) == {"pull-request": HOSTILE}


def test_a_reset_that_a_killed_worker_owes_is_told_whose_it_is(lab, told):
    worker = start(lab)
    lab.closing.enter_context(lab.connect(user="ann").request("board"))
    worker.stop()
    start(lab, state=None)
    assert {"FLEETRPC_USER": "ann", "FLEETRPC_OUTCOME": "lost"}.items() <= told("after").items()
