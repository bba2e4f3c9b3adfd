"""Certificates for either end of a connection, as gRPC and as the ssl module take them."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from draftwire.errors import StartupError

File = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files. `cert` and `key` are this end's own, and `ca` must have signed the other end's.

    With no `ca`, a client trusts the public authorities, and a server asks for no certificate.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None


def ssl_context(tls: Tls) -> ssl.SSLContext:
    """A server's. It names a file that is at fault, which gRPC does not."""
    if bool(tls.cert) != bool(tls.key):
        raise StartupError("a TLS certificate and its key must be given together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if tls.cert:
            what = f"{tls.cert} as a PEM certificate with the unencrypted key {tls.key}"
            context.load_cert_chain(tls.cert, tls.key, password="")
        if tls.ca:
            what = f"{tls.ca} as PEM certificates"
            context.load_verify_locations(tls.ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(f"cannot use {what}: {error.strerror}") from None
    return context


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    ca, key, cert = _contents(tls)
    return grpc.ssl_server_credentials(
        [(key or b"", cert or b"")], ca, require_client_auth=bool(ca)
    )


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(*_contents(tls))


def _contents(tls: Tls) -> list[bytes | None]:
    ssl_context(tls)
    files = tls.ca, tls.key, tls.cert
    return [
        Path(each).read_text("utf-8-sig", "replace").encode() if each else None for each in files
    ]
