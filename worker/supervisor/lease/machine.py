"""The rules of a device's leases, as a state machine. No I/O and no clock: events and the time go in, actions come out.

The machine keeps four promises:

- A device is offered only when nothing of its last lease is left: no process, no connection and no file. The only way
  back to OFFERED leads through STOPPING and CLEANING, each of which is left only on proof.
- A lease begins only once the tracker's grant is here, since its user's name and time limit come with that.
- A lease ends exactly once, with its first cause. Only the first entry into STOPPING records a cause.
- An ending takes effect at once. It cancels the action that is under way.

Every kind of lease follows the same table. Its policy only chooses the event: a crash is RESTART_WANTED for a lease
that outlives its process, and a stop is SUSPEND_WANTED for one that outlives its worker. A restarted worker takes a
held lease up in RESTARTING.

An event that has no row for the present state is late or repeated, and changes nothing. A stop is the exception: it is
remembered, and tried again in each later state. There is a diagram of the table in docs/explanation/architecture.md.
"""

import math
from enum import Enum, auto
from typing import NamedTuple, Protocol

from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from .policy import Response
from .terms import Lease


class LeaseState(Enum):
    PREPARING = auto()  # there is no lease; hooks, health checks and preloads run
    PREPARING_REPAIR = auto()  # the device is unfit, and an admin wants it all the same
    OFFERED = auto()  # anyone with the ticket may come
    GRANTED = auto()  # the offer is someone's, who has a limited time to arrive
    CONNECTING = auto()  # a client has opened the first of its connections
    CONNECTING_EARLY = auto()  # the same, but it has overtaken the tracker's grant
    ATTACHED_EARLY = auto()  # it has both its connections, and waits for that grant
    FETCHING = auto()  # a job's inputs are on their way, which may take any time
    STARTING = auto()  # the holder is attached; --before-lease runs, and a lead waits for its parts
    RUNNING = auto()  # the session process serves the holder
    RESTARTING = auto()  # the session process is being replaced, and the lease goes on
    CONFIRMING = auto()  # the data connection has closed, and the holder is asked whether it is still there
    STOPPING = auto()  # the lease has ended, and its processes are being killed
    STUCK = auto()  # some of them will not die
    CLEANING = auto()  # its files are being deleted
    SUSPENDING = auto()  # the worker is stopping, and keeps the lease for its next start
    LEAVING = auto()  # the worker is stopping, once --after-lease has run
    LEFT = auto()


class LeaseEvent(Enum):
    FIT = auto()  # the device has passed its checks
    REPAIR_WANTED = auto()
    REPAIR_IMPOSSIBLE = auto()  # not even a session process can be started
    GRANTED = auto()
    DECLINED = auto()
    TRACKER_LOST = auto()  # a grant may be lost with it, and the next tracker could give the same ticket to another
    CHECK_DUE = auto()  # it is time to check the health of a free device
    CONNECTED = auto()
    JOB_ACCEPTED = auto()
    PART_ACCEPTED = auto()  # the grant is for a part of another worker's lease, so no holder will come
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
    STOP_ASKED = auto()  # the worker's first signal, which waits for a running lease
    STOP_FORCED = auto()  # a later signal, which ends the lease, or else the wait for --after-lease
    ABORTED = auto()  # the worker cannot go on, and waits for nothing
    SUSPEND_WANTED = auto()
    FINISHED = auto()  # with suspending or with leaving


class Action(Enum):
    CANCEL = auto()  # the action under way, and those that wait
    PREPARE = auto()  # answered by FIT
    PREPARE_REPAIR = auto()  # answered by FIT or REPAIR_IMPOSSIBLE
    PUBLISH_OFFER = auto()
    START_SESSION = auto()  # answered by STARTED or ENDED
    REPLACE_PROCESS = auto()  # answered by RESTARTED or ENDED
    PROBE_HOLDER = auto()  # answered by HOLDER_ANSWERED or ENDED
    WARN = auto()  # tell all who are attached that the end is near
    STOP_PROCESSES = auto()  # and then tell the holder the cause; answered by PROCESSES_GONE or PROCESSES_SURVIVED
    DELETE_FILES = auto()  # answered by FILES_GONE
    SUSPEND = auto()  # answered by FINISHED
    RESET = auto()  # answered by FINISHED


class EventSink(Protocol):
    def __call__(self, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None) -> None: ...


class Transition(NamedTuple):
    state: LeaseState
    actions: tuple[Action, ...] = ()


_S, _E, _A = LeaseState, LeaseEvent, Action
_END = Transition(_S.STOPPING, (_A.CANCEL, _A.STOP_PROCESSES))
_SWEEP = Transition(_S.STOPPING, (_A.STOP_PROCESSES,))

