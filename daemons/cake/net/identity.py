"""The cluster key, and the TLS identity that every holder of it derives.

The key goes through scrypt and HKDF to an Ed25519 key. Each side of a link trusts only that key's
certificate, which is valid at every date, so a wrong clock locks nobody out.
"""

import secrets
import ssl
from datetime import UTC, datetime
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

MIN_LENGTH = 20
_MIN_DISTINCT = 8


def new_key() -> str:
    return secrets.token_hex(32)


def weakness(key: str) -> str | None:
    """Anyone who can reach a worker can test guesses offline, so a guessable key is no key."""
    if len(key) < MIN_LENGTH:
        return f"it is shorter than {MIN_LENGTH} characters"
    repeats = any(key[period:] == key[:-period] for period in range(1, len(key) // 2 + 1))
    if len(set(key)) < _MIN_DISTINCT or repeats:
        return "it is too repetitive"
    return None


def stretch(key: str) -> bytes:
    return Scrypt(b"cake cluster key", 32, n=1 << 15, r=8, p=1).derive(key.encode())


class Identity:
    def __init__(self, secret: bytes) -> None:
        """`secret` is a stretched key."""
        self.secret = secret
        key = Ed25519PrivateKey.from_private_bytes(self.derive(b"tls identity"))
        certificate = _certificate(key)
        self.client = _context(ssl.PROTOCOL_TLS_CLIENT, key, certificate)
        self.server = _context(ssl.PROTOCOL_TLS_SERVER, key, certificate)
        self.server.num_tickets = 0

    def derive(self, purpose: bytes) -> bytes:
        return HKDF(hashes.SHA256(), 32, salt=None, info=purpose).derive(self.secret)


def _certificate(key: Ed25519PrivateKey) -> bytes:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "cake")])
    first, last = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, first, last)
    return builder.sign(key, None).public_bytes(serialization.Encoding.PEM)


def _context(protocol: int, key: Ed25519PrivateKey, certificate: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    password = new_key().encode()  # ssl reads keys only from files, so the file is encrypted
    sealed = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with NamedTemporaryFile(buffering=0) as file:
        file.write(sealed + certificate)
        context.load_cert_chain(file.name, password=password)
    return context
