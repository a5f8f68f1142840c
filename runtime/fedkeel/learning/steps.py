"""How a Trainer's step function declares its arguments and its results."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

_InputType = Literal["data", "target", "batchSize", "clientConfigParam", "value", "modelParam", "state"]
_OutputType = Literal["loss", "metric", "modelParam", "state"]


@dataclass(frozen=True)
class Input:
    """One argument: the part of `type` at `index`, else the one called `name`, else all of it."""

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
    """One result, by position. A `modelParam` or a `state` feeds the next step."""

    type: _OutputType
    _: KW_ONLY
    name: str | None = None
    index: int | None = None

    def __post_init__(self) -> None:
        _require_type(self.type, get_args(_OutputType))
        if self.type == "metric" and not self.name:
            raise ValueError("a metric needs a name, as in Output('metric', name='accuracy')")


def select(wanted: Input, sources: Mapping[str, Any]) -> Any:
    if wanted.type == "value":
        return wanted.value
    if (source := sources[wanted.type]) is None:
        raise ValueError(f"the step takes {wanted.type}, and the Trainer has none; a loader's batch is data")
    if wanted.index is None and wanted.name is None:
        return source
    # An array is one part, so that the same inputs serve arrays and loaders.
    parts = source if isinstance(source, Mapping | list | tuple) else [source]
    return parts[_key(parts, wanted)]


def assign(target: dict[str, Any], place: Output, value: Any) -> None:
    if place.index is None and place.name is None:
        if not (
            isinstance(value, Mapping) or (isinstance(value, list | tuple) and len(value) == len(target))
        ):
            raise ValueError(f"an Output of {place.type} with no name or index takes all of it, as a dict")
        found = value if isinstance(value, Mapping) else dict(zip(target, value, strict=True))
    elif place.type == "state" and place.index is None:
        found = {place.name: value}
    else:
        found = {_key(target, place): value}
    target.update(found)


def _key(parts: Mapping[Any, Any] | Sequence[Any], spec: Input | Output) -> Any:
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
