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
    """A run whose results are stored, as its claim or ConfigMap describes it."""

    record: Object
    """The results claim, or the ConfigMap that names the results' URL."""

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
        return claims.run_id_in(self.annotation(claims.USER_ANNOTATION))

    @property
    def created_at(self) -> str:
        return str(self.record["metadata"]["creationTimestamp"])

    @property
    def is_readable(self) -> bool:
        return bool(self.url) or self.record["status"].get("phase") == "Bound"

    @property
    def outcome(self) -> claims.Outcome:
        """How the run ended. The phase is empty if no end was recorded."""
        return claims.Outcome.from_annotation(self.annotation(claims.OUTCOME_ANNOTATION))

    def annotation(self, key: str) -> str:
        return str(self.record["metadata"].get("annotations", {}).get(key, ""))

    def is_current_run_of(self, federation: Object | None) -> bool:
        if federation is None:
            return False
        # The spec is checked too, because a claim is annotated with its new user only when that run starts.
        is_named = federation["spec"].get("storage", {}).get("existingClaim") == self.name
        return is_named or self.annotation(claims.USER_ANNOTATION) == claims.identity_of(federation)


def stored_runs(kubectl: Kubectl, name: str) -> list[StoredRun]:
    """Return the runs that are stored under a Federation's name, oldest first."""
    labels = names.labels(name, names.AGGREGATOR)
    records = kubectl.find(CLAIMS, labels)
    # Ignore a failure to list ConfigMaps. A user whose runs are all in claims needs no such permission.
    with contextlib.suppress(click.ClickException):
        records += kubectl.find("configmaps", labels)
    found = [StoredRun(r) for r in records if holds_results(r) and "deletionTimestamp" not in r["metadata"]]
    return sorted(found, key=lambda run: run.created_at)


def pick_run(kubectl: Kubectl, name: str, wanted: str) -> StoredRun:
    """Return the one stored run whose runId, or whose name in `kubectl fedkeel runs`, is `wanted`."""
    found = [run for run in stored_runs(kubectl, name) if wanted and wanted in (run.name, run.run_id)]
    if not found:
        raise click.ClickException(f"{name} has no stored run {wanted!r}; see kubectl fedkeel runs {name}")
    if len(found) > 1:
        choices = " or ".join(run.name for run in found)
        raise click.ClickException(f"{len(found)} runs of {name} have the runId {wanted}; name {choices}")
    return found[0]
