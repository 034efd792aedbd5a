"""People who use the fleet through the product's own leasing, and who believe what they are told."""

import asyncio
import contextlib
import math

from fleetrpc.client import aio
from fleetrpc.client.leasing.request import request_for
from fleetrpc.client.transport.tracker_link import TrackerLink
from fleetrpc.common.errors import AuthError, FleetError, UnreachableError
from fleetrpc.common.retry import retrying
from fleetrpc.common.wire.streams import RunCommand, SwitchPower

from . import checks, promises
from .truth import Setting, truth
from .world import Host, Process, world

_AWKWARD_TEXTS = "a reason", "", "\udcff not UTF-8", "NUL \0", "'); DROP TABLE leases; --", "é" * 3000


class Person:
    """It does one thing after another, until `is_leaving`."""

    def __init__(self, name, fleet, token):
        self.name = name
        self.host = Host(name)
        self.is_leaving = False
        self.process = None
        self.tracker = None
        self.doing = None
        self._fleet = fleet
        self._contact = fleet.contact(*token)

    def start(self):
        self.process = Process(self.host, self.name)
        self.task = self.process.start(self._live())

    def interrupt(self):
        if self.doing:
            world.note(f"{self.name} presses Ctrl-C")
            self.process.soon(self.doing.cancel)

    async def connect(self):
        self.link = await retrying(lambda: TrackerLink.open(self._contact, ""), UnreachableError)
        self.tracker = aio.Tracker(self.link)

    async def call(self, method, path, body=None, **parameters):
        if method != "GET":
            world.note(f"asks for {path} {body or ''}"[:150].encode(errors="replace").decode())
        return await self.link.endpoint.json(method, path, json=body, params=parameters)

    async def _live(self):
        await self.connect()
        while not self.is_leaving:
            await asyncio.sleep(world.about(self.pause * truth.pace))
            if not self.is_leaving:
                self.doing = asyncio.create_task(self._try(world.chance.choice(self.habits)))
                await asyncio.wait([self.doing])
                if not self.doing.cancelled():
                    self.doing.result()
        self.link.close()

    async def _try(self, habit):
        try:
            await getattr(self, habit)()
        except FleetError as error:
            world.note(f"gets {type(error).__name__}: {error}"[:200].encode(errors="replace").decode())

    async def end(self, lease, how):
        asked = world.now
        lease.whole.ending_asked = min(lease.whole.ending_asked, asked)
        answer = await self.call("POST", f"leases/{lease.id}/{how}", {"reason": _text()} if how == "revoke" else {})
        world.note(f"is told that the {how} of {lease.id} is done")
        if answer.get("warning"):
            await self._await_storing()
        if not (answer.get("warning") and truth.is_unknowable(asked)):
            lease.ending_acknowledged = min(lease.ending_acknowledged, world.now)

    async def _await_storing(self):
        """Wait until a tracker that is killed can no longer lose what it has now."""
        while max(end for _, end in truth.unstorable) + 2 * truth.pace + 10 > world.now:  # noqa: ASYNC110 - virtual time
            await asyncio.sleep(truth.pace)

    async def use_session(self, *, is_idle=False, **options):
        options = {"wait_timeout": 10 * truth.pace, **({} if "name" in options else _several()), **options}
        if world.chance.random() < 0.2:
            options["session_timeout"] = 2 * truth.pace
        (channel,) = await _result_of(self.tracker._acquire(list, request_for("board", options)))
        if is_idle:
            channel.abandon()
        else:
            await self._work_in(channel)

    async def hold_for(self, seconds, **options):
        (channel,) = await _result_of(self.tracker._acquire(list, request_for("board", options)))
        try:
            await asyncio.sleep(seconds)
        finally:
            channel.abandon()

    async def work_while(self, meanwhile, **options):
        """Run a long command in a lease, and call `meanwhile` with the lease's id."""
        (channel,) = await _result_of(self.tracker._acquire(list, request_for("board", options)))
        working = asyncio.create_task(self._run(channel, 12 * truth.pace))
        try:
            await asyncio.sleep(truth.pace)
            await meanwhile(channel.id)
            with contextlib.suppress(FleetError):
                await working
        finally:
            channel.abandon()

    async def _work_in(self, channel):
        try:
            if channel.companion:
                companion, channel = channel.companion, await channel.attach_again()
                channel.companion = companion
            for _ in range(world.chance.randint(0, 2)):
                await world.chance.choice([self._run] * 4 + [self._run_through_restart, self._cycle_power])(channel)
        finally:
            channel.abandon()

    async def _run(self, channel, seconds=None):
        name, *rest = _command(seconds)
        number, ending = channel.streams.new_command()
        request = RunCommand(number, [each.encode() for each in (name, *rest)])
        request.then_downloads = world.chance.random() < 0.3
        stream, _ = await channel.streams.open(request)
        with contextlib.closing(stream):
            breaking = asyncio.create_task(_await_break(stream, channel))
            ended = asyncio.wrap_future(ending)
            try:
                await asyncio.wait([ended, breaking], return_when=asyncio.FIRST_COMPLETED)
            finally:
                breaking.cancel()
                ended.cancel()
        if not ending.done():
            raise breaking.result()
        is_whole = ending.result().returncode != 0 or name in truth.finished_work
        world.check(is_whole, promises.CUT_SHORT, f"{name} in {truth.leases[channel.id]} was cut short, and gave 0")

    async def _run_through_restart(self, channel):
        async def restart():
            await asyncio.sleep(world.about(0.2))
            world.note(f"restarts the process of {channel.id}")
            with contextlib.suppress(FleetError):
                await channel.restart()

        restarting = asyncio.create_task(restart())
        try:
            await self._run(channel)
        finally:
            restarting.cancel()

    async def _cycle_power(self, channel):
        world.note(f"cycles the power in {channel.id}")
        with contextlib.suppress(asyncio.TimeoutError):
            stream, _ = await asyncio.wait_for(
                (channel.companion or channel).streams.open(SwitchPower("cycle")), world.about(3)
            )
            stream.close()