# States in which a lease has not ended.
_EARLY_STATES = (_S.CONNECTING_EARLY, _S.ATTACHED_EARLY)
_CLAIMING_STATES = (_S.GRANTED, _S.CONNECTING, *_EARLY_STATES)  # in which the time for a claim runs
_WAITING_STATES = (_S.OFFERED, *_CLAIMING_STATES, _S.FETCHING)
SESSION_STATES = (_S.RUNNING, _S.RESTARTING)  # in which its time limits run
LIVE_STATES = (*_WAITING_STATES, _S.STARTING, *SESSION_STATES, _S.CONFIRMING)
# States in which there is no lease, and nothing that a stop must wait for.
VACANT_STATES = (_S.STUCK, _S.CLEANING, _S.PREPARING, _S.PREPARING_REPAIR)

_STOPS = (_E.STOP_ASKED, _E.STOP_FORCED, _E.ABORTED)

TRANSITIONS: dict[tuple[LeaseState, LeaseEvent], Transition] = {
    # Offering.
    (_S.PREPARING, _E.FIT): Transition(_S.OFFERED, (_A.PUBLISH_OFFER,)),
    (_S.PREPARING, _E.REPAIR_WANTED): Transition(_S.PREPARING_REPAIR, (_A.CANCEL, _A.PREPARE_REPAIR)),
    (_S.PREPARING_REPAIR, _E.FIT): Transition(_S.OFFERED, (_A.PUBLISH_OFFER,)),
    (_S.PREPARING_REPAIR, _E.REPAIR_IMPOSSIBLE): Transition(_S.PREPARING, (_A.PREPARE,)),
    (_S.OFFERED, _E.CHECK_DUE): _END,
    # Claiming.
    (_S.OFFERED, _E.GRANTED): Transition(_S.GRANTED),
    (_S.GRANTED, _E.CONNECTED): Transition(_S.CONNECTING),
    (_S.CONNECTING, _E.ATTACHED): Transition(_S.STARTING, (_A.START_SESSION,)),
    (_S.OFFERED, _E.CONNECTED): Transition(_S.CONNECTING_EARLY),
    (_S.CONNECTING_EARLY, _E.GRANTED): Transition(_S.CONNECTING),
    (_S.CONNECTING_EARLY, _E.ATTACHED): Transition(_S.ATTACHED_EARLY),
    (_S.ATTACHED_EARLY, _E.GRANTED): Transition(_S.STARTING, (_A.START_SESSION,)),
    (_S.GRANTED, _E.JOB_ACCEPTED): Transition(_S.FETCHING),
    (_S.GRANTED, _E.PART_ACCEPTED): Transition(_S.STARTING, (_A.START_SESSION,)),
    (_S.FETCHING, _E.ATTACHED): Transition(_S.STARTING, (_A.START_SESSION,)),
    **{(state, _E.DECLINED): _END for state in (_S.OFFERED, _S.GRANTED, *_EARLY_STATES)},
    **{(state, _E.TRACKER_LOST): _END for state in (_S.OFFERED, *_EARLY_STATES)},
    # Serving.
    (_S.STARTING, _E.STARTED): Transition(_S.RUNNING),
    (_S.RUNNING, _E.RESTART_WANTED): Transition(_S.RESTARTING, (_A.REPLACE_PROCESS,)),
    (_S.RESTARTING, _E.RESTARTED): Transition(_S.RUNNING),
    **{(state, _E.END_NEAR): Transition(state, (_A.WARN,)) for state in SESSION_STATES},
    (_S.RUNNING, _E.DATA_CLOSED): Transition(_S.CONFIRMING, (_A.PROBE_HOLDER,)),
    # Ending.
    (_S.CONFIRMING, _E.HOLDER_ANSWERED): _END,
    **{(state, event): _END for state in LIVE_STATES for event in (_E.ENDED, _E.PROCESS_ENDED)},
    # The process that waits for the next lease has died. A check that is under way must finish, to say why.
    **{(state, _E.PROCESS_ENDED): _SWEEP for state in (_S.PREPARING, _S.PREPARING_REPAIR, _S.CLEANING)},
    **{(state, _E.PROCESSES_GONE): Transition(_S.CLEANING, (_A.DELETE_FILES,)) for state in (_S.STOPPING, _S.STUCK)},
    **{(state, _E.PROCESSES_SURVIVED): Transition(_S.STUCK, _SWEEP.actions) for state in (_S.STOPPING, _S.STUCK)},
    (_S.CLEANING, _E.FILES_GONE): Transition(_S.PREPARING, (_A.PREPARE,)),
    # Stopping the worker.
    **{(state, _E.STOP_ASKED): _END for state in _WAITING_STATES},
    **{(state, event): _END for state in LIVE_STATES for event in (_E.STOP_FORCED, _E.ABORTED)},
    **{(state, _E.SUSPEND_WANTED): Transition(_S.SUSPENDING, (_A.CANCEL, _A.SUSPEND)) for state in SESSION_STATES},
    **{(state, _E.STOP_ASKED): Transition(_S.LEAVING, (_A.CANCEL, _A.RESET)) for state in VACANT_STATES},
    **{
        (state, event): Transition(_S.LEFT, (_A.CANCEL,))
        for state in (*VACANT_STATES, _S.LEAVING)
        for event in (_E.STOP_FORCED, _E.ABORTED)
    },
    **{(state, _E.FINISHED): Transition(_S.LEFT) for state in (_S.SUSPENDING, _S.LEAVING)},
}

