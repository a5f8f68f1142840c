"""Chooses the volume for the aggregator's scratch files, which lie in its pod's /tmp.

By default that is an emptyDir on the node's disk. The kubelet does not let an emptyDir fill up: it may evict
the pod instead. So the aggregator is told the pod's limit, and warns of a run that could exceed it.
"""

import contextlib

from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.storage import SCRATCH_LIMIT_VARIABLE
from fedkeel_operator.manifests.claims import claim_spec
from fedkeel_operator.manifests.names import AGGREGATOR, Object
from fedkeel_operator.manifests.pods import container_named

_VOLUME = "fedkeel-tmp"
_PATH = "/tmp"


def scratch_overlay(spec: FederationSpec) -> Object:
    """Return the overlay for the aggregator's pod. The user's `podTemplate` is merged after it."""
    storage = spec.storage
    if storage.scratch_size:
        # Each pod gets a claim of its own, which goes with it. Scratch files never outlive their process.
        template = {"spec": claim_spec(storage.storage_class_name, storage.scratch_size)}
        return {"spec": {"volumes": [{"name": _VOLUME, "ephemeral": {"volumeClaimTemplate": template}}]}}
    if _has_own_volume(spec.aggregator.pod_template):
        return {}
    # For a container without such a limit, the kubelet gives what its node can allocate.
    limit = {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}
    variable = {"name": SCRATCH_LIMIT_VARIABLE, "valueFrom": limit}
    return {"spec": {"containers": [{"name": AGGREGATOR, "env": [variable]}]}}


def _has_own_volume(template: Object) -> bool:
    """Say whether the user puts another volume at /tmp. A malformed template gives False."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        mounts = container_named(AGGREGATOR, template).get("volumeMounts", [])
        volumes = template["spec"].get("volumes", [])
        is_mounted_over = any(mount["mountPath"] == _PATH for mount in mounts)
        return is_mounted_over or any(volume["name"] == _VOLUME for volume in volumes)
    return False
