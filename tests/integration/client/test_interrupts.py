import signal

import pytest

from lab import until

HOST = """
import sys
from fleetrpc.client import connect_tracker
with connect_tracker() as tracker, tracker.request("board") as session:
    model = session.get_function("Counter")(41)
    try:
        {work}
    except KeyboardInterrupt:
        print("interrupted")
    print(model.add(), session.listdir())
"""


def interrupt(lab, work):
    started = lab.folder / "started"
    started.unlink(missing_ok=True)
    host = lab.python(HOST.format(work=work), started)
    until(started.exists)
    host.send_signal(signal.SIGINT)
    return host


@pytest.mark.parametrize(
    "work",
    [
        "session.get_function('wait_for')('never', sys.argv[1])",
        "list(session.get_function('wait_for').map(['.'] * 50 + ['never'], [None] * 50 + [sys.argv[1]]))",
        "session.get_function('execute')('import asyncio\\nasync def f(p): Path(p).touch(); await asyncio.sleep(99)');"
        "session.get_function('evaluate')('f(args[0])', sys.argv[1])",
        "import itertools; from fleetrpc.common.wire.values import Stream;"
        "parts = itertools.chain([{'name': 'x'}], (open(sys.argv[1], 'w').close() or b'x' for _ in itertools.count()));"
        "session.get_function('fleetrpc.upload')(Stream(parts))",
    ],
    ids=["call", "map", "coroutine", "upload"],
)
def test_ctrl_c_interrupts_and_keeps_the_session(shared_lab, work):
    host = interrupt(shared_lab, work)
    assert host.wait(30) == 0, host.err
    assert host.out == "interrupted\n42 []\n"


def test_a_call_that_will_not_stop_ends_the_lease(shared_lab):
    host = interrupt(shared_lab, "session.get_function('spin')(sys.argv[1])")
    assert host.wait(30) == 1
    assert host.out == "interrupted\n"
    assert "SessionClosedError: worker w1: the session was ended: a call did not stop" in host.err
    shared_lab.await_state("w1", "free")


def test_interrupts_at_any_moment_never_mix_up_answers(shared_lab):
    host = shared_lab.python(
        """
import os, random, signal, threading
from fleetrpc.client import connect_tracker
armed = False
def once(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGINT, once)
with connect_tracker() as tracker, tracker.request("board") as session:
    echo = session.get_function("fleetrpc.echo")
    for attempt in range(300):
        timer = threading.Timer(0.001 + random.random() / 500, os.kill, [os.getpid(), signal.SIGINT])
        timer.start()
        try:
            armed = True
            while timer.is_alive():
                value = random.randbytes(random.choice([1, 200_000]))
                assert echo(value) == value
            armed = False
        except KeyboardInterrupt:
            pass
        assert echo(attempt) == attempt
"""
    )
    assert host.wait(60) == 0, host.err
