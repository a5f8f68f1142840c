"""What a local run needs for external sites: a CA that lasts, a port that they can reach, and invites."""

import ipaddress
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import write_private
from fedkeel.pki.invites import DEFAULT_LIFETIME, Invite
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.enrolments import Enrolments
from fedkeel.storage.folder import Folder
from fedkeel.storage.results import STORE
from fedkeel.transport import addresses


def lasting_authority(folder: Path, now: datetime) -> Authority:
    """Read the CA in `folder`, which is created the first time. External sites pin it, so it has to last."""
    if not (folder / "tls.crt").exists():
        Authority.create(now).write(folder)
    return Authority.read(folder)


def usual_listen(external_address: str) -> tuple[str, int]:
    """Return the host and port to listen on, when external sites dial this address.

    The host is every interface of both families, unless the address is this machine's own loopback.
    """
    host, port = addresses.split(external_address)
    if host == "localhost":
        return addresses.loopback(), port
    if _is_loopback(host):
        return host, port
    return "::", port


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def write_invites(
    spec: FederationSpec, address: str, authority: Authority, output: Path, now: datetime
) -> Iterator[tuple[str, Path]]:
    """Write an invite for every external site, and yield the sites that have yet to enrol, with their files.

    A site that has enrolled can use its invite only to learn a new address.
    """
    enrolments = Enrolments(Folder(output / STORE), authority.fingerprint)
    for site, member in members(spec).items():
        if generation := member.entry.generation:
            invite = Invite.issue(authority, address, site, generation, now, DEFAULT_LIFETIME)
            path = output / "invites" / f"{site}.invite"
            write_private(path, f"{invite.to_text()}\n".encode())
            if enrolments.claim(site, generation, None) is None:
                yield site, path
