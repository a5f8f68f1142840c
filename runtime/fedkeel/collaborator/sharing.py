"""The model that travels is not quite the learner's: local tensors stay out, and optimizer state may join."""

from collections.abc import Mapping

import numpy as np

from fedkeel import notices
from fedkeel.api import Learner
from fedkeel.collaborator.building import is_torch_learner
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.ties import other_names
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.aliases import aliases_of, copy_among
from fedkeel.tensors.dtypes import Array, Model, TensorError, is_sound
from fedkeel.tensors.layout import OPTIMIZER, Layout, is_optimizer_state
from fedkeel.tensors.returned import require_fit, to_model
from fedkeel.tensors.wrappers import counterparts
from fedkeel.text import some

_HAS_STEPPED = OPTIMIZER
"""False in model 0, whose optimizer tensors are only placeholders."""


class Parts:
    def __init__(self, settings: SiteSettings, learner: Learner) -> None:
        """Call before any task, because a learner's initial model may be a view of its live weights."""
        self._settings = settings
        self._learner = learner
        self._order: list[str] = []
        self._first_local: Model = {}
        self._aliases: dict[str, str] = {}
        """The names that are local only because they are another local tensor's, each with that other."""
        if not settings.local_tensors:
            return
        model = to_model(learner.initial_model(), "the initial model")
        self._order = list(model)
        if unused := settings.patterns_that_miss(model):
            raise BadResult(
                f"spec.learner.localTensors has {unused[0]!r}, which matches no tensor; "
                f"the names are {', '.join(model):.600}"
            )
        matched = set(filter(settings.is_local, model))
        self._aliases = other_names(matched, model)
        self._first_local = {n: t.copy() for n, t in model.items() if n in matched or n in self._aliases}
        if self._aliases:
            pairs = [f"{alias!r} is {name!r}" for alias, name in sorted(self._aliases.items())]
            notices.give(
                f"A local tensor stays on the site under all of its names: {some(pairs)}. "
                "If those are not tied, have initial_model() return an array of its own for each"
            )
        if len(self._first_local) == len(model):
            raise BadResult(
                "spec.learner.localTensors matches every tensor by one of its names, "
                "which leaves nothing to share"
            )

    def local_among(self, offered: Model) -> list[str]:
        """The tensors of `initialModel` that this site keeps, by the file's names for them."""
        names = counterparts(offered, self._order)
        return [name for name in offered if names.get(name) in self._first_local]

    def first_upload(self, model: Model) -> tuple[Model, Layout]:
        buffers = set(self._learner.buffers())
        if unknown := sorted(buffers - model.keys() - self._first_local.keys()):
            raise BadResult(f"buffers() names {unknown[0]!r}, which is not in the initial model")
        model = {name: tensor for name, tensor in model.items() if not self._is_local(name)}
        if self._settings.optimizer_state == "ContinueGlobal":
            slots = self._learner.initial_optimizer_state()
            if slots is None:
                raise BadResult(
                    "optimizerState is ContinueGlobal, so the learner needs initial_optimizer_state()"
                )
            extra = _prefixed(self._travelling(to_model(slots, "the initial optimizer state"))) | {
                _HAS_STEPPED: np.array(False)
            }
            model, buffers = model | extra, buffers | extra.keys()
        return model, Layout.of(model, buffers)

    def whole_model(self, received: Model, saved_local: Model) -> Model:
        """Copies, because the buffer serves the next task too and the learner may change what it is given."""
        found = {n: t for n, t in received.items() if not is_optimizer_state(n)}
        found |= self._first_local | saved_local
        # A run that the first release began has saved its local tensors under the matching names alone.
        for alias, name in self._aliases.items():
            if alias not in saved_local and found[alias].shape == found[name].shape:
                found[alias] = saved_local.get(name, found[alias])
        return {name: found[name].copy() for name in dict.fromkeys([*self._order, *found]) if name in found}

    def global_optimizer_state(self, received: Model) -> Model:
        if not received[_HAS_STEPPED]:
            return {}
        prefix = f"{OPTIMIZER}/"
        return {n.removeprefix(prefix): t.copy() for n, t in received.items() if n.startswith(prefix)}

    def split(self, trained: Model, optimizer: Model, received: Model) -> tuple[Model, Model]:
        """Return what goes up, and what stays."""
        shared = {name: tensor for name, tensor in trained.items() if name not in self._first_local}
        local = self._checked_local(trained) if self._first_local else {}
        # TorchLearner shows all its ties, and two of its tensors may well train alike without one.
        if local and not is_torch_learner(self._learner):
            _require_no_new_tie(trained, local)
            _warn_of_copies(shared, local, received)
        # Where the first release made model 0, it has the aliases in it. They go back as they came.
        shared |= {alias: received[alias] for alias in self._aliases if alias in received}
        if self._settings.optimizer_state == "ContinueGlobal":
            optimizer = self._travelling(optimizer)
            slots = _prefixed(optimizer)
            if unknown := [name for name in optimizer if f"{OPTIMIZER}/{name}" not in received]:
                raise BadResult(
                    f"optimizer state {unknown[0]!r:.80} is not in initial_optimizer_state(); add it"
                )
            shared |= {n: t for n, t in received.items() if is_optimizer_state(n)} | slots
            shared[_HAS_STEPPED] = np.array(True)
        return shared, local

    def staying_optimizer_state(self, optimizer: Model) -> Model | None:
        """None if no optimizer state is kept on the site."""
        if self._settings.optimizer_state == "ContinueLocal":
            return optimizer
        if self._settings.optimizer_state == "Reset" or not self._first_local:
            return None
        travelling = self._travelling(optimizer)
        return {name: slot for name, slot in optimizer.items() if name not in travelling}

    def _is_local(self, name: str) -> bool:
        return name in self._aliases or self._settings.is_local(name)

    def _travelling(self, optimizer: Model) -> Model:
        """With local tensors, only what is named TENSOR/SLOT after a shared one is safe to send."""
        if not self._first_local:
            return optimizer
        shared = set(self._order) - self._first_local.keys()
        return {name: slot for name, slot in optimizer.items() if name.rpartition("/")[0] in shared}

    def _checked_local(self, trained: Model) -> Model:
        local = {name: tensor for name, tensor in trained.items() if name in self._first_local}
        require_fit(local, Layout.of(self._first_local))
        for name, first in self._first_local.items():
            with np.errstate(over="ignore"):
                local[name] = local[name].astype(first.dtype)
            if not is_sound(local[name], first):
                raise TensorError(f"tensor {name!r} holds NaN or infinity; try a lower learning rate")
        return local


def _require_no_new_tie(trained: Model, local: Model) -> None:
    if aliases := aliases_of(local, trained):
        name, original = min(aliases.items())
        raise BadResult(
            f"tensor {name!r} shares memory with the local tensor {original!r}, so nothing is sent. "
            "If they are tied, add it to spec.learner.localTensors, in a new run; if not, return a copy"
        )


def _warn_of_copies(shared: Model, local: Model, received: Model) -> None:
    """It may be meant, as when a local tensor keeps the site's last model."""
    for name, original in copy_among(shared, local):
        if not np.array_equal(shared[name], received.get(name, ())):
            notices.give(
                f"Tensor {name!r} leaves the site with the very values of the local tensor {original!r}. "
                "If they are tied, add it to spec.learner.localTensors"
            )
            return


def _prefixed(slots: Mapping[str, Array]) -> Model:
    return {f"{OPTIMIZER}/{name}": tensor for name, tensor in slots.items()}
