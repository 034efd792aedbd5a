"""The states of a lease at the tracker, and the events that move it between them.

The worker is the authority on a lease. So the tracker's states say only how sure it is that the lease goes on, and
with that, whether the lease counts among its user's devices. A dead worker must not use up a user's --max-devices for
good, and one that is merely out of touch must not let the user past it.

No row leads out of ENDED. An event that has no row for the present state changes nothing.
"""

from enum import Enum, auto


class Standing(Enum):
    LIVE = auto()  # its worker is in touch, and has it
    GIVEN_UP = auto()  # its holder is done with it, and its worker is about to end it
    UNCONFIRMED = auto()  # its worker is out of touch
    OVERDUE = auto()  # its worker has been out of touch for longer than the lease was expected to last
    WRITTEN_OFF = auto()  # its worker is out of touch, and its holder is done with it
    ENDED = auto()


class News(Enum):
    WORKER_REPORTED = auto()
    WORKER_LEFT = auto()
    HELD = auto()  # for a set time, so it no longer matters whether its client is connected
    GIVEN_UP = auto()  # by its client, or by a release or a revocation
    TIME_UP = auto()
    ENDED = auto()


_S, _N = Standing, News

COUNTED = (_S.LIVE, _S.GIVEN_UP, _S.UNCONFIRMED)

TRANSITIONS: dict[tuple[Standing, News], Standing] = {
    (_S.LIVE, _N.GIVEN_UP): _S.GIVEN_UP,
    (_S.LIVE, _N.WORKER_LEFT): _S.UNCONFIRMED,
    (_S.GIVEN_UP, _N.HELD): _S.LIVE,
    (_S.GIVEN_UP, _N.WORKER_LEFT): _S.WRITTEN_OFF,
    (_S.UNCONFIRMED, _N.WORKER_REPORTED): _S.LIVE,
    (_S.UNCONFIRMED, _N.GIVEN_UP): _S.WRITTEN_OFF,
    (_S.UNCONFIRMED, _N.TIME_UP): _S.OVERDUE,
    (_S.OVERDUE, _N.WORKER_REPORTED): _S.LIVE,
    (_S.OVERDUE, _N.GIVEN_UP): _S.WRITTEN_OFF,
    (_S.WRITTEN_OFF, _N.WORKER_REPORTED): _S.GIVEN_UP,
    **{(state, _N.ENDED): _S.ENDED for state in Standing if state is not _S.ENDED},
}
