"""mTLS channels and servers. There is no way to make one without certificates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from fedkeel.limits import MAX_CONNECT_SECONDS
from fedkeel.pki.credentials import Credentials, CredentialsSource
from fedkeel.transport.proxies import Proxy

_COMMON_OPTIONS = [
    # Pings keep a proxy from dropping a connection during a long task, and find a dead peer.
    ("grpc.keepalive_time_ms", 20_000),
    # This is also how long the kernel lets data go unacknowledged, which finds a machine that has gone.
    ("grpc.keepalive_timeout_ms", 30_000),
    # On a slow link a ping queues behind megabytes of a transfer. Beats find a dead site sooner.
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Left to itself the window takes many round trips to open, and on a fast link grows to hundreds of
    # megabytes. This one is wider than what Linux lets TCP have in flight by default.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 * 2**20),
    # Each connection keeps its read buffer, which would otherwise grow to 4 MiB.
    ("grpc.experimental.tcp_max_read_buffer_size", 2**17),
]
_CLIENT_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.enable_http_proxy", 0),
    # Retries would keep a copy of what was sent, and the protocol has its own.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_CONNECT_TO_SERVICE_SECONDS = 3
"""An attempt that began before the cluster routed the Service never succeeds, so it is given up early."""
_SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    # A site needs four. Each call that is left open may hold a window's worth of data.
    # With a limit of 8, calls that had to queue for a place were seen never to get one.
    ("grpc.max_concurrent_streams", 32),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Without this, two aggregators could share a port and no one would notice.
    ("grpc.so_reuseport", 0),
]


class CallFailed(Exception):
    """Trying again may work."""


class Uncertified(CallFailed):
    """Trying again may work with a new work certificate."""


class Rejected(Exception):
    """The aggregator does not accept this caller, or a newer copy of it has joined."""


class Incompatible(Exception):
    """The two sides do not speak the same protocol."""


_MEANINGS: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.PERMISSION_DENIED: Rejected,
    grpc.StatusCode.ABORTED: Rejected,
    grpc.StatusCode.UNAUTHENTICATED: Uncertified,
    grpc.StatusCode.UNIMPLEMENTED: Incompatible,
}


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise _MEANINGS.get(error.code(), CallFailed)(error.details() or error.code().name) from None


def open_channel(address: str, credentials: Credentials, proxy: Proxy | None = None) -> grpc.aio.Channel:
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    host = address.rpartition(":")[0]
    seconds = _CONNECT_TO_SERVICE_SECONDS if host.endswith(".svc") else MAX_CONNECT_SECONDS
    options: list[tuple[str, int | str]] = [
        *_CLIENT_OPTIONS,
        # Despite its name, this bounds a connection attempt.
        ("grpc.min_reconnect_backoff_ms", 1000 * seconds),
    ]
    if proxy is None:
        return grpc.aio.secure_channel(address, tls, options)
    # gRPC's own option takes a URL, which it may log, and in which some releases cannot read every password.
    options += [
        ("grpc.http_connect_server", address),
        ("grpc.default_authority", address),
        ("grpc.ssl_target_name_override", host),
    ]
    if proxy.authorization:
        options.append(("grpc.http_connect_headers", f"Proxy-Authorization:{proxy.authorization}"))
    return grpc.aio.secure_channel(proxy.address, tls, options)


def bind_server(address: str, credentials: CredentialsSource) -> tuple[grpc.aio.Server, int]:
    """Return a server that is not started yet, and its port. The source is asked at every handshake."""
    server, served = grpc.aio.server(options=_SERVER_OPTIONS), credentials()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.certificate)], served.authority)

    def changed() -> Any:
        """None keeps the last one, which gRPC's type stubs do not know."""
        nonlocal served
        before, served = served, credentials()
        return None if served is before else configuration()

    tls = grpc.dynamic_ssl_server_credentials(configuration(), changed, require_client_authentication=True)
    try:
        return server, server.add_secure_port(address, tls)
    except RuntimeError:
        raise OSError(f"cannot listen on {address}; is the port in use?") from None
