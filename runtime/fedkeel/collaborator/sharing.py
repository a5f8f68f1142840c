"""Decides which tensors leave a site. The model that travels is the learner's without its local tensors."""

from collections.abc import Mapping, Set

import numpy as np

from fedkeel import notices
from fedkeel.api import Learner
from fedkeel.collaborator.building import is_torch_learner
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.ties import other_names
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.aliases import aliases_of, copy_among
from fedkeel.tensors.bundle import HAS_STEPPED, Bundle
from fedkeel.tensors.dtypes import Model, TensorError, is_sound
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.returned import require_fit, to_model
from fedkeel.tensors.wrappers import counterparts
from fedkeel.text import some

Sections = Mapping[Section, Model]


class Sharing:
    """Knows a site's local tensors, under all of their names.

    Make it before any task, because a learner's initial model may be a view of weights that training changes.
    """

    def __init__(self, settings: SiteSettings, learner: Learner) -> None:
        self._settings = settings
        self._learner = learner
        self._order: list[str] = []
        """The names of the learner's whole model, if it has local tensors."""
        self._first_local: Model = {}
        self._aliases: dict[str, str] = {}
        """The names that match no pattern but are tied to a local tensor, each with the name of that tensor.
        """
        if settings.local_tensors:
            self._find_local_tensors(to_model(learner.initial_model(), "the initial model"))

    @property
    def local_names(self) -> Set[str]:
        return self._first_local.keys()

    @property
    def keeps_optimizer_state(self) -> bool:
        """Whether any optimizer state stays on the site. Under ContinueGlobal, that of local tensors does."""
        mode = self._settings.optimizer_state
        return mode == "ContinueLocal" or (mode == "ContinueGlobal" and bool(self._first_local))

    def local_among(self, offered: Model) -> list[str]:
        """The tensors of `initialModel` that this site keeps, by the file's names for them."""
        names = counterparts(offered, self._order)
        return [name for name in offered if names.get(name) in self._first_local]

    def whole_model(self, received: Model, saved_local: Model) -> Model:
        """Return the learner's whole model as a copy, because the learner may change what it is given."""
        if not (self._first_local or saved_local):
            return {name: tensor.copy() for name, tensor in received.items()}
        found = received | self._first_local | saved_local
        # Fill each alias from the tensor that it is tied to. A run that the first release began has saved its
        # local tensors only under the names that match a pattern.
        for alias, name in self._aliases.items():
            if alias not in saved_local and found[alias].shape == found[name].shape:
                found[alias] = saved_local.get(name, found[alias])
        names = dict.fromkeys([*self._order, *found])
        return {name: found[name].copy() for name in names if name in found}

    def shared_at_first(self, initial: Sections) -> Sections:
        """Return the parts of model 0 that travel."""
        model = {name: tensor for name, tensor in initial[Section.MODEL].items() if not self._is_local(name)}
        if Section.OPTIMIZER not in initial:
            return {Section.MODEL: model}
        slots = self._travelling(initial[Section.OPTIMIZER]) | {HAS_STEPPED: np.array(False)}
        return {Section.MODEL: model, Section.OPTIMIZER: slots}

    def split(self, trained: Sections, received: Bundle) -> tuple[Sections, dict[str, Model]]:
        """Return the sections that travel, and the parts of the site's state that the rest becomes."""
        shared_model, local = self._split_model(trained[Section.MODEL], received)
        shared = {Section.MODEL: shared_model}
        staying = {"local": local} if local else {}
        slots = trained[Section.OPTIMIZER]
        travelling: Model = {}
        if self._settings.optimizer_state == "ContinueGlobal":
            travelling = self._travelling(slots)
            shared[Section.OPTIMIZER] = _optimizer_section(travelling, received[Section.OPTIMIZER])
        if self.keeps_optimizer_state:
            staying["optimizer"] = {name: slot for name, slot in slots.items() if name not in travelling}
        return shared, staying

    def _find_local_tensors(self, model: Model) -> None:
        self._order = list(model)
        if unused := self._settings.patterns_that_miss(model):
            raise BadResult(
                f"spec.learner.localTensors has {unused[0]!r}, which matches no tensor; "
                f"the names are {', '.join(model):.600}"
            )
        self._aliases = other_names(set(filter(self._settings.is_local, model)), model)
        self._first_local = {name: tensor.copy() for name, tensor in model.items() if self._is_local(name)}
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

    def _split_model(self, trained: Model, bundle: Bundle) -> tuple[Model, Model]:
        if not self._first_local:
            return trained, {}
        received = bundle[Section.MODEL]
        shared = {name: tensor for name, tensor in trained.items() if name not in self._first_local}
        local = self._checked_local(trained)
        # The next two checks guess at ties. They are skipped for a TorchLearner, whose module shows all ties.
        if not is_torch_learner(self._learner):
            _require_no_new_tie(trained, local)
            _warn_of_copies(shared, local, received)
        # Send any received aliases back unchanged. Model 0 has them if the first release made it.
        shared |= {alias: received[alias] for alias in self._aliases if alias in received}
        return shared, local

    def _is_local(self, name: str) -> bool:
        return name in self._aliases or self._settings.is_local(name)

    def _travelling(self, slots: Model) -> Model:
        """Return the optimizer's slots that may be sent.

        With local tensors, a slot is safe to send only if its name is SHARED_TENSOR/SLOT.
        """
        if not self._first_local:
            return slots
        shared = set(self._order) - self._first_local.keys()
        return {name: slot for name, slot in slots.items() if name.rpartition("/")[0] in shared}

    def _checked_local(self, trained: Model) -> Model:
        local = {name: tensor for name, tensor in trained.items() if name in self._first_local}
        require_fit(local, Layout.of(self._first_local))
        for name, first in self._first_local.items():
            with np.errstate(over="ignore"):
                local[name] = local[name].astype(first.dtype)
            if not is_sound(local[name], first):
                raise TensorError(f"tensor {name!r} holds NaN or infinity; try a lower learning rate")
        return local


def _optimizer_section(slots: Model, received: Model) -> Model:
    """Return the optimizer state to upload.

    A slot that the learner does not return, as for a tensor without a gradient, goes back as it came.
    """
    if unknown := [name for name in slots if name not in received]:
        raise BadResult(f"optimizer state {unknown[0]!r:.80} is not in initial_optimizer_state(); add it")
    return received | slots | {HAS_STEPPED: np.array(True)}


def _require_no_new_tie(trained: Model, local: Model) -> None:
    if aliases := aliases_of(local, trained):
        name, original = min(aliases.items())
        raise BadResult(
            f"tensor {name!r} shares memory with the local tensor {original!r}, so nothing is sent. "
            "If they are tied, add it to spec.learner.localTensors, in a new run; if not, return a copy"
        )


def _warn_of_copies(shared: Model, local: Model, received: Model) -> None:
    """Warn if a shared tensor equals a local one.

    That is no error, since a local tensor may be a copy on purpose.
    """
    for name, original in copy_among(shared, local):
        if not np.array_equal(shared[name], received.get(name, ())):
            notices.give(
                f"Tensor {name!r} leaves the site with the very values of the local tensor {original!r}. "
                "If they are tied, add it to spec.learner.localTensors"
            )
            return
