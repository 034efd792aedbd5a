"""A fork, on either side, never mixes up calls and their answers."""

import pytest

from lab import WAIT_SECONDS

FORKING = """
    import os, sys

    def fork(ending):
        if not (child := os.fork()):
            return eval(ending)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""
FORKING_HOST = """
import os, sys
from fleetrpc.client import SessionClosedError, connect_tracker
with connect_tracker() as tracker, tracker.request("board") as session:
    scale = session.get_function("scale")
    if not os.fork():
        for use in lambda: scale(1), session.extend:
            try:
                use()
            except SessionClosedError as error:
                print(error)
        sys.exit()
    os.wait()
    print(scale(21))
"""


@pytest.mark.parametrize(("ending", "code"), [("sys.exit(3)", 3), ("1 / 0", 1), ("'returned'", 0)])
def test_a_child_on_the_worker_exits_and_never_answers(session, ending, code):
    assert session.load_module(source=FORKING)["fork"](ending) == code
    assert [session.get_function("scale")(each) for each in (1, 2)] == [2, 4]


def test_a_child_does_not_go_on_with_a_map(session):
    fork = session.load_module(source=FORKING)["fork"]
    assert list(fork.map(["sys.exit(3)", "None"] * 10)) == [3, 0] * 10


def test_a_child_on_the_host_is_refused_and_leaves_the_session_to_its_parent(shared_lab):
    host = shared_lab.python(FORKING_HOST)
    assert host.wait(WAIT_SECONDS) == 0, host.err
    assert host.out.count("does not survive a fork") == 2
    assert host.out.endswith("42\n")
