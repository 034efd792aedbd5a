import pytest

from fleetrpc.tracker.control.stamps import SignedStamps
from fleetrpc.tracker.scheduling.queue import STAMP_STEP

STAMP = 4_000_000_000_000_000 // STAMP_STEP * STAMP_STEP  # in the year 2096
SIGNED = SignedStamps("secret").sign(STAMP, "ann/1")


def test_a_restarted_tracker_knows_its_stamp():
    assert SignedStamps("secret").read(SIGNED, "ann/1", "ann") == STAMP


def test_a_stamp_fits_in_msgpack():
    assert 0 < SIGNED < 2**64


@pytest.mark.parametrize(("signed", "request_id"), [(1, "ann/1"), (SIGNED - 2**40, "ann/1"), (SIGNED, "ann/2")])
def test_an_invented_or_borrowed_stamp_counts_as_none(signed, request_id):
    assert SignedStamps("secret").read(signed, request_id, "ann") is None
