"""Builds the CRD's CEL rules for frozen fields, which cannot change during a run.

All the rules are attached to the spec itself, because only there can they see whether `runId` has changed.
"""

import re
from collections.abc import Iterator
from typing import TypeGuard, get_args, get_origin

from fedkeel.spec.fields import IS_NEW_RUN, Frozen, Section, unchanged
from fedkeel.spec.schema import FederationSpec
from fedkeel_operator.manifests.names import Object

_MESSAGE = "cannot change during a run; undo the edit, or change spec.runId too, which starts a new run"


def frozen_rules() -> list[Object]:
    return [_validation(path, rule) for path, rule in _rules(FederationSpec)]


def frozen_paths() -> set[str]:
    return {path for path, _ in _rules(FederationSpec)}


def _validation(path: str, rule: str) -> Object:
    validation = {"rule": f"{IS_NEW_RUN} || ({rule})", "reason": "FieldValueForbidden"}
    if "[]" in path:
        # A fieldPath cannot reach into a list, so the message names the field.
        return validation | {"message": f"{path} {_MESSAGE}"}
    return validation | {"message": _MESSAGE, "fieldPath": f".{path}"}


def _rules(section: type[Section]) -> Iterator[tuple[str, str]]:
    """Yield each frozen field's path from `section`, and its rule with that section as `self`."""
    for field in section.model_fields.values():
        name = str(field.alias)
        kind = field.annotation
        marks = [mark for mark in field.metadata if isinstance(mark, Frozen)]
        if marks:
            yield name, marks[0].rule or unchanged(name)
        elif _is_section(kind):
            for path, rule in _rules(kind):
                yield f"{name}.{path}", _rebased(rule, f"self.{name}", f"oldSelf.{name}")
        elif get_origin(kind) is list:
            yield from _list_rules(name, get_args(kind)[0])


def _list_rules(name: str, entry_type: object) -> Iterator[tuple[str, str]]:
    """Yield the rules for a list's entries. Each entry is compared with the old entry of the same name."""
    if not _is_section(entry_type):
        return
    for path, rule in _rules(entry_type):
        same = f"old.name != new.name || ({_rebased(rule, 'new', 'old')})"
        is_absent = f"!has(self.{name}) || !has(oldSelf.{name})"
        yield f"{name}[].{path}", f"{is_absent} || self.{name}.all(new, oldSelf.{name}.all(old, {same}))"


def _is_section(kind: object) -> TypeGuard[type[Section]]:
    return isinstance(kind, type) and issubclass(kind, Section)


def _rebased(rule: str, new: str, old: str) -> str:
    """Rewrite a rule so that it says `new` for `self`, and `old` for `oldSelf`."""
    return re.sub(r"\b(self|oldSelf)\b", lambda found: new if found[0] == "self" else old, rule)
