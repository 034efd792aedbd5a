import json

import pytest

from fleetrpc.tracker.jobs.logs import read_log

TEXTS = [f"line {number}\n" * number for number in range(1, 30)]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log"
    path.write_text("".join(json.dumps({"stream": "stdout", "text": text}) + "\n" for text in TEXTS) + '{"half')
    return path


def test_reading_backwards_gives_every_entry_once(log):
    part = read_log(log, 0, last=100)
    entries = part.entries
    while part.start:
        part = read_log(log, 0, before=part.start, last=100)
        entries = part.entries + entries
    assert [entry.text for entry in entries] == TEXTS


def test_the_end_is_read_from_no_earlier_than_the_offset(log):
    start = read_log(log, 0, last=100).start
    assert read_log(log, start, last=10**6).start == start


def test_a_half_written_line_is_left_for_later(log):
    end = read_log(log, 0).end
    assert read_log(log, end) == ([], end, end)


def test_a_damaged_line_is_shown_and_hides_nothing(tmp_path):
    (path := tmp_path / "log").write_bytes(b'\xff{\n[]\n{"stream": "stdout", "text": "whole"}\n')
    assert [entry.text for entry in read_log(path, 0).entries] == ["\ufffd{\n", "[]\n", "whole"]
