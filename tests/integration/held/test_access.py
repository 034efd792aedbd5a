"""Who may do what with a held lease."""

import functools

import pytest

import raw
from fleetrpc.client import AuthError, LeaseRevokedError
from lab import until


@pytest.fixture
def users(lab):
    """The trackers of a lease's holder and of another user, and the lease. It is reached through the relay."""
    lab.start_worker("w1", "--relay")
    holder, other = (lab.connect(token=lab.token(name)) for name in ("holder", "other"))
    return holder, other, holder.acquire("board", duration=600)


def test_knowing_the_id_gives_nothing(lab, users):
    _, other, lease = users
    for forbidden in (
        lambda: other.attach(lease),
        lambda: other.extend(lease, 1),
        lambda: other.share(lease, "other"),
        lambda: other.release(lease),
    ):
        with pytest.raises(AuthError, match="is holder's"):
            forbidden()


def test_the_worker_takes_no_id_for_a_ticket(lab):
    worker = lab.start_worker()
    with raw.dial(worker.port) as sock:
        sock.sendall(raw.preamble("lease", lab.acquire()))
        assert "ticket is not valid" in raw.read_frame(sock)[1]["message"]


def test_an_admin_can_attach(lab, users):
    assert lab.attach(users[2]).listdir() == []


def test_a_user_with_whom_it_is_shared_can_attach_and_no_more(users):
    holder, other, lease = users
    holder.share(lease, "other")
    with other.attach(lease) as session:
        assert session.listdir() == []
        for forbidden in lambda: session.extend(1), lambda: other.share(lease, "x"), lambda: other.release(lease):
            with pytest.raises(AuthError, match="holder"):
                forbidden()


def test_sharing_outlasts_a_tracker_that_is_killed(lab, users):
    holder, other, lease = users
    holder.share(lease, "other")
    lab.restart_tracker()
    with other.attach(lease) as session:
        assert session.listdir() == []


def test_revoking_a_token_ends_its_attachments_and_its_share(lab):
    lab.start_worker()
    lease = lab.acquire()
    lab.client.share(lease, "other")
    with lab.connect(token=lab.token("other")).attach(lease) as session:
        until(lambda: lab.worker()["lease"]["attached"])
        lab.http("DELETE", "/api/v1/tokens/other")
        with pytest.raises(LeaseRevokedError, match="revoked the token other"):
            session.get_function("sleep")(600)
    with pytest.raises(AuthError):
        lab.connect(token=lab.token("other")).attach(lease)
    assert lab.attach(lease).listdir() == []


def test_a_first_call_that_the_worker_turns_away_waits_for_the_cause(lab):
    """The cause comes on the lease channel, which here is the slower of the two."""
    lab.start_worker()
    lease = lab.acquire()
    lab.client.share(lease, "other")
    session = lab.connect(token=lab.token("other")).attach(lease)
    until(lambda: lab.worker()["lease"]["attached"])
    channel = session._calls.lease
    channel._end = functools.partial(channel._loop.call_later, 1, channel._end)
    lab.http("DELETE", "/api/v1/tokens/other")
    until(lambda: not lab.worker()["lease"]["attached"])
    with pytest.raises(LeaseRevokedError, match="revoked the token other"):
        session.listdir()


def test_revoking_the_holders_token_ends_the_lease(lab, users):
    lab.http("DELETE", "/api/v1/tokens/holder")
    assert lab.await_end(users[2])["outcome"] == "revoked"
