"""The names by which one address leads to a consortium's desk and to each of its runs.

A site puts LABEL.HOST into its TLS hello, and the gateway chooses where the connection goes by the label.
"""

import hashlib
import ipaddress

from fedkeel.transport import addresses

ID_CHARS = 20
ID_PATTERN = rf"^[0-9a-f]{{{ID_CHARS}}}$"
RUN_PREFIX = "run-"
_DESK_PREFIX = "ca-"
_IN_PLACE_OF_AN_ADDRESS = "fedkeel.invalid"

GATEWAY_PORT = 7443
"""The gateway's pod listens here for sites."""
CONTROL_PORT = 7445
"""The gateway's pod listens here for the operator."""
RUN_PORT = 7443
"""The port of each run's Service."""


def run_id(origin: str) -> str:
    """Return the ID of the run that began under this identity."""
    return _short_digest(origin.encode())


def run_label(run: str) -> str:
    return RUN_PREFIX + run


def desk_label(authority: bytes) -> str:
    """Return the label under which the desk presents a certificate from this CA."""
    return _DESK_PREFIX + _short_digest(authority)


def server_name(label: str, address: str) -> str:
    """Return the name for the TLS hello. It is never looked up."""
    host, _ = addresses.split(address)
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return f"{label}.{host}"
    return f"{label}.{_IN_PLACE_OF_AN_ADDRESS}"


def run_service(consortium: str, run: str) -> str:
    """Return the name of the Service by which this consortium's gateway reaches a run's aggregator."""
    return f"fedkeel-run-{_short_digest(f'{consortium}/{run}'.encode())}"


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:ID_CHARS]
