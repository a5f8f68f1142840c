"""Finds where YAML has turned what the user typed in a `config` into something else.

Elsewhere the schema refuses a value of the wrong type. A `config` has no schema, so its learner would get the
changed value in silence.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

_IN_A_CONFIG = re.compile(r"(spec\.(learner|collaborators(\[\d+\]|\.[^.]+))\.)?config\b")
_QUOTE = "put it in quotes to keep it as typed"

Read = Callable[[yaml.ScalarNode], Any]
"""Gives the JSON value that a scalar becomes."""


def surprises(node: yaml.Node, path: str, read: Read) -> Iterator[tuple[int, str]]:
    """Yield a line number and a warning for each changed key or value. `path` is the node's place."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if _is_in_a_config(path):
                name = as_key(read(key))
                if name != key.value:
                    yield _line(key), f"{path}: YAML reads the key {key.value} as {name}; {_QUOTE}"
            yield from surprises(value, f"{path}.{key.value}".lstrip("."), read)
    elif isinstance(node, yaml.SequenceNode):
        for place, item in enumerate(node.value):
            yield from surprises(item, f"{path}[{place}]", read)
    elif isinstance(node, yaml.ScalarNode) and _is_in_a_config(path):
        value = read(node)
        if advice := _advice(node.value, value):
            yield _line(node), f"{path}: YAML reads {node.value} as {json.dumps(value)}; {advice}"


def _is_in_a_config(path: str) -> bool:
    return bool(_IN_A_CONFIG.match(path))


def _advice(typed: str, value: Any) -> str | None:
    """Say what to do about a scalar that YAML has changed, or return None if its value is as expected."""
    digits = typed.lstrip("+-")
    if isinstance(value, bool):
        return None if typed.lower() in ("true", "false") else f"write {json.dumps(value)}, or {_QUOTE}"
    if not isinstance(value, int | float):
        return None
    if re.fullmatch(r"\d+\.0*", digits) and isinstance(value, int):
        return "the learner gets an int, so call float() on it where that matters"
    loses_its_start = re.match(r"0[\d_]", digits) or typed.startswith("+")
    is_like_a_version = re.fullmatch(r"[1-9]\d*\.\d+0", digits)
    has_odd_groups = "_" in digits and not re.fullmatch(r"\d{1,3}(_\d{3})+", digits)
    if loses_its_start or is_like_a_version or has_odd_groups:
        return _QUOTE
    return None


def as_key(value: Any) -> str:
    """Turn a mapping's key into text, because JSON allows no other keys."""
    return value if isinstance(value, str) else json.dumps(value)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
