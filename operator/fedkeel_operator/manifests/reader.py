"""A short-lived pod through which the results are read from their claim."""

from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.jobs import STORE_PATH
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.pods import pod_template

READER = "reader"
_LIFETIME_SECONDS = 6 * 3600
_INHERITED = (
    "affinity",
    "imagePullSecrets",
    "nodeSelector",
    "securityContext",
    "serviceAccountName",
    "tolerations",
)


def reader_pod(claim: Object, image: str, aggregator_spec: Object, node: str | None) -> Object:
    """It is placed, and pulls its image, as the aggregator does. `node` is where the claim is in use now."""
    meta = claim["metadata"]
    container = {
        "name": READER,
        "image": image,
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}},
    }
    mounts = {
        "fedkeel-store": (
            STORE_PATH,
            {"persistentVolumeClaim": {"claimName": meta["name"], "readOnly": True}},
        )
    }
    spec = {key: aggregator_spec[key] for key in _INHERITED if key in aggregator_spec}
    spec |= {"terminationGracePeriodSeconds": 1, "nodeName": node}
    labels = names.labels(meta["labels"][names.FEDERATION_LABEL], READER)
    pod = pod_template(container, mounts, labels, [{"spec": spec}])
    pod["metadata"] |= {
        "generateName": f"{meta['name'][:50].rstrip('-')}-{READER}-",
        "namespace": meta["namespace"],
    }
    return {"apiVersion": "v1", "kind": "Pod", **pod}