class User(Person):
    pause = 0.5

    def __init__(self, name, fleet, token, others):
        super().__init__(name, fleet, [token])
        self._others = others
        self._jobs = []
        habits = [
            "use_session",
            "acquire",
            "visit",
            "visit",
            "extend",
            "share",
            "release",
            "submit",
            "follow_job",
            "look",
        ]
        self.habits = [*world.chance.sample(habits, 7), "use_session", "acquire"]
        truth.limits[name] = Setting({})

    def _pick(self, *, or_shared=False):
        """One of the held leases that it knows of, also if it has ended lately."""
        recent = [
            each
            for each in truth.leases.values()
            if each.promised_until and (each.ended or math.inf) > world.now - 4 * truth.pace
        ]
        usable = [each for each in recent if each.user == self.name or (or_shared and self.name in each.shared_with)]
        return usable and world.chance.choice(usable)

    async def acquire(self):
        seconds = world.chance.choice([2, 8, 30]) * truth.pace
        options = {"duration": seconds, "wait_timeout": 2 * truth.pace, "tags": {"by": self.name}, **_several()}
        asked = world.now
        world.note(f"acquires a device for {seconds} s")
        if world.chance.random() < 0.15:
            world.after(world.about(20 * world.latency + 0.01), self.interrupt)
        try:
            lease = truth.leases[await self.tracker.acquire("board", **options)]
        except BaseException:
            world.after(min(seconds / 2, truth.recovery), lambda: self._check_nothing_is_held(asked, given_up))
            given_up = world.now
            raise
        world.note(f"has acquired {lease.id}")
        lease.promised_until = lease.granted + seconds
        with contextlib.suppress(OSError):
            (lease.folder / "kept").touch()

    def _check_nothing_is_held(self, asked, given_up):
        for lease in [
            each
            for each in truth.live.values()
            if each.user == self.name and asked < each.granted < given_up and not each.lead
        ]:
            is_excused = not (lease.is_held and truth.is_calm(asked, lease.board, self.host))
            world.check(is_excused, promises.SERVED, f"{lease} is held, but its user never got its id")

    async def visit(self):
        if not (lease := self._pick(or_shared=True)):
            return
        asked = world.now
        world.note(f"attaches to {lease.id}")
        try:
            channel = await _result_of(self.tracker._attach(lambda each: each, lease.id, False, 2 * truth.pace))
        except AuthError:
            world.check(
                lease.may_be_forgotten or lease.ended, promises.ORDERS, f"{self.name} may not attach to {lease}"
            )
            raise
        except FleetError as error:
            if f"{lease.id} on {lease.board.name} has ended" in str(error):
                lease.said_to_be_over = min(lease.said_to_be_over, world.now)
            raise
        is_over = asked > lease.said_to_be_over and not truth.is_unknowable(lease.said_to_be_over)
        world.check(not is_over, promises.STAYS_ENDED, f"{self.name} attached to {lease} after its end")
        if world.chance.random() < 0.2 and lease.user == self.name:
            with contextlib.suppress(FleetError):
                await (channel.companion or channel).extend(4 * truth.pace)
                lease.promised_until += 4 * truth.pace
        await self._work_in(channel)

    async def extend(self):
        if lease := self._pick():
            await self.call("POST", f"leases/{lease.id}/extend", {"seconds": 4 * truth.pace})
            lease.promised_until += 4 * truth.pace

    async def share(self):
        if lease := self._pick():
            other = world.chance.choice(self._others)
            if not (await self.call("POST", f"leases/{lease.id}/share", {"user": other})).get("warning"):
                lease.shared_with.append(other)

    async def release(self):
        if lease := self._pick():
            await self.end(lease, "release")

    async def submit(self):
        name, *rest = _command()
        spec = {"command": {"args": [name, *rest]}, "selector": {"key": "board"}, "retries": world.chance.randint(0, 2)}
        spec |= _several()
        if world.chance.random() < 0.5:
            spec |= {"checkpoint": "ck", "checkpoint_every": world.chance.choice([0.3, 2]) * truth.pace}
        if self._jobs and world.chance.random() < 0.3:
            spec["after"] = truth.follows[name] = world.chance.sample(self._jobs[-3:], min(2, len(self._jobs)))
        await self.call("POST", "jobs", {"id": name, "spec": spec})
        truth.jobs[name] = None
        self._jobs.append(name)
        if world.chance.random() < 0.2:
            await asyncio.sleep(world.about(1))
            await self.call("POST", f"jobs/{name}/cancel")

    async def follow_job(self):
        if truth.jobs:
            name = world.chance.choice(list(truth.jobs)[-4:])
            shown = truth.checkpoints.get(name)
            note_job(job := await self.call("GET", f"jobs/{name}"), shown)
            if job["state"] == "failed" and name in self._jobs and world.chance.random() < 0.5:
                truth.retried.add(name)
                await self.call("POST", f"jobs/{name}/retry")

    async def look(self):
        asked = world.now
        own = [each for each in truth.live.values() if each.user == self.name and checks.is_promised(each)]
        listed = (await self.call("GET", "leases", state="current"))["items"]
        for described in listed:
            checks.check_answer(described, asked)
        for lease in [each for each in own if checks.is_promised(each) and not truth.is_unknowable(each.granted)]:
            world.check(lease.id in [each["id"] for each in listed], promises.HISTORY, f"{lease} is not listed")


