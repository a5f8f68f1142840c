"""An HTTP proxy through which a site reaches the aggregator, with CONNECT."""

import base64
import contextlib
import ipaddress
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Proxy:
    address: str
    authorization: str = field(default="", repr=False)
    """The value of the Proxy-Authorization header."""

    @classmethod
    def for_reaching(cls, address: str, url: str | None) -> Self | None:
        """With no URL, HTTPS_PROXY and NO_PROXY decide. An empty one means no proxy."""
        if url is None and not (urllib.request.proxy_bypass(address) or _is_in_a_bypassed_range(address)):
            url = urllib.request.getproxies().get("https")
        if not url:
            return None
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port or 80
        except ValueError:
            host = None
        if not host or parts.scheme != "http" or parts.path.strip("/") or parts.query or parts.fragment:
            # It is not quoted, because it may hold a password.
            raise ValueError(
                "write the proxy as http://[USER:PASSWORD@]HOST:PORT, with %-escapes in the password"
            )
        user, password = (urllib.parse.unquote(part or "") for part in (parts.username, parts.password))
        secret = base64.b64encode(f"{user}:{password}".encode()).decode()
        return cls(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", f"Basic {secret}" if user else "")


def _is_in_a_bypassed_range(address: str) -> bool:
    """urllib knows the names in NO_PROXY, but not ranges such as 10.0.0.0/8."""
    host = address.rpartition(":")[0].strip("[]")
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
