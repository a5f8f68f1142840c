"""The claims for the results and for site state. Both are named by the Federation's UID."""

from fedkeel.spec.schema import DEFAULT_STORAGE_SIZE, Claim, Federation
from fedkeel_operator.manifests.names import Object, child_name, metadata

STORE_PATH = "/var/lib/fedkeel/store"


def results_claim_name(federation: Federation) -> str:
    return child_name(federation, "results", federation.metadata.uid)


def results_claim(federation: Federation, annotations: dict[str, str]) -> Object:
    """It has no owner, so it outlives the Federation."""
    storage = federation.spec.storage
    meta = metadata(federation, results_claim_name(federation), owned=False)
    return _claim(meta | {"annotations": annotations}, storage, storage.size or DEFAULT_STORAGE_SIZE)


def state_claim(federation: Federation, site: str) -> Object | None:
    storage = federation.spec.site_claim
    name = child_name(federation, f"{site}-state", federation.metadata.uid)
    return _claim(metadata(federation, name, site), storage, storage.size) if storage else None


def _claim(meta: Object, storage: Claim, size: str) -> Object:
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    if storage.storage_class_name:
        spec["storageClassName"] = storage.storage_class_name
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}
