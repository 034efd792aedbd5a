"""The lease's rules, on their own."""

import random
import re
from collections import Counter, deque

import pytest

from fleetrpc.client import LimitError
from fleetrpc.common.wire.lease import Ended
from fleetrpc.common.wire.states import Outcome
from fleetrpc.worker.supervisor.lease.machine import (
    LIVE_STATES,
    TRANSITIONS,
    Action,
    LeaseEvent,
    LeaseMachine,
    LeaseState,
)
from fleetrpc.worker.supervisor.lease.terms import Lease
from lab import REPOSITORY

CUT = Ended(Outcome.DISCONNECTED, "cut")
GONE = Ended(Outcome.ABANDONED, "gone")


def offered(**limits):
    machine = LeaseMachine()
    machine.handle(LeaseEvent.PROCESSES_GONE, 0)
    machine.handle(LeaseEvent.FILES_GONE, 0)
    machine.offer(Lease("id", "ticket", offered_at=0, claim_seconds=5, **limits))
    return machine


def running(timeout=None, **limits):
    machine = offered(**limits)
    for event in LeaseEvent.CONNECTED, LeaseEvent.ATTACHED, LeaseEvent.STARTED:
        machine.handle(event, 0, holder="address", timeout=timeout)
    return machine


def test_a_grant_that_is_not_claimed_in_time_ends():
    machine = offered()
    machine.handle(LeaseEvent.GRANTED, 10, holder="user")
    assert machine.time_passed(14.9) == ()
    assert machine.time_passed(15) == (Action.STOP_PROCESSES,)
    assert machine.lease.cause.outcome is Outcome.UNCLAIMED


def test_a_jobs_inputs_may_take_any_time():
    machine = offered()
    machine.handle(LeaseEvent.JOB_ACCEPTED, 0, holder="user")
    assert machine.time_passed(1e9) == ()


def test_a_decline_is_too_late_once_the_client_has_come():
    assert running().handle(LeaseEvent.DECLINED, 1) == ()


def test_a_late_grant_names_the_holder():
    machine = running()
    machine.handle(LeaseEvent.GRANTED, 1, holder="user")
    assert (machine.lease.holder, machine.lease.taken_at) == ("user", 0)


@pytest.mark.parametrize(("event", "cause"), [(LeaseEvent.HOLDER_ANSWERED, CUT), (LeaseEvent.ENDED, GONE)])
def test_the_holder_decides_what_a_closed_data_connection_means_however_long_it_takes(event, cause):
    machine = running(timeout=10)
    assert machine.handle(LeaseEvent.DATA_CLOSED, 1, cause=CUT) == (Action.PROBE_HOLDER,)
    machine.time_passed(1000)
    machine.handle(event, 1000, cause=GONE)
    assert machine.lease.cause == cause


def test_an_extension_moves_the_deadline_within_the_workers_limit():
    machine = running(timeout=10, most_seconds=30)
    assert machine.lease.extend(5, now=1) == 14
    assert machine.deadline == 15
    with pytest.raises(LimitError):
        machine.lease.extend(16, now=1)


def test_activity_puts_idleness_off():
    machine = running(idle_seconds=10)
    machine.lease.note_activity(8)
    assert machine.time_passed(17) == ()
    machine.time_passed(18)
    assert machine.lease.cause.outcome is Outcome.IDLE


def held(seconds=None, absence=None, **limits):
    machine = running(**limits)
    machine.lease.hold("user", seconds, absence, now=0)
    return machine


def test_a_held_lease_gets_another_process_when_its_own_dies():
    assert held(100).handle(LeaseEvent.PROCESS_ENDED, 1, cause=CUT) == (Action.REPLACE_PROCESS,)


def test_an_acquired_lease_is_never_idle():
    assert held(100, idle_seconds=10).lease.session_deadline == 100


def test_a_held_lease_is_warned_once_of_each_end():
    machine = held(4000)
    assert machine.time_passed(3700) == (Action.WARN,)
    assert machine.deadline == 4000
    machine.lease.extend(1000, now=3800)
    assert machine.deadline == 4700


def test_absence_counts_only_while_nobody_is_attached():
    machine = held(absence=10)
    for now, count in (5, 0), (14, 1), (100, 0):
        assert machine.time_passed(now) == ()
        machine.lease.note_attachments(count, now)
    machine.time_passed(110)
    assert machine.lease.cause.outcome is Outcome.ABANDONED


@pytest.mark.parametrize(("is_age_known", "remaining"), [(True, 90), (False, 40)])
def test_the_trackers_word_on_the_age_counts_only_after_a_reboot(is_age_known, remaining):
    saved = held(100).lease.saved(now=10)
    saved.is_age_known = is_age_known
    lease = Lease("other", "ticket", offered_at=0, claim_seconds=5)
    lease.restore(saved, now=7000)
    lease.learn_age(60, now=7000)
    assert lease.ends_at == 7000 + remaining


