"""The rules of a device's leases, as a state machine. No I/O and no clock: events and the time go in, actions come out.

The machine keeps two promises:

- A device is offered only when nothing of its last lease is left: no process, no connection and no file. The only way
  back to OFFERED leads through STOPPING and CLEANING, each of which is left only on proof.
- A lease ends exactly once, with its first cause. Only the first entry into STOPPING records a cause.

A held lease follows the same table. Its process is replaced where another lease would end with it, and a restarted
worker takes it up in RESTARTING.

An event that has no row for the present state is late or repeated, and changes nothing. There is a diagram of the
table in docs/explanation/architecture.md.
"""

import math
from enum import Enum, auto
from typing import NamedTuple, Protocol

from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from .terms import Lease


class LeaseState(Enum):
    PREPARING = auto()  # there is no lease; hooks, health checks and preloads run
    OFFERED = auto()  # anyone with the ticket may come
    GRANTED = auto()  # the offer is someone's, who has a limited time to arrive
    CONNECTING = auto()  # a client has opened the first of its connections
    FETCHING = auto()  # a job's inputs are on their way, which may take any time
    STARTING = auto()  # the holder is attached; --before-lease runs
    RUNNING = auto()  # the session process serves the holder
    RESTARTING = auto()  # the session process is being replaced, and the lease goes on
    CONFIRMING = auto()  # the data connection has closed, and the holder is asked whether it is still there
    STOPPING = auto()  # the lease has ended, and its processes are being killed
    STUCK = auto()  # some of them will not die
    CLEANING = auto()  # its files are being deleted


class LeaseEvent(Enum):
    FIT = auto()  # the device has passed its checks
    GRANTED = auto()
    DECLINED = auto()
    CHECK_DUE = auto()  # it is time to check the health of a free device
    CONNECTED = auto()
    JOB_ACCEPTED = auto()
    ATTACHED = auto()  # the holder has both its connections, and has said what it wants
    STARTED = auto()
    RESTART_WANTED = auto()
    RESTARTED = auto()
    DATA_CLOSED = auto()
    HOLDER_ANSWERED = auto()
    END_NEAR = auto()  # of a held lease
    ENDED = auto()  # by the holder, an operator, a limit, or a fault
    PROCESS_ENDED = auto()
    PROCESSES_GONE = auto()
    PROCESSES_SURVIVED = auto()
    FILES_GONE = auto()


class Action(Enum):
    PREPARE = auto()  # answered by FIT
    PUBLISH_OFFER = auto()
    START_SESSION = auto()  # answered by STARTED or ENDED
    REPLACE_PROCESS = auto()  # answered by RESTARTED or ENDED
    PROBE_HOLDER = auto()  # answered by HOLDER_ANSWERED or ENDED
    WARN = auto()  # tell all who are attached that the end is near
    STOP_PROCESSES = auto()  # answered by PROCESSES_GONE or PROCESSES_SURVIVED
    DETACH = auto()  # tell the holder and the tracker the cause, and close the holder's connections
    DELETE_FILES = auto()  # answered by FILES_GONE


class EventSink(Protocol):
    def __call__(self, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None) -> None: ...


class Transition(NamedTuple):
    state: LeaseState
    actions: tuple[Action, ...] = ()


_S, _E, _A = LeaseState, LeaseEvent, Action
_STOP = Transition(_S.STOPPING, (_A.STOP_PROCESSES,))

# States in which a lease has not ended.
UNCLAIMED_STATES = (_S.OFFERED, _S.GRANTED)
WAITING_STATES = (*UNCLAIMED_STATES, _S.CONNECTING, _S.FETCHING)
LIVE_STATES = (*WAITING_STATES, _S.STARTING, _S.RUNNING, _S.RESTARTING, _S.CONFIRMING)
SESSION_STATES = (_S.RUNNING, _S.RESTARTING)  # in which its time limits run

