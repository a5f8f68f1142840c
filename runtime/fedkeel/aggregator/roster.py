"""Who is connected. Of two copies of a site, the one that joined later wins."""

import asyncio
import weakref
from collections import deque
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

_REMEMBERED_INSTANCES = 16


@dataclass(eq=False)
class Process:
    """A process that hosts sites. A call from any of its sites shows that all of them are alive."""

    heard_at: float = 0


@dataclass(eq=False)
class Session:
    """One open Join call."""

    process: Process
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    replaced: bool = False
    is_new_process: bool = False

    async def until(self, event: asyncio.Event, silence_seconds: float | None) -> bool:
        """Wait for the event. Return False if the site is silent for `silence_seconds` first."""
        while not event.is_set():
            heard_at = self.process.heard_at
            silent_at = heard_at + silence_seconds if silence_seconds else None
            if silent_at is not None and asyncio.get_running_loop().time() > silent_at:
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout_at(silent_at):
                    return await event.wait()
            if self.process.heard_at == heard_at:
                return False
        return True


class Roster:
    """Holds each connected site's session, and remembers which processes of each site have joined."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._instances: dict[str, deque[str]] = {}
        self._processes: weakref.WeakValueDictionary[str, Process] = weakref.WeakValueDictionary()
        """By instance, the processes that have a session."""

    def is_connected(self, site: str) -> bool:
        return site in self._sessions

    def connected(self) -> Set[str]:
        """Return a live view of the connected sites' names."""
        return self._sessions.keys()

    def is_outdated(self, site: str, instance: str) -> bool:
        """Whether a newer process of this site has joined since this one did."""
        seen = self._instances.get(site)
        return seen is not None and instance != seen[-1] and instance in seen

    @contextmanager
    def session(self, site: str, instance: str, *, is_alone: bool = False) -> Iterator[Session]:
        """A site that `is_alone` has to show signs of life itself, whatever instance it names."""
        seen = self._instances.setdefault(site, deque(maxlen=_REMEMBERED_INSTANCES))
        is_new_process = instance not in seen
        if is_new_process:
            seen.append(instance)
        if earlier := self._sessions.get(site):
            earlier.replaced = True
            earlier.wake.set()
        process = Process() if is_alone else self._processes.setdefault(instance, Process())
        session = self._sessions[site] = Session(process, is_new_process=is_new_process)
        self.heard_from(site)
        try:
            yield session
        finally:
            if self._sessions.get(site) is session:
                del self._sessions[site]

    def heard_from(self, site: str) -> None:
        if session := self._sessions.get(site):
            session.process.heard_at = asyncio.get_running_loop().time()

    def wake(self, site: str) -> None:
        if session := self._sessions.get(site):
            session.wake.set()