class World:
    """Carries out the machine's actions in order, at random moments, among random events.

    It keeps its own account of what is alive and of why each lease should have ended, and never reads the state.
    """

    def __init__(self, seed):
        self.chance, self.now = random.Random(seed), 0
        self.machine = LeaseMachine()
        self.actions = deque(LeaseMachine.FIRST_ACTIONS)
        self.alive = {"processes", "files"}  # of an earlier run of the worker
        self.lease = None
        self.has_ended = self.is_held = False
        self.offers, self.detachments = [], Counter()

    def take(self, actions):
        if Action.PUBLISH_OFFER in actions:
            assert self.alive == set()
        if Action.STOP_PROCESSES in actions and self.lease and not self.has_ended:
            self.has_ended, self.first_cause = True, self.lease.cause
        self.actions.extend(actions)

    def send(self, event, **details):
        self.take(self.machine.handle(event, self.now, **details))

    def step(self):
        self.now += self.chance.random()
        if self.actions and self.chance.random() < 0.5:
            getattr(self, self.actions.popleft().name.lower())()
        else:
            self.something_happens()

    def something_happens(self):
        progress = ["GRANTED", "CONNECTED", "JOB_ACCEPTED", "ATTACHED", "HOLDER_ANSWERED"] * 4
        name = self.chance.choice(
            [*progress, "DECLINED", "CHECK_DUE", "DATA_CLOSED", "ENDED", "PROCESS_ENDED", "time", "RESTART_WANTED"]
        )
        cause, was_live = Ended(Outcome.ERROR, f"{name} at {self.now}"), self.lease and not self.has_ended
        if name == "time":
            self.take(self.machine.time_passed(self.now))
            return
        if name in ("CONNECTED", "JOB_ACCEPTED") and was_live:
            self.alive.add("connections")
        if name == "DATA_CLOSED" and self.is_held:  # which ends only that data connection
            return
        self.send(LeaseEvent[name], holder="user", cause=cause)
        if was_live and (name == "ENDED" or (name == "PROCESS_ENDED" and not self.is_held)):
            assert self.has_ended
        if was_live and self.is_held and name in ("DECLINED", "CHECK_DUE", "PROCESS_ENDED"):
            assert not self.has_ended
        if was_live and name == "ENDED":
            assert self.first_cause is cause

    def prepare(self):
        lease = Lease(str(len(self.offers)), "ticket", self.now, claim_seconds=3, most_seconds=20)
        actions = self.machine.offer(lease)
        self.take(actions)
        if actions:
            self.lease, self.has_ended, self.is_held = lease, False, False
            self.offers.append(lease.id)

    def publish_offer(self):
        pass

    def start_session(self):
        self.alive |= {"processes", "files"}
        self.send(LeaseEvent.STARTED, timeout=self.chance.choice([None, 2]))
        if self.lease and not self.has_ended and self.chance.random() < 0.5:
            self.lease.hold("user", 5, None, self.now)
            self.is_held = True

    def warn(self):
        pass

    def replace_process(self):
        self.alive |= {"processes", "files"}
        self.send(LeaseEvent.RESTARTED)

    def probe_holder(self):
        pass

    def stop_processes(self):
        if self.chance.random() < 0.2:
            self.send(LeaseEvent.PROCESSES_SURVIVED)
        else:
            self.alive.discard("processes")
            self.send(LeaseEvent.PROCESSES_GONE)

    def detach(self):
        self.alive.discard("connections")
        if self.lease:
            assert self.lease.cause is not None
            assert self.lease.cause is self.first_cause
            self.detachments[self.lease.id] += 1
            self.lease = None

    def delete_files(self):
        if "processes" not in self.alive:  # which would only make more
            self.alive.discard("files")
        self.send(LeaseEvent.FILES_GONE)


@pytest.mark.parametrize("seed", range(40))
def test_no_offer_while_anything_lives_and_each_lease_ends_once_with_its_first_cause(seed):
    world = World(seed)
    for _ in range(3000):
        world.step()
    assert len(world.offers) > 30
    assert [world.detachments[each] for each in world.offers[:-1]] == [1] * (len(world.offers) - 1)


def diagram():
    """The table as Mermaid text. The endings that every live state has are drawn once, from the box around them."""
    labels = {}
    for (state, event), (target, _) in TRANSITIONS.items():
        is_shared = state in LIVE_STATES and all((each, event) in TRANSITIONS for each in LIVE_STATES)
        labels.setdefault(("live" if is_shared else state.name, target.name), {})[event.name.lower()] = None
    lines = ["stateDiagram-v2", f"[*] --> {LeaseMachine().state.name}", "state live {"]
    lines += [f"  {state.name}" for state in LIVE_STATES] + ["}"]
    lines += [f"{source} --> {target}: {', '.join(events)}" for (source, target), events in labels.items()]
    return "\n  ".join(lines) + "\n"


def test_the_diagram_in_the_docs_is_the_tables():
    drawn = re.search("```mermaid\n(.*?)```", (REPOSITORY / "docs/explanation/architecture.md").read_text(), re.S)
    assert drawn, diagram()
    assert drawn[1] == diagram(), f"replace it with:\n{diagram()}"


def test_every_state_can_be_reached_and_left():
    assert {state for state, _ in TRANSITIONS} == {each.state for each in TRANSITIONS.values()} == set(LeaseState)
