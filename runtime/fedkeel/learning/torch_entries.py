"""Sorts the entries of a module's `state_dict` into those that travel and those that stay on the site."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from fedkeel import notices
from fedkeel.learning.torch_seeds import is_opacus
from fedkeel.learning.torch_shapes import has_extra_state
from fedkeel.learning.torch_state import is_plain_tensor, to_numpy, to_torch
from fedkeel.tensors.dtypes import Array, Model, TensorError
from fedkeel.tensors.trees import UnsavableState, flatten
from fedkeel.text import some

_OWN_BUFFERS = "unshared buffers"
_EXTRAS = "extra state"
"""Keys of the site's state."""
_EXTRA_STATE = "_extra_state"
_TENSOR = "fedkeel:tensor"
"""Marks a tensor inside an extra entry."""
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class Entries:
    """An entry is one of three kinds:

    - shared: a tensor of the model.
    - an own buffer: with `trainable`, a tensor that is no parameter.
    - an extra: whatever cannot travel, such as a dict from `get_extra_state`.

    The last two are the site's state once training has changed them.
    """

    def __init__(
        self, module: torch.nn.Module, trainable: Collection[str] | None, *, plain_names: bool
    ) -> None:
        self.module = module
        self._trainable = trainable
        state = module.state_dict()
        parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        self._unloadable = {
            f"{path}.{_EXTRA_STATE}".lstrip(".")
            for path, layer in module.named_modules(remove_duplicate=False)
            if not has_extra_state(layer)
        } & state.keys()
        """Extra state that has no `set_extra_state`."""
        others = [entry for entry in state if entry not in parameters and entry not in self._unloadable]
        buffers = [entry for entry in others if is_plain_tensor(state[entry])]
        self._extras = [entry for entry in state if entry not in parameters and entry not in buffers]
        shared = [e for e in state if (e not in self._extras if trainable is None else e in trainable)]
        for entry in shared:
            _require_plain(entry, state[entry])
        plain = _without_wrappers(module, shared)
        self.names = plain if plain_names else {entry: entry for entry in shared}
        """By shared entry, its name in the model."""
        self._wrapped_name = next((name for entry, name in self.names.items() if name != plain[entry]), None)
        self.buffers = [self.names[entry] for entry in buffers if entry in self.names]
        self._first_buffers = {e: to_numpy(state[e].clone()) for e in buffers if e not in self.names}
        self._first_extras = {
            e: copy.deepcopy(state[e]) for e in others if e in self._extras and _can_be_saved(state[e])
        }

    def give_notices(self) -> None:
        if self._wrapped_name:
            notices.give(
                f"The tensors' names have a wrapper's prefix, as in {self._wrapped_name!r}, so the results "
                "will not load into the plain module. For its names, give TorchLearner plain_names=True"
            )
        if self._extras:
            notices.give(
                f"The module's state_dict has entries that cannot travel: {some(self._extras)}. They stay on "
                "each site, so load a result with strict=False. To share one, make it a dense, real tensor"
            )

    def model(self) -> Model:
        """Tied tensors are one array, on a GPU too, because that is how `localTensors` finds them."""
        state = self.module.state_dict()
        arrays: dict[object, Array] = {}
        model = {}
        for entry, name in self.names.items():
            tensor = state[entry]
            place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if place not in arrays:
                # A tensor that numpy has seen can never be resized, and an empty one is waiting to be.
                arrays[place] = to_numpy(tensor if tensor.numel() else tensor.clone())
            model[name] = arrays[place]
        return model

    def load(self, model: Model, site_state: Mapping[str, Any]) -> None:
        if self._trainable is not None and (odd := model.keys() ^ self.names.values()):
            raise TensorError(
                f"tensor {min(odd)!r} is trainable at some sites only; build one module everywhere"
            )
        entries = {name: entry for entry, name in self.names.items()}
        arrays = {entries.get(name, name): array for name, array in model.items()}
        arrays |= self._first_buffers | site_state.get(_OWN_BUFFERS, {})
        values = {entry: to_torch(array) for entry, array in arrays.items()}
        values |= copy.deepcopy(self._first_extras) | _from_saved(site_state.get(_EXTRAS, {}))
        self._load(values, strict=self._trainable is None)

    def site_state(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """The parts of the site's state that training has changed, now or in an earlier round."""
        state, found = self.module.state_dict(), {}
        buffers = {entry: to_numpy(state[entry]) for entry in self._first_buffers}
        if _OWN_BUFFERS in before or _differ(buffers, self._first_buffers):
            found[_OWN_BUFFERS] = buffers
        # An extra that can no longer be saved is left as it is in the module from now on.
        self._first_extras = {e: first for e, first in self._first_extras.items() if _can_be_saved(state[e])}
        extras = {entry: _to_saved(state[entry]) for entry in self._first_extras}
        if _EXTRAS in before or _differ(extras, _to_saved(self._first_extras)):
            found[_EXTRAS] = extras
        if unsaved := [e for e in self._extras if e not in extras and not isinstance(state[e], torch.Tensor)]:
            notices.give(
                f"If training changes {some(unsaved)}, a site that restarts loses the change. "
                "To have it saved, keep only tensors, arrays and JSON values in it"
            )
        return found

    def snapshot(self) -> dict[str, Any]:
        """What `get_extra_state` gives, for a checkpoint in mid-round."""
        state = self.module.state_dict()
        loadable = [
            entry for entry in state if entry.endswith(_EXTRA_STATE) and entry not in self._unloadable
        ]
        return {entry: _to_saved(state[entry]) for entry in loadable}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot:
            self._load(_from_saved(snapshot), strict=False)

    def _load(self, values: Mapping[str, Any], *, strict: bool) -> None:
        # The module's own dict has its layers' versions, without which they take the values for older ones.
        state = self.module.state_dict()
        for entry in state.keys() - (set(self._extras) - self._unloadable):
            del state[entry]
        state.update(values)
        self.module.load_state_dict(state, strict=strict)


def _require_plain(entry: str, tensor: torch.Tensor) -> None:
    if not is_plain_tensor(tensor):
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise TensorError(
            f"the module's entry {entry!r} is {kind}, which cannot travel. Hold it as a dense, real tensor, "
            "as torch.view_as_real gives; or freeze it, and give TorchLearner share='trainable'"
        )


def _without_wrappers(module: torch.nn.Module, entries: Collection[str]) -> dict[str, str]:
    """By entry, its name if no part of the module were compiled, parallel or wrapped by Opacus."""
    wrapped = {
        f"{path}.{attribute}".lstrip(".")
        for path, part in module.named_modules(remove_duplicate=False)
        if (attribute := _attribute_of_the_wrapped(part))
    }
    plain = {}
    for entry in entries:
        steps = entry.split(".")
        plain[entry] = ".".join(
            step for i, step in enumerate(steps) if ".".join(steps[: i + 1]) not in wrapped
        )
    return plain


def _attribute_of_the_wrapped(module: torch.nn.Module) -> str | None:
    if "_orig_mod" in module._modules:
        return "_orig_mod"
    if "_module" in module._modules and is_opacus(module):
        return "_module"
    if "module" in module._modules and (isinstance(module, _PARALLEL) or is_opacus(module)):
        return "module"
    return None


def _to_saved(value: Any) -> Any:
    if is_plain_tensor(value):
        return {_TENSOR: to_numpy(value.clone())}
    if type(value) in (dict, OrderedDict):
        return {key: _to_saved(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_saved, value))
    if isinstance(value, Mapping | list | tuple):
        raise UnsavableState(f"a {type(value).__name__} would come back as another type")
    return value


def _from_saved(value: Any) -> Any:
    if isinstance(value, Mapping):
        if _TENSOR in value:
            return to_torch(value[_TENSOR].copy())
        return {key: _from_saved(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_from_saved, value))
    return copy.copy(value)


def _can_be_saved(value: Any) -> bool:
    try:
        flatten(_to_saved(value), {}, "")
    except UnsavableState:
        return False
    return True


def _differ(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def content(state: Mapping[str, Any]) -> object:
        arrays: Model = {}
        tree = flatten(state, arrays, "")
        return tree, [array.tobytes() for array in arrays.values()]

    return content(first) != content(second)
