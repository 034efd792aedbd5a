"""One run: a fleet, some minutes or hours of use and faults, a calm, and the audit."""

import asyncio
import random

from . import audit, checks, promises
from .faults import Faults
from .fleet import Fleet
from .truth import truth
from .users import Admin, User
from .world import Process, world

_LAST_SHORT_SEED = 1000  # later ones run for longer, and some with a heartbeat of minutes


def run(seed, folder):
    """Raises `Violation` if a promise is broken."""
    world.chance.seed(seed)
    random.seed(seed)
    is_short = seed <= _LAST_SHORT_SEED
    truth.pace = world.chance.choice([5] if is_short else [2, 2, 5, 5, 5, 5, 20, 200])
    world.latency = world.chance.choice([0.0005, 0.005, 0.05])
    world.note(f"the heartbeat is {truth.pace} s, and a link takes about {world.latency} s")
    checks.listen()
    fleet = Fleet(folder)
    auditor = Admin("auditor", fleet)
    directing = Process(auditor.host, auditor.name).start(_direct(fleet, auditor, (8, 20) if is_short else (15, 50)))
    world.run(directing.done)
    directing.result()


async def _direct(fleet, auditor, paces):
    chance = world.chance
    truth.layout = chance.choice([None, None, "host", "pair"])
    for number in range(chance.choice([2, 3] if truth.layout else [1, 2, 2, 3])):
        fleet.add_board(f"w{number + 1}")
    await auditor.connect()
    names = ["ann", "bob", "cy"][: chance.randint(1, 3)]
    tokens = [(await auditor.call("POST", "tokens", {"name": name}))["token"] for name in names]
    users = [User(name, fleet, token, names) for name, token in zip(names, tokens, strict=True)]
    for name in names[: chance.randint(0, 2)]:
        await auditor.change_limits(name)
    people = [*users, Admin("admin", fleet)]
    for person in people:
        person.start()
    watching = asyncio.create_task(_watch(fleet))

    faults, end = Faults(fleet, users), world.now + chance.uniform(*paces) * truth.pace
    pause = chance.choice([1.5, 3, 8]) * truth.pace
    truth.on_message = faults.strike_now_and_then
    while world.now < end:
        await asyncio.sleep(min(world.about(chance.choice([pause, pause, pause, 0.05])), end - world.now))
        faults.strike()
    truth.on_message = lambda board: None

    for person in people:
        person.is_leaving = True
    while any(each.troubled_seconds(world.now) for each in world.hosts.values()):  # noqa: ASYNC110 - virtual time
        await asyncio.sleep(truth.pace)
    _, waiting = await asyncio.wait([each.task for each in people], timeout=40 * truth.pace + 3 * truth.recovery)
    world.check(
        not waiting, promises.SERVED, f"{[each.name for each in people if each.task in waiting]} never finished"
    )
    for person in people:
        person.task.result()
    await asyncio.sleep(truth.recovery)
    await audit.free_everything(auditor, fleet)
    await audit.check_service(auditor, fleet)
    if truth.layout == "host":
        await audit.check_no_starving(auditor, fleet)
        await audit.cut_off_a_lead(auditor, fleet)
    await audit.restart_tracker(fleet)
    await audit.check_history(auditor, fleet)
    watching.cancel()


async def _watch(fleet):
    while True:
        await asyncio.sleep(checks.STEP * truth.pace)
        checks.check_now(fleet.boards)
