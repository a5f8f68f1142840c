"""Converts between the flat model that travels, and the form in which a script holds it."""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from fedkeel.tensors.aliases import tied_in_torch
from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.tensors.frameworks import converter_to, is_sharded, to_torch
from fedkeel.tensors.nesting import Form, by_path
from fedkeel.tensors.returned import to_model
from fedkeel.tensors.wrappers import counterparts

InitialModel = Mapping[Any, Any] | Callable[[], Mapping[Any, Any]]

_OF_BATCH_NORM = re.compile(r"(^|\.)running_(mean|var)$|^batch_stats/")
"""The names that torch and Flax give to BatchNorm's statistics."""


class ScriptModel:
    """Knows the form of a script's model from its initial model. Without one, a model stays flat numpy."""

    def __init__(self, initial: InitialModel | None, buffers: Collection[str] | None) -> None:
        if hasattr(initial, "state_dict"):
            raise TypeError(f"initial_model is a {type(initial).__name__}; give its state_dict instead")
        self._source = initial
        self._given_buffers = buffers
        self._initial: Mapping[Any, Any] | None = None
        self._form: Form | None = None
        self.buffers = list(buffers or ())
        self.mesh: Any = None
        """The devices over which the model is sharded, if it is."""

    def look(self) -> None:
        """Take the initial model, and learn its form. All ranks do that together, as FSDP needs."""
        if self._source is None:
            return
        initial = self._source() if callable(self._source) else self._source
        if not isinstance(initial, Mapping):
            raise TypeError(f"the initial model is a {type(initial).__name__}; give a dict of name -> tensor")
        self._initial = initial
        self._form = Form(initial, converter_to)
        self.mesh = next((leaf.device_mesh for leaf in by_path(initial).values() if is_sharded(leaf)), None)
        if self._given_buffers is None:
            self.buffers = [name for name in self._form.names if _OF_BATCH_NORM.search(str(name))]

    def initial(self) -> Model:
        if self._source is None:
            raise TensorError("the script has no model 0; pass initial_model to fedkeel.connect")
        if self._initial is None:
            self.look()
        model = to_model(self._initial, "the initial model")
        # Tensors that are copied from a GPU lose their ties, and `localTensors` has to find those.
        for first, *others in tied_in_torch(model):
            model |= {name: model[first] for name in others if np.array_equal(model[name], model[first])}
        return model

    def in_own_form(self, model: Model) -> dict[Any, Any]:
        # Tasks have begun, so model 0 is no longer worth its memory.
        self._initial = None
        if self._form is None:
            return model
        # torch gives a gathered state_dict to rank 0 alone, and an empty one to the others.
        if not self._form.names and "torch" in sys.modules:
            return {name: to_torch(tensor) for name, tensor in model.items()}
        return self._form.fill(_renamed(model, self._form.names))

    def flat(self, trained: object, received_names: Collection[str]) -> Model:
        return _renamed(to_model(trained, "Result.model"), received_names)


def _renamed(model: Model, names: Collection[str]) -> Model:
    """Return the model with these names, where its own differ only in a wrapper's prefix, such as DDP's."""
    renaming = counterparts(model, names)
    return {renaming.get(name, name): tensor for name, tensor in model.items()}
