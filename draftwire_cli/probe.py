"""`python -m draftwire_cli.probe PORT`: a container's health check, since the image has no curl."""

import os
import ssl
import sys
from http import HTTPStatus
from http.client import HTTPConnection, HTTPSConnection  # unlike urllib, these ignore any proxy


def _connect(port: int) -> HTTPConnection:
    if not (cert := os.environ.get("DRAFTWIRE_TLS_CERT")):
        return HTTPConnection("127.0.0.1", port)
    # It calls its own service, whose certificate need not name loopback, and sends no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(cert, os.environ["DRAFTWIRE_TLS_KEY"])
    return HTTPSConnection("127.0.0.1", port, context=context)


if __name__ == "__main__":
    connection = _connect(int(sys.argv[1]))
    connection.request("GET", "/health")
    sys.exit(connection.getresponse().status != HTTPStatus.OK)
