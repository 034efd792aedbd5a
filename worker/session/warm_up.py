"""A short session that the template serves to itself.

Python does much on a function's first calls. Done here, that is done once, and not in a copied page of every fork.
"""

import contextlib
import os
import socket
from collections.abc import Generator
from pathlib import Path

from ...common.wire.framing import CALL, frame, pack
from .. import ipc
from .dispatch import Dispatcher
from .runtimes import tvm_runtime
from .tvm_loop import PLAIN_INIT, TvmSession

_TIMES = 20  # Python specialises a function after a few calls
_ECHO = "fleetrpc.echo"
_CALLS = b"".join(frame(CALL, pack(call)) for call in (["fleetrpc.get_global_func", [_ECHO], None], [1, [0], None]))


def warm_up() -> None:
    for _ in range(_TIMES):
        ipc.PROTOCOL.decode(ipc.PROTOCOL.encode(ipc.Begin("", "", "", threads=1)))
        with _client_that_sent(_CALLS) as server:
            Dispatcher(server, _counters()).serve_what_has_come()
        if tvm_runtime.has_runtime():
            with _client_that_sent(PLAIN_INIT) as server:
                TvmSession(server, _counters()).serve()
            tvm_runtime.ffi.get_global_func(_ECHO)(b"")


def warm_up_tls() -> None:
    """OpenSSL takes longer over its first certificate and its first handshake than all the rest of a lease."""
    import ssl

    from ...common.net import tls

    for certificate in Path(os.environ[ipc.WORK_DIR_VARIABLE]).glob(ipc.CERTIFICATE_FILES):
        to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        with contextlib.suppress(OSError):  # a session that needs it reports the failure
            server = tls.cached_server_context(str(certificate)).wrap_bio(to_server, to_client, server_side=True)
            for side in [tls.pinning().wrap_bio(to_client, to_server), server] * 2:
                with contextlib.suppress(ssl.SSLWantReadError):
                    side.do_handshake()


@contextlib.contextmanager
def _client_that_sent(requests: bytes) -> Generator[socket.socket]:
    client, server = socket.socketpair()
    with client, server:
        client.sendall(requests)
        client.shutdown(socket.SHUT_WR)
        yield server


def _counters() -> memoryview:
    return memoryview(bytearray(ipc.COUNTER_BYTES)).cast("q")
