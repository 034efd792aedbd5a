"""What the tests' workers preload."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

from fleetrpc.worker import register_global_func

register_global_func("pid", os.getpid)
register_global_func("sleep", time.sleep)
register_global_func("abort", os.abort)
register_global_func("print", print)
register_global_func("evaluate", lambda code, *args: eval(code, globals(), {"args": args}))
register_global_func("execute", lambda code: exec(code, globals()))

live = weakref.WeakSet()


@register_global_func
def scale(x, by=2):
    return x * by


@register_global_func
async def double_later(x):
    import asyncio

    await asyncio.sleep(0)
    return 2 * x


@register_global_func
def fail(message="as asked"):
    raise KeyError(message)


@register_global_func
def segfault():
    print("last words")
    ctypes.string_at(0)


@register_global_func("Counter")
class Counter:
    def __init__(self, count=0):
        self.count = count
        live.add(self)

    def add(self, amount=1):
        self.count += amount
        return self.count


@register_global_func
def wait_for(path, started=None):
    if started:
        Path(started).touch()
    while not os.path.exists(path):
        time.sleep(0.01)


@register_global_func
def spin(started=None):
    """Ignores every signal that can be ignored."""
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    if started:
        Path(started).touch()
    while True:
        pass


@register_global_func
def daemonise():
    """Start a grandchild with no parent, session or environment that ties it to us, and give its id."""
    script = "setsid env -i sleep 600 >/dev/null 2>&1 & echo $!"
    return int(subprocess.check_output(["sh", "-c", script]))


@register_global_func
def complain(text):
    print(text, file=sys.stderr)
