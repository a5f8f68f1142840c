"""A full disk or a silent object store makes a run wait, and say so: either can be mended in place."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fedkeel.storage.bucket import Unreachable
from fedkeel.storage.folder import is_disk_full

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_SECONDS = 2
ADVICE = "free some space, or enlarge the volume"


class Room:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._lacks: dict[str, str] = {}
        """By the site whose update found no room, and under "" for the store."""

    @property
    def lack(self) -> str | None:
        return self._lacks[min(self._lacks)] if self._lacks else None

    async def wait_for(self, write: Callable[[], Awaitable[T]]) -> T:
        """Repeat a write to the store until it can be made."""
        try:
            while True:
                try:
                    return await write()
                except Unreachable as error:
                    # The details change from try to try, and status should not.
                    if "" not in self._lacks:
                        self._note("", f"the object store ({error})")
                except OSError as error:
                    if not is_disk_full(error):
                        raise
                    self._note("", f"room to save the round ({error.strerror}); {ADVICE}")
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.found_for("")

    def lacking_for(self, site: str, error: OSError) -> None:
        self._note(site, f"room for the update of {site} in the scratch folder ({error.strerror}); {ADVICE}")

    def found_for(self, site: str) -> None:
        if self._lacks.pop(site, None):
            self._on_change()

    def forget_updates(self) -> None:
        for site in list(filter(None, self._lacks)):
            self.found_for(site)

    def _note(self, key: str, lack: str) -> None:
        if self._lacks.get(key) != lack:
            log.warning("Waiting for %s", lack)
            self._lacks[key] = lack
            self._on_change()
