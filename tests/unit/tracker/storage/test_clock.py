from fleetrpc.tracker.storage.clock import TrustedTime

DAY = 86400
TODAY = 20_000 * DAY


def started(wall):
    return TrustedTime(last_trusted=TODAY, doubt_seconds=7 * DAY, wall=wall, monotonic=0)


def test_it_follows_a_right_clock():
    assert started(TODAY).read(TODAY + 100, 100) == TODAY + 100


def test_it_does_not_follow_a_start_in_the_future():
    assert started(TODAY + 400 * DAY).read(TODAY + 401 * DAY, DAY) == TODAY + DAY


def test_it_does_not_follow_a_jump_after_a_long_steady_run():
    clock = started(TODAY)
    clock.read(TODAY + 30 * DAY, 30 * DAY)
    assert clock.read(TODAY + 430 * DAY, 30 * DAY) == TODAY + 30 * DAY


def test_it_joins_a_clock_that_has_held_steady():
    assert started(TODAY + 400 * DAY).read(TODAY + 407 * DAY, 7 * DAY) == TODAY + 407 * DAY


def test_records_made_under_a_clock_that_was_behind_survive_its_correction():
    clock = started(wall=0)
    assert clock.read(10, 10) == 10
    assert clock.read(TODAY + 20, 20) == 20
