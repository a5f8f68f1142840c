"""Opens gRPC channels and servers. All use mutual TLS: there is no way to make one without certificates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from fedkeel.limits import MAX_CONNECT_SECONDS
from fedkeel.pki.credentials import Credentials, CredentialsSource
from fedkeel.transport.chores import spaced
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.windows import MAX_WINDOW_BYTES

_COMMON_OPTIONS = [
    # This is also how long the kernel lets data go unacknowledged, which finds a machine that has gone.
    ("grpc.keepalive_timeout_ms", 30_000),
    # This timeout is long, because on a slow link a ping queues behind megabytes of a transfer. The
    # protocol's own heartbeats find a dead site sooner.
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
    # The protocol's credits limit what is under way, so gRPC's own window only has to stay out of their way.
    # Its adaptive window would take many round trips to open, and could grow to hundreds of megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MAX_WINDOW_BYTES + 8 * 2**20),
    # A chunk then goes as one frame, and not as a hundred.
    ("grpc.http2.max_frame_size", 4 * 2**20),
    # Each connection keeps its read buffer, which would otherwise grow to 4 MiB.
    ("grpc.experimental.tcp_max_read_buffer_size", 2**17),
]
_CLIENT_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.enable_http_proxy", 0),
    # gRPC's retries would keep a copy of what was sent, and the protocol has retries of its own.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_MAX_MESSAGE_BYTES = 4 * 2**20
"""This is gRPC's own default."""
_CONNECT_TO_SERVICE_SECONDS = 3
"""How long one attempt to connect to a Service of the cluster may take.

An attempt that began before the cluster routed the Service never succeeds, so it is given up early.
"""
_SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    # A site needs four calls at once. There is a limit because each open call may hold a window of data.
    # With a limit of 8, calls that had to queue for a place were seen never to get one.
    ("grpc.max_concurrent_streams", 32),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # A connection that makes no call names no site, so the limit on a site's connections cannot close it.
    ("grpc.max_connection_idle_ms", 60_000),
    # Without this, two aggregators could share a port and no one would notice.
    ("grpc.so_reuseport", 0),
]


class CallFailed(Exception):
    """A call has failed, and trying again may work."""


class Uncertified(CallFailed):
    """The aggregator did not accept the certificate. Trying again with a new work certificate may work."""


class Rejected(Exception):
    """The aggregator does not accept this caller, or a newer copy of it has joined."""


class Incompatible(Exception):
    """The two sides do not speak the same protocol."""


_ERRORS_BY_STATUS: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.PERMISSION_DENIED: Rejected,
    grpc.StatusCode.ABORTED: Rejected,
    grpc.StatusCode.UNAUTHENTICATED: Uncertified,
    grpc.StatusCode.UNIMPLEMENTED: Incompatible,
}


@contextmanager
def translated_errors() -> Iterator[None]:
    """Turn gRPC's errors into CallFailed, Uncertified, Rejected or Incompatible."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        error_class = _ERRORS_BY_STATUS.get(error.code(), CallFailed)
        raise error_class(error.details() or error.code().name) from None


def _keepalive() -> tuple[str, int]:
    """Pings keep a proxy from dropping a connection during a long task, and find a dead peer."""
    return "grpc.keepalive_time_ms", 1000 * spaced(20)


def open_channel(
    address: str,
    credentials: Credentials,
    proxy: Proxy | None = None,
    server_name: str | None = None,
    max_message_bytes: int = _MAX_MESSAGE_BYTES,
) -> grpc.aio.Channel:
    """`server_name` replaces the address's host in the TLS hello, and as the name that is verified."""
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    host = address.rpartition(":")[0]
    seconds = _CONNECT_TO_SERVICE_SECONDS if host.endswith(".svc") else MAX_CONNECT_SECONDS
    options: list[tuple[str, int | str]] = [
        *_CLIENT_OPTIONS,
        _keepalive(),
        # Despite its name, this bounds a connection attempt.
        ("grpc.min_reconnect_backoff_ms", 1000 * seconds),
        ("grpc.max_receive_message_length", max_message_bytes),
    ]
    if server_name or proxy:
        options.append(("grpc.ssl_target_name_override", server_name or host))
    if proxy is None:
        return grpc.aio.secure_channel(address, tls, options)
    # gRPC's own proxy option is avoided. It takes a URL, which gRPC may log with its password, and some
    # releases cannot read every password from it.
    options += [
        ("grpc.http_connect_server", address),
        ("grpc.default_authority", server_name or address),
    ]
    if proxy.authorization:
        options.append(("grpc.http_connect_headers", f"Proxy-Authorization:{proxy.authorization}"))
    return grpc.aio.secure_channel(proxy.address, tls, options)


def bind_server(
    address: str, credentials: CredentialsSource, max_message_bytes: int = _MAX_MESSAGE_BYTES
) -> tuple[grpc.aio.Server, int]:
    """Return a server that is not started yet, and its port.

    `credentials` is called at every handshake, so a new certificate needs no restart.
    """
    limit = ("grpc.max_receive_message_length", max_message_bytes)
    server = grpc.aio.server(options=[*_SERVER_OPTIONS, _keepalive(), limit])
    served = credentials()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.certificate)], served.authority)

    def changed() -> Any:
        """Return a new configuration, or None to keep the last. gRPC's type stubs do not allow for None."""
        nonlocal served
        before = served
        served = credentials()
        return None if served is before else configuration()

    tls = grpc.dynamic_ssl_server_credentials(configuration(), changed, require_client_authentication=True)
    try:
        return server, server.add_secure_port(address, tls)
    except RuntimeError:
        raise OSError(f"cannot listen on {address}; is the port in use?") from None
