"""The sites that a spec names, with `replicas` spelled out."""

from dataclasses import dataclass
from typing import Any

from fedkeel.spec.parties import Collaborator
from fedkeel.spec.schema import FederationSpec


@dataclass(frozen=True)
class Member:
    """One site, as the manifest describes it."""

    name: str
    index: int
    count: int
    config: dict[str, Any]
    entry: Collaborator
    """The entry of `collaborators` that the site comes from. All of an entry's replicas share it."""


def members(spec: FederationSpec) -> dict[str, Member]:
    """Every site by name, in name order: the order in which updates are combined."""
    found = {}
    for entry in spec.collaborators:
        config = spec.learner.config | entry.config
        for index, name in enumerate(entry.site_names()):
            found[name] = Member(name, index, entry.replicas or 1, config, entry)
    return dict(sorted(found.items()))
