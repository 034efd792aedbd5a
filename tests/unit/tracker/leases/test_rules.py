"""The tracker's rules for leases, on their own. tests/simulator tries them in every order."""

import pytest

from fleetrpc.common.wire.control import Decline, Granted, LeaseEnd, Profile, Revoke, State, TimeLimit
from fleetrpc.common.wire.features import EPHEMERAL, TIME_LIMIT
from fleetrpc.common.wire.holding import Held
from fleetrpc.common.wire.states import Outcome, WorkerState
from fleetrpc.tracker.leases.records import Drain, Now
from fleetrpc.tracker.leases.rules import FleetRules
from fleetrpc.tracker.leases.standing import TRANSITIONS, Standing
from fleetrpc.tracker.leases.standing_orders import StandingOrders
from fleetrpc.tracker.scheduling.admission import Limits

OFFER = State(WorkerState.FREE, lease="a", ticket="ticket")
HELD = State(WorkerState.BUSY, lease="a", holder="ann", held=Held(100))


def at(seconds):
    return Now(1e9 + seconds, seconds)


def join(rules, state, seconds, *features, run="first"):
    return rules.joined(Profile("w", "board", run, features=list(features)), state, (), object(), at(seconds))


def leased(*features, **limits):
    rules = FleetRules(StandingOrders(()), lambda _: Limits(**limits), heartbeat=5)
    join(rules, OFFER, 0, *features)
    worker = rules.workers["w"]
    return rules, worker, rules.granted([worker], "ann", 0, None, at(0))[worker]


def sent(effects, *kinds):
    return [each for each in effects if isinstance(each, kinds)]


def test_nothing_leads_out_of_the_end_and_everything_leads_to_it():
    assert {state for (state, _), target in TRANSITIONS.items() if target is Standing.ENDED} == {
        state for state, _ in TRANSITIONS
    }
    assert Standing.ENDED not in {state for state, _ in TRANSITIONS}


def test_the_time_limit_comes_before_the_grant():
    _, _, effects = leased(TIME_LIMIT, max_time=3)
    assert sent(effects, TimeLimit, Granted) == [TimeLimit("a", 3), Granted("a", "ann")]


def test_a_worker_that_cannot_keep_the_time_is_told_when_it_is_up():
    rules, worker, _ = leased(max_time=3)
    assert rules.deadline(worker, at(0)) == 3
    assert sent(rules.time_passed(worker, at(3)), Revoke)


def test_a_held_lease_out_of_touch_counts_until_its_end_and_again_if_it_was_extended():
    rules, worker, _ = leased()
    rules.reported(worker, HELD, at(1))
    rules.left(worker, "cut", at(2))
    assert "ann" in rules.counted
    rules.time_passed(worker, at(rules.deadline(worker, at(2))))
    assert "ann" not in rules.counted
    join(rules, State(WorkerState.BUSY, lease="a", holder="ann", held=Held(500)), 200)
    assert "ann" in rules.counted


def test_a_forgotten_lease_is_revoked_and_not_taken_on_again():
    rules, worker, _ = leased()
    rules.left(worker, "cut", at(1))
    rules.forgotten(worker, at(2))
    assert sent(join(rules, HELD, 3), Revoke)
    assert rules.leases == {}


def test_a_forgotten_workers_spent_offer_is_not_on_offer_again():
    rules, worker, _ = leased()
    rules.left(worker, "cut", at(1))
    rules.forgotten(worker, at(2))
    assert sent(join(rules, OFFER, 3), Decline) == [Decline("a")]
    assert rules.workers["w"].on_offer is None


@pytest.mark.parametrize(("run", "is_drained"), [("first", True), ("a namesake's", False)])
def test_the_drain_of_an_ephemeral_worker_waits_for_that_process_alone(run, is_drained):
    rules, worker, _ = leased(EPHEMERAL)
    rules.drained(worker, Drain("new fan", "admin"), at(1))
    rules.left(worker, "cut", at(2))
    rules.time_passed(worker, at(17))
    assert rules.workers == {}
    join(rules, HELD, 18, EPHEMERAL, run=run)
    assert bool(rules.workers["w"].drain) == is_drained


def test_a_lease_gets_the_length_that_its_worker_tells():
    rules, worker, _ = leased()
    rules.reported(worker, State(WorkerState.PREPARING, last=LeaseEnd("a", Outcome.RELEASED, "", 4)), at(9))
    assert worker.last_lease.age(50) == 4
