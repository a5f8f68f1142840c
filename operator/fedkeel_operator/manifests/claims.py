"""Where a run keeps things: the results claim or URL, and the sites' claims. Each run has its own."""

from fedkeel.spec.schema import GROUP, Federation
from fedkeel.spec.storage import DEFAULT_STORAGE_SIZE
from fedkeel_operator.manifests.names import Object, child_name, digest, metadata, run_key

STORE_PATH = "/var/lib/fedkeel/store"
ORIGIN_ANNOTATION = f"{GROUP}/origin"
"""The identity under which the run began. A Federation that continues it finds the sites' claims by this."""
USER_ANNOTATION = f"{GROUP}/used-by"
"""The identity under which the results were last used."""
OUTCOME_ANNOTATION = f"{GROUP}/outcome"
"""PHASE: MESSAGE, on the results of a run that has ended."""


def identity(federation: Federation) -> str:
    """NAME/UID, or NAME/UID/RUN-ID."""
    return f"{federation.metadata.name}/{run_key(federation)}"


def identity_of(body: Object) -> str:
    """The same for a Federation as the API server has it, whose spec may be invalid."""
    meta = body["metadata"]
    return "/".join(filter(None, (meta["name"], meta["uid"], body["spec"].get("runId"))))


def run_id_in(identity: str) -> str:
    return identity.partition("/")[2].partition("/")[2]


def last_user(results: Object) -> str | None:
    found: str | None = results["metadata"].get("annotations", {}).get(USER_ANNOTATION)
    return found


def results_claim_name(federation: Federation) -> str:
    """With a URL, this names the ConfigMap that says where the results are."""
    return federation.spec.storage.existing_claim or child_name(federation, "results", run_key(federation))


def is_the_users_own(results: Object) -> bool:
    """Whether someone brought this claim as `existingClaim`. The operator names its own by their origin."""
    meta = results["metadata"]
    name, _, key = meta["annotations"][ORIGIN_ANNOTATION].partition("/")
    return not meta["name"].endswith(digest(name, "results", key))


def results_url(federation: Federation) -> str | None:
    url = federation.spec.storage.url
    return url and f"{url.rstrip('/')}/{identity(federation).replace('/', '-')}"


def results(federation: Federation, origin: str, annotations: dict[str, str]) -> Object:
    storage = federation.spec.storage
    meta = _metadata(federation, results_claim_name(federation), None, origin)
    meta["annotations"] |= {USER_ANNOTATION: identity(federation), **annotations}
    if url := results_url(federation):
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": {"url": url}}
    return _claim(meta, storage.storage_class_name, storage.size or DEFAULT_STORAGE_SIZE)


def state_claim(federation: Federation, origin: str, site: str) -> Object | None:
    if (storage := federation.spec.site_claim) is None:
        return None
    name, _, key = origin.partition("/")
    first = federation.model_copy(update={"metadata": federation.metadata.model_copy(update={"name": name})})
    meta = _metadata(federation, child_name(first, f"{site}-state", key), site, origin)
    return _claim(meta, storage.storage_class_name, storage.size)


def _metadata(federation: Federation, name: str, site: str | None, origin: str) -> Object:
    """With no owner, it outlives the Federation."""
    meta = metadata(federation, name, site, owned=federation.spec.storage.reclaim_policy == "Delete")
    return meta | {"annotations": {ORIGIN_ANNOTATION: origin}}


def _claim(meta: Object, storage_class_name: str | None, size: str) -> Object:
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    if storage_class_name:
        spec["storageClassName"] = storage_class_name
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}
