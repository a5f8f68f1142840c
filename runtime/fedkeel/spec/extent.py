"""Measures a YAML text with its aliases expanded, so that one past the limits is never built."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from fedkeel import limits


class TooLarge(ValueError):
    """The message says which limit is passed."""


@dataclass
class _Collection:
    anchor: str | None
    is_mapping: bool
    values_before: int
    chars_before: int
    children: int = 0


def require_within_limits(text: str) -> None:
    """libyaml is twenty times quicker. Where it is missing or objects, the parser that is used decides."""
    if yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):
            _measure(yaml.parse(text, yaml.CSafeLoader))
            return
    _measure(yaml.parse(text, yaml.SafeLoader))


def _measure(events: Iterable[yaml.Event]) -> None:
    values = chars = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    parents: list[_Collection] = []
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            ended = parents.pop()
            anchors[ended.anchor] = values - ended.values_before, chars - ended.chars_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = bool(parents) and parents[-1].is_mapping and parents[-1].children % 2 == 0
        if parents:
            parents[-1].children += 1
        size = 1, 0
        if isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, size)
        else:
            parents.append(
                _Collection(event.anchor, isinstance(event, yaml.MappingStartEvent), values, chars)
            )
            # Until it has ended, an alias of it is inside it, and so has no end.
            anchors[event.anchor] = limits.MAX_MANIFEST_VALUES, 0
        values, chars = values + size[0] - is_key, chars + size[1]
        if values > limits.MAX_MANIFEST_VALUES:
            raise TooLarge(f"it holds over {limits.MAX_MANIFEST_VALUES} values once aliases are expanded")
        if chars > limits.MAX_MANIFEST_BYTES:
            raise TooLarge(
                f"it holds over {limits.MAX_MANIFEST_BYTES // 2**20} MiB once aliases are expanded"
            )
        # Merges nest deeper than their result, whose depth is checked exactly once it is built.
        if len(parents) > 2 * limits.MAX_MANIFEST_DEPTH:
            raise RecursionError