_STOPPED = Ended(Outcome.STOPPED, "the worker was stopped")
_NO_PROCESS = Ended(Outcome.WITHDRAWN, "the waiting session process died")
_CAUSES = {
    _E.DECLINED: Ended(Outcome.UNCLAIMED, "the client did not take it"),
    _E.TRACKER_LOST: Ended(Outcome.WITHDRAWN, "the worker lost the tracker before its grant arrived"),
    _E.CHECK_DUE: Ended(Outcome.WITHDRAWN, "the worker is checking its health"),
    _E.SUSPEND_WANTED: Ended(Outcome.STOPPED, f"{_STOPPED.detail}; the lease and its folder are kept until it is back"),
    **dict.fromkeys(_STOPS, _STOPPED),
}


class LeaseMachine:
    """Follows the table above, and keeps the lease's record in step with it.

    `will_return` is False for an ephemeral worker, which has no next start to keep a lease for.
    """

    def __init__(self, *, will_return: bool = True) -> None:
        self.state = _S.STOPPING
        self.lease: Lease | None = None  # from its offer until its processes are stopped
        self._will_return = will_return
        self._stop: LeaseEvent | None = None

    def begin(self, held: Lease | None) -> tuple[Action, ...]:
        """Take up the held lease of an earlier run of the worker, or else stop whatever that run has left."""
        if not held:
            return _SWEEP.actions
        self.lease = held
        self.state = _S.RESTARTING
        return (_A.REPLACE_PROCESS,)

    def offer(self, lease: Lease) -> tuple[Action, ...]:
        if (self.state, _E.FIT) in TRANSITIONS:
            self.lease = lease
        return self.handle(_E.FIT, lease.offered_at)

    def handle(
        self,
        event: LeaseEvent,
        now: float,
        *,
        holder: str = "",
        cause: Ended | None = None,
        timeout: float | None = None,
    ) -> tuple[Action, ...]:
        """Take one step, and return its actions.

        `holder` comes with a grant or a connection, `timeout` with STARTED, and `cause` with any ending.
        """
        if event in _STOPS and self._stop is not _E.ABORTED:
            self._stop = event if event is _E.ABORTED else _E.STOP_ASKED  # force applies only to what is under way
        event = self._by_policy(event)
        if not (transition := TRANSITIONS.get((self.state, event))):
            return ()
        if lease := self.lease:
            if transition.state in (_S.STOPPING, _S.SUSPENDING):
                lease.cause = self._cause(lease, event, cause)
            elif event is _E.GRANTED or transition.state is _S.CONNECTING_EARLY:
                lease.take(holder, now)
            elif event is _E.STARTED:
                lease.start(timeout, now)
            elif event is _E.RESTART_WANTED:
                lease.restart_cause = cause
            elif event is _E.END_NEAR:
                lease.note_warning()
            elif event is _E.DATA_CLOSED:
                lease.symptom = cause
            elif transition.state in VACANT_STATES:
                self.lease = None
        self.state = transition.state
        return transition.actions + (self.handle(self._stop, now) if self._stop else ())

    @property
    def is_stopping(self) -> bool:
        return self._stop is not None

    @property
    def deadline(self) -> float:
        """When `time_passed` must next be called."""
        if self.lease and self.state in _CLAIMING_STATES:
            return self.lease.claim_deadline
        if self.lease and self.state in SESSION_STATES:
            return min(self.lease.session_deadline, self.lease.warning_deadline)
        return math.inf

    def time_passed(self, now: float) -> tuple[Action, ...]:
        if not self.lease or now < self.deadline:
            return ()
        if self.state in _EARLY_STATES:
            return self.handle(_E.ENDED, now, cause=self.lease.why_ungranted())
        if self.state in _CLAIMING_STATES:
            return self.handle(_E.ENDED, now, cause=self.lease.why_unclaimed())
        if now < self.lease.session_deadline:
            return self.handle(_E.END_NEAR, now)
        return self.handle(_E.ENDED, now, cause=self.lease.why_overdue())

    def _by_policy(self, event: LeaseEvent) -> LeaseEvent:
        """Returns the event that a crash or a stop is for the running lease."""
        if not (self.lease and self.state in SESSION_STATES):
            return event
        if event is _E.PROCESS_ENDED and self.lease.policy.on_crash is Response.GO_ON:
            return _E.RESTART_WANTED
        if event is _E.STOP_ASKED and self.lease.policy.on_stop is Response.END:
            return _E.STOP_FORCED
        if event is _E.ABORTED and self.lease.is_held and self._will_return:  # as if the worker were killed
            return _E.SUSPEND_WANTED
        if event in _STOPS and self.lease.policy.on_stop is Response.SUSPEND and self._will_return:
            return _E.SUSPEND_WANTED
        return event

    def _cause(self, lease: Lease, event: LeaseEvent, given: Ended | None) -> Ended | None:
        if event is _E.PROCESS_ENDED and self.state in _WAITING_STATES:
            return _NO_PROCESS
        if event is _E.HOLDER_ANSWERED:
            return lease.symptom
        return _CAUSES.get(event, given)
