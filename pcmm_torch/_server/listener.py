"""The socket and the TLS settings of a server. They come first, so that a mistake shows at once."""

import errno
import ipaddress
import socket
import ssl
from pathlib import Path
from typing import NoReturn


class Listener:
    """A port that is bound, and refuses connections until `socket.listen` is called."""

    def __init__(
        self,
        host: str,
        port: int,
        *,
        beyond_loopback: bool = False,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
    ) -> None:
        self._tls_files = tls_cert, tls_key
        self.reload()
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise ValueError(f"--host {host!r} is neither an address nor a known name") from None
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        self.is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (self.is_loopback or beyond_loopback):
            raise ValueError(
                f"--host {host} is open to other machines, and there is no token. Set PCMM_TOKEN "
                "or give --token-file or --clients; or add --allow-no-token, to serve whoever can "
                "connect."
            )
        # With the protocol named, asyncio turns Nagle's delay off, which would cost 40 ms a reply.
        self.socket = socket.socket(family, kind, protocol)
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        except OSError as error:
            self.socket.close()
            option = "--host" if error.errno == errno.EADDRNOTAVAIL else "--port"
            raise OSError(
                f"cannot listen on {host}, port {port}: {error.strerror}. Choose another {option}."
            ) from None
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self.tls else 'http'}://{name}:{self.socket.getsockname()[1]}"

    def reload(self) -> None:
        """Read the certificate, for the connections that are still to come."""
        self.tls = _tls_context(*self._tls_files)

    def close(self) -> None:
        self.socket.close()


def _tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ValueError("--tls-cert and --tls-key go together; give both or neither")

    def no_password() -> NoReturn:
        raise ValueError(f"the TLS key {str(key)!r} has a password; give a copy that has none")

    for path in (cert, key):
        path.open("rb").close()  # OpenSSL does not say which file it could not read
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, no_password)
    except ssl.SSLError:
        raise ValueError(
            f"{str(cert)!r} and {str(key)!r} are not a certificate and its key, both in PEM form"
        ) from None
    return context
