"""The claims for the results and for site state. Both are named by the Federation's UID."""

from fedkeel.spec.schema import GROUP, Federation, StateStorage, Storage
from fedkeel_operator.manifests.names import Object, child_name, metadata

IMAGE_ANNOTATION = f"{GROUP}/image"
"""An image that can read the results, for when the Federation is gone."""


def results_claim_name(federation: Federation) -> str:
    return child_name(federation, "results", federation.metadata.uid)


def results_claim(federation: Federation, image: str) -> Object:
    """It has no owner, so it outlives the Federation."""
    meta = metadata(federation, results_claim_name(federation), owned=False)
    return _claim(meta | {"annotations": {IMAGE_ANNOTATION: image}}, federation.spec.storage)


def state_claim(federation: Federation, site: str) -> Object | None:
    storage = federation.spec.learner.state_storage
    name = child_name(federation, f"{site}-state", federation.metadata.uid)
    return _claim(metadata(federation, name, site), storage) if storage else None


def _claim(meta: Object, storage: Storage | StateStorage) -> Object:
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage.size}}}
    if storage.storage_class_name:
        spec["storageClassName"] = storage.storage_class_name
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}
