"""Turns the CRDs' schemas into the page docs/reference.md."""

import json
import re
from collections.abc import Iterator, Mapping, Set

from fedkeel.spec.schema import KIND
from fedkeel_operator.manifests.frozen import frozen_paths
from fedkeel_operator.manifests.names import Object

_HEAD = """# Field reference

<!-- Generated from the schema by `make generate`. Do not edit. -->

Every field of a `Federation`. A frozen one, with all that is under it, cannot change during a run:
change `runId` with it.
The fields of a [`Consortium`](#consortium-spec) and an [`Invitation`](#invitation-spec) follow.
"""
_BOUNDS = {"minimum": "at least", "maximum": "at most"}
_OPEN_BOUNDS = {"minimum": "above", "maximum": "below"}


def reference_page(schemas: Mapping[str, Object]) -> str:
    """Return the page for these schemas, which are given by kind."""
    parts = [_HEAD]
    for kind, schema in schemas.items():
        for name in ("spec", "status"):
            title = name if kind == KIND else f"{kind} {name}"
            frozen = frozen_paths() if title == "spec" else set()
            rows = "".join(
                f"| {' | '.join(row)} |\n" for row in _rows(schema["properties"][name], "", frozen)
            )
            parts.append(f"## {title}\n\n| Field | Type | Notes | Meaning |\n|---|---|---|---|\n{rows}")
    return "\n".join(parts)


def _rows(parent: Object, prefix: str, frozen: Set[str]) -> Iterator[tuple[str, ...]]:
    """Yield a table row for each field of `parent`, followed by the rows of the fields inside it."""
    for name, node in parent.get("properties", {}).items():
        path = prefix + name
        notes = []
        if name in parent.get("required", ()):
            notes.append("required")
        if path in frozen:
            notes.append("frozen")
        if "default" in node and "properties" not in node:
            notes.append(f"default `{json.dumps(node['default'])}`")
        notes += _bounds(node)
        meaning = re.sub(r"([*|<])", r"\\\1", node["description"])
        yield f"`{path}`", _type(node), "; ".join(notes), meaning
        if "items" in node:
            yield from _rows(node["items"], f"{path}[].", frozen)
        else:
            yield from _rows(node, f"{path}.", frozen)


def _bounds(node: Object) -> Iterator[str]:
    for bound in _BOUNDS:
        if bound in node:
            is_open = node.get(f"exclusive{bound.capitalize()}")
            words = _OPEN_BOUNDS[bound] if is_open else _BOUNDS[bound]
            yield f"{words} {node[bound]:,}"


def _type(node: Object) -> str:
    if "items" in node:
        return f"list of {_type(node['items'])}"
    if node.get("x-kubernetes-int-or-string"):
        return "integer or string"
    return ", ".join(f"`{value}`" for value in node.get("enum", ())) or str(node["type"])
