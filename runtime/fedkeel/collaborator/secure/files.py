"""The files by which a site masks each result for one cohort only, whatever crashes.

    held/STEP.safetensors   a result that has not left in clear, with the key that was made for it
    pledges/STEP.json       the cohort for which that result may be masked

Each is created only if absent, and synced before anyone hears of it. A result and its key share a file, so
not even a folder from a backup can put the same mask on other values.
"""

import contextlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from fedkeel.collaborator.process.ipc import layout_from
from fedkeel.collaborator.state import SiteState, StateLost
from fedkeel.protocol.cohorts import Entry, Step, SumInfo
from fedkeel.protocol.tasks import Report
from fedkeel.status.history import Record
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import checked_body, with_checksum
from fedkeel.storage.tensor_files import open_tensors, write_tensors
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.dtypes import Bytes

_FILE = re.compile(r"(held|pledges)/(\d+)-(\d+)\.\w+(.*)")
"""The last group is empty, unless the file is a draft."""


class Note(Record):
    """Everything about a held result but its tensors."""

    work: str
    """The digest of all that the result depends on. Only a task with the same one is answered from it."""
    input: str
    """The digest of the model or the question."""
    entry: Entry
    """The site's entry without its pins, which its owner may still edit."""
    private_key: str
    report: Report
    sums: tuple[SumInfo, ...]
    clipping_factor: float | None = None
    """Under Central privacy, what brings the update's change within `clipNorm`."""


@dataclass(frozen=True)
class Held:
    """A result that the site keeps back."""

    note: Note
    result: Bundle


class Pledge(Record):
    """A site's promise to mask one result for this cohort and no other."""

    cohort: str
    """The cohort's digest."""
    members: tuple[str, ...]
    subject: str
    """What the sum is about. Another sum on the same subject needs the same members."""
    state_round: int
    """The round of the state that the site has after this pledge, or 0 if it has none."""
    checksum: int
    """Of the words before masking. Other words under the same mask would reveal their difference."""


class MaskingFiles:
    """Reads and writes the held results and the pledges in one site's state folder."""

    def __init__(self, folder: Path) -> None:
        self.root = folder
        self._folder = Folder(folder)
        self._state = SiteState(folder)

    def held_steps(self) -> list[Step]:
        return self._steps("held")

    def pledged_steps(self) -> list[Step]:
        return self._steps("pledges")

    def held(self, step: Step) -> Held | None:
        """Return the step's result, or None if it is missing or damaged."""
        try:
            return _read_held(self._folder.path(_held_name(step)))
        except (FileNotFoundError, ValueError):
            return None

    def hold(self, step: Step, held: Held) -> bool:
        """Store a result. Return False if another copy of this site has stored one first."""
        try:
            self._state.put(_held_name(step), lambda path: _write_held(path, held), only_if_absent=True)
        except FileExistsError:
            return False
        return True

    def sync_held(self) -> None:
        """Make a file durable that was found, since the process that made it may have crashed too soon."""
        self._folder.sync_folder("held")

    def drop_held(self, step: Step) -> None:
        self._folder.delete(_held_name(step))

    def pledge(self, step: Step) -> Pledge:
        name = _pledge_name(step)
        try:
            return Pledge.model_validate_json(checked_body(self._folder.read(name)))
        except ValueError:
            message = f"{self._folder.path(name)} is damaged; restore it, since it guards the site's result"
            raise StateLost(message, can_be_reset=False) from None

    def make_pledge(self, step: Step, pledge: Pledge) -> Pledge:
        """Store the pledge unless the step has one. Return the one that holds, which is then durable."""
        name = _pledge_name(step)
        if not self._folder.exists(name):
            content = with_checksum(pledge.to_json().encode())
            with contextlib.suppress(FileExistsError):
                self._state.put(name, lambda path: path.write_bytes(content), only_if_absent=True)
                return pledge
        self._folder.sync_folder("pledges")
        return self.pledge(step)

    def prune(self, step: Step, abandoned: Collection[int]) -> None:
        """Delete the files that nobody can need once the site works on this step.

        The round of the last pledge before stays, because the aggregator may fall back by one commit. Pledges
        stay for one round more, because the site's owner may yet give that round up.
        """
        pledged = set(self.pledged_steps())
        rounds = {each.round for each in pledged if each.round < step.round and each.round not in abandoned}
        last_round = max(rounds, default=0)
        oldest_rounds = {"held": last_round, "pledges": max(rounds - {last_round}, default=0)}
        for found in self._files("held") + self._files("pledges"):
            other = _step_of(found)
            is_unpledged = found[1] == "held" and other not in pledged
            is_unused = other < step and (is_unpledged or found[4])
            if is_unused or other.round < oldest_rounds[found[1]]:
                self._folder.delete(found[0])

    def _steps(self, folder: str) -> list[Step]:
        return sorted(_step_of(found) for found in self._files(folder) if not found[4])

    def _files(self, folder: str) -> list[re.Match[str]]:
        return list(filter(None, map(_FILE.fullmatch, self._folder.names(folder))))


def _write_held(path: Path, held: Held) -> None:
    """Write the result as one tensor of bytes. The file's label is a checksum, and then everything else."""
    data = held.result.buffer
    description = json.dumps([held.note.to_json(), held.result.layout.text])
    write_tensors(path, {"data": data}, ("held", f"{_checksum(description, data)} {description}"))


def _read_held(path: Path) -> Held:
    """Raise ValueError if the file is damaged."""
    tensors, metadata = open_tensors(path)
    if "data" not in tensors or tensors["data"].dtype != np.uint8:
        raise ValueError(f"{path.name} holds no result")
    data = tensors["data"].array()
    checksum, _, description = metadata.get("held", "").partition(" ")
    if checksum != _checksum(description, data):
        raise ValueError(f"the checksum of {path.name} does not match")
    note, layout = json.loads(description)
    return Held(Note.model_validate_json(note), Bundle(layout_from(layout), data))


def _checksum(description: str, data: Bytes) -> str:
    """Use XXH3, because the CRC-32 of a state file would take longer than the writing and the reading."""
    hashing = xxhash.xxh3_128(description.encode())
    hashing.update(data.data)
    return hashing.hexdigest()


def _step_of(found: re.Match[str]) -> Step:
    return Step(int(found[2]), int(found[3]))


def _held_name(step: Step) -> str:
    return f"held/{step.stem}.safetensors"


def _pledge_name(step: Step) -> str:
    return f"pledges/{step.stem}.json"
