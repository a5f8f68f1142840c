"""Names the tensors of a nested model by their paths, such as `dense/kernel`, and nests them again."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.tensors.frameworks import Converter, is_tensor

SEPARATOR = "/"


def by_path(model: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return what the nested dicts, lists and tuples hold, by path. A flat model keeps its names."""
    found = {}
    for name, value in model.items():
        for path, leaf in _leaves(name, value):
            if path in found:
                raise TensorError(f"two tensors have the path {path!r}; rename one")
            found[path] = leaf
    return found


def _leaves(path: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if not _is_container(value):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _leaves(f"{path}{SEPARATOR}{key}", item)


def _is_container(value: Any) -> bool:
    """Return whether the value groups tensors. A list of Python numbers is a tensor of a wrong type."""
    if isinstance(value, list | tuple):
        return all(is_tensor(item) or _is_container(item) for item in value)
    return isinstance(value, Mapping)


def map_leaves(path: str, value: Any, function: Callable[[str, Any], Any]) -> Any:
    """Return nested dicts, lists and tuples with `function(path, leaf)` in place of each leaf."""

    def mapped(key: Any, item: Any) -> Any:
        return map_leaves(f"{path}{SEPARATOR}{key}" if path else str(key), item, function)

    if isinstance(value, Mapping):
        return {key: mapped(key, item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return function(path, value)
    items = [mapped(place, item) for place, item in enumerate(value)]
    if isinstance(value, list):
        return items
    # A named tuple is made by _make.
    return getattr(value, "_make", tuple)(items)


class Form:
    """How a model is nested, and which kind of tensor it has at each place. It holds none of the tensors."""

    def __init__(self, model: Mapping[Any, Any], converter_to: Callable[[Any], Converter]) -> None:
        self.names = list(by_path(model))
        self._converters = map_leaves("", model, lambda _, leaf: converter_to(leaf))
        self._versions = getattr(model, "_metadata", None)
        """The layers' versions in a torch state_dict. Without them, a layer takes its values for old ones."""

    def fill(self, model: Model) -> dict[Any, Any]:
        """Return a flat model in this form. Raise TensorError if it has other names."""
        if differing := sorted(model.keys() ^ set(self.names)):
            holder = "the federation's model" if differing[0] in model else "this site's initial model"
            raise TensorError(f"only {holder} has the tensor {differing[0]!r}; give all sites the same model")
        filled: dict[Any, Any] = map_leaves("", self._converters, lambda path, convert: convert(model[path]))
        if self._versions is not None:
            filled = OrderedDict(filled)
            vars(filled)["_metadata"] = self._versions
        return filled
