"""Taking over a data socket that the supervisor has passed."""

import contextlib
import socket

from .. import ipc


def adopt(descriptor: int) -> socket.socket:
    data = socket.socket(fileno=descriptor)
    # A passed descriptor arrives inheritable, and non-blocking as the supervisor had it.
    data.set_inheritable(False)
    data.setblocking(True)
    return data


def secured(data: socket.socket, begin: ipc.Begin) -> socket.socket | None:
    """Returns the data socket, with TLS started if the lease uses it.

    If the client's handshake or proof fails, it closes the socket and returns None.
    """
    if not begin.certificate:
        return data
    import hmac

    from ...common.net import tls

    with contextlib.suppress(OSError):
        data = tls.cached_server_context(begin.certificate).wrap_socket(data, server_side=True)
        if hmac.compare_digest(data.recv(len(begin.proof)), begin.proof):
            return data
    data.close()
    return None
