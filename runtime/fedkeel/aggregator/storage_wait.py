"""Makes a run wait for a full disk or a silent object store, and say so.

Either can be fixed while it waits.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fedkeel.aggregator.disk_space import TooLittleSpace
from fedkeel.storage.bucket import Unreachable
from fedkeel.storage.folder import is_disk_full

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_SECONDS = 2
ADVICE = "free some space, or enlarge the volume"
_STORE = ""
"""The key of the store's own reason. No site has this name, and it sorts first, so it is shown first."""


class StorageWait:
    """Knows what storage the run is waiting for: the store, or scratch space for some sites' uploads."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._reasons: dict[str, str] = {}

    @property
    def reason(self) -> str | None:
        """The words that follow "waiting for" in the status, if the run waits."""
        return self._reasons[min(self._reasons)] if self._reasons else None

    async def retry(self, write: Callable[[], Awaitable[T]]) -> T:
        """Repeat a use of the store or of the scratch folder until it succeeds."""
        try:
            while True:
                try:
                    return await write()
                except Unreachable as error:
                    # Show only the first error. Its details change from try to try, and would make the status
                    # change each time.
                    if _STORE not in self._reasons:
                        self._begin(_STORE, f"the object store ({error})")
                except TooLittleSpace as error:
                    self._begin(_STORE, str(error.strerror))
                except OSError as error:
                    if not is_disk_full(error):
                        raise
                    self._begin(_STORE, f"free space to save the round ({error.strerror}); {ADVICE}")
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.end(_STORE)

    def begin_for_upload(self, site: str, error: OSError) -> None:
        need = f"free space for the update of {site} in the scratch folder"
        self._begin(site, f"{need} ({error.strerror}); {ADVICE}")

    def end(self, site: str) -> None:
        if self._reasons.pop(site, None):
            self._on_change()

    def end_for_all_uploads(self) -> None:
        for site in self._reasons.keys() - {_STORE}:
            self.end(site)

    def _begin(self, key: str, reason: str) -> None:
        if self._reasons.get(key) != reason:
            log.warning("Waiting for %s", reason)
            self._reasons[key] = reason
            self._on_change()
