"""Derives a baseline from a federation: the spec in which one site trains alone, and all sites score.

A baseline differs in whose data it learns from, and in as little else as possible. It keeps the learner's
settings, the rounds, the early stopping, the server optimizer and a custom rule, because those are the recipe
for training. It drops what only serves to work with others, because a site alone would not pay for that.
"""

import re
from pathlib import Path
from typing import Any

from fedkeel.protocol.replicas import with_place
from fedkeel.spec.loader import validated
from fedkeel.spec.members import members
from fedkeel.spec.parties import Collaborator
from fedkeel.spec.schema import FederationSpec

_SUBFOLDER = re.compile(r"seed-[0-9]+|(seed-[0-9]+-)?alone-[-a-z0-9]+")
_OF_ROBUST_RULES = ("method", "trimFraction", "byzantine", "selected")
_OF_WORKING_TOGETHER = (
    "privacy",
    "secureAggregation",
    "compression",
    "participation.sampleFraction",
    "participation.minResults",
    "participation.closeAtFraction",
    "participation.groups",
    "evaluation.locallyTuned",
    "evaluation.crossSite",
    # Otherwise the other sites would score the model with local tensors that nobody has trained.
    "learner.localTensors",
)


def trainers_of(spec: FederationSpec) -> list[str]:
    return [site for site, member in members(spec).items() if "Train" in member.entry.tasks]


def alone(spec: FederationSpec, site: str) -> FederationSpec:
    """Return the spec in which only `site` trains. Raise ManifestError if that spec is past a limit."""
    document = _document(spec)
    for path in dropped_settings(spec):
        section, name = _place(document, path)
        del section[name]
    if spec.privacy:
        # It was privacy that froze the buffers.
        del document["aggregation"]["buffers"]
    document["collaborators"] = [
        derived for entry in spec.collaborators for derived in _entries_beside(site, entry)
    ]
    return validated(FederationSpec, document)


def dropped_settings(spec: FederationSpec) -> list[str]:
    """Return the paths of the settings that the spec has, and that its baselines do without."""
    paths = list(_OF_WORKING_TOGETHER)
    if spec.aggregation.method != "Custom":
        paths += [f"aggregation.{name}" for name in _OF_ROBUST_RULES]
    document = _document(spec)
    places = {path: _place(document, path) for path in paths}
    return [path for path, (section, name) in places.items() if name in section]


def subfolder(seed: int | None, site: str | None) -> str:
    """Name the folder, below the output, of the run with this seed in which this site trains alone."""
    parts = []
    if seed is not None:
        parts.append(f"seed-{seed}")
    if site is not None:
        parts.append(f"alone-{site}")
    return "-".join(parts)


def is_subfolder(folder: Path) -> bool:
    """Return whether the folder is named as `--seeds` and `--baselines` name theirs."""
    return bool(_SUBFOLDER.fullmatch(folder.name))


def _entries_beside(trainer: str, entry: Collaborator) -> list[dict[str, Any]]:
    """Return what becomes of an entry when only `trainer` trains. A site with no task left is left out."""
    document = entry.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    scoring = [task for task in entry.tasks if task != "Train"]
    sites = entry.site_names()
    if trainer not in sites:
        return [document | {"tasks": scoring}] if scoring else []
    if not entry.replicas:
        return [document]
    del document["replicas"]
    entries = []
    for index, site in enumerate(sites):
        tasks = entry.tasks if site == trainer else scoring
        if tasks:
            config = with_place(entry.config, index, len(sites))
            entries.append(document | {"name": site, "tasks": tasks, "config": config})
    return entries


def _document(spec: FederationSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def _place(document: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    """Return the section of the document that would hold a setting, and the setting's name in it."""
    section, _, name = path.rpartition(".")
    return (document.get(section, {}) if section else document), name
