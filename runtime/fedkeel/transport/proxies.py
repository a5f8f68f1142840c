"""Finds the HTTP proxy through which a site reaches the aggregator with CONNECT."""

import base64
import contextlib
import ipaddress
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from typing import Self

from fedkeel.transport import addresses


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy's HOST:PORT, and the credentials that it needs."""

    address: str
    authorization: str = field(default="", repr=False)
    """The value of the Proxy-Authorization header."""

    @classmethod
    def for_reaching(cls, address: str, url: str | None) -> Self | None:
        """Return the proxy to use for `address`, or None to connect directly.

        `url` is the site's own setting. If it is None, HTTPS_PROXY and NO_PROXY decide. If it is empty, there
        is no proxy.
        """
        if url is None and not (urllib.request.proxy_bypass(address) or _is_in_a_bypassed_range(address)):
            url = urllib.request.getproxies().get("https")
        if not url:
            return None
        if "://" not in url:
            url = f"http://{url}"
        try:
            parts = urllib.parse.urlsplit(url)
            host = parts.hostname
            port = parts.port or 80
        except ValueError:
            host = None
        if not host or parts.scheme != "http" or parts.path.strip("/") or parts.query or parts.fragment:
            # The URL is not quoted, because it may hold a password.
            raise ValueError(
                "write the proxy as http://[USER:PASSWORD@]HOST:PORT, with %-escapes in the password"
            )
        user = urllib.parse.unquote(parts.username or "")
        password = urllib.parse.unquote(parts.password or "")
        secret = base64.b64encode(f"{user}:{password}".encode()).decode()
        authorization = f"Basic {secret}" if user else ""
        return cls(addresses.join(host, port), authorization)


def _is_in_a_bypassed_range(address: str) -> bool:
    """Return whether NO_PROXY has a range, such as 10.0.0.0/8, with this address. urllib knows only names."""
    host, _ = addresses.split(address)
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
