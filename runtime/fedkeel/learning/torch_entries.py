"""Sorts the entries of a module's `state_dict` into those that travel and those that stay on the site."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from fedkeel import notices
from fedkeel.learning.torch_seeds import is_opacus
from fedkeel.learning.torch_shapes import has_extra_state
from fedkeel.learning.torch_state import is_plain_tensor
from fedkeel.tensors.dtypes import Array, Model, TensorError
from fedkeel.tensors.frameworks import to_numpy, to_torch
from fedkeel.tensors.trees import UnsavableState, flatten
from fedkeel.text import some

_OWN_BUFFERS_KEY = "unshared buffers"
_EXTRAS_KEY = "extra state"
"""The keys under which the site's state holds the module's own buffers and its extras."""
_EXTRA_STATE = "_extra_state"
"""The last part of the name under which torch puts a layer's `get_extra_state` in the `state_dict`."""
_TENSOR_MARKER = "fedkeel:tensor"
"""Marks a tensor inside an extra entry."""
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class Entries:
    """Converts between a module's `state_dict` on one side, and the model and the site's state on the other.

    Each entry of the `state_dict` is of one of three kinds:

    - A shared entry is a tensor of the model. If `trainable` is given, only those parameters are shared.
    - An own buffer is a tensor that is no parameter, when `trainable` keeps it out of the model.
    - An extra is whatever cannot travel, such as a dict from `get_extra_state`.

    Own buffers and extras are kept in the site's state once training has changed them.
    """

    def __init__(
        self, module: torch.nn.Module, trainable: Collection[str] | None, *, plain_names: bool
    ) -> None:
        self.module = module
        self._trainable = trainable
        state = module.state_dict()
        self._versions = getattr(state, "_metadata", None)
        """The layers' versions. Without them, a layer takes values for ones that an older torch saved."""
        parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        self._unloadable = _extra_state_without_setter(module) & state.keys()
        """The entries that come from `get_extra_state` of a layer that has no `set_extra_state`."""
        loadable = [entry for entry in state if entry not in parameters and entry not in self._unloadable]
        buffers = [entry for entry in loadable if is_plain_tensor(state[entry])]
        self._extras = [entry for entry in state if entry not in parameters and entry not in buffers]

        if trainable is None:
            shared = [entry for entry in state if entry not in self._extras]
        else:
            shared = [entry for entry in state if entry in trainable]
        for entry in shared:
            _require_plain(entry, state[entry])
        plain = _without_wrappers(module, shared)
        self.names = plain if plain_names else {entry: entry for entry in shared}
        """Maps each shared entry to its name in the model."""
        self._wrapped_name = next((name for entry, name in self.names.items() if name != plain[entry]), None)
        """One name in the model that has a wrapper's prefix, as an example for the notice."""
        self.buffers = [self.names[entry] for entry in buffers if entry in self.names]

        self._initial_buffers = {
            entry: to_numpy(state[entry].clone()) for entry in buffers if entry not in self.names
        }
        self._initial_extras = {
            entry: copy.deepcopy(state[entry])
            for entry in loadable
            if entry in self._extras and _can_be_saved(state[entry])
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
        """Return the shared entries as numpy arrays.

        Tied tensors become one array, even if they are copied from a GPU, because `localTensors` finds ties
        by their shared memory.
        """
        state = self.module.state_dict()
        arrays: dict[object, Array] = {}
        model = {}
        for entry, name in self.names.items():
            tensor = state[entry]
            place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if place not in arrays:
                # torch cannot resize a tensor whose memory numpy has shared. An empty tensor has yet to get
                # its size, so numpy is given a copy of it.
                arrays[place] = to_numpy(tensor if tensor.numel() else tensor.clone())
            model[name] = arrays[place]
        return model

    def load(self, model: Model, site_state: Mapping[str, Any]) -> None:
        """Load the model into the module, together with the site's own buffers and extras."""
        if self._trainable is not None:
            mismatched = model.keys() ^ self.names.values()
            if mismatched:
                raise TensorError(
                    f"tensor {min(mismatched)!r} is trainable at some sites only; build one module everywhere"
                )
        entries = {name: entry for entry, name in self.names.items()}
        arrays = {entries.get(name, name): array for name, array in model.items()}
        arrays |= self._initial_buffers | site_state.get(_OWN_BUFFERS_KEY, {})
        values = {entry: to_torch(array) for entry, array in arrays.items()}
        values |= copy.deepcopy(self._initial_extras) | _from_saved(site_state.get(_EXTRAS_KEY, {}))
        self._load(values, strict=self._trainable is None)

    def site_state(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """Return the parts of the site's state that training has changed, in this round or an earlier one."""
        if not (self._initial_buffers or self._extras or before):
            return {}
        state = self.module.state_dict()
        found = {}
        buffers = {entry: to_numpy(state[entry]) for entry in self._initial_buffers}
        if _OWN_BUFFERS_KEY in before or _differ(buffers, self._initial_buffers):
            found[_OWN_BUFFERS_KEY] = buffers
        # An extra that can no longer be saved is left as it is in the module from now on.
        self._initial_extras = {
            entry: initial for entry, initial in self._initial_extras.items() if _can_be_saved(state[entry])
        }
        extras = {entry: _to_saved(state[entry]) for entry in self._initial_extras}
        if _EXTRAS_KEY in before or _differ(extras, _to_saved(self._initial_extras)):
            found[_EXTRAS_KEY] = extras
        unsaved = [
            entry
            for entry in self._extras
            if entry not in extras and not isinstance(state[entry], torch.Tensor)
        ]
        if unsaved:
            notices.give(
                f"If training changes {some(unsaved)}, a site that restarts loses the change. "
                "To have it saved, keep only tensors, arrays and JSON values in it"
            )
        return found

    def snapshot(self) -> dict[str, Any]:
        """Return the layers' extra state, for a checkpoint in mid-round."""
        state = self.module.state_dict()
        loadable = [
            entry for entry in state if entry.endswith(_EXTRA_STATE) and entry not in self._unloadable
        ]
        return {entry: _to_saved(state[entry]) for entry in loadable}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot:
            self._load(_from_saved(snapshot), strict=False)

    def _load(self, values: Mapping[str, Any], *, strict: bool) -> None:
        state: Any = OrderedDict()
        state._metadata = self._versions
        # An extra that is given no value keeps the one that it has.
        if loadable_extras := set(self._extras) - self._unloadable:
            present = self.module.state_dict()
            state.update({entry: value for entry, value in present.items() if entry in loadable_extras})
        state.update(values)
        self.module.load_state_dict(state, strict=strict)


def _extra_state_without_setter(module: torch.nn.Module) -> set[str]:
    """Return the name that extra state would have, for each layer that could not load it."""
    return {
        f"{path}.{_EXTRA_STATE}".lstrip(".")
        for path, layer in module.named_modules(remove_duplicate=False)
        if not has_extra_state(layer)
    }


def _require_plain(entry: str, tensor: torch.Tensor) -> None:
    if not is_plain_tensor(tensor):
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise TensorError(
            f"the module's entry {entry!r} is {kind}, which cannot travel. Hold it as a dense, real tensor, "
            "as torch.view_as_real gives; or freeze it, and give TorchLearner share='trainable'"
        )


def _without_wrappers(module: torch.nn.Module, entries: Collection[str]) -> dict[str, str]:
    """Map each entry to the name that it would have without torch.compile, DataParallel and Opacus."""
    wrapped_paths = set()
    for path, layer in module.named_modules(remove_duplicate=False):
        if attribute := _wrapped_attribute(layer):
            wrapped_paths.add(f"{path}.{attribute}".lstrip("."))
    plain = {}
    for entry in entries:
        parts = entry.split(".")
        kept = [part for i, part in enumerate(parts) if ".".join(parts[: i + 1]) not in wrapped_paths]
        plain[entry] = ".".join(kept)
    return plain


def _wrapped_attribute(module: torch.nn.Module) -> str | None:
    """Return the attribute under which a wrapper holds its module, or None if this is no wrapper."""
    if "_orig_mod" in module._modules:
        return "_orig_mod"
    if "_module" in module._modules and is_opacus(module):
        return "_module"
    if "module" in module._modules and (isinstance(module, _PARALLEL) or is_opacus(module)):
        return "module"
    return None


def _to_saved(value: Any) -> Any:
    """Convert an extra to the form that the site's state can hold, with its tensors as marked arrays."""
    if is_plain_tensor(value):
        return {_TENSOR_MARKER: to_numpy(value.clone())}
    if type(value) in (dict, OrderedDict):
        return {key: _to_saved(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_saved, value))
    if isinstance(value, Mapping | list | tuple):
        raise UnsavableState(f"a {type(value).__name__} would come back as another type")
    return value


def _from_saved(value: Any) -> Any:
    if isinstance(value, Mapping):
        if _TENSOR_MARKER in value:
            return to_torch(value[_TENSOR_MARKER].copy())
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
