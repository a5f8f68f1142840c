"""Local privacy: a site's update is clipped and noised once per round, whatever it is asked.

The noised change is on disk before it leaves. A task that is repeated, even on another model, sends that same
change again, because the noise of two draws could be averaged away. The files also add up what the draws
cost, so the site can hold to `maxEpsilon` without trusting the aggregator's count.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel import limits, notices
from fedkeel.collaborator.account import Account, BudgetSpent
from fedkeel.collaborator.data_account import DataAccount, local_updates
from fedkeel.collaborator.state import SiteState, file_name
from fedkeel.privacy import accountant
from fedkeel.privacy.clipping import add_change, clipping_factor, is_trained
from fedkeel.privacy.entropy import add_noise
from fedkeel.protocol.tasks import Kind, Order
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
"""The files of two rounds are kept, because the aggregator may fall back one commit."""
_IF_LOST = "restore it, since it records the privacy that the site has spent"


class PolicyRefusal(Exception):
    """The site's own policy forbids what it is asked to do. The message says why."""


class LocalPrivacy:
    """Decides whether an upload may leave the site, and makes the noised update of each round."""

    def __init__(self, privacy: Privacy, folder: Path, data_account: DataAccount | None = None) -> None:
        self._privacy = privacy
        self._data_account = data_account
        self._folder = Folder(folder)
        self._state = SiteState(folder)
        self._has_trained = False

    def admit(self, order: Order) -> None:
        """Raise PolicyRefusal if the task's upload could not be made private.

        Call this before every task.
        """
        if order.state_round and not self._sent_rounds():
            notices.give(
                "The site's own count of the privacy that it has spent is lost with its state. Before the "
                "state is reset, lower maxEpsilon in site.yaml, if it has one, by what has been spent"
            )
        if order.kind is Kind.TRAIN:
            self._require_allowed(order.round)
            self._has_trained = True
            return
        # Allow the initial model only before training. Afterwards it may be a view of the trained weights.
        is_harmless = order.kind is Kind.INITIALIZE and not self._has_trained and not self._sent_rounds()
        if order.kind.uploads and not is_harmless:
            raise PolicyRefusal(f"under Local privacy, {order} would send a model with no noise")

    def noised_update(
        self, round: int, layout: Layout, trained: Model, received: Model, bound_to: str = ""
    ) -> Model:
        """Return the model to send in place of the trained one. Its buffers are the received ones.

        A change is sent again only with the same `bound_to`. Under secure aggregation, an aggregator could
        otherwise have it drawn on a model that teaches nothing, and pass it off as the site's real part.
        """
        self._require_allowed(round)
        if round not in self._sent_rounds():
            require_fit(trained, layout)
            self._charge_the_data_set(round)
            self._store_draw(round, self._draw(layout, trained, received), bound_to)
        self._folder.sync_folder(_PART)
        drawn = self._state.load(_PART, round, _IF_LOST)
        changes = drawn["changes"]
        shapes = {info.name: info.shape for info in layout if is_trained(info)}
        fits = {name: change.shape for name, change in changes.items()} == shapes
        if not fits or drawn.get("boundTo", "") != bound_to:
            raise PolicyRefusal(f"this site has released round {round} for another model")
        return received | {
            name: received[name].astype(change.dtype) + change for name, change in changes.items()
        }

    def _charge_the_data_set(self, round: int) -> None:
        if self._data_account is None:
            return
        update = local_updates(self._privacy.noise_multiplier, 1)
        try:
            self._data_account.charge(round, update)
        except BudgetSpent as error:
            raise PolicyRefusal(str(error)) from None
        # The run's own account shows which part of the data set's spending is this run's.
        Account(self._folder.root).charge(round, lambda _: update)

    def _sent_rounds(self) -> list[int]:
        """The last few rounds in which an update was made ready to leave."""
        return [int(found[1]) for found in map(_FILE.fullmatch, self._folder.names(_PART)) if found]

    def _require_allowed(self, round: int) -> None:
        # Refuse a round outside this range, because the files' names would no longer sort by round.
        if not 1 <= round <= limits.MAX_ROUNDS:
            raise PolicyRefusal(f"no run has a round {round}")
        rounds = self._sent_rounds()
        if round in rounds:
            return
        if rounds and round < rounds[-1]:
            raise PolicyRefusal(
                f"this site has released round {rounds[-1]}, so it does not go back to {round}"
            )
        unit_noise = self._privacy.model_copy(update={"noise_multiplier": 1.0})
        if not accountant.can_afford(unit_noise, [(1.0, self._cost_with_next())]):
            raise PolicyRefusal(
                f"another update would take this site past epsilon {self._privacy.max_epsilon:g}"
            )

    def _cost_with_next(self) -> float:
        """The cost of all draws so far and one more.

        The unit is one draw at a noise multiplier of 1. A plain count of draws would not do, because the
        aggregator could set another multiplier for each.
        """
        rounds = self._sent_rounds()
        before = float(self._state.load(_PART, rounds[-1], _IF_LOST)["cost"]) if rounds else 0.0
        return before + 1 / self._privacy.noise_multiplier**2

    def _draw(self, layout: Layout, trained: Model, received: Model) -> Model:
        """Return the clipped change with noise.

        An update that is not finite counts as no change. Refusing to send it would reveal something about
        the site's data.
        """
        infos = [info for info in layout if is_trained(info)]
        with np.errstate(over="ignore"):
            updates = [StoredTensor.wrap(info, np.asarray(trained[info.name], info.dtype)) for info in infos]
        pairs = [(update, received[update.info.name]) for update in updates]
        factor = clipping_factor(pairs, self._privacy.clip_norm)
        if not all(is_finite(update.array()) for update in updates):
            print("The trained model holds NaN or infinity, so only noise is sent; try a lower learning rate")
        changes = {}
        for update, before in pairs:
            info = update.info
            change = np.zeros(info.size)
            add_change(change, update, before, factor)
            add_noise(change, self._privacy.deviation)
            dtype = np.float64 if info.dtype.itemsize > 4 else np.float32
            changes[info.name] = change.reshape(info.shape).astype(dtype)
        return changes

    def _store_draw(self, round: int, changes: Model, bound_to: str) -> None:
        drawn: dict[str, Any] = {"cost": self._cost_with_next(), "changes": changes, "boundTo": bound_to}
        # If another copy of this site has stored a draw for this round first, use that one.
        with contextlib.suppress(FileExistsError):
            self._state.put(
                file_name(_PART, round), lambda path: write_state(path, drawn), only_if_absent=True
            )
        kept = {file_name(_PART, number) for number in self._sent_rounds()[-_KEPT:]}
        for name in self._folder.names(_PART):
            if name not in kept and name < max(kept):
                self._folder.delete(name)
