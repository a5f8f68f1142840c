"""Writes audit.jsonl, a member's one log of everything that was offered, decided and sent.

Several processes write to it, so each holds a lock while it appends or begins a new file.
"""

import fcntl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedkeel.collaborator.sent_log import append_line
from fedkeel.consortium.offers import Offer
from fedkeel.standing.file import AuditLogLimits
from fedkeel.storage.folder import Folder

Event = Literal["enrolled", "offered", "withdrawn", "decided", "answered", "started", "stopped", "sent"]


@dataclass(frozen=True)
class AuditLog:
    """The log in one state folder. Full files are numbered from audit-000001.jsonl on, oldest first."""

    folder: Path
    limits: AuditLogLimits

    @property
    def path(self) -> Path:
        return self.folder / "audit.jsonl"

    def write(self, event: Event, offer: Offer | None, details: dict[str, Any]) -> None:
        """Append one line, and sync it."""
        run = {"federation": offer.federation, "run": offer.run} if offer else {}
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.folder / "audit.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.path.exists() and self.path.stat().st_size >= self.limits.max_megabytes * 1e6:
                self._begin_a_new_file()
            is_new = not self.path.exists()
            append_line(self.path, {"event": event, **run, **details})
            if is_new:
                Folder(self.folder).sync_folder("")

    def _begin_a_new_file(self) -> None:
        full = sorted(self.folder.glob(f"audit-{'[0-9]' * 6}.jsonl"))
        number = int(full[-1].stem.removeprefix("audit-")) + 1 if full else 1
        full.append(self.path.rename(self.folder / f"audit-{number:06d}.jsonl"))
        if self.limits.keep_files:
            for old in full[: -self.limits.keep_files]:
                old.unlink()
