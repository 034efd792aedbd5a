"""The product's promises, checked as things happen."""

import math

from fleetrpc.common.wire import control, holding, jobs
from fleetrpc.common.wire.protocols import TRACKER_PROTOCOL
from fleetrpc.worker.storage.endings import RecentEndings

from .boards import Work
from .promises import FOLDER, LIMITS, ONE_HOLDER, ORDERS, SERVED, STAYS_ENDED, TOGETHER
from .truth import Lease, truth
from .world import world

_CRITICAL = (
    control.Request,
    control.Granted,
    control.Revoke,
    control.Drained,
    holding.LeaseOrder,
    holding.Done,
    jobs.RunJob,
)
STEP = 0.5  # in paces, between two calls of `check_now`
_QUARANTINING = "hook", "process", "disk"
GRACE_SECONDS = 8  # from the end of a lease to the death of its programs


def listen():
    """Watch the tracker's links, and the moments at which workers end leases."""
    encode, decode, add = TRACKER_PROTOCOL.encode, TRACKER_PROTOCOL.decode, RecentEndings.add

    def sending(message):
        _sent(message)
        return encode(message)

    def receiving(body):
        _received(message := decode(body))
        return message

    def ending(endings, end, holder):
        if lease := truth.leases.get(end.lease):
            truth.lease_ended(lease, end.outcome)
        add(endings, end, holder)

    TRACKER_PROTOCOL.encode, TRACKER_PROTOCOL.decode, RecentEndings.add = sending, receiving, ending
    truth.on_use, truth.on_work = _check_use, _check_parts_have_begun


_offered_by = {}  # the board, by the id of each offer
_last_sent = {}  # by process


def _sent(message):
    process = world.current
    if isinstance(message, control.Hello) and message.state:
        _sent(message.state)
    elif isinstance(message, control.State):
        _reported(process.host, message)
    elif not isinstance(message, control.Beat):
        world.note(f"sends {message}", is_detail=True)
    if isinstance(message, _CRITICAL):
        truth.on_message(_offered_by.get(getattr(message, "lease", "")))
    if isinstance(message, control.Granted):
        board = _offered_by[message.lease]
        _granted(Lease(message.lease, board, message.user, world.now, process, message.parts, message.lead))


def _received(message):
    if isinstance(message, control.Revoke) and (lease := truth.leases.get(message.lease)):
        lease.ending_heard = min(lease.ending_heard, world.now)


def _reported(board, state):
    summary = state.state, state.lease, state.reason, bool(state.held)
    if _last_sent.get(world.current.name) != summary:
        _last_sent[world.current.name] = summary
        world.note(f"reports {state.state} {state.lease} {state.reason}{'held' if state.held else ''}", is_detail=True)
    if state.state == "free" and not _is_fit(board, math.inf):
        board.fit_since = world.now
    if state.held:
        truth.leases[state.lease].is_held = True
    if state.held and state.lead and truth.leases[state.lease].began is None:
        truth.device_used(board, state.lease, board.settings.work_dir / board.name / f"session-{state.lease}")
    if state.lease and state.lease not in _offered_by:
        _offered_by[state.lease] = board
        left = [each for each in board.running if each.lease or each.bars_an_offer()]
        world.check(not left, ONE_HOLDER, f"{board.name} made an offer while a process of its last lease ran")
        is_off = board.switched_off_by and board.switched_off_by.is_known()
        world.check(not is_off, SERVED, f"{board.name} is offered, switched off")


def _granted(lease):
    if earlier := truth.leases.get(lease.id):
        world.check(earlier.granted_by is not lease.granted_by, ONE_HOLDER, f"{earlier} was granted twice")
        if earlier.began is not None:
            return
    world.note(f"grants {lease}")
    truth.leases[lease.id] = lease
    may_be_in_service = not all(truth.drains[lease.board.name].possible(world.now))
    world.check(may_be_in_service or lease.user == "admin", ORDERS, f"{lease} was granted in spite of a drain")


def _check_use(lease):
    board = lease.board
    world.check(lease.ended is None, STAYS_ENDED, f"{lease} is in use again")
    for other in [each.lease for each in board.running if each.lease not in (None, lease.id)]:
        world.check(False, ONE_HOLDER, f"{lease} began while a process of lease {other} ran")
    for other in [each for each in truth.live.values() if each.board is board and each is not lease]:
        world.check(False, ONE_HOLDER, f"{lease} began before {other} had ended")
    for other in [each for each in _at_work() if each.whole is not lease.whole and board in _lent_to(each)]:
        world.check(False, ONE_HOLDER, f"{lease} began while {other} used its GPU")
    if lease.began is None and not lease.lead:
        others = [each for each in truth.live.values() if each.user == lease.user and _must_count(each, lease.granted)]
        most = max(_limits(lease.user, "max_devices", lease.granted))
        count = sum(len(each.boards) for each in [lease, *others] if not each.lead)
        world.check(count <= most, LIMITS, f"{lease} began beside {', '.join(map(str, others))}, over {most}")


def _at_work():
    """The leases that have a command or a job running."""
    return [
        truth.leases[each.lease] for board in truth.boards.values() for each in board.running if isinstance(each, Work)
    ]


def _lent_to(lease):
    return lease.boards[1:] if lease.parts and lease.parts.kind == "same-host" else []


def _parts_of(lease):
    return [each for each in truth.leases.values() if each.lead and each.lead.lease == lease.id]


