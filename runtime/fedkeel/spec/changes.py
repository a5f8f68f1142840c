"""Finds edits that would turn a stored run into a different experiment."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from fedkeel.spec.fields import Frozen, Section


def frozen_changes(before: Section, after: Section, path: str = "spec") -> Iterator[str]:
    """Describe each frozen field that differs. Entries of a list are matched by name."""
    for name, field in type(after).model_fields.items():
        old = getattr(before, name)
        new = getattr(after, name)
        where = f"{path}.{field.alias}"
        mark = next((item for item in field.metadata if isinstance(item, Frozen)), None)
        if mark:
            if mark.shapes_result:
                yield from _differences(_as_json(old), _as_json(new), where)
        elif isinstance(new, Section):
            yield from frozen_changes(old, new, where)
        elif isinstance(new, list) and all(isinstance(entry, Section) for entry in new):
            earlier = {entry.name: entry for entry in old}
            for entry in new:
                if entry.name in earlier:
                    yield from frozen_changes(earlier[entry.name], entry, f"{where}[{entry.name}]")


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, by_alias=True)


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and _without_nulls(old) != _without_nulls(new):
        for key in sorted(old.keys() | new.keys()):
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}")
    else:
        yield f"{path} was {_show(old)} and is now {_show(new)}"


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value)[:80]