TRANSITIONS: dict[tuple[LeaseState, LeaseEvent], Transition] = {
    (_S.PREPARING, _E.FIT): Transition(_S.OFFERED, (_A.PUBLISH_OFFER,)),
    (_S.OFFERED, _E.GRANTED): Transition(_S.GRANTED),
    (_S.OFFERED, _E.CHECK_DUE): _STOP,
    **{(state, _E.DECLINED): _STOP for state in UNCLAIMED_STATES},
    **{(state, _E.CONNECTED): Transition(_S.CONNECTING) for state in UNCLAIMED_STATES},
    **{(state, _E.JOB_ACCEPTED): Transition(_S.FETCHING) for state in UNCLAIMED_STATES},
    (_S.CONNECTING, _E.ATTACHED): Transition(_S.STARTING, (_A.START_SESSION,)),
    (_S.FETCHING, _E.ATTACHED): Transition(_S.STARTING, (_A.START_SESSION,)),
    (_S.STARTING, _E.STARTED): Transition(_S.RUNNING),
    (_S.RUNNING, _E.RESTART_WANTED): Transition(_S.RESTARTING, (_A.REPLACE_PROCESS,)),
    (_S.RESTARTING, _E.RESTARTED): Transition(_S.RUNNING),
    **{(state, _E.END_NEAR): Transition(state, (_A.WARN,)) for state in SESSION_STATES},
    (_S.RUNNING, _E.DATA_CLOSED): Transition(_S.CONFIRMING, (_A.PROBE_HOLDER,)),
    (_S.CONFIRMING, _E.HOLDER_ANSWERED): _STOP,
    **{(state, _E.ENDED): _STOP for state in LIVE_STATES},
    # Between leases, it is the process that waits for the next one that has died.
    **{(state, _E.PROCESS_ENDED): _STOP for state in (*LIVE_STATES, _S.PREPARING, _S.CLEANING)},
    (_S.STOPPING, _E.PROCESSES_GONE): Transition(_S.CLEANING, (_A.DETACH, _A.DELETE_FILES)),
    (_S.STOPPING, _E.PROCESSES_SURVIVED): Transition(_S.STUCK, (_A.DETACH, _A.STOP_PROCESSES)),
    (_S.STUCK, _E.PROCESSES_SURVIVED): Transition(_S.STUCK, (_A.STOP_PROCESSES,)),
    (_S.STUCK, _E.PROCESSES_GONE): Transition(_S.CLEANING, (_A.DELETE_FILES,)),
    (_S.CLEANING, _E.FILES_GONE): Transition(_S.PREPARING, (_A.PREPARE,)),
}

_DECLINED = Ended(Outcome.UNCLAIMED, "the client did not take it")
_CHECKING = Ended(Outcome.WITHDRAWN, "the worker is checking its health")
_NO_PROCESS = Ended(Outcome.WITHDRAWN, "the waiting session process died")


class LeaseMachine:
    """It starts by stopping whatever an earlier run of the worker may have left."""

    FIRST_ACTIONS = _STOP.actions

    def __init__(self) -> None:
        self.state = _STOP.state
        self.lease: Lease | None = None  # from its offer until its processes are stopped

    def offer(self, lease: Lease) -> tuple[Action, ...]:
        if self.state is _S.PREPARING:
            self.lease = lease
        return self.handle(_E.FIT, lease.offered_at)

    def resume(self, lease: Lease) -> tuple[Action, ...]:
        """In place of FIRST_ACTIONS, take up the held lease of an earlier run."""
        self.lease = lease
        self.state = _S.RESTARTING
        return (_A.REPLACE_PROCESS,)

    def handle(
        self,
        event: LeaseEvent,
        now: float,
        *,
        holder: str = "",
        cause: Ended | None = None,
        timeout: float | None = None,
    ) -> tuple[Action, ...]:
        """`holder` comes with a grant, a connection or a job, `timeout` with STARTED, and `cause` with any ending."""
        lease = self.lease
        if lease and event is _E.GRANTED and self.state in LIVE_STATES:
            lease.take(holder, now)  # the tracker's word may come after the client, and has its true name
            lease.is_granted = True
        if lease and lease.outlives_process and event is _E.PROCESS_ENDED and self.state in SESSION_STATES:
            event = _E.RESTART_WANTED
        if not (transition := TRANSITIONS.get((self.state, event))):
            return ()
        if lease and transition.state is _S.STOPPING:
            lease.cause = self._cause(lease, event, cause)
        elif lease and event in (_E.CONNECTED, _E.JOB_ACCEPTED):
            lease.take(lease.holder or holder, now)
        elif lease and event is _E.STARTED:
            lease.start(timeout, now)
        elif lease and event is _E.RESTART_WANTED:
            lease.restart_cause = cause
        elif lease and event is _E.END_NEAR:
            lease.note_warning()
        elif lease and event is _E.DATA_CLOSED:
            lease.symptom = cause
        elif _A.DETACH in transition.actions:
            self.lease = None
        self.state = transition.state
        return transition.actions

    @property
    def deadline(self) -> float:
        """When `time_passed` must next be called."""
        if self.lease and self.state in (_S.GRANTED, _S.CONNECTING):
            return self.lease.claim_deadline
        if self.lease and self.state in SESSION_STATES:
            return min(self.lease.session_deadline, self.lease.warning_deadline)
        return math.inf

    def time_passed(self, now: float) -> tuple[Action, ...]:
        if not self.lease or now < self.deadline:
            return ()
        if self.state in SESSION_STATES and now < self.lease.session_deadline:
            return self.handle(_E.END_NEAR, now)
        cause = self.lease.why_overdue() if self.state in SESSION_STATES else self.lease.why_unclaimed()
        return self.handle(_E.ENDED, now, cause=cause)

    def _cause(self, lease: Lease, event: LeaseEvent, given: Ended | None) -> Ended | None:
        if event is _E.PROCESS_ENDED and self.state in WAITING_STATES:
            return _NO_PROCESS
        return {_E.DECLINED: _DECLINED, _E.CHECK_DUE: _CHECKING, _E.HOLDER_ANSWERED: lease.symptom}.get(event, given)
