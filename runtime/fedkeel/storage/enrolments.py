"""Which key each external site enrolled with. One file for each generation makes its invites one-time."""

import contextlib

from fedkeel.storage.store import Store


class Enrolments:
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
