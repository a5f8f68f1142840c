"""Measures a YAML text as if its aliases were expanded, so that a document past the limits is never built."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from fedkeel import limits


class TooLarge(ValueError):
    """The document is past a limit. The message says which."""


@dataclass
class _Collection:
    """A mapping or list that has begun and not yet ended, with the totals from before it began."""

    anchor: str | None
    is_mapping: bool
    values_before: int
    chars_before: int
    children: int = 0

    @property
    def expects_key(self) -> bool:
        return self.is_mapping and self.children % 2 == 0


def require_within_limits(text: str) -> None:
    """Raise TooLarge if the text expands past a limit, and RecursionError if it nests too deeply.

    libyaml is tried first, because it is twenty times quicker. If it is missing or refuses the text, the pure
    Python parser decides, since that is the one that builds the document.
    """
    if yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):
            _measure(yaml.parse(text, yaml.CSafeLoader))
            return
    _measure(yaml.parse(text, yaml.SafeLoader))


def _measure(events: Iterable[yaml.Event]) -> None:
    values = chars = 0
    # For each anchor, this has the number of values and of characters that an alias of it expands to.
    anchors: dict[str | None, tuple[int, int]] = {}
    parents: list[_Collection] = []
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            ended = parents.pop()
            anchors[ended.anchor] = values - ended.values_before, chars - ended.chars_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = bool(parents) and parents[-1].expects_key
        if parents:
            parents[-1].children += 1
        size = 1, 0
        if isinstance(event, yaml.ScalarEvent):
            size = 1, len(event.value)
            anchors[event.anchor] = size
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, size)
        else:
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            parents.append(_Collection(event.anchor, is_mapping, values, chars))
            # An alias of a collection that has not ended is inside that collection, and expands for ever.
            anchors[event.anchor] = limits.MAX_MANIFEST_VALUES, 0
        more_values, more_chars = size
        values += more_values
        chars += more_chars
        if is_key:
            # A key counts for its characters, but not as a value.
            values -= 1
        if values > limits.MAX_MANIFEST_VALUES:
            raise TooLarge(f"it holds over {limits.MAX_MANIFEST_VALUES} values once aliases are expanded")
        if chars > limits.MAX_MANIFEST_BYTES:
            raise TooLarge(
                f"it holds over {limits.MAX_MANIFEST_BYTES // 2**20} MiB once aliases are expanded"
            )
        # This limit is loose, because a `<<` merge nests deeper in the text than in its result. The exact
        # depth is checked when the document has been built.
        if len(parents) > 2 * limits.MAX_MANIFEST_DEPTH:
            raise RecursionError
