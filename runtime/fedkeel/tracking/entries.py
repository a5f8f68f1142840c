"""Turns a run's history and settings into the names and values that MLflow accepts."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedkeel.reports.figures import figures_of
from fedkeel.reports.runs import flattened
from fedkeel.spec.schema import Federation, FederationSpec
from fedkeel.storage.history import DatedLine
from fedkeel.text import printable
from fedkeel.tracking.redaction import redacted

MAX_SITES = 20
"""A round with more sites sends only the figures of all sites together."""

_MAX_KEY_CHARS = 230
"""MLflow allows 250, and the tag of a changed setting adds a prefix."""
_MAX_VALUE_CHARS = 6000
_FOREIGN_IN_KEY = re.compile(r"[^/\w.\- ]")
_NOT_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("storage", "aggregator", "suspend", "ttl_seconds_after_finished"), True),
    "learner": {"job_labels", "state_storage"},
    "collaborators": {"__all__": {"job_labels"}},
}
"""The fields that say where a run is, and not what it does. The store has no pod templates to leave out."""


def run_name(federation: Federation, output: Path | None) -> str:
    """Name a run after its Federation, and after what tells it from the Federation's other runs."""
    name = federation.metadata.name
    detail = output.name if output else federation.spec.run_id
    if not detail:
        return name
    settings = _settings_of(federation.spec)
    if redacted(settings) != settings:
        # A folder that is named after its `--set` options may spell the secret out.
        detail = detail.partition(",")[0]
    return printable(detail if detail.startswith(name) else f"{name}/{detail}")[:_MAX_KEY_CHARS]


def metrics_of(dated: DatedLine) -> Iterator[dict[str, Any]]:
    """Yield a round's metrics. They are the same whenever they are sent, so MLflow drops a repeat."""
    line = dated.line
    shows_sites = max(len(line.sites), len(line.site_epsilons or {})) <= MAX_SITES
    for figure in figures_of(line):
        if figure.value is None or (figure.site and not shows_sites):
            continue
        name = f"{figure.task}/{figure.metric}"
        key = _key(f"sites/{figure.site}/{name}" if figure.site else name)
        yield {"key": key, "value": figure.value, "step": line.round, "timestamp": milliseconds(dated.time)}


def parameters_of(stored_spec: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings with their defaults, so that runs can be compared in any of them."""
    settings = _settings_of(FederationSpec.model_validate(stored_spec))
    parameters = {}
    for path, value in flattened(redacted(settings), ""):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        parameters[_key(re.sub(r"^([\w.]+)\[([-\w]+)\]", r"\1.\2", path))] = _value(text)
    return parameters


def tag_value(text: str) -> str:
    return _value(redacted(text))


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _settings_of(spec: FederationSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", by_alias=True, exclude=_NOT_SETTINGS)


def _key(name: str) -> str:
    """Return the name, or else the nearest that MLflow allows, with a digest that keeps it distinct."""
    parts = _FOREIGN_IN_KEY.sub("_", name).split("/")
    # MLflow also refuses a name that is not a plain relative path.
    allowed = "/".join(part if part.strip(".") else "_" for part in parts)
    if allowed == name and len(name) <= _MAX_KEY_CHARS:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{allowed[: _MAX_KEY_CHARS - len(digest) - 1]}-{digest}"


def _value(text: str) -> str:
    return printable(text)[:_MAX_VALUE_CHARS]
