"""TLS. A tracker is verified by its name. A worker is verified by the fingerprint in its grant."""

import functools
import hashlib
import ssl
from pathlib import Path

from ..errors import AuthError, ConfigError

FIRST_BYTE = b"\x16"
FEATURE = "tls"


def fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()


def server_context(certificate: Path | str, key: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask the terminal
    return context


@functools.lru_cache(4)
def cached_server_context(certificate: Path | str) -> ssl.SSLContext:
    """For a worker's certificate, whose file is named after its contents."""
    return server_context(certificate)


def trusting(authority: str | None) -> ssl.SSLContext:
    """A lab's own authority, or else the system's."""
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"cannot use {authority} (--tls-ca): {why}") from None
    if authority:  # Python 3.13 would refuse one without a key usage, which is what `openssl req -x509` makes
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


@functools.cache
def pinning() -> ssl.SSLContext:
    """Verifies nothing. `check_pin` must follow before anything is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def check_pin(connection: ssl.SSLSocket | ssl.SSLObject, pin: str) -> None:
    if fingerprint(connection.getpeercert(binary_form=True) or b"") != pin:
        raise AuthError("its certificate is not the one that the tracker named")
