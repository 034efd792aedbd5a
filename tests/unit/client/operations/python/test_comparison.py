import random

import pytest

from fleetrpc.client import Timing
from fleetrpc.client.operations.python.comparison import compared


@pytest.mark.parametrize(("rounds", "low", "high"), [(6, 1, 6), (10, 2, 9), (30, 10, 21), (100, 40, 61)])
def test_the_interval_has_the_ranks_in_tables_of_the_sign_test(rounds, low, high):
    comparison = compared(Timing(list(range(1, rounds + 1)), 1), Timing([1] * rounds, 1))
    assert (comparison.low, comparison.high) == (low, high)
    assert comparison.ratio == (rounds + 1) / 2


def test_a_drift_that_both_share_does_not_widen_the_interval():
    first = [1 + round_number for round_number in range(30)]
    comparison = compared(Timing([2 * each for each in first], 1), Timing(first, 1))
    assert (comparison.low, comparison.high) == (2, 2)


def test_equal_functions_with_heavy_noise_are_seldom_called_different():
    noise = random.Random(0)

    def timing():
        return Timing([noise.paretovariate(1) for _ in range(30)], 1)

    comparisons = [compared(timing(), timing()) for _ in range(2000)]
    assert 0.03 < sum(not each.low <= 1 <= each.high for each in comparisons) / 2000 < 0.055
