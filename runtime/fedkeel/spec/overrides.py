"""`--set PATH=VALUE`: edits a manifest's document before it is checked."""

import hashlib
import itertools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fedkeel.spec.documents import DocumentError, read_documents

_KEY = r"(?:\\\.|[^.\[\]])+"
_PATH = re.compile(rf"{_KEY}(?:\.{_KEY}|\[{_KEY}\])*")
_MAX_FOLDER_CHARS = 150


class BadOverride(ValueError):
    """The message quotes the override."""


@dataclass(frozen=True)
class Override:
    keys: tuple[str, ...]
    """From the document's root."""
    value: Any
    surprises: tuple[str, ...] = field(default=(), compare=False)
    """Where YAML has changed what was typed."""

    @classmethod
    def parse(cls, text: str) -> Self:
        path, equals, value = text.partition("=")
        if not (equals and _PATH.fullmatch(path := path.strip()) and value.strip()):
            raise BadOverride(
                f"{text!r:.80} is not PATH=VALUE, such as learner.learningRate=0.1; null removes a field"
            )
        keys = tuple(key.replace("\\.", ".") for key in re.findall(_KEY, path))
        keys = keys if keys[0] in ("spec", "metadata") else ("spec", *keys)
        surprises: list[str] = []
        try:
            # As a mapping's value, so that it is read as it would be in the file.
            documents = read_documents(
                f"value: {value}".encode(errors="surrogateescape"),
                lambda _, surprise: surprises.append(surprise),
                ".".join(keys),
            )
        except DocumentError as error:
            raise BadOverride(f"{text!r:.80}: {error}; text can be put in '\"quotes\"'") from None
        if len(documents) > 1 or list(documents[0]) != ["value"]:
            raise BadOverride(f"{text!r:.80} has not one value; text can be put in '\"quotes\"'")
        if value.count("#") > json.dumps(documents[0]).count("#"):
            raise BadOverride(f"{text!r:.80}: YAML drops what follows a #; put the text in '\"quotes\"'")
        return cls(keys, documents[0]["value"], tuple(surprises))

    @property
    def path(self) -> str:
        return ".".join(self.keys).removeprefix("spec.")

    def apply(self, document: dict[str, Any]) -> list[str]:
        """Return the paths that the document lacked, where no schema would catch a slip."""
        node: Any = document
        for depth, key in enumerate(self.keys):
            place = self._place(node, depth, key)
            is_there = isinstance(node, list) or node.get(place) is not None
            if depth < len(self.keys) - 1:
                if not is_there and self.value is None:
                    return [self.path]
                node[place] = node[place] if is_there else {}
                node = node[place]
        before, was_named = node[place] if is_there else None, is_there or place in node
        if self.value is not None:
            node[place] = json.loads(json.dumps(self.value))
        elif is_there:
            del node[place]
        return self._lacking(before, was_named, self._shared_config(document))

    def _lacking(self, before: Any, was_named: bool, shared: Collection[str]) -> list[str]:
        if not was_named and self.value is None:
            return [self.path]
        if not was_named and "config" in self.keys[:-1]:
            return [] if self.keys[4:] and self.keys[4] in shared else [self.path]
        if "config" in self.keys and isinstance(self.value, dict):
            known = {*(before if isinstance(before, dict) else ()), *shared}
            return [f"{self.path}.{key}" for key in self.value if key not in known]
        return []

    def _shared_config(self, document: dict[str, Any]) -> Collection[str]:
        """The keys of learner.config, if this sets a site's config, which is laid over it."""
        node: Any = document if self.keys[1:4:2] == ("collaborators", "config") else None
        for key in ("spec", "learner", "config"):
            node = node.get(key) if isinstance(node, dict) else None
        return node if isinstance(node, dict) else ()

    def _place(self, node: Any, depth: int, key: str) -> Any:
        parent = ".".join(self.keys[:depth])
        if isinstance(node, dict):
            return key
        if not isinstance(node, list):
            raise BadOverride(f"--set {self.path}: {parent} is {json.dumps(node):.40}, which has no fields")
        names = [entry.get("name") if isinstance(entry, dict) else None for entry in node]
        if key in names:
            return names.index(key)
        if key in map(str, range(len(node))):
            return int(key)
        named = "".join(f"{name}, " for name in names[:10] if name)
        advice = f"give {named}{'or ' * bool(named)}a number below {len(node)}, or set the whole list"
        raise BadOverride(f"--set {self.path}: {parent} has no entry {key!r}; {advice}")


def folder_name(name: str, overrides: Sequence[Override]) -> str:
    """One of its own for each experiment. More rounds only continue a run, so they share its folder."""
    named = [o for o in overrides if o.path not in ("rounds", "metadata.name")]
    if not _depend_on_order(named):
        named = sorted({o.keys: o for o in named}.values(), key=_label)
    exact = ",".join([name, *(f"{_label(o)}={shown(o.value)}" for o in named)])
    plain = re.sub(r"[^-\w.,=+]+", "_", exact.replace('"', "").replace(": ", "="), flags=re.ASCII)[
        :_MAX_FOLDER_CHARS
    ]
    return (
        exact
        if plain == exact
        else f"{plain}-{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:8]}"
    )


def _label(override: Override) -> str:
    return override.path.removeprefix("learner.")


def _depend_on_order(overrides: Sequence[Override]) -> bool:
    """One lies within another, or counts the entries of a list that another may change."""
    return any(
        inner.keys[: len(outer.keys)] == outer.keys != inner.keys or any(map(str.isdigit, inner.keys))
        for outer, inner in itertools.permutations(overrides, 2)
    )


def shown(value: Any) -> str:
    """As JSON, without the quotes where text cannot be taken for anything else."""
    is_word = isinstance(value, str) and value[:1].isalpha() and value not in ("true", "false", "null")
    return value if is_word else json.dumps(value, sort_keys=True, ensure_ascii=False)