class Admin(Person):
    pause = 2

    def __init__(self, name, fleet):
        super().__init__(name, fleet, [])
        habits = ["drain", "revoke", "change_limits", "change_limits", "repair", "read_history"]
        self.habits = [*world.chance.sample(habits, world.chance.randint(1, 5)), "read_history", "resume", "forget"]

    async def order(self, setting, value, method, path, body=None):
        order = setting.ask(value)
        await self.call(method, path, body)
        order.acknowledged = world.now

    async def drain(self):
        name = world.chance.choice(self._fleet.boards).name
        body = {"reason": _text(), "deadline": world.chance.choice([None, None, 0, 2 * truth.pace, 1e18])}
        await self.order(truth.drains[name], body, "POST", f"workers/{name}/drain", body)

    async def resume(self, board=None):
        name = (board or world.chance.choice(self._fleet.boards)).name
        await self.order(truth.drains[name], None, "POST", f"workers/{name}/resume")

    async def revoke(self):
        if truth.live:
            await self.end(world.chance.choice(list(truth.live.values())), "revoke")

    async def forget(self):
        for worker in (await self.call("GET", "workers", state="offline"))["items"]:
            (board,) = [each for each in self._fleet.boards if each.name == worker["name"]]
            board.trouble_for(0, "forget")
            board.forgettings.append(world.now)
            await self.order(truth.drains[board.name], None, "DELETE", f"workers/{board.name}")
            await self.read_history()  # in which its lease has ended, and must stay so

    async def change_limits(self, user=None, limits=None):
        user = user or world.chance.choice(list(truth.limits))
        most_time = world.chance.choice([None, truth.pace, 10 * truth.pace, 40 * truth.pace])
        limits = limits or {"max_devices": world.chance.choice([None, 1, 1, 2]), "max_time": most_time}
        await self.order(truth.limits[user], limits, "PATCH", f"tokens/{user}", limits)

    async def repair(self):
        await self.use_session(
            name=world.chance.choice(self._fleet.boards).name, force=True, wait_timeout=2 * truth.pace
        )

    async def read_history(self):
        asked = world.now
        for described in (await self.call("GET", "leases", limit=8))["items"]:
            checks.check_answer(described, asked)


