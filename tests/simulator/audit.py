"""After the faults: every device and job must be served, and a restarted tracker must tell the true history."""

import asyncio
import contextlib
import itertools

from fleetrpc.common import limits
from fleetrpc.common.errors import FleetError, NotFoundError
from fleetrpc.common.retry import retrying

from . import checks, network
from .promises import HISTORY, SERVED, UNSTARVED
from .truth import truth
from .users import note_job
from .world import EPOCH, world


async def free_everything(admin, fleet):
    """Undo what was ordered, so that nothing has a right to keep a device from service."""
    for board in fleet.boards:
        with contextlib.suppress(NotFoundError):  # it was forgotten, and is found out below if it stays away
            await admin.resume(board)
    for user in truth.limits:
        await admin.change_limits(user, {"max_devices": None, "max_time": None})
    for described in [
        each for each in (await admin.call("GET", "leases", state="held"))["items"] if not each["part_of"]
    ]:
        with contextlib.suppress(NotFoundError):
            await admin.end(truth.leases[described["id"]], "release")


async def check_service(admin, fleet):
    patience = 3 * truth.recovery + 12 * truth.pace * (2 + len(truth.jobs)) + 300  # the last for a job's pause
    for name in truth.jobs:
        deadline = world.now + patience
        while not (job := await admin.call("GET", f"jobs/{name}", wait=20))["result"] and world.now < deadline:
            pass
        world.check(job["result"], SERVED, f"job {name} is still {job['state']}: {job['waiting']}")
        note_job(job)
    for board in fleet.boards:
        try:
            await admin.use_session(name=board.name, wait_timeout=patience, is_idle=True)
        except FleetError as error:
            world.check(False, SERVED, f"{board.name} cannot be had: {error}")


async def check_no_starving(admin, fleet):
    """There are always more single requests than workers, and their leases overlap."""

    async def keep_asking():
        while True:
            await admin.hold_for(world.chance.uniform(2, 4) * truth.pace)

    slowest = max(each.warm_up_seconds + each.flashing_seconds + each.hook_seconds for each in fleet.boards)
    singles = [asyncio.create_task(keep_asking()) for _ in range(2 * len(fleet.boards))]
    await asyncio.sleep(truth.pace)
    try:
        await admin.hold_for(0, same_host=len(fleet.boards), wait_timeout=100 * (4 * truth.pace + slowest))
    except FleetError as error:
        world.check(False, UNSTARVED, str(error))
    for single in singles:
        single.cancel()
    await asyncio.sleep(truth.recovery + 20 * slowest)


async def cut_off_a_lead(admin, fleet):
    """Give up a lease whose first worker still uses all of the host's GPUs, and ask for one of those.

    Faults at random bring that about in fewer than one run of a thousand.
    """

    async def meanwhile(lease_id):
        lease, seconds = truth.leases[lease_id], 12 * truth.pace
        world.note(f"FAULT: the link of {lease.board.name} to the tracker is cut for {seconds} s")
        lease.board.trouble_for(seconds, "link")
        network.cut(lease.board, fleet.host, seconds)
        await asyncio.sleep(truth.pace)
        with contextlib.suppress(FleetError):
            await admin.end(lease, "revoke")
            await admin.hold_for(truth.pace, wait_timeout=seconds)

    await admin.work_while(meanwhile, same_host=len(fleet.boards))
    await asyncio.sleep(12 * truth.pace + truth.recovery)


async def check_history(admin, fleet):
    asked = world.now
    leases = await retrying(lambda: admin.call("GET", "leases", limit=1000), FleetError)
    stored = {each["id"]: each for each in leases["items"]}
    for described in stored.values():
        checks.check_answer(described, asked)
    for lease in [each for each in truth.leases.values() if each.began is not None]:
        _check_record(lease, stored.get(lease.id))
    for name in truth.jobs:
        shown = truth.checkpoints.get(name)
        note_job(await admin.call("GET", f"jobs/{name}"), shown)
    if not truth.has_clock_jumped:
        states = (await admin.call("GET", "worker-states", limit=1000))["items"][::-1]
        for board in fleet.boards:
            _check_states(board, [each for each in states if each["worker"] == board.name])
        usage = await admin.call("GET", "usage", since=EPOCH, until=EPOCH + world.now, buckets=1, by="key")
        _check_usage(usage["groups"], stored.values(), len(fleet.boards))


