"""Carries out the actions of a lease's machine.

Each function ends by giving the machine its answer. Those of `preparing` and `serving` can be cancelled wherever they
wait, by the lease's end or by a stop.
"""

from ..lease.machine import Action
from . import ending, preparing, serving

PERFORMERS = {
    Action.PREPARE: preparing.prepare,
    Action.PREPARE_REPAIR: preparing.prepare_repair,
    Action.PUBLISH_OFFER: preparing.publish_offer,
    Action.START_SESSION: serving.start_session,
    Action.REPLACE_PROCESS: serving.replace_process,
    Action.PROBE_HOLDER: serving.probe_holder,
    Action.WARN: serving.warn,
    Action.STOP_PROCESSES: ending.stop_processes,
    Action.DELETE_FILES: ending.delete_files,
    Action.SUSPEND: ending.suspend,
    Action.RESET: ending.reset,
}
