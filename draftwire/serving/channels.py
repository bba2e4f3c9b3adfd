"""The options of our gRPC connections, and opening one."""

import json

import grpc

from draftwire.serving.tls import Tls, channel_credentials

Options = tuple[tuple[str, int | str], ...]

PING_SECONDS = 20  # how often our clients and drafters ping a silent verifier
SHORTEST_PING_SECONDS = 5  # a server closes a connection that pings more often


def keepalive(seconds: float) -> Options:
    """Pings a peer that has been silent so long, and gives it as long again to answer."""
    milliseconds = int(1000 * seconds)
    return (
        ("grpc.keepalive_time_ms", milliseconds),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        ("grpc.http2.max_pings_without_data", 0),
    )


# gRPC would otherwise send even loopback traffic to the environment's http_proxy.
DIALLING = (("grpc.enable_http_proxy", 0), *keepalive(PING_SECONDS))

# Calls go in turn to the replicas whose health is SERVING.
_POLICY = {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
BALANCING = (("grpc.service_config", json.dumps(_POLICY)), ("grpc.max_reconnect_backoff_ms", 2000))


def blocking_channel(address: str, tls: Tls | None, options: Options = ()) -> grpc.Channel:
    if tls:
        return grpc.secure_channel(address, channel_credentials(tls), DIALLING + options)
    return grpc.insecure_channel(address, DIALLING + options)


def async_channel(address: str, tls: Tls | None, options: Options = ()) -> grpc.aio.Channel:
    if tls:
        return grpc.aio.secure_channel(address, channel_credentials(tls), DIALLING + options)
    return grpc.aio.insecure_channel(address, DIALLING + options)