def note_job(job, shown=None):
    """Check what the API says of a job, and remember it. `shown` is the latest checkpoint from before the question."""
    name, result = job["id"], job["result"]
    saved = (job["checkpoint"]["attempt"], job["checkpoint"]["number"]) if job["checkpoint"] else (0, 0)
    world.check(saved >= (shown or saved), promises.CHECKPOINT, f"job {name} had {shown}, and has {saved}")
    truth.checkpoints[name] = max(saved, truth.checkpoints.get(name, saved))
    is_displaced = result and job["spec"]["checkpoint"] and "drained the worker" in result["detail"]
    world.check(not (is_displaced and job["attempts"]), promises.RETRIES, f"job {name} ended with {result}")
    if name in truth.retried and (truth.jobs[name] or {}).get("returncode") != 0:
        truth.jobs[name] = None
    world.check(truth.jobs[name] in (None, result) or not result, promises.ONE_RESULT, f"job {name} has another result")
    world.check(job["state"] != "succeeded" or name in truth.finished_work, promises.CUT_SHORT, f"job {name} succeeded")
    truth.jobs[name] = truth.jobs[name] or result


def _several():
    return {"same_host": 2} if truth.layout == "host" and world.chance.random() < 0.5 else {}


def _command(seconds=None):
    seconds = seconds or world.about(world.chance.choice([0.1, 1, 4]) * truth.pace)
    on_sigterm = world.chance.choice(["dies", "traps", "traps", "ignores"])
    return f"work-{next(world.numbers)}", f"{min(seconds, 12 * truth.pace):.3f}", on_sigterm


def _text():
    return world.chance.choice(_AWKWARD_TEXTS)


async def _result_of(future):
    return await asyncio.wrap_future(future)


async def _await_break(stream, channel):
    try:
        while True:
            await stream.receive()
    except OSError as error:
        return await channel.streams.cause_of(error)
