"""Stores the sealed cohorts of secure aggregation, one file for each masked exchange.

A seal is created only if absent, so of two aggregators both obey the same one.
"""

import contextlib
import re

from fedkeel.protocol.cohorts import Step
from fedkeel.storage.records import checked_body, with_checksum
from fedkeel.storage.store import Store

_FILE = re.compile(r"seals/(\d+)-(\d+)\.json(.*)")
"""The last group is empty, unless the file is a draft."""


def sealed_steps(store: Store) -> set[Step]:
    files = filter(None, map(_FILE.fullmatch, store.names("seals")))
    return {Step(int(file[1]), int(file[2])) for file in files if not file[3]}


def seal(store: Store, step: Step, proposal: str | None) -> bytes | None:
    """Store the proposal unless the step has a seal. Return the step's seal, or None if that is damaged."""
    name = f"seals/{step.stem}.json"
    if proposal:
        with contextlib.suppress(FileExistsError):
            store.create(name, with_checksum(proposal.encode()))
            return proposal.encode()
    # Whoever made the file may have crashed before it was synced, and no site may be told of it until then.
    store.sync_folder("seals")
    try:
        return checked_body(store.read(name))
    except (FileNotFoundError, ValueError):
        return None


def prune_seals(store: Store, committed_round: int) -> None:
    """Delete the seals of earlier rounds. Those of this one stay, for a fallback to the commit before it."""
    for file in filter(None, map(_FILE.fullmatch, store.names("seals"))):
        if int(file[1]) < committed_round:
            store.delete(file[0])
