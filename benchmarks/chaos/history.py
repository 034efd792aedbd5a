"""Holds the tracker's history against what the clients saw."""

UNSETTLED = {"unknown", "lost"}  # the worker could not tell the tracker, so these make no claim about the holder
_CUT_OFF = {"abandoned", "disconnected"}
_AFTER_LAST_CALL = {"released", "crashed", "stopped", *_CUT_OFF}  # a fault may come before the release

# By what a session's client saw.
_POSSIBLE = {
    "SessionCrashedError": {"crashed"},
    "SessionClosedError": _CUT_OFF,
    "WorkerLostError": {"crashed", "stopped", *_CUT_OFF, "released"},  # it cannot know what it did not hear
}
_SLACK_SECONDS = 0.01


def fault_in(stored, seen):
    """What is wrong with the stored record of a lease, if anything is."""
    if not stored["ended"]:
        return "it never ended"
    if stored["worker"] != seen["worker"] or stored["user"] != seen["user"]:
        return "it has the wrong worker or user"
    if stored["outcome"] in UNSETTLED:
        return None
    if stored["outcome"] not in _possible_outcomes(seen):
        return "it has the wrong outcome"
    return "it is too short" if stored["age"] < seen["seconds"] - _SLACK_SECONDS else None


def was_cut_short(stored):
    """A held lease may end only by release, or at its end."""
    is_on_time = stored["outcome"] == "timeout" and stored["ended"] >= stored["until"] - _SLACK_SECONDS
    return stored["held"] and not (is_on_time or stored["outcome"] == "released")


def _possible_outcomes(seen):
    if seen["kind"] == "held":
        return {"released", "timeout"}
    if seen["kind"] == "job":
        return {seen["saw"]}
    return _POSSIBLE.get(seen["saw"], _AFTER_LAST_CALL)
