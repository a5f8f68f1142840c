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
_NOT_IN_FOLDER_NAME = re.compile(r"rounds|metadata\.name|tracking(\..*)?")


class BadOverride(ValueError):
    """A `--set` cannot be parsed or applied. The message quotes it."""


@dataclass(frozen=True)
class Override:
    """One `--set`: where in the manifest it applies, and the value. A value of None removes the field."""

    keys: tuple[str, ...]
    """The keys that lead to the field from the document's root."""
    value: Any
    surprises: tuple[str, ...] = field(default=(), compare=False)
    """A warning for each place where YAML has changed what was typed."""

    @classmethod
    def parse(cls, text: str) -> Self:
        path, equals, value = text.partition("=")
        path = path.strip()
        if not (equals and _PATH.fullmatch(path) and value.strip()):
            raise BadOverride(
                f"{text!r:.80} is not PATH=VALUE, such as learner.learningRate=0.1; null removes a field"
            )
        keys = tuple(key.replace("\\.", ".") for key in re.findall(_KEY, path))
        if keys[0] not in ("spec", "metadata"):
            keys = ("spec", *keys)
        surprises: list[str] = []
        try:
            # The text is parsed as a mapping's value, so that it means what it would mean in the file.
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
        """Edit the document, and return the paths that it lacked and that may be typos.

        The schema catches most typos. It cannot catch a new key in a config, or the removal of a field that
        is not there, so those are the paths returned.
        """
        *parents, last = self.keys
        node: Any = document
        for depth, key in enumerate(parents):
            place = self._subscript(node, depth, key)
            if not _has_value(node, place):
                if self.value is None:
                    return [self.path]
                node[place] = {}
            node = node[place]
        place = self._subscript(node, len(parents), last)
        had_value = _has_value(node, place)
        before = node[place] if had_value else None
        was_named = had_value or place in node
        if self.value is not None:
            node[place] = json.loads(json.dumps(self.value))
        elif had_value:
            del node[place]
        return self._unknown_paths(before, was_named, self._shared_config(document))

    def _unknown_paths(self, before: Any, was_named: bool, shared: Collection[str]) -> list[str]:
        if not was_named and self.value is None:
            return [self.path]
        if not was_named and "config" in self.keys[:-1]:
            # In spec.collaborators.NAME.config.KEY, a KEY that learner.config has is no typo.
            is_shared = len(self.keys) > 4 and self.keys[4] in shared
            return [] if is_shared else [self.path]
        if "config" in self.keys and isinstance(self.value, dict):
            known = set(shared)
            if isinstance(before, dict):
                known.update(before)
            return [f"{self.path}.{key}" for key in self.value if key not in known]
        return []

    def _shared_config(self, document: dict[str, Any]) -> Collection[str]:
        """Return the keys of learner.config if this sets a site's config, which is laid over it."""
        sets_site_config = len(self.keys) > 3 and self.keys[1] == "collaborators" and self.keys[3] == "config"
        if not sets_site_config:
            return ()
        node: Any = document
        for key in ("spec", "learner", "config"):
            node = node.get(key) if isinstance(node, dict) else None
        return node if isinstance(node, dict) else ()

    def _subscript(self, node: Any, depth: int, key: str) -> Any:
        """Return the subscript that `key` means in `node`. In a list, it is an entry's name or number."""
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
        choices = f"a number below {len(node)}"
        named = ", ".join(str(name) for name in names[:10] if name)
        if named:
            choices = f"{named}, or {choices}"
        advice = f"give {choices}, or set the whole list"
        raise BadOverride(f"--set {self.path}: {parent} has no entry {key!r}; {advice}")


def _has_value(node: Any, place: Any) -> bool:
    return isinstance(node, list) or node.get(place) is not None


def folder_name(name: str, overrides: Sequence[Override]) -> str:
    """Name the default output folder after the federation and its overrides, so each experiment has its own.

    `rounds` is left out, because more rounds only continue a run. So is `tracking`, which changes no run.
    If the name has to be cleaned or cut, a hash keeps it distinct.
    """
    named = [override for override in overrides if not _NOT_IN_FOLDER_NAME.fullmatch(override.path)]
    if not _order_matters(named):
        last_for_each_field = {override.keys: override for override in named}
        named = sorted(last_for_each_field.values(), key=_label)
    settings = [f"{_label(override)}={shown(override.value)}" for override in named]
    exact = ",".join([name, *settings])
    plain = exact.replace('"', "").replace(": ", "=")
    plain = re.sub(r"[^-\w.,=+]+", "_", plain, flags=re.ASCII)[:_MAX_FOLDER_CHARS]
    if plain == exact:
        return exact
    digest = hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:8]
    return f"{plain}-{digest}"


def _label(override: Override) -> str:
    return override.path.removeprefix("learner.")


def _order_matters(overrides: Sequence[Override]) -> bool:
    """Return whether the overrides might give another manifest in another order.

    They might if one lies within another, or picks by number from a list that another may change.
    """
    for outer, inner in itertools.permutations(overrides, 2):
        lies_within = inner.keys != outer.keys and inner.keys[: len(outer.keys)] == outer.keys
        if lies_within or any(key.isdigit() for key in inner.keys):
            return True
    return False


def shown(value: Any) -> str:
    """Format a value as JSON, but leave the quotes off text that cannot be taken for anything else."""
    is_word = isinstance(value, str) and value[:1].isalpha() and value not in ("true", "false", "null")
    return value if is_word else json.dumps(value, sort_keys=True, ensure_ascii=False)
