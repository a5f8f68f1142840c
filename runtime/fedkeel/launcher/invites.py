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

EVERY_INTERFACE = "0.0.0.0"


def lasting_authority(folder: Path, now: datetime) -> Authority:
    if not (folder / "tls.crt").exists():
        Authority.create(now).write(folder)
    return Authority.read(folder)


def usual_listen(external_address: str) -> tuple[str, int]:
    """Nothing is opened to the network for an address that is this machine's own loopback."""
    host, _, port = external_address.replace("localhost:", "127.0.0.1:").rpartition(":")
    try:
        return host if ipaddress.ip_address(host).is_loopback else EVERY_INTERFACE, int(port)
    except ValueError:
        return EVERY_INTERFACE, int(port)


def write_invites(
    spec: FederationSpec, address: str, authority: Authority, output: Path, now: datetime
) -> Iterator[tuple[str, Path]]:
    """Yield the sites that have yet to enrol. The others' invites can only tell them of a new address."""
    enrolments = Enrolments(Folder(output / STORE), authority.fingerprint)
    for site, member in members(spec).items():
        if generation := member.entry.generation:
            invite = Invite.issue(authority, address, site, generation, now, DEFAULT_LIFETIME)
            write_private(path := output / "invites" / f"{site}.invite", f"{invite.to_text()}\n".encode())
            if enrolments.claim(site, generation, None) is None:
                yield site, path
