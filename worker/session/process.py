"""The life of a session process: load code, wait for a data socket, serve it.

Whatever is imported ahead makes every fork slower, so what few sessions need is imported when they need it.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from ...common.system.programs import environment_as_list
from ...common.wire import jobs, tvm
from ...common.wire.control import NATIVE
from ...common.wire.schema import from_plain
from .. import ipc, registry, session_hooks
from . import context, data_socket
from .builtins.tensor_cache import register_what_tvm_lacks
from .coroutines import finish
from .fork_safety import ForkSafety
from .forks import exit_if_forked, hold_until_exec, mark_as_session
from .handles import fetch_ahead
from .native_loop import NativeLoop
from .preload import load_library, preload
from .runtimes import torch_runtime, tvm_runtime, warm_gpu
from .runtimes.cuda_contexts import live_contexts
from .runtimes.threads import limit_threads
from .tvm_loop import TvmSession
from .warm_up import warm_up

_NEEDED_FOR_KERNELS = ".builtins.libraries", "gzip", "..storage.cache"  # to link, load and feed them
_LONGEST_REASON = 500  # characters


def prepare(recipe: ipc.Recipe, supervisor: socket.socket, safety: ForkSafety) -> Callable[[bool], NoReturn]:
    """Do all that sessions can share. Each session process then calls the result."""
    context.settings = recipe.settings
    counters = ipc.map_counters(recipe.counters_fd)
    os.set_inheritable(recipe.counters_fd, False)
    supervisor.set_inheritable(False)
    with torch_runtime.noting_first_seed():
        versions = _load_code(recipe, safety)
    session_hooks.finish_loading()
    protocols = [NATIVE, jobs.PROTOCOL, *([tvm.PROTOCOL] if tvm_runtime.has_runtime() else [])]
    is_unchanging = recipe.fork and not session_hooks.hooks  # so no thread or hook can replace a function
    functions = fetch_ahead(registry.functions) if is_unchanging else None
    gc.freeze()  # or a session's first collection would copy every page

    def ready() -> ipc.Ready:
        open_gpus = [each.uuid for each in live_contexts()]
        has_hooks = bool(session_hooks.hooks)
        return ipc.Ready(os.getpid(), protocols, versions, has_hooks, open_gpus, environment_as_list(), functions)

    def serve(announce: bool) -> NoReturn:
        mark_as_session()
        _become_expendable()
        if recipe.fork:
            _seed_afresh()
        if announce:
            ipc.report(supervisor, ready())
        message, descriptors = ipc.receive(supervisor)
        while not isinstance(message, ipc.Begin):
            ipc.report(supervisor, _run_hooks() or ready())
            message, descriptors = ipc.receive(supervisor)
        data, *of_lease = descriptors
        _enter_lease(message, *of_lease)
        if message.protocol == tvm.PROTOCOL:
            ipc.report(supervisor, TvmSession(data_socket.adopt(data), counters).serve())
            while True:
                signal.pause()  # an exit would look like a crash
        loop = NativeLoop(supervisor, counters)
        if message.protocol == jobs.PROTOCOL:
            _start_job(supervisor, data_socket.adopt(data))
        else:
            loop.admit(message, data)
        loop.serve()

    return serve


def _start_job(supervisor: socket.socket, sock: socket.socket) -> None:
    import threading

    from .job import JobSession

    job = JobSession(sock)
    threading.Thread(target=lambda: ipc.report(supervisor, job.serve()), daemon=True).start()


def _load_code(recipe: ipc.Recipe, safety: ForkSafety) -> dict[str, str]:
    """Imports the runtimes and the preloads, and returns the runtimes' versions."""
    versions = {"python": sys.version.split()[0]}
    with safety.loading("importing numpy"), contextlib.suppress(ImportError):
        versions["numpy"] = importlib.import_module("...common.ml.dlpack", __package__).np.__version__
        importlib.import_module("ml_dtypes")  # which can take over a second
    with safety.loading("importing TVM"):
        versions.update(tvm_runtime.load())  # after the built-ins, which replace its unconfined file functions
    if recipe.settings.warm_gpu:
        with safety.loading("importing PyTorch for --warm-gpu"):
            warm_gpu.load()
    register_what_tvm_lacks()
    if tvm_runtime.ffi:
        for name in _NEEDED_FOR_KERNELS:
            importlib.import_module(name, __package__)
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # tvm-ffi's handler would bury the session's last output
    faulthandler.enable()
    faulthandler.register(ipc.STACK_SIGNAL, recipe.counters_fd)
    if recipe.fork:
        warm_up()  # before user code, which may replace what it calls
    for path in recipe.settings.libraries:
        with safety.loading(f"--load-library {path}"):
            load_library(path)
    for name in recipe.settings.preload:
        with safety.loading(f"--preload {name}"):
            preload(name)
            exit_if_forked()
    return versions


def _seed_afresh() -> None:
    """Or every session would draw the same numbers."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    torch_runtime.seed_afresh()


def _become_expendable() -> None:
    """Ask the kernel to kill this process first when memory runs out, so that the worker survives."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"1000")


def _run_hooks() -> ipc.WarmUpFailed | None:
    for hook in session_hooks.hooks:
        try:
            finish(hook())
        except BaseException as error:
            exit_if_forked(error)
            traceback.print_exc()
            name = getattr(hook, "__name__", repr(hook))
            return ipc.WarmUpFailed(f"{name} raised {type(error).__name__}: {error}"[:_LONGEST_REASON])
        exit_if_forked()
    return None


def _enter_lease(begin: ipc.Begin, exec_pipe: int, cache: int | None = None) -> None:
    context.lease = begin
    if cache is not None:
        from .remote_cache import RemoteCache

        context.remote_cache = RemoteCache(cache, context.settings.cache_size)
    hold_until_exec(exec_pipe)
    signal.signal(signal.SIGINT, lambda _number, _frame: None)  # programs would inherit an ignored signal
    os.chdir(begin.folder)
    os.environ["PWD"] = begin.folder
    os.environ["TMPDIR"] = begin.temporary
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = begin.temporary  # it may have made up its mind already
    if begin.threads:
        limit_threads(begin.threads)
    if begin.env:
        os.environ.update(begin.env)


def main() -> None:
    recipe = from_plain(ipc.Recipe, json.loads(sys.argv[1]))
    prepare(recipe, socket.socket(fileno=recipe.socket_fd), ForkSafety())(True)


if __name__ == "__main__":
    main()
