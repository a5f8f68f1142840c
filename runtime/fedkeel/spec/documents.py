"""Turns the bytes of a manifest into the values that kubectl would send.

kubectl reads YAML 1.1 with Go's library and then converts to JSON. That differs from PyYAML:
`1e-3` is a number, `y` and `n` are booleans, dates and `1:30` stay text, `1.0` becomes the
integer 1, and keys become text.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, ClassVar

import yaml

from fedkeel import limits
from fedkeel.spec.extent import TooLarge, require_within_limits
from fedkeel.spec.surprises import as_key, surprises
from fedkeel.text import decoded, printable


class DocumentError(ValueError):
    """The file is not YAML or JSON that Kubernetes could take."""


_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": f"{_TRUE}|{_FALSE}",
    "int": r"[-+]?(0[xX]_*[0-9a-fA-F][0-9a-fA-F_]*|0[bB]_*[01][01_]*|0[oO]_*[0-7][0-7_]*|[0-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": "<<",
}
_TAG = "tag:yaml.org,2002:"
_MAX_INTEGER_BITS = 14_000
"""Python refuses to turn a longer integer into text."""
_SURPRISES_SHOWN = 20
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads scalars as kubectl does, and refuses a key that is given twice."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"({pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise DocumentError(f"line {line}: a key must be text, not a list or mapping")
            if key.value in seen and key.tag != _TAG + "merge":
                raise DocumentError(f"line {line}: {key.value!r} is given twice; remove one")
            seen.add(key.value)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping with text for keys, because a dict would take 1 and true for the same key."""
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)
        self.flatten_mapping(node)
        return {
            as_key(_to_json(self.construct_object(key), "", 0)): self.construct_object(value, deep)
            for key, value in node.value
        }


def _integer(_: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    text = node.value.replace("_", "")
    if re.fullmatch(r"[-+]?0[0-7]+", text):
        return int(text, 8)
    if text.lstrip("+-").isdigit():
        return int(text, 10)
    # Base 0 takes the base from a prefix such as 0x.
    return int(text, 0)


_Loader.add_constructor(_TAG + "int", _integer)
_Loader.add_constructor(_TAG + "bool", lambda _, node: node.value in _TRUE.split("|"))


def read_documents(data: bytes, warn: Callable[[int, str], None] | None = None, root: str = "") -> list[Any]:
    """Return the file's documents as JSON values, leaving out empty ones.

    `warn` is called with a line number and a message wherever YAML has changed what was typed in a config.
    `root` is for `--set`. The document is then a mapping of one value, and `root` is the path in a manifest
    at which that value belongs.
    """
    if len(data) > limits.MAX_MANIFEST_BYTES:
        raise DocumentError(f"it is larger than the limit of {limits.MAX_MANIFEST_BYTES // 2**20} MiB")
    try:
        documents, nodes = _parse(_decode(data))
        values = [_to_json(document, "", 0) for document in documents if document is not None]
        if warn:
            _warn_of_surprises(nodes, root, warn)
        return values
    except RecursionError:
        raise DocumentError(f"it nests deeper than the limit of {limits.MAX_MANIFEST_DEPTH}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise DocumentError(f"{line}not valid YAML: {error.problem}{_hint(error, _decode(data))}") from None
    except (DocumentError, TooLarge) as error:
        raise DocumentError(str(error)) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DocumentError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    except (AttributeError, TypeError, IndexError):
        # This is how PyYAML's constructors fail, as on `!!int [1]`.
        raise DocumentError("not valid YAML: a value does not fit its !!tag; remove the tag") from None


def _hint(error: yaml.MarkedYAMLError, text: str) -> str:
    if "'\\t'" in str(error.problem):
        return "; indent with spaces, not tabs"
    place = text.find("\N{NO-BREAK SPACE}")
    if place >= 0:
        line = len(text[: place + 1].splitlines())
        return f"; line {line} has a no-break space, so retype its spaces"
    return ""


def _decode(data: bytes) -> str:
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"line {line}: not UTF-8 text; save the file as UTF-8") from None


def _parse(text: str) -> tuple[list[Any], list[yaml.Node]]:
    """Parse JSON or YAML. Return the documents, and their YAML nodes, of which JSON has none."""
    try:
        # YAML 1.1 refuses some JSON, such as JSON indented with tabs.
        return [json.loads(text)], []
    except json.JSONDecodeError:
        require_within_limits(text)
    nodes = list(yaml.compose_all(text, _Loader))
    return [_Loader("").construct_document(node) for node in nodes], nodes


def _warn_of_surprises(nodes: list[yaml.Node], root: str, warn: Callable[[int, str], None]) -> None:
    loader = _Loader("")

    def read(scalar: yaml.ScalarNode) -> Any:
        return _to_json(loader.construct_object(scalar), "", 0)

    if root:
        nodes = [value for node in nodes if isinstance(node, yaml.MappingNode) for _, value in node.value]
    found = [surprise for node in nodes for surprise in surprises(node, root, read)]
    for line, text in found[:_SURPRISES_SHOWN]:
        warn(line, printable(text))
    rest = found[_SURPRISES_SHOWN:]
    if rest:
        line, _ = rest[0]
        warn(line, f"YAML changes {len(rest)} more of the keys and values that were typed")


def _to_json(value: Any, path: str, depth: int) -> Any:
    """Convert a parsed value to JSON as kubectl does. Raise DocumentError if JSON cannot hold it."""
    if depth > limits.MAX_MANIFEST_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        keys = [as_key(_to_json(key, path, depth)) for key in value]
        return {k: _to_json(v, f"{path}.{k}", depth + 1) for k, v in zip(keys, value.values(), strict=True)}
    if isinstance(value, list):
        return [_to_json(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**63 else value
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise DocumentError(f"{path.lstrip('.')}: the number is too long; put it in quotes")
    if value is None or isinstance(value, int) or (isinstance(value, str) and not _SURROGATE.search(value)):
        return value
    fix = "write the character itself, not its \\u escapes" if isinstance(value, str) else "put it in quotes"
    raise DocumentError(f"{path.lstrip('.')}: JSON cannot hold {value!r:.40}; {fix}")
