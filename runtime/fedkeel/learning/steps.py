"""How a Trainer's step function declares its arguments and its results."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast, get_args

_InputType = Literal["data", "target", "batchSize", "clientConfigParam", "value", "modelParam", "state"]
_OutputType = Literal["loss", "metric", "modelParam", "state"]


@dataclass(frozen=True)
class Input:
    """Declares one argument of the step function.

    `type` says where the argument comes from. `index` picks one part of that source by position. Without an
    index, `name` picks one by name. With neither, the argument is the whole source.
    """

    type: _InputType
    _: KW_ONLY
    name: str | None = None
    index: int | None = None
    value: Any = None
    """The argument itself, for the type `value`."""

    def __post_init__(self) -> None:
        _require_type(self.type, get_args(_InputType))


@dataclass(frozen=True)
class Output:
    """Declares one result of the step function. Results are matched to outputs by position.

    A `modelParam` or a `state` is stored, and is what the next step receives.
    """

    type: _OutputType
    _: KW_ONLY
    name: str | None = None
    index: int | None = None

    def __post_init__(self) -> None:
        _require_type(self.type, get_args(_OutputType))
        if self.type == "metric" and not self.name:
            raise ValueError("a metric needs a name, as in Output('metric', name='accuracy')")


def select(wanted: Input, sources: Mapping[str, Any]) -> Any:
    """Return the argument that `wanted` declares. `sources` has a value for each type of input."""
    if wanted.type == "value":
        return wanted.value
    source = sources[wanted.type]
    if source is None:
        raise ValueError(f"the step takes {wanted.type}, and the Trainer has none; a loader's batch is data")
    if wanted.index is None and wanted.name is None:
        return source
    # An array counts as a batch with one part, so that the same inputs work for arrays and for loaders.
    parts = source if isinstance(source, Mapping | list | tuple) else [source]
    return parts[_key(parts, wanted)]


def assign(target: dict[str, Any], place: Output, value: Any) -> None:
    """Store one of the step's results in `target`, which is the model or the state."""
    if place.index is None and place.name is None:
        _assign_all(target, place, value)
    elif place.type == "state" and place.index is None:
        # Unlike the model, the state may gain new names.
        target[cast(str, place.name)] = value
    else:
        target[_key(target, place)] = value


def _assign_all(target: dict[str, Any], place: Output, value: Any) -> None:
    if isinstance(value, Mapping):
        target.update(value)
    elif isinstance(value, list | tuple) and len(value) == len(target):
        target.update(dict(zip(target, value, strict=True)))
    else:
        raise ValueError(f"an Output of {place.type} with no name or index takes all of it, as a dict")


def _key(parts: Mapping[Any, Any] | Sequence[Any], spec: Input | Output) -> Any:
    """Return the key or position in `parts` that the index or the name of `spec` picks."""
    keys = list(parts) if isinstance(parts, Mapping) else range(len(parts))
    if spec.index is not None and -len(keys) <= spec.index < len(keys):
        return keys[spec.index]
    if spec.index is None and spec.name in keys:
        return spec.name
    asked = f"index {spec.index}" if spec.index is not None else repr(spec.name)
    raise ValueError(f"{spec.type} has no {asked}; it has {list(keys)!s:.300}")


def _require_type(found: str, known: Sequence[str]) -> None:
    if found not in known:
        raise ValueError(f"{found!r} is not a type; use one of {', '.join(known)}")
