"""The tracker's own certificate, and those that it mints for its workers."""

import datetime
import importlib.util
import ssl
from pathlib import Path

from ...common.errors import ConfigError
from ...common.net.tls import fingerprint, server_context
from ...common.wire.control import Identity


def tracker_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if not certificate:
        if key:
            raise ConfigError("--tls-key needs --tls-cert")
        return None
    if not importlib.util.find_spec("cryptography"):
        raise ConfigError("--tls-cert needs the cryptography package: install fleetrpc[tls]")
    try:
        return server_context(certificate, key)
    except OSError as error:
        why = (
            "they must be an unencrypted PEM certificate and its key"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise ConfigError(
            f"cannot use --tls-cert {certificate} {f'with --tls-key {key}' if key else 'without --tls-key'}: {why}"
        ) from None


def mint() -> Identity:
    """Self-signed, and never expiring: clients know it by its fingerprint, so boards need no right clock."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=fleetrpc worker")
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    certificate = builder.sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    digest = fingerprint(certificate.public_bytes(serialization.Encoding.DER))
    return Identity((certificate.public_bytes(pem) + private).decode(), digest)
