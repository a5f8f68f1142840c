"""Finds the runs that are stored under a Federation's name, whether or not that still exists."""

import contextlib
from dataclasses import dataclass

import click

from fedkeel_operator.manifests import claims, names
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.reader import holds_results
from fedkeel_operator.plugin.kubectl import Kubectl

CLAIMS = "persistentvolumeclaims"


@dataclass(frozen=True)
class StoredRun:
    record: Object
    """Its claim, or the ConfigMap that names its URL."""

    @property
    def name(self) -> str:
        return str(self.record["metadata"]["name"])

    @property
    def url(self) -> str | None:
        url: str | None = self.record.get("data", {}).get("url")
        return url

    @property
    def place(self) -> str:
        return self.url or f"claim {self.name}"

    @property
    def labels(self) -> dict[str, str]:
        return names.labels(self.record["metadata"]["labels"][names.FEDERATION_LABEL], names.AGGREGATOR)

    @property
    def run_id(self) -> str:
        return claims.run_id_in(self.note(claims.USER_ANNOTATION))

    @property
    def created_at(self) -> str:
        return str(self.record["metadata"]["creationTimestamp"])

    @property
    def is_readable(self) -> bool:
        return bool(self.url) or self.record["status"].get("phase") == "Bound"

    def note(self, annotation: str) -> str:
        return str(self.record["metadata"].get("annotations", {}).get(annotation, ""))

    def is_current_run_of(self, federation: Object | None) -> bool:
        if federation is None:
            return False
        # The operator notes a claim's new user only once that starts to train.
        is_named = federation["spec"].get("storage", {}).get("existingClaim") == self.name
        return is_named or self.note(claims.USER_ANNOTATION) == claims.identity_of(federation)


def stored_runs(kubectl: Kubectl, name: str) -> list[StoredRun]:
    """Oldest first."""
    labels = names.labels(name, names.AGGREGATOR)
    records = kubectl.find(CLAIMS, labels)
    # Someone whose runs are all in claims needs no right to ConfigMaps.
    with contextlib.suppress(click.ClickException):
        records += kubectl.find("configmaps", labels)
    found = [StoredRun(r) for r in records if holds_results(r) and "deletionTimestamp" not in r["metadata"]]
    return sorted(found, key=lambda run: run.created_at)


def pick_run(kubectl: Kubectl, name: str, wanted: str) -> StoredRun:
    """By its runId, or by its name in the list."""
    found = [run for run in stored_runs(kubectl, name) if wanted and wanted in (run.name, run.run_id)]
    if not found:
        raise click.ClickException(f"{name} has no stored run {wanted!r}; see kubectl fedkeel runs {name}")
    if len(found) > 1:
        choices = " or ".join(run.name for run in found)
        raise click.ClickException(f"{len(found)} runs of {name} have the runId {wanted}; name {choices}")
    return found[0]
