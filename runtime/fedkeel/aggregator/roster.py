"""Who is connected. Of two copies of a site, the one that joined later wins."""

import asyncio
from collections import deque
from collections.abc import Iterator, KeysView
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

_REMEMBERED_INSTANCES = 16


@dataclass(eq=False)
class Session:
    """One open Join call."""

    wake: asyncio.Event = field(default_factory=asyncio.Event)
    replaced: bool = False
    is_new_process: bool = False
    heard_at: float = field(default_factory=lambda: asyncio.get_running_loop().time())

    async def until(self, event: asyncio.Event, silence_seconds: float | None) -> bool:
        """False if the site has been silent for that long first."""
        while not event.is_set():
            heard_at = self.heard_at
            if silence_seconds and asyncio.get_running_loop().time() > heard_at + silence_seconds:
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout_at(silence_seconds and heard_at + silence_seconds):
                    return await event.wait()
            if self.heard_at == heard_at:
                return False
        return True


class Roster:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._instances: dict[str, deque[str]] = {}

    @property
    def present(self) -> KeysView[str]:
        """A live view, for the event loop alone."""
        return self._sessions.keys()

    def connected(self) -> set[str]:
        return set(self._sessions)

    def is_outdated(self, site: str, instance: str) -> bool:
        seen = self._instances.get(site, deque())
        return instance in seen and instance != seen[-1]

    @contextmanager
    def session(self, site: str, instance: str) -> Iterator[Session]:
        seen = self._instances.setdefault(site, deque(maxlen=_REMEMBERED_INSTANCES))
        if is_new_process := instance not in seen:
            seen.append(instance)
        if earlier := self._sessions.get(site):
            earlier.replaced = True
            earlier.wake.set()
        session = self._sessions[site] = Session(is_new_process=is_new_process)
        try:
            yield session
        finally:
            if self._sessions.get(site) is session:
                del self._sessions[site]

    def heard_from(self, site: str) -> None:
        if session := self._sessions.get(site):
            session.heard_at = asyncio.get_running_loop().time()

    def wake(self, site: str) -> None:
        if session := self._sessions.get(site):
            session.wake.set()

    def wake_all(self) -> None:
        """In the order in which updates are folded, so that few have to wait for their turn."""
        for site in sorted(self._sessions):
            self._sessions[site].wake.set()