def _check_parts_have_begun(lease):
    for board in _lent_to(lease):
        has_begun = any(each.board is board and each.began is not None for each in _parts_of(lease))
        world.check(has_begun, TOGETHER, f"{lease} began to work before its part on {board.name}")
        for other in [each for each in truth.live.values() if each.board is board and each.whole is not lease]:
            world.check(False, ONE_HOLDER, f"{lease} began to use the GPU of {other}")


def _check_together(lease):
    """Call it for a lease that is live, on workers that have been calm."""
    since = world.now - truth.recovery - max(each.flashing_seconds for each in lease.boards) * 10
    if lease.lead:
        world.check((lease.whole.ended or math.inf) > since, TOGETHER, f"{lease} goes on after {lease.whole}")
    elif lease.parts and lease.parts.kind != "board":
        for part in _parts_of(lease):
            world.check((part.ended or math.inf) > since, TOGETHER, f"{lease} goes on after its part, {part}")
    if lease.board.settings.companion and truth.is_calm(world.now, companion := truth.boards["w2"]):
        for other in [
            each for each in truth.live.values() if each.board is companion and each.whole is not lease.whole
        ]:
            world.check(False, ONE_HOLDER, f"{other} has the switch of the board of {lease}")


def _must_count(lease, moment):
    """Whether the tracker had to count it among its user's devices. It may give up on one that it cannot hear of."""
    is_stored = is_promised(lease) and not truth.is_unknowable(lease.granted)
    return lease.began < moment and (is_stored or truth.is_calm(moment, lease.board))


def _limits(user, name, since):
    possible = truth.limits[user].possible(since) if user in truth.limits else [{}]
    return [math.inf if each.get(name) is None else each[name] for each in possible]


def is_promised(lease):
    """Whether its user was told that it is theirs until later than now, and nobody has had a right to end it."""
    if world.now + 1 > min(lease.promised_until, lease.ending_asked) or lease.may_be_forgotten:
        return False
    drains = [drain for board in lease.boards for drain in truth.drains[board.name].possible(lease.granted)]
    has_deadline = any(each and each.get("deadline") is not None for each in drains)
    return not has_deadline and world.now + 1 < lease.granted + min(_limits(lease.user, "max_time", lease.granted))


def check_now(boards):

    for lease in truth.leases.values():
        if lease.promised_until > world.now and is_promised(lease):
            world.check(lease.ended is None, FOLDER, f"{lease} ended early, as {lease.outcome}")
            world.check((lease.folder / "kept").exists(), FOLDER, f"{lease} lost its files")
    for lease in truth.live.values():
        _check_it_may_go_on(lease)
    for board in boards:
        for work in [each for each in board.running if isinstance(each, Work)]:
            _check_it_may_run(work, truth.leases[work.lease])
        _sample(board)


def _check_it_may_go_on(lease):
    if not truth.is_calm(world.now, *lease.boards):
        return
    _check_together(lease)
    since = world.now - truth.recovery
    world.check(lease.ending_acknowledged > since, ORDERS, f"{lease} goes on after its release or revocation")
    world.check(lease.said_to_be_over > since or _was_unstored(lease), STAYS_ENDED, f"{lease} goes on after its end")
    most = max(_limits(lease.user, "max_time", since))
    unknown = lease.board.troubled_seconds(lease.began) if truth.unknowable else 0
    world.check(since < lease.began + most + unknown, LIMITS, f"{lease} is over its limit of {most} s")


def _was_unstored(lease):
    return truth.is_unknowable(lease.said_to_be_over)


def _check_it_may_run(work, lease):
    slack = GRACE_SECONDS + lease.board.troubled_seconds(lease.began, kinds=("freeze", "worker"))
    most = max(_limits(lease.user, "max_time", lease.granted))
    world.check(world.now < lease.began + most + slack, LIMITS, f"{work.name} runs past {most} s in {lease}")
    world.check(world.now < lease.ending_heard + slack, ORDERS, f"{work.name} still runs in the revoked {lease}")


def _sample(board):
    """Note the state that the history must show for this moment, if only one is possible."""
    if not truth.is_calm(world.now) or board.settings.companion:  # whose state depends on another's
        return
    since = world.now - truth.recovery
    if not board.process.is_alive and board.died < since - 60 and truth.is_calm(world.now - 60):
        truth.samples.append((world.now, board, "offline"))
    elif (
        truth.is_calm(world.now, board) and _is_fit(board, since) and not any(truth.drains[board.name].possible(since))
    ):
        truth.samples.append((world.now, board, "in service"))
    elif board.process.is_alive and board.unfit_since < since and board.is_failing("probe"):
        truth.samples.append((world.now, board, "unfit"))


def _is_fit(board, since):
    """A quarantine can long outlast its cause, by a slow warm-up or a repair. An offer shows that it is over."""
    return board.fit_since < since and not board.troubled_seconds(board.fit_since, kinds=_QUARANTINING)


def check_answer(described, asked):
    """Of the API, about one lease. It was asked for at the time `asked`."""
    if not (lease := truth.leases.get(described["id"])):
        return
    if described["ended"]:
        lease.said_to_be_over = min(lease.said_to_be_over, world.now)
        lease.listed_as_over = min(lease.listed_as_over, world.now)
    elif asked > lease.listed_as_over and not described["unconfirmed_since"]:
        world.check(truth.is_unknowable(lease.listed_as_over), STAYS_ENDED, f"{lease} is listed as current again")
