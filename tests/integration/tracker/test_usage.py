"""`fleetrpc usage`, on a history that is written into the tracker's database."""

import contextlib
import json
import sqlite3
import time

import pytest

from lab import Lab

HOUR = 3600


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Of the last 10 hours, one board served for 8 and another for 2. Both are forgotten by now."""
    lab, start = Lab(tmp_path_factory.mktemp("past")), time.time() - 10 * HOUR

    def write():
        with contextlib.closing(sqlite3.connect(lab.folder / "state/tracker.db")) as database, database:
            for worker, hour, state in (
                ("a", 1, "in service"),
                ("b", 1, "in service"),
                ("b", 3, "drained"),
                ("a", 9, "offline"),
            ):
                database.execute(
                    "INSERT INTO worker_states VALUES (?, 'board', ?, ?, '', NULL)",
                    [worker, start + hour * HOUR, state],
                )
            for worker, user, begun, ended, waited, tags in (
                ("a", "ann", 1, 5, 60, '{"sweep": "lr"}'),
                ("b", "bob", 2, 3, 30, None),
            ):
                database.execute(
                    "INSERT INTO leases (id, worker, key, user, started, ended, waited, tags, outcome, detail) "
                    "VALUES (?, ?, 'board', ?, ?, ?, ?, ?, 'released', '')",
                    [user, worker, user, start + begun * HOUR, start + ended * HOUR, waited, tags],
                )

    lab.start_tracker()
    lab.client.close()
    lab.restart_tracker(write)
    yield lab
    lab.close()


def usage(lab, *flags):
    groups = json.loads(lab.run("usage", "--json", *flags).out)
    return {
        each["name"]: (round(each["device_seconds"] / HOUR, 1), each["waiting_seconds"], round(each["share"], 2))
        for each in groups
    }


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("user", {"ann": (4, 60, 0.4), "bob": (1, 30, 0.1)}),
        ("key", {"board": (5, 90, 0.5)}),
        ("tag:sweep", {"lr": (4, 60, 0.4), None: (1, 30, 0.1)}),
    ],
)
def test_totals_stand_against_the_workers_that_were_in_service_then(past, by, expected):
    assert usage(past, "--by", by) == expected


def test_a_lease_counts_only_for_its_part_of_the_period(past):
    assert usage(past, "--since", "6h") == {"ann": (1, 0, 0.2)}


def test_the_table_gives_times_in_words(past):
    assert "ann 1 4h 10h 40.0% 1m 1m" in " ".join(past.run("usage").out.split())
