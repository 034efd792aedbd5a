"""What happens when user code forks or execs.

A forked child shares the data socket. If it answered too, every later call would get the answer to the one before.
"""

import os
import sys
import traceback

_session_pid = os.getpid()


def mark_as_session() -> None:
    global _session_pid
    _session_pid = os.getpid()


def hold_until_exec(descriptor: int) -> None:
    """Keep a pipe open in this process alone, until it calls exec or ends.

    The supervisor has the other end. If the pipe closes while this process lives, there was an exec.
    """
    os.set_inheritable(descriptor, False)
    held = [descriptor]

    def close_in_child() -> None:
        while held:
            os.close(held.pop())

    os.register_at_fork(after_in_child=close_in_child)


def exit_if_forked(error: BaseException | None = None) -> None:
    """Call it where user code has returned, or has raised `error`. A child then exits as a script would."""
    if os.getpid() == _session_pid:
        return
    code = 1
    try:
        code = _report(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _report(error: BaseException | None) -> int:
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1
    if isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF
    print(error.code, file=sys.stderr)
    return 1
