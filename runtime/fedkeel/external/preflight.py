"""Checks the connection to the aggregator one step at a time, because gRPC does not say which step failed."""

import errno
import socket
import ssl
from collections.abc import Iterator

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
    """A step of the connection to the aggregator has failed. The message says why, and what to try."""

    def __init__(self, step: str, reason: str, *, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.step = step
        self.is_permanent = is_permanent
        """Whether waiting cannot help."""


def walk(address: str, proxy: Proxy | None, authority: bytes) -> Iterator[tuple[str, str]]:
    """Yield each step that works, with what it found. Raise Blocked at the first that does not."""
    first_hop = proxy.address if proxy else address
    host, port = addresses.split(first_hop)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        reason = f"{host} cannot be looked up ({error}); check the name{_proxy_advice(proxy)}"
        raise Blocked("DNS", reason) from None
    *_, socket_address = found[0]
    yield "DNS", f"{host} is {socket_address[0]}"
    with _connect(first_hop, proxy) as connection:
        yield "TCP", f"{first_hop} answers"
        if proxy:
            _tunnel(connection, address, proxy)
            yield "proxy", f"it connects to {address}"
        context = ssl.create_default_context(cadata=authority.decode())
        try:
            _handshake(connection, address, context)
        except ssl.SSLCertVerificationError as error:
            raise _diagnose_certificate(address, proxy, error) from None
    yield "TLS", "the aggregator's certificate is from the invite's CA"


def _connect(first_hop: str, proxy: Proxy | None) -> socket.socket:
    try:
        connection = socket.create_connection(addresses.split(first_hop), _TCP_SECONDS)
    except OSError as error:
        advice = _tcp_advice(first_hop, proxy, error)
        reason = f"{first_hop} does not answer ({error}); {advice}{_proxy_advice(proxy)}"
        raise Blocked("TCP", reason) from None
    connection.settimeout(MAX_CONNECT_SECONDS)
    return connection


def _tunnel(connection: socket.socket, address: str, proxy: Proxy) -> None:
    """Ask the proxy to connect to `address`, and raise Blocked if it does not."""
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
            f"it answers {status!r:.80}; check that it may CONNECT to {address}, and the run is under way",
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


def _handshake(connection: socket.socket, address: str, context: ssl.SSLContext) -> bytes:
    """Do a TLS handshake, and return the server's certificate. Under TLS 1.3 that needs none from us."""
    context.set_alpn_protocols(["h2"])
    host, _ = addresses.split(address)
    try:
        with context.wrap_socket(connection, server_hostname=host) as secured:
            return secured.getpeercert(binary_form=True) or b""
    except ssl.SSLCertVerificationError:
        raise
    except OSError as error:
        raise Blocked(
            "TLS", f"{address} does not complete a handshake ({error}); is it the aggregator?"
        ) from None


def _diagnose_certificate(address: str, proxy: Proxy | None, error: ssl.SSLCertVerificationError) -> Blocked:
    """Find out why the server's certificate was refused, and return the error to raise."""
    if error.verify_code in (_CERTIFICATE_EXPIRED, _NOT_YET_VALID):
        return Blocked("TLS", f"the aggregator's {error.verify_message}; check this machine's clock")
    if error.verify_code in (_WRONG_HOST, _WRONG_ADDRESS):
        return Blocked(
            "TLS", f"the aggregator has no certificate for {address}; has its externalAddress changed?"
        )
    # This second connection is not verified. It only shows who issued the certificate, and carries no data.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    first_hop = proxy.address if proxy else address
    with _connect(first_hop, proxy) as connection:
        if proxy:
            _tunnel(connection, address, proxy)
        issuer = x509.load_der_x509_certificate(_handshake(connection, address, context)).issuer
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


def _tcp_advice(first_hop: str, proxy: Proxy | None, error: OSError) -> str:
    host, _ = addresses.split(first_hop)
    if error.errno in _NO_ROUTE and addresses.is_ipv6(host):
        return "check that this machine has IPv6, and a route to that address"
    if proxy:
        return "check the proxy's address"
    return "check that the run is under way, and that a firewall lets you out"


def _proxy_advice(proxy: Proxy | None) -> str:
    return "" if proxy else ", or set a proxy in site.yaml"
