"""Reads and writes HOST:PORT, and finds where to listen on a machine that may lack IPv4 or IPv6.

A host by itself has no brackets. An IPv6 address has them only beside a port, as in [2001:db8::1]:7443.
"""

import socket

EVERY_INTERFACE = ("0.0.0.0", "::")
"""gRPC takes either of these hosts to mean every address that the machine has, of both families."""


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    if is_ipv6(host):
        return f"[{host}]:{port}"
    return f"{host}:{port}"


def is_ipv6(host: str) -> bool:
    return ":" in host


def loopback() -> str:
    """Return 127.0.0.1, or ::1 on a machine that has only that."""
    if _is_own("::1") and not _is_own("127.0.0.1"):
        return "::1"
    return "127.0.0.1"


def bindable(host: str) -> str:
    """Return the host for a plain socket to bind. Every interface means both families, as for gRPC."""
    if host not in EVERY_INTERFACE:
        return host
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return "0.0.0.0"
    return "::"


def _is_own(host: str) -> bool:
    """Return whether this machine can listen on the address and reach it. No packet is sent."""
    family = socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
            # Linux lets a socket bind any IPv4 address while it has no IPv4 routes, but not connect to it.
            probe.connect(probe.getsockname())
    except OSError:
        return False
    return True
