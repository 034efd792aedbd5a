"""What a lease does when its client goes, its process dies, or its worker is stopped.

| Policy | A client detaches | The process dies | The worker gets SIGTERM | It ends |
|---|---|---|---|---|
| SESSION, also of a job | ends | ends | is waited for | at its time-out, or when idle |
| JOB_THAT_MOVES_ON | ends | ends | ends, with a grace | the same |
| RESTARTING_SESSION, of a pool | ends | goes on | is waited for | the same |
| for_script, of `fleetrpc lease` | goes on | goes on | is waited for | the same, or when left alone |
| ACQUIRED | goes on | goes on | is suspended | at a set time |

A part of another worker's lease is ACQUIRED with no time set, and ends when the tracker says so.
"""

import math
from enum import Enum, auto
from typing import NamedTuple


class Response(Enum):
    END = auto()
    GO_ON = auto()
    SUSPEND = auto()  # its programs are stopped, and it is left on disk for the worker's next start


class Policy(NamedTuple):
    on_detach: Response
    on_crash: Response
    on_stop: Response
    has_set_end: bool = False  # so it lasts until then, however little it is used
    absence_seconds: float = math.inf  # for which it may have nobody attached


SESSION = Policy(Response.END, Response.END, Response.GO_ON)
JOB_THAT_MOVES_ON = Policy(Response.END, Response.END, Response.END)  # one with a checkpoint, on a borrowed host
RESTARTING_SESSION = Policy(Response.END, Response.GO_ON, Response.GO_ON)
ACQUIRED = Policy(Response.GO_ON, Response.GO_ON, Response.SUSPEND, has_set_end=True)


def for_script(absence_seconds: float) -> Policy:
    return Policy(Response.GO_ON, Response.GO_ON, Response.GO_ON, absence_seconds=absence_seconds)
