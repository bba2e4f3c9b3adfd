"""`python -m draftwire_cli.probe PORT`: a container's health check, since the image has no curl."""

import sys
from http import HTTPStatus
from http.client import HTTPConnection  # unlike urllib, it ignores a proxy in the environment

if __name__ == "__main__":
    connection = HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/health")
    sys.exit(connection.getresponse().status != HTTPStatus.OK)
