"""Records which key each external site enrolled with, and which of its generations are revoked."""

import contextlib
import re
from collections.abc import Mapping

from fedkeel.storage.folder import is_disk_full
from fedkeel.storage.store import Store

_MARK = re.compile(r"enrolments/([-a-z0-9]+)\.(\d+)\.(floor|removed)")
"""A file SITE.N.floor says that generation N is in use, and SITE.N.removed that the site was then removed."""


def record_revocations(store: Store, generations: Mapping[str, int]) -> dict[str, int]:
    """Return each site's lowest generation that is not revoked.

    The store records that number, so an old manifest cannot lower it. `generations` has each site's
    generation in the spec, or 0 if the site is not external. Removing a site from the spec revokes it.
    """
    lowest: dict[str, int] = {}
    used: dict[str, int] = {}
    for found in filter(None, map(_MARK.fullmatch, store.names("enrolments"))):
        site = found[1]
        number = int(found[2])
        first_valid = number + 1 if found[3] == "removed" else number
        lowest[site] = max(lowest.get(site, 0), first_valid)
        used[site] = max(used.get(site, 0), number)
    for site in sorted(used.keys() | generations.keys()):
        generation = generations.get(site, 0)
        if generation > used.get(site, 0):
            _write_mark(store, f"{site}.{generation}.floor")
            lowest[site] = generation
        elif not generation and site in used and lowest[site] == used[site]:
            _write_mark(store, f"{site}.{used[site]}.removed")
            lowest[site] += 1
    return lowest


def _write_mark(store: Store, name: str) -> None:
    try:
        store.create(f"enrolments/{name}", b"\n")
    except OSError as error:
        # If the disk is full, the next start writes it.
        if not (isinstance(error, FileExistsError) or is_disk_full(error)):
            raise


class Enrolments:
    """Makes invites work only once, by keeping one file for each generation of a site."""

    def __init__(self, store: Store, authority_fingerprint: str) -> None:
        self._store = store
        self._authority = authority_fingerprint[:16]

    def claim(self, site: str, generation: int, key_digest: str | None) -> str | None:
        """Record this key unless another is recorded, and return the recorded one. With no key, only look."""
        name = f"enrolments/{site}.{generation}.{self._authority}"
        if key_digest:
            with contextlib.suppress(FileExistsError):
                self._store.create(name, key_digest.encode())
        return self._store.read(name).decode(errors="replace") if self._store.exists(name) else None
