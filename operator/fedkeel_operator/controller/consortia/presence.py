"""Decides which members are online, also while a gateway that has just started knows of none."""

from collections.abc import Set
from datetime import datetime, timedelta

from fedkeel.consortium.messages import ONLINE_SECONDS, Attendance

_TIME_TO_CALL = timedelta(seconds=2 * ONLINE_SECONDS)


class PresenceTracker:
    """Keeps a member online until a gateway has been ready for it for a while, and has not heard from it.

    Otherwise each restart of the gateway would reorder the runs, and sites would stop some of them.
    """

    def __init__(self) -> None:
        self._ready_since: datetime | None = None

    def online(self, attendance: Attendance | None, were_online: Set[str], now: datetime) -> set[str]:
        """Return the members that are online. `attendance` is None while the gateway does not answer."""
        if attendance is None or not attendance.directory_digest:
            self._ready_since = None
            return set(were_online)
        self._ready_since = self._ready_since or now
        online = {member for member, presence in attendance.members.items() if presence.is_online}
        if now - self._ready_since < _TIME_TO_CALL:
            online |= were_online - attendance.members.keys()
        return online
