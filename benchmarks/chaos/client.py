"""One user of the fleet, who asks for sessions, held leases and jobs, checks each answer, and records what it saw."""

import contextlib
import io
import json
import logging
import os
import random
import secrets
import sys
import tempfile
import time
from pathlib import Path

from fleetrpc.client import (
    FleetError,
    LimitError,
    MissingFileError,
    NotFoundError,
    SessionClosedError,
    SessionTimeoutError,
    UnreachableError,
    connect_tracker,
)

HELD_SECONDS = 15
WARNINGS = io.StringIO()
JOB = """
exec 9> "$0/$FLEETRPC_WORKER_NAME.lock"
flock -n 9 || echo "$FLEETRPC_WORKER_NAME job" >> "$0/double-bookings"
echo "$1" && cp in out
"""


def record(**facts):
    with open("records", "a") as file:
        file.write(json.dumps(facts) + "\n")


def expect(what, found, right):
    if found != right:
        record(wrong=f"{what}: {found!r:.200} in place of {right!r:.200}")


def insisting(work):
    """Until the tracker is back, or has room."""
    while True:
        with contextlib.suppress(UnreachableError, LimitError):
            return work()
        time.sleep(0.2)


def use(session, word, seconds, ending):
    answer = session.get_function("use_device")(os.getcwd(), session.lease_id, word, seconds, ending)
    expect("a result", answer, (word[::-1], session.worker))


def use_session(tracker, user):
    word, data, seconds, printed = secrets.token_hex(8), os.urandom(random.randrange(50_000)), random.random() / 10, []
    with tracker.request("board", output=lambda _, text: printed.append(text)) as session:
        try:
            expect("a fresh folder", session.listdir(), [])
            session.upload(data, "file")
            use(session, word, seconds, "daemon" if random.random() < 0.1 else "keep")
            expect("a file", session.download("file"), data)
            saw = "completed"
        except FleetError as error:
            saw, seconds = type(error).__name__, 0
    output, is_whole = "".join(printed), saw == "completed" and "may be missing" not in WARNINGS.getvalue()
    expect("output", output, word if is_whole else word[: len(output)])
    record(kind="session", lease=session.lease_id, worker=session.worker, user=user, saw=saw, seconds=seconds)


def use_held_lease(tracker, user):
    lease = tracker.acquire("board", duration=HELD_SECONDS)
    facts = insisting(lambda: tracker._api.call("GET", "leases", lease))
    claim, data = Path(f"{facts['worker']}.claim"), os.urandom(1000)
    if time.time() < (until := facts["until"] or 0):
        claim.unlink(missing_ok=True)
        claim.symlink_to(f"{lease} {until - 0.1}")
    try:
        visit(tracker, lease, lambda session: session.upload(data, "file"))
        for _ in range(3):
            visit(tracker, lease, lambda session: use(session, secrets.token_hex(8), random.random() / 10, "unlock"))
        visit(tracker, lease, lambda session: expect("a held file", session.download("file"), data))
        saw = "completed"
    except (SessionTimeoutError, NotFoundError, MissingFileError) as error:
        saw = type(error).__name__
        if time.time() < until or isinstance(error, MissingFileError):
            record(lost=f"lease {lease}: {error}")
    if time.time() < until:
        claim.unlink(missing_ok=True)
    with contextlib.suppress(NotFoundError):
        insisting(lambda: tracker.release(lease))
    record(kind="held", lease=lease, worker=facts["worker"], user=user, saw=saw, seconds=0)


def visit(tracker, lease, work):
    """Attach as often as it takes. Only the end of the lease, or the loss of its file, is raised."""
    while True:
        try:
            with tracker.attach(lease) as session:
                return work(session)
        except (SessionTimeoutError, NotFoundError, MissingFileError):
            raise
        except FleetError as error:
            if isinstance(error, SessionClosedError) and "has ended" in str(error):
                raise NotFoundError(str(error)) from None
            time.sleep(0.1)


def use_job(tracker, user):
    word, data = secrets.token_hex(8), os.urandom(random.randrange(5000))
    options = {"upload": [(data, "in")], "download": "out", "id": word, "retries": 20}
    job = insisting(lambda: tracker.submit("board", ["sh", "-c", JOB, os.getcwd(), word], **options))
    facts = insisting(job.wait)
    if facts["state"] == "succeeded":
        log = insisting(lambda: "".join(text for _, text in job.logs()))
        expect("a job's log", log.rpartition(f"fleetrpc: attempt {len(facts['attempts'])}\n")[2], f"{word}\n")
        with tempfile.TemporaryDirectory() as folder:
            expect("a job's outputs", insisting(lambda: job.fetch(folder)), ["out"])
            expect("a job's output", Path(folder, "out").read_bytes(), data)
    last = facts["attempts"][-1]
    record(kind="job", lease=last["lease"], worker=last["worker"], user=user, saw=facts["result"]["outcome"], seconds=0)
    insisting(lambda: forget(job))


def forget(job):
    with contextlib.suppress(NotFoundError):  # an earlier try may have worked
        job.delete()


def main(user):
    random.seed(user)
    logging.basicConfig(stream=WARNINGS)
    tracker = insisting(lambda: connect_tracker(user=user))
    while not os.path.exists("enough"):
        (work,) = random.choices([use_session, use_job, use_held_lease], [16, 3, 1])
        WARNINGS.seek(0)
        WARNINGS.truncate()
        work(tracker, user)


if __name__ == "__main__":
    main(sys.argv[1])
