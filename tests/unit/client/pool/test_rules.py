import random
from collections import Counter
from concurrent.futures import CancelledError

import pytest

from fleetrpc.client import SessionClosedError, WaitTimeoutError, WorkerLostError
from fleetrpc.client.pool.rules import Ask, Complete, PoolRules, Run, Withdraw

LOST = WorkerLostError("gone", worker="w1")
TOO_LATE = WaitTimeoutError("no device")


def with_items(count, retries=1, most=None):
    rules = PoolRules(retries, most, waits_for_own_items=True)
    for item in range(count):
        rules.submitted(item)
    return rules


def test_only_a_few_items_ask_at_once():
    rules = with_items(100)
    assert list(rules.asking) == [0, 1, 2]
    assert rules.granted(0, is_wanted=True) == [Run(0), Ask(3, [])]


def test_a_lost_item_goes_first_and_avoids_its_worker():
    rules = with_items(2, most=1)
    rules.granted(0, is_wanted=True)
    assert rules.finished(0, LOST) == [Ask(0, ["w1"])]


def test_a_lost_item_with_no_retries_fails():
    rules = with_items(1, retries=0)
    rules.granted(0, is_wanted=True)
    assert rules.finished(0, LOST) == [Complete(0, LOST)]


def test_time_behind_the_pools_own_items_is_no_timeout():
    rules = with_items(2)
    rules.granted(0, is_wanted=True)
    assert rules.refused(1, TOO_LATE) == [Ask(1, [])]


def test_a_pool_that_gets_no_device_times_out():
    assert with_items(1).refused(0, TOO_LATE) == [Complete(0, TOO_LATE)]


def test_an_abort_drops_the_backlog_and_withdraws_requests():
    dropped, withdrawn = with_items(2, most=1).closed(abort=True)
    assert (dropped.item, type(dropped.error)) == (1, CancelledError)
    assert withdrawn == Withdraw(0)


def test_a_closed_pool_takes_no_item():
    rules = with_items(0)
    rules.closed(abort=False)
    with pytest.raises(SessionClosedError):
        rules.submitted(0)


@pytest.mark.parametrize("seed", range(50))
def test_every_item_completes_once_whatever_happens(seed):
    chance, rules = random.Random(seed), PoolRules(2, 4, waits_for_own_items=True)
    asking, running, completions = [], [], Counter()

    def obey(instructions):
        for each in instructions:
            {Ask: asking, Run: running}.get(type(each), []).append(each.item)
            completions[each.item] += isinstance(each, Complete)
        assert len(asking) + len(running) <= 4

    for item in range(30):
        obey(rules.submitted(item))
    while asking or running:
        item, luck = chance.choice(asking + running), chance.random()
        if luck < 0.01:
            obey(rules.closed(abort=True))
        elif luck < 0.1:
            obey(rules.cancelled(chance.randrange(30)))
        elif item in running:
            running.remove(item)
            obey(rules.finished(item, chance.choice([None, LOST, KeyError()])))
        else:
            asking.remove(item)
            obey(rules.refused(item, TOO_LATE) if luck < 0.3 else rules.granted(item, is_wanted=luck < 0.9))
    assert completions == dict.fromkeys(range(30), 1)
