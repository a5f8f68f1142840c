"""A site's account of the DP-SGD steps that it has taken, on its own disk.

Each charge is a new file with the next number, and holds the total so far. A file is only ever created, and
creating one fails if it exists. So two copies of a site that share the folder cannot both spend the last of
the budget, and a crash leaves the account either charged or not. Nothing deletes these files, not even a
reset of the site's state.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import AwareDatetime, PositiveFloat, PositiveInt

from fedkeel.collaborator.state import SiteState, StateLost
from fedkeel.privacy.dp_sgd import Steps, merged
from fedkeel.protocol.tasks import Reason
from fedkeel.status.history import Record
from fedkeel.storage.folder import Folder

_PART = "account"
_FILE = re.compile(rf"{_PART}/(\d+)\.json")


class BudgetSpent(Exception):
    """The site cannot afford the training that it is asked for."""


class _Total(Record):
    """How many steps have been taken with one noise multiplier and sample rate."""

    noise_multiplier: PositiveFloat
    sample_rate: PositiveFloat
    steps: PositiveInt


class _Entry(Record):
    """One file of the account. The time and the round are for whoever audits it."""

    time: AwareDatetime
    round: int
    total: list[_Total]


class Account:
    """Reads and charges the account in one site's state folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)
        self._state = SiteState(folder)

    def spent(self) -> list[Steps]:
        return self._read(self._newest())

    def charge(self, round: int, amount: Callable[[list[Steps]], Steps | None]) -> None:
        """Add what `amount` returns, if anything. It is given all that has been spent, and may refuse."""
        while True:
            number = self._newest()
            spent = self._read(number)
            steps = amount(spent)
            if steps is None:
                return
            try:
                self._write(number + 1, round, merged([*spent, steps]))
            except FileExistsError:
                # Another copy of this site has charged meanwhile, so decide again.
                continue
            return

    def _newest(self) -> int:
        return max(
            (int(found[1]) for found in map(_FILE.fullmatch, self._folder.scan(_PART)) if found), default=0
        )

    def _read(self, number: int) -> list[Steps]:
        if number == 0:
            return []
        try:
            entry = _Entry.model_validate_json(self._folder.read(_name(number)))
        except (OSError, ValueError):
            message = (
                f"{Reason.STATE_LOST}: {self._folder.path(_name(number))} cannot be read; restore it, "
                "since it records the privacy that the site has spent"
            )
            raise StateLost(message, can_be_reset=False) from None
        return [Steps(total.noise_multiplier, total.sample_rate, total.steps) for total in entry.total]

    def _write(self, number: int, round: int, spent: list[Steps]) -> None:
        total = [
            _Total(noise_multiplier=steps.noise_multiplier, sample_rate=steps.sample_rate, steps=steps.count)
            for steps in spent
        ]
        text = _Entry(time=datetime.now(UTC), round=round, total=total).to_json() + "\n"
        self._state.put(_name(number), lambda path: path.write_text(text), only_if_absent=True)


def _name(number: int) -> str:
    return f"{_PART}/{number:08d}.json"
