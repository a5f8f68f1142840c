"""Builds the objects in which a run keeps things: the results claim or URL, and the sites' claims.

Each run has its own. An identity, which is NAME/UID or NAME/UID/RUN-ID, names one run of one Federation.
"""

from dataclasses import dataclass
from typing import Self

from fedkeel.spec.schema import GROUP, Federation
from fedkeel.spec.storage import DEFAULT_STORAGE_SIZE
from fedkeel_operator.manifests.names import Object, child_name, digest, metadata, run_key

STORE_PATH = "/var/lib/fedkeel/store"
ORIGIN_ANNOTATION = f"{GROUP}/origin"
"""The identity under which the run began. A Federation that continues it finds the sites' claims by this."""
USER_ANNOTATION = f"{GROUP}/used-by"
"""The identity under which the results were last used."""
OUTCOME_ANNOTATION = f"{GROUP}/outcome"
"""How the run ended, as an `Outcome`. The results have this annotation only once the run has ended."""


@dataclass(frozen=True)
class Outcome:
    """How a run ended: the phase and the message of its last status."""

    phase: str
    message: str

    def to_annotation(self) -> str:
        return f"{self.phase}: {self.message}"

    @classmethod
    def from_annotation(cls, text: str) -> Self:
        """Parse "PHASE: MESSAGE". An empty text gives an empty phase.

        The annotation is the only record of the outcome that outlives the Federation. Its format is public.
        """
        phase, _, message = text.partition(": ")
        return cls(phase, message)


def identity(federation: Federation) -> str:
    """Return the identity of the Federation's current run."""
    return f"{federation.metadata.name}/{run_key(federation)}"


def identity_of(body: Object) -> str:
    """Return the same as `identity`, for a Federation as the API server has it. Its spec may be invalid."""
    meta = body["metadata"]
    return "/".join(filter(None, (meta["name"], meta["uid"], body["spec"].get("runId"))))


def name_in(identity: str) -> str:
    return identity.partition("/")[0]


def run_id_in(identity: str) -> str:
    _, _, key = identity.partition("/")
    _, _, run_id = key.partition("/")
    return run_id


def last_user(results: Object) -> str | None:
    found: str | None = results["metadata"].get("annotations", {}).get(USER_ANNOTATION)
    return found


def results_claim_name(federation: Federation) -> str:
    """Return the name of the results claim or, for a run at a URL, of the ConfigMap that holds the URL."""
    return federation.spec.storage.existing_claim or child_name(federation, "results", run_key(federation))


def is_the_users_own(results: Object) -> bool:
    """Say whether a user brought this claim as `existingClaim`.

    The name of a claim that the operator made ends in a digest of its origin.
    """
    meta = results["metadata"]
    name, _, key = meta["annotations"][ORIGIN_ANNOTATION].partition("/")
    return not meta["name"].endswith(digest(name, "results", key))


def results_url(federation: Federation) -> str | None:
    """Return the run's own prefix under `spec.storage.url`, or None if the run uses a claim."""
    url = federation.spec.storage.url
    if not url:
        return None
    return f"{url.rstrip('/')}/{identity(federation).replace('/', '-')}"


def results(federation: Federation, origin: str, annotations: dict[str, str]) -> Object:
    """Build the results claim or, for a run at a URL, the ConfigMap that holds the URL."""
    storage = federation.spec.storage
    meta = _metadata(federation, results_claim_name(federation), None, origin)
    meta["annotations"] |= {USER_ANNOTATION: identity(federation), **annotations}
    if url := results_url(federation):
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": {"url": url}}
    return _claim(meta, storage.storage_class_name, storage.size or DEFAULT_STORAGE_SIZE)


def state_claim(federation: Federation, origin: str, site: str) -> Object | None:
    """Build a site's claim, if sites have one. It is named after the Federation that began the run."""
    storage = federation.spec.site_claim
    if storage is None:
        return None
    original_name, _, key = origin.partition("/")
    original_meta = federation.metadata.model_copy(update={"name": original_name})
    original = federation.model_copy(update={"metadata": original_meta})
    meta = _metadata(federation, child_name(original, f"{site}-state", key), site, origin)
    return _claim(meta, storage.storage_class_name, storage.size)


def _metadata(federation: Federation, name: str, site: str | None, origin: str) -> Object:
    """Build a claim's metadata. Unless the reclaim policy is Delete, it has no owner, and so is kept."""
    meta = metadata(federation, name, site, owned=federation.spec.storage.reclaim_policy == "Delete")
    return meta | {"annotations": {ORIGIN_ANNOTATION: origin}}


def claim_spec(storage_class_name: str | None, size: str) -> Object:
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    if storage_class_name:
        spec["storageClassName"] = storage_class_name
    return spec


def _claim(meta: Object, storage_class_name: str | None, size: str) -> Object:
    spec = claim_spec(storage_class_name, size)
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}
