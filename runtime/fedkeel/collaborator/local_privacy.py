"""Local privacy: a site's update is clipped and noised once per round, whatever it is asked.

The noised change is on disk before it leaves. A task that is repeated, even on another model, sends that same
change again, because two draws could be averaged. The files also add up what the draws cost, so the site can
hold to `maxEpsilon` without trusting the aggregator's count.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel import limits
from fedkeel.collaborator.state import SiteState, file_name
from fedkeel.privacy import accountant
from fedkeel.privacy.clipping import add_change, clipping_factor, is_trained
from fedkeel.privacy.entropy import add_noise
from fedkeel.spec.privacy import Privacy
from fedkeel.storage.folder import Folder
from fedkeel.storage.state_files import write_state
from fedkeel.tensors.dtypes import Model, is_finite
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.returned import require_fit
from fedkeel.tensors.stored import StoredTensor

_PART = "released"
_FILE = re.compile(rf"{_PART}/(\d+)\.safetensors")
_KEPT = 2
"""The aggregator may fall back one commit."""
_IF_LOST = "restore it, since it records the privacy that the site has spent"


class Withheld(Exception):
    """What is asked for would break the site's privacy. The message says why."""


class Releases:
    def __init__(self, privacy: Privacy, folder: Path) -> None:
        self._privacy = privacy
        self._folder = Folder(folder)
        self._state = SiteState(folder)

    def rounds(self) -> list[int]:
        """The last few in which an update was released."""
        return [int(found[1]) for found in map(_FILE.fullmatch, self._folder.names(_PART)) if found]

    def require_allowed(self, round: int) -> None:
        # Beyond this range the files' names would not sort by round.
        if not 1 <= round <= limits.MAX_ROUNDS:
            raise Withheld(f"no run has a round {round}")
        if round in (rounds := self.rounds()):
            return
        if rounds and round < rounds[-1]:
            raise Withheld(f"this site has released round {rounds[-1]}, so it does not go back to {round}")
        unit_noise = self._privacy.model_copy(update={"noise_multiplier": 1.0})
        if not accountant.can_afford(unit_noise, [(1.0, self._cost_with_next())]):
            raise Withheld(f"another update would take this site past epsilon {self._privacy.max_epsilon:g}")

    def release(self, round: int, layout: Layout, trained: Model, received: Model) -> Model:
        """The model to send in place of the trained one. Its buffers are the received ones."""
        self.require_allowed(round)
        if round not in self.rounds():
            require_fit(trained, layout)
            drawn: dict[str, Any] = {
                "cost": self._cost_with_next(),
                "changes": self._draw(layout, trained, received),
            }
            # If another copy of this site was quicker, its draw stands.
            with contextlib.suppress(FileExistsError):
                self._state.put(
                    file_name(_PART, round), lambda path: write_state(path, drawn), only_if_absent=True
                )
            self._prune()
        self._folder.settle(_PART)
        changes = self._state.load(_PART, round, _IF_LOST)["changes"]
        if {name: change.shape for name, change in changes.items()} != {
            info.name: info.shape for info in layout if is_trained(info)
        }:
            raise Withheld(f"this site has released round {round} for another model")
        return received | {
            name: received[name].astype(change.dtype) + change for name, change in changes.items()
        }

    def _cost_with_next(self) -> float:
        """In draws at a noise multiplier of 1, since an aggregator could name another one each time."""
        before = (
            float(self._state.load(_PART, rounds[-1], _IF_LOST)["cost"]) if (rounds := self.rounds()) else 0.0
        )
        return before + 1 / self._privacy.noise_multiplier**2

    def _draw(self, layout: Layout, trained: Model, received: Model) -> Model:
        """An update that is not finite counts as none, since refusing it would tell of the data."""
        infos = {info.name: info for info in layout if is_trained(info)}
        with np.errstate(over="ignore"):
            pairs = {
                name: (StoredTensor.wrap(info, np.asarray(trained[name], info.dtype)), received[name])
                for name, info in infos.items()
            }
        factor, changes = clipping_factor(pairs.values(), self._privacy.clip_norm), {}
        if not all(is_finite(tensor.array()) for tensor, _ in pairs.values()):
            print("The trained model holds NaN or infinity, so only noise is sent; try a lower learning rate")
        for name, info in infos.items():
            add_change(change := np.zeros(info.size), *pairs[name], factor)
            add_noise(change, self._privacy.deviation)
            changes[name] = change.reshape(info.shape).astype(
                np.float64 if info.dtype.itemsize > 4 else np.float32
            )
        return changes

    def _prune(self) -> None:
        kept = {file_name(_PART, round) for round in self.rounds()[-_KEPT:]}
        for name in self._folder.names(_PART):
            if name not in kept and name < max(kept):
                self._folder.delete(name)