def _check_record(lease, record):
    board = lease.board
    world.check(lease.ended, SERVED, f"{lease} never ended")
    length = (lease.ended or 0) - lease.granted
    has_died = any(lease.granted < each < _next_calm(lease) for each in board.deaths)
    is_unknowable = truth.is_unknowable(lease.granted) or truth.is_unknowable(lease.ended or 0)
    is_unknowable |= truth.is_unknowable(_next_calm(lease) - truth.recovery)  # when its end was told, and not stored
    if not record:
        world.check(is_unknowable, HISTORY, f"{lease} is not in the history")
        return
    world.check(record["ended"], HISTORY, f"{lease} has no end in the history")
    world.check(record["user"] == lease.user or is_unknowable, HISTORY, f"{lease} is given to {record['user']}")
    slack = 1 + 100 * world.latency + board.troubled_seconds(lease.granted, lease.began)
    if lease.is_held and lease.outcome == "timeout":  # it is over at its end, however long its programs take to stop
        slack += checks.GRACE_SECONDS + limits.SAVING_SECONDS
        slack += board.troubled_seconds(lease.granted, lease.ended, kinds=["freeze"])
    if has_died or is_unknowable or lease.may_be_forgotten:
        until = _next_calm(lease)
        slack += truth.recovery + sum(each.troubled_seconds(lease.granted, until) for each in (board, truth.tracker))
        slack += length if is_unknowable or lease.may_be_forgotten else 0
    else:
        world.check(
            record["outcome"] == lease.outcome, HISTORY, f"{lease} was {lease.outcome}, not {record['outcome']}"
        )
        slack += truth.tracker.troubled_seconds(lease.granted, lease.began)
    if lease.promised_until and lease.ending_acknowledged < (lease.ended or 0) and not lease.may_be_forgotten:
        is_blamed = record["outcome"] == "lost" and lease.outcome in ("released", "revoked", "lost")
        world.check(not is_blamed, HISTORY, f"{lease} was given back, and is recorded as lost: {record['detail']}")
    world.check(abs(record["age"] - length) < slack, HISTORY, f"{lease} lasted {length:.1f} s, not {record['age']:.1f}")


def _next_calm(lease):
    """The time by which its worker could certainly tell the tracker of its end."""
    moment = lease.ended or 0
    for start, end, _ in sorted(lease.board.troubles + truth.tracker.troubles):
        if start < moment + truth.recovery:
            moment = max(moment, end)
    return moment + truth.recovery


def _check_states(board, rows):
    for before, after in itertools.pairwise(rows):
        is_repeated = before["state"] == after["state"] == "quarantined" and before["drain"] == after["drain"]
        world.check(not is_repeated, HISTORY, f"one quarantine of {board.name} is recorded as several")
    for moment, _, state in [each for each in truth.samples if each[1] is board and not truth.is_unknowable(each[0])]:
        row = next(
            (each for each in reversed(rows) if each["at"] <= EPOCH + moment), {"state": "offline", "reason": ""}
        )
        if state == "unfit":
            is_right = row["state"] in ("offline", "in service") or row["reason"]  # cut off, or under repair
        else:
            blames_tracker = row["reason"].startswith("the tracker") and not (
                board.settings.ephemeral or board.forgettings
            )
            is_right = row["state"] == state and not blames_tracker
        world.check(
            is_right, HISTORY, f"{board.name} was {state} at {moment:.0f} s, not {row['state']} ({row['reason']})"
        )


def _check_usage(groups, records, boards):
    used, in_service = (sum(each[name] for each in groups) for name in ("device_seconds", "service_seconds"))
    # A board whose clock was wrong after a reboot can date a lease, which no tracker stored, outside the span.
    misdated = [each for each in records if each["started"] < EPOCH]
    for lease in [truth.leases[each["id"]] for each in misdated]:
        world.check(truth.is_unknowable(lease.granted), HISTORY, f"{lease} is dated before the fleet began")
    leased = sum(each["age"] for each in records if each not in misdated)
    world.check(abs(used - leased) < 1, HISTORY, f"the usage has {used:.0f} s of leases, and the history {leased:.0f}")
    states = [state for moment, _, state in truth.samples if not truth.is_unknowable(moment)]
    least, most = states.count("in service") * checks.STEP * truth.pace, boards * world.now
    slack = boards * 2 * truth.pace
    world.check(least - slack < in_service < most + slack, HISTORY, f"the usage has {in_service:.0f} s in service")


async def restart_tracker(fleet):
    await asyncio.sleep(2 * truth.pace + 10)  # for the last changes to be stored
    truth.tracker.trouble_for(0, "tracker")
    fleet.tracker.kill()
    fleet.start_tracker()
    await asyncio.sleep(5)  # for the workers to tell it what they know
