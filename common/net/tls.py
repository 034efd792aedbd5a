"""TLS. A tracker is verified by its name. A worker is verified by the fingerprint in its grant."""

import functools
import hashlib
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import AuthError, ConfigError

T = TypeVar("T")

FIRST_BYTE = b"\x16"
FEATURE = "tls"
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's X509_V_ERR_CERT_*


class _TidySocket(ssl.SSLSocket):
    """A TLS socket whose failure harms no other connection.

    OpenSSL keeps one queue of errors for each thread. From version 3.4 on, a failed system call adds to it, and Python
    leaves that entry there (CPython issue 148594). The next TLS connection on the thread that merely has to wait would
    then fail with it. Every way to read or write goes through one of these three methods.
    """

    def do_handshake(self, block: bool = False) -> None:
        return _leaving_no_error(super().do_handshake, block)

    def read(self, len: int = 1024, buffer: Any = None) -> bytes:
        return _leaving_no_error(super().read, len, buffer)  # pyright: ignore[reportDeprecated]

    def send(self, data: Any, flags: int = 0) -> int:
        return _leaving_no_error(super().send, data, flags)


def _leaving_no_error(operation: Callable[..., T], *arguments: Any) -> T:
    try:
        return operation(*arguments)
    except ssl.SSLError:
        raise  # for these, Python has emptied the queue
    except OSError:
        pinning().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO())  # as it does for each new connection
        raise


def fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()


def server_context(certificate: Path | str, key: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslsocket_class = _TidySocket
    context.num_tickets = 0
    context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask the terminal
    return context


@functools.lru_cache(4)
def cached_server_context(certificate: Path | str) -> ssl.SSLContext:
    """Returns the context for a worker's certificate. It can be cached, since the file is named after its contents."""
    return server_context(certificate)


def trusting(authority: str | None) -> ssl.SSLContext:
    """Returns a context that trusts a lab's own authority, or else the system's."""
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"cannot use {authority} (--tls-ca): {why}") from None
    if authority:  # Python 3.13 would refuse one without a key usage, which is what `openssl req -x509` makes
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def explain_distrust(error: Exception) -> str:
    """Says what is wrong with a tracker's certificate, and what to do. A board may have no clock of its own."""
    by_the_clock = f"by this host's clock, which says {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}"
    code = getattr(error, "verify_code", None)
    if code == _NOT_YET_VALID:
        return f"is not yet valid, {by_the_clock}; set the clock, or if that is right, check the certificate's dates"
    if code == _EXPIRED:
        return f"has expired, {by_the_clock}; renew it, or set the clock if that is wrong"
    return (
        f"is not trusted ({getattr(error, 'verify_message', error)}); use the name that is in it, "
        "and give its authority with --tls-ca or FLEETRPC_TLS_CA"
    )


@functools.cache
def pinning() -> ssl.SSLContext:
    """Verifies nothing. `check_pin` must follow before anything is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.sslsocket_class = _TidySocket
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def check_pin(connection: ssl.SSLSocket | ssl.SSLObject, pin: str) -> None:
    if fingerprint(connection.getpeercert(binary_form=True) or b"") != pin:
        raise AuthError("its certificate is not the one that the tracker named")
