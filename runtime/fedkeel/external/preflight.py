"""Checks a site's connection one step at a time, because gRPC does not say which step failed."""

import errno
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass

from cryptography import x509
from cryptography.x509.oid import NameOID

from fedkeel.limits import MAX_CONNECT_SECONDS
from fedkeel.pki.authority import AUTHORITY_NAME
from fedkeel.transport import addresses
from fedkeel.transport.proxies import Proxy

_TCP_SECONDS = 10
_MAX_ANSWER_BYTES = 2**14
_NO_ROUTE = (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)

# These are OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID = 9
_CERTIFICATE_EXPIRED = 10
_WRONG_HOST = 62
_WRONG_ADDRESS = 64


class Blocked(Exception):
    """A step of the connection has failed. The message says why, and what to try."""

    def __init__(self, step: str, reason: str, *, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.step = step
        self.is_permanent = is_permanent
        """Whether waiting cannot help."""


@dataclass(frozen=True)
class Route:
    """The way to an aggregator, or with a `server_name` to a consortium's gateway."""

    address: str
    proxy: Proxy | None
    authority: bytes
    server_name: str | None = None

    @property
    def first_hop(self) -> str:
        return self.proxy.address if self.proxy else self.address

    @property
    def peer(self) -> str:
        return "gateway" if self.server_name else "aggregator"

    @property
    def is_up(self) -> str:
        """What has to be true at the other end, in words."""
        return "the consortium's gateway is up" if self.server_name else "the run is under way"


def walk(route: Route) -> Iterator[tuple[str, str]]:
    """Yield each step that works, with what it found. Raise Blocked at the first that does not."""
    proxy = route.proxy
    host, port = addresses.split(route.first_hop)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        reason = f"{host} cannot be looked up ({error}); check the name{_proxy_advice(proxy)}"
        raise Blocked("DNS", reason) from None
    *_, socket_address = found[0]
    yield "DNS", f"{host} is {socket_address[0]}"
    with _connect(route) as connection:
        yield "TCP", f"{route.first_hop} answers"
        if proxy:
            _tunnel(connection, route, proxy)
            yield "proxy", f"it connects to {route.address}"
        context = ssl.create_default_context(cadata=route.authority.decode())
        # A consortium's CA may be an intermediate one, which gRPC trusts without its root.
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            _handshake(connection, route, context)
        except ssl.SSLCertVerificationError as error:
            raise _diagnose_certificate(route, error) from None
    yield "TLS", f"the {route.peer}'s certificate is from the invite's CA"


def explain(route: Route, failure: Exception) -> str:
    """Say at which step of the connection a call failed. Raise Blocked if waiting cannot help."""
    try:
        list(walk(route))
    except Blocked as error:
        if error.is_permanent:
            raise
        return f"{error.step}: {error}"
    return str(failure)


def _connect(route: Route) -> socket.socket:
    try:
        connection = socket.create_connection(addresses.split(route.first_hop), _TCP_SECONDS)
    except OSError as error:
        advice = _tcp_advice(route, error)
        reason = f"{route.first_hop} does not answer ({error}); {advice}{_proxy_advice(route.proxy)}"
        raise Blocked("TCP", reason) from None
    connection.settimeout(MAX_CONNECT_SECONDS)
    return connection


def _tunnel(connection: socket.socket, route: Route, proxy: Proxy) -> None:
    """Ask the proxy to connect to the route's address, and raise Blocked if it does not."""
    address = route.address
    authorization = f"Proxy-Authorization: {proxy.authorization}\r\n" if proxy.authorization else ""
    try:
        connection.sendall(f"CONNECT {address} HTTP/1.0\r\nHost: {address}\r\n{authorization}\r\n".encode())
        answer = _read_headers(connection)
    except OSError as error:
        raise Blocked("proxy", f"{proxy.address} does not answer CONNECT ({error})") from None
    status_line = answer.partition(b"\r\n")[0].decode(errors="replace")
    _, _, status = status_line.partition(" ")
    if status.startswith(("401", "407")):
        raise Blocked("proxy", f"it answers {status!r:.80}; check its user and password", is_permanent=True)
    if not status.startswith("2"):
        raise Blocked(
            "proxy",
            f"it answers {status!r:.80}; check that it may CONNECT to {address}, and {route.is_up}",
        )


def _read_headers(connection: socket.socket) -> bytes:
    """Read an HTTP response up to its blank line, a byte at a time so as to take nothing from the tunnel."""
    answer = b""
    while not answer.endswith(b"\r\n\r\n") and len(answer) < _MAX_ANSWER_BYTES:
        byte = connection.recv(1)
        if not byte:
            break
        answer += byte
    return answer


def _handshake(connection: socket.socket, route: Route, context: ssl.SSLContext) -> bytes:
    """Do a TLS handshake, and return the server's certificate. Under TLS 1.3 that needs none from us."""
    context.set_alpn_protocols(["h2"])
    host, _ = addresses.split(route.address)
    try:
        with context.wrap_socket(connection, server_hostname=route.server_name or host) as secured:
            return secured.getpeercert(binary_form=True) or b""
    except ssl.SSLCertVerificationError:
        raise
    except OSError as error:
        advice = "is it the aggregator?"
        if route.server_name:
            _, _, domain = route.server_name.partition(".")
            advice = (
                f"the gateway may be starting, or a firewall that reads TLS names may have to allow "
                f"*.{domain}. If the site has been off for a year, ask for a new invite"
            )
        raise Blocked("TLS", f"{route.address} does not complete a handshake ({error}); {advice}") from None


def _diagnose_certificate(route: Route, error: ssl.SSLCertVerificationError) -> Blocked:
    """Find out why the server's certificate was refused, and return the error to raise."""
    address = route.address
    if error.verify_code in (_CERTIFICATE_EXPIRED, _NOT_YET_VALID):
        return Blocked("TLS", f"the {route.peer}'s {error.verify_message}; check this machine's clock")
    if error.verify_code in (_WRONG_HOST, _WRONG_ADDRESS):
        return Blocked(
            "TLS", f"the {route.peer} has no certificate for {address}; has its externalAddress changed?"
        )
    # This second connection is not verified. It only shows who issued the certificate, and carries no data.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with _connect(route) as connection:
        if route.proxy:
            _tunnel(connection, route, route.proxy)
        issuer = x509.load_der_x509_certificate(_handshake(connection, route, context)).issuer
    common_names = [name.value for name in issuer.get_attributes_for_oid(NameOID.COMMON_NAME)]
    if common_names == [AUTHORITY_NAME]:
        reason = (
            f"{address} is an aggregator, but not under the CA that the invite pins; ask for a new invite"
        )
        return Blocked("CA pin", reason, is_permanent=True)
    reason = (
        f"the certificate comes from {issuer.rfc4514_string()!r:.200}, not from the CA that the invite pins"
    )
    return Blocked("TLS inspection", f"{reason}; have {address} exempted from inspection", is_permanent=True)


def _tcp_advice(route: Route, error: OSError) -> str:
    host, _ = addresses.split(route.first_hop)
    if error.errno in _NO_ROUTE and addresses.is_ipv6(host):
        return "check that this machine has IPv6, and a route to that address"
    if route.proxy:
        return "check the proxy's address"
    return f"check that {route.is_up}, and that a firewall lets you out"


def _proxy_advice(proxy: Proxy | None) -> str:
    return "" if proxy else ", or set a proxy in site.yaml"
