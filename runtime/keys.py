"""Makes and reads a run's key: a certificate and its private key, which both ends of a connection show and trust."""

import dataclasses
import datetime
import os
import socket
import ssl
from pathlib import Path
from typing import TYPE_CHECKING, Self

from .addresses import check_key_file, is_loopback, split_address
from .errors import TroupeError
from .files import PathLike
from .imports import deferred
from .own_user import is_another_users

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
else:  # Most runs have no key.
    x509, ec = deferred("cryptography.x509"), deferred("cryptography.hazmat.primitives.asymmetric.ec")
    hashes, serialization = (deferred(f"cryptography.hazmat.primitives.{name}") for name in ("hashes", "serialization"))

SERVER_NAME = "troupe"  # stands for the host's name, so that one key serves every host
_VALID = (datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31))  # so that a wrong clock does no harm
_LONGEST_FILE = 65_536
_SECONDS_TO_PROBE = 2


@dataclasses.dataclass(frozen=True)
class Key:
    certificate: str
    secret: str = dataclasses.field(repr=False)

    @classmethod
    def make(cls) -> Self:
        private = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
        certificate = (
            x509.CertificateBuilder(name, name, private.public_key(), x509.random_serial_number(), *_VALID)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
            .sign(private, hashes.SHA256())
        )
        return cls._of(certificate, private)

    @classmethod
    def read(cls, path: PathLike | None) -> Self | None:
        if path is None:
            return None
        check_key_file(str(path))
        try:
            with open(path, "rb") as file:
                return cls.from_pem(file.read(_LONGEST_FILE).decode("utf-8-sig"))
        except OSError as error:
            raise TroupeError(f"cannot read the key {path}: {error.strerror}. `troupe key FILE` makes one.") from None
        except (ValueError, TypeError):
            raise TroupeError(f"{path} is not a key that `troupe key` has made, or is damaged.") from None

    @classmethod
    def from_pem(cls, text: str) -> Self:
        certificate = x509.load_pem_x509_certificate(text.encode())
        private = serialization.load_pem_private_key(text.encode(), password=None)
        if private.public_key() != certificate.public_key():
            raise ValueError("its two parts do not belong together")
        return cls._of(certificate, private)

    @classmethod
    def _of(cls, certificate: "x509.Certificate", private: "PrivateKeyTypes") -> Self:
        pem = serialization.Encoding.PEM
        secret = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(certificate.public_bytes(pem).decode(), secret.decode())

    @property
    def pem(self) -> str:
        return self.certificate + self.secret

    def write(self, path: PathLike) -> None:
        """Writes the key to a new file that only its owner can read."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise TroupeError(f"{path} already exists, and is never overwritten. Choose another name.") from None
        try:
            with open(descriptor, "w") as file:
                file.write(self.pem)
        except OSError as error:
            os.unlink(path)
            raise TroupeError(f"cannot write the key {path}: {error.strerror}.") from None


def refuse_wrong_key(address: str, key: Key | None) -> None:
    """Tries a TLS handshake and explains a failure, for which gRPC gives no cause. A server that is down passes."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if key:
        context.load_verify_locations(cadata=key.certificate)
    try:
        with socket.create_connection(split_address(address), _SECONDS_TO_PROBE) as plain:
            context.wrap_socket(plain, server_hostname=SERVER_NAME).close()
    except ssl.SSLCertVerificationError:
        cause = "has another key" if key else "lets only holders of its key in"
        raise TroupeError(f"the server at {address} {cause}. Give --key the file that it was started with.") from None
    except (ssl.SSLEOFError, ConnectionResetError, BrokenPipeError):  # it has closed the connection unanswered
        host, port = split_address(address)
        if is_loopback(host) and is_another_users(port):
            raise TroupeError(
                f"the server at {address} is another user's, and lets only that user in. To share one, start it with "
                "--key, and give that file to every role."
            ) from None
    except ssl.SSLError as error:
        if key and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):  # it answered, but not in TLS
            raise TroupeError(
                f"the server at {address} has no key. Start it with --key, or leave that out here."
            ) from None
    except OSError:
        return
