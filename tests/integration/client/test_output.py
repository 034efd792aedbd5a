"""A session's output, and the cause of its end, are not lost to a slow link or a slow reader."""

import os
import threading

import pytest

from fleetrpc.client import SessionClosedError, SessionCrashedError, SessionTimeoutError
from lab import WAIT_SECONDS

SIZE = 500_000  # four seconds at 1 Mbit/s, which is more than three heartbeats


@pytest.fixture
def printed():
    return []


@pytest.fixture(params=["direct", "relayed"])
def request_over_a_slow_link(lab, printed, request):
    _, to_tracker, to_worker = lab.start_forwarded_worker("w1", *(["--relay"] if request.param == "relayed" else []))
    to_worker.bytes_per_second = to_tracker.bytes_per_second = 125_000
    return lambda **options: lab.request(output=lambda _, text: printed.append(text), **options)


def test_a_crash_after_much_output(request_over_a_slow_link, printed):
    with pytest.raises(SessionCrashedError, match="SIGABRT"):
        request_over_a_slow_link().get_function("evaluate")(f"print('#' * {SIZE}), os.abort()")
    assert "".join(printed).count("#") == SIZE


def test_a_timeout_after_much_output(request_over_a_slow_link, printed):
    with pytest.raises(SessionTimeoutError):
        request_over_a_slow_link(session_timeout=1).get_function("evaluate")(f"print('#' * {SIZE}), spin()")
    assert "".join(printed).count("#") == SIZE


def test_closing_after_much_output(request_over_a_slow_link, printed):
    with request_over_a_slow_link() as session:
        session.get_function("evaluate")(f"print('#' * {SIZE})")
    assert "".join(printed).count("#") == SIZE


def test_the_output_function_can_close_its_session(shared_lab):
    closed = threading.Event()

    def close(*_):
        session.close()
        closed.set()

    with shared_lab.client.request("board", output=close) as session, pytest.raises(SessionClosedError):
        session.get_function("evaluate")("print('stop'), spin()")
    assert closed.wait(WAIT_SECONDS)


def test_bytes_that_are_not_text_are_shown(shared_lab, printed):
    with shared_lab.client.request("board", output=lambda _, text: printed.append(text)) as session:
        session.get_function("evaluate")("os.write(1, args[0])", b"\xff \xc3")
    assert "".join(printed) == r"\xff \xc3"


def test_a_worker_whose_own_output_is_not_read_goes_on(lab):
    os.mkfifo(pipe := lab.folder / "unread")
    (lab.folder / "wordy.py").write_text("print('x' * 300_000)")
    lab.start_worker("w1", "--preload", "wordy.py", under=["sh", "-c", 'exec "$@" 2<> "$0" >&2', pipe])
    assert lab.request().get_function("scale")(1) == 2


def test_output_through_a_buffer_that_user_code_added_is_shown(shared_lab, printed):
    with shared_lab.client.request("board", output=lambda _, text: printed.append(text)) as session:
        session.load_module(source="import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('shown')")
    assert "".join(printed) == "shown\n"


def test_what_a_call_prints_comes_before_its_result(shared_lab):
    seen = []
    with shared_lab.client.request("board", output=lambda _, text: seen.append(text)) as session:
        for number in range(50):
            session.get_function("print")(number)
            assert "".join(seen).endswith(f"{number}\n")
