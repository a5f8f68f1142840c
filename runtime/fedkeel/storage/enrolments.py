"""Of each external site, the key that it enrolled with, and the generations that are revoked."""

import contextlib
import re
from collections.abc import Mapping

from fedkeel.storage.folder import is_disk_full
from fedkeel.storage.store import Store

_FLOOR = re.compile(r"enrolments/([-a-z0-9]+)\.(\d+)\.(floor|removed)")


def raise_floors(store: Store, generations: Mapping[str, int]) -> dict[str, int]:
    """Return each site's lowest generation that is not revoked, so that an old manifest cannot undo that.

    `generations` is the spec's, with 0 for a site that is not external. Removing a site revokes it.
    """
    floors: dict[str, int] = {}
    used: dict[str, int] = {}
    for site, number, mark in (
        found.groups() for found in map(_FLOOR.fullmatch, store.names("enrolments")) if found
    ):
        floors[site] = max(floors.get(site, 0), int(number) + (mark == "removed"))
        used[site] = max(used.get(site, 0), int(number))
    marks = []
    for site in sorted(used.keys() | generations.keys()):
        if (generation := generations.get(site, 0)) > used.get(site, 0):
            marks.append(f"{site}.{generation}.floor")
            floors[site] = generation
        elif not generation and site in used and floors[site] == used[site]:
            marks.append(f"{site}.{used[site]}.removed")
            floors[site] += 1
    for mark in marks:
        try:
            store.create(f"enrolments/{mark}", b"\n")
        except OSError as error:
            # On a full disk the next start writes it.
            if not (isinstance(error, FileExistsError) or is_disk_full(error)):
                raise
    return floors


class Enrolments:
    """One file for each generation makes a site's invites one-time."""

    def __init__(self, store: Store, authority_fingerprint: str) -> None:
        self._store = store
        self._authority = authority_fingerprint[:16]

    def claim(self, site: str, generation: int, key_digest: str | None) -> str | None:
        """Record the key unless one is recorded. Return the one that is. With no key, only look."""
        name = f"enrolments/{site}.{generation}.{self._authority}"
        if key_digest:
            with contextlib.suppress(FileExistsError):
                self._store.create(name, key_digest.encode())
        return self._store.read(name).decode(errors="replace") if self._store.exists(name) else None
