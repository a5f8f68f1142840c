"""The CRD's rules for frozen fields. They all stand on the spec, because only there can they see `runId`."""

import re
from collections.abc import Iterator
from typing import TypeGuard, get_args, get_origin

from fedkeel.spec.fields import IS_NEW_RUN, Frozen, Section, unchanged
from fedkeel.spec.schema import FederationSpec
from fedkeel_operator.manifests.names import Object

_MESSAGE = "cannot change during a run; undo the edit, or change spec.runId too, which starts a new run"


def frozen_rules() -> list[Object]:
    # A fieldPath cannot reach into a list.
    return [
        {"rule": f"{IS_NEW_RUN} || ({rule})", "reason": "FieldValueForbidden"}
        | (
            {"message": f"{path} {_MESSAGE}"}
            if "[]" in path
            else {"message": _MESSAGE, "fieldPath": f".{path}"}
        )
        for path, rule in _rules(FederationSpec)
    ]


def frozen_paths() -> set[str]:
    return {path for path, _ in _rules(FederationSpec)}


def _rules(section: type[Section]) -> Iterator[tuple[str, str]]:
    """Each frozen field's path from `section`, and its rule with that section as `self`."""
    for field in section.model_fields.values():
        name, kind = str(field.alias), field.annotation
        if mark := next((mark for mark in field.metadata if isinstance(mark, Frozen)), None):
            yield name, mark.rule or unchanged(name)
        elif _is_section(kind):
            for path, rule in _rules(kind):
                yield f"{name}.{path}", _rebased(rule, f"self.{name}", f"oldSelf.{name}")
        elif get_origin(kind) is list and _is_section(entry := get_args(kind)[0]):
            for path, rule in _rules(entry):
                same = f"old.name != new.name || ({_rebased(rule, 'new', 'old')})"
                yield f"{name}[].{path}", f"self.{name}.all(new, oldSelf.{name}.all(old, {same}))"


def _is_section(kind: object) -> TypeGuard[type[Section]]:
    return isinstance(kind, type) and issubclass(kind, Section)


def _rebased(rule: str, new: str, old: str) -> str:
    return re.sub(r"\b(self|oldSelf)\b", lambda found: new if found[0] == "self" else old, rule)
