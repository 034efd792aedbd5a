"""The lease's rules, on their own."""

import re

import pytest

from fleetrpc.client import LimitError
from fleetrpc.common.wire.lease import Ended
from fleetrpc.common.wire.states import Outcome
from fleetrpc.worker.supervisor.lease.machine import (
    LIVE_STATES,
    TRANSITIONS,
    VACANT_STATES,
    Action,
    LeaseEvent,
    LeaseMachine,
    LeaseState,
)
from fleetrpc.worker.supervisor.lease.policy import JOB_THAT_MOVES_ON
from fleetrpc.worker.supervisor.lease.terms import Lease
from lab import REPOSITORY

CUT = Ended(Outcome.DISCONNECTED, "cut")
GONE = Ended(Outcome.ABANDONED, "gone")


def offered(will_return=True, **limits):
    machine = LeaseMachine(will_return=will_return)
    machine.handle(LeaseEvent.PROCESSES_GONE, 0)
    machine.handle(LeaseEvent.FILES_GONE, 0)
    machine.offer(Lease("id", "ticket", offered_at=0, claim_seconds=5, **limits))
    return machine


def running(timeout=None, **limits):
    machine = offered(**limits)
    for event in LeaseEvent.GRANTED, LeaseEvent.CONNECTED, LeaseEvent.ATTACHED, LeaseEvent.STARTED:
        machine.handle(event, 0, holder="user", timeout=timeout)
    return machine


def test_a_grant_that_is_not_claimed_in_time_ends():
    machine = offered()
    machine.handle(LeaseEvent.GRANTED, 10, holder="user")
    assert machine.time_passed(14.9) == ()
    assert machine.time_passed(15) == (Action.CANCEL, Action.STOP_PROCESSES)
    assert machine.lease.cause.outcome is Outcome.UNCLAIMED


def test_a_jobs_inputs_may_take_any_time():
    machine = offered()
    machine.handle(LeaseEvent.GRANTED, 0, holder="user")
    machine.handle(LeaseEvent.JOB_ACCEPTED, 0)
    assert machine.time_passed(1e9) == ()


def test_a_decline_is_too_late_once_the_client_has_come():
    assert running().handle(LeaseEvent.DECLINED, 1) == ()


def early():
    machine = offered()
    machine.handle(LeaseEvent.CONNECTED, 0, holder="address")
    assert machine.handle(LeaseEvent.ATTACHED, 0) == ()
    return machine


def test_a_client_that_overtakes_its_grant_waits_for_it():
    machine = early()
    assert machine.handle(LeaseEvent.GRANTED, 1, holder="user") == (Action.START_SESSION,)
    assert machine.lease.holder == "user"


def test_a_grant_that_never_arrives_is_named_as_the_cause():
    machine = early()
    machine.time_passed(5)
    assert "did not confirm its grant" in machine.lease.cause.detail


def test_an_ending_cancels_the_replacing_of_a_process():
    machine = running()
    machine.handle(LeaseEvent.RESTART_WANTED, 1, cause=CUT)
    assert machine.handle(LeaseEvent.ENDED, 2, cause=GONE) == (Action.CANCEL, Action.STOP_PROCESSES)


def test_a_stop_waits_for_the_lease_and_then_resets_the_device():
    machine = running()
    assert machine.handle(LeaseEvent.STOP_ASKED, 1) == ()
    machine.handle(LeaseEvent.ENDED, 2, cause=GONE)
    assert machine.handle(LeaseEvent.PROCESSES_GONE, 3)[-1] is Action.RESET


def test_a_stop_does_not_wait_for_a_job_that_can_move_on():
    machine = running()
    machine.lease.policy = JOB_THAT_MOVES_ON
    assert machine.handle(LeaseEvent.STOP_ASKED, 1) == (Action.CANCEL, Action.STOP_PROCESSES)
    assert machine.lease.cause.outcome is Outcome.STOPPED


def test_a_forced_stop_ends_the_lease_and_still_resets_the_device():
    machine = running()
    machine.handle(LeaseEvent.STOP_FORCED, 1)
    assert machine.lease.cause.outcome is Outcome.STOPPED
    assert machine.handle(LeaseEvent.PROCESSES_GONE, 3)[-1] is Action.RESET


@pytest.mark.parametrize(
    ("absence", "will_return", "event", "state"),
    [
        (None, True, LeaseEvent.STOP_ASKED, LeaseState.SUSPENDING),
        (None, False, LeaseEvent.STOP_ASKED, LeaseState.RUNNING),
        (None, False, LeaseEvent.ABORTED, LeaseState.STOPPING),
        (60, True, LeaseEvent.STOP_ASKED, LeaseState.RUNNING),
        (60, True, LeaseEvent.STOP_FORCED, LeaseState.STOPPING),
        (60, True, LeaseEvent.ABORTED, LeaseState.SUSPENDING),
    ],
)
def test_what_a_stop_does_to_a_held_lease(absence, will_return, event, state):
    machine = held(100, absence, will_return=will_return)
    machine.handle(event, 1)
    assert machine.state is state
    assert bool(machine.lease.cause) == (state is not LeaseState.RUNNING)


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


def test_a_lowered_limit_does_not_shorten_the_time_that_was_used():
    lease = held(1000).lease
    lease.limit(10, now=300)
    assert lease.held_for(now=301) == 300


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


def diagram():
    """The table as Mermaid text. What all live or all vacant states have in common is drawn once, from their box."""
    boxes = {"live": LIVE_STATES, "vacant": VACANT_STATES}
    labels = {}
    for (state, event), (target, _) in TRANSITIONS.items():
        source = state.name
        for name, box in boxes.items():
            if state in box and all(TRANSITIONS.get((each, event), [None])[0] is target for each in box):
                source = name
        labels.setdefault((source, target.name), {})[event.name.lower()] = None
    lines = ["stateDiagram-v2", f"[*] --> {LeaseMachine().state.name}"]
    for name, box in boxes.items():
        lines += [f"state {name} {{", *(f"  {state.name}" for state in box), "}"]
    lines += [f"{source} --> {target}: {', '.join(events)}" for (source, target), events in labels.items()]
    return "\n  ".join(lines) + "\n"


def test_the_diagram_in_the_docs_is_the_tables():
    drawn = re.search("```mermaid\n(.*?)```", (REPOSITORY / "docs/explanation/architecture.md").read_text(), re.S)
    assert drawn, diagram()
    assert drawn[1] == diagram(), f"replace it with:\n{diagram()}"


def test_every_state_can_be_reached_and_all_but_the_last_can_be_left():
    assert {each.state for each in TRANSITIONS.values()} == set(LeaseState)
    assert {state for state, _ in TRANSITIONS} == set(LeaseState) - {LeaseState.LEFT}
