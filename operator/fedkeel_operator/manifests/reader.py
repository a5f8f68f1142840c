"""Builds the reader: a short-lived pod through which the plugin reads results from their claim or URL.

The reader's settings are kept in an annotation on the claim, or on the ConfigMap that names the URL,
because those outlive the Federation.
"""

import json
from typing import Any

from fedkeel.spec.pods import FIXED_IDS
from fedkeel.spec.schema import GROUP
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.claims import STORE_PATH
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.pods import DELETE, container_named, pod_template

READER = "reader"
_ANNOTATION = f"{GROUP}/reader"
_LIFETIME_SECONDS = 6 * 3600
_INHERITED = {
    "metadata": {"labels": None, "annotations": None},
    "spec": dict.fromkeys(
        (
            "affinity",
            "imagePullSecrets",
            "nodeSelector",
            "securityContext",
            "serviceAccountName",
            "tolerations",
        )
    ),
}
_INHERITED_BY_CONTAINER = {"imagePullPolicy": None, "resources": {"limits": {"cpu": None, "memory": None}}}


def reader_annotations(
    image: str, user_template: Object, merged_template: Object, credentials: Object
) -> dict[str, str]:
    """Record the settings that let a reader be scheduled, admitted and pulled just as the aggregator is.

    `user_template` is the aggregator's `podTemplate`, and `merged_template` is its whole pod.
    `credentials` is the container whose environment and mounted files give access to the object store.
    It is empty for results in a claim.
    """
    container = _pick(container_named(names.AGGREGATOR, user_template), {"securityContext": None})
    container |= _pick(container_named(names.AGGREGATOR, merged_template), _INHERITED_BY_CONTAINER)
    container |= _pick(credentials, {"env": None, "envFrom": None})
    settings = {
        "image": image,
        "pod": _pick(user_template, _INHERITED),
        "container": container,
        "pulling": _chart_overlay(merged_template),
        "files": _credential_files_overlay(user_template, credentials),
    }
    return {_ANNOTATION: json.dumps(settings, sort_keys=True)}


def holds_results(record: Object) -> bool:
    return _ANNOTATION in record["metadata"].get("annotations", {})


def reader_pod(claim: Object, node: str | None, image: str | None = None) -> Object:
    """Build the reader for a results claim, or for a ConfigMap that names a URL.

    `node` is the node on which the claim is in use, if it is.
    """
    meta = claim["metadata"]
    settings = json.loads(meta["annotations"][_ANNOTATION])
    container = {
        "name": READER,
        "image": image or settings["image"],
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}},
    }
    mounts = {}
    is_config_map = "data" in claim
    if not is_config_map:
        source = {"persistentVolumeClaim": {"claimName": meta["name"], "readOnly": True}}
        mounts["fedkeel-store"] = (STORE_PATH, source)
    spec = {
        "containers": [settings["container"] | {"name": READER}],
        "terminationGracePeriodSeconds": 1,
        "nodeName": node,
    }
    overlays = [settings["pod"], settings.get("pulling", {}), settings.get("files", {}), {"spec": spec}]
    labels = names.labels(meta["labels"][names.FEDERATION_LABEL], READER)
    pod = pod_template(container, mounts, labels, overlays)
    pod["metadata"] |= {
        "generateName": f"{meta['name'][:50].rstrip('-')}-{READER}-",
        "namespace": meta["namespace"],
    }
    return {"apiVersion": "v1", "kind": "Pod", **pod}


def _chart_overlay(merged_template: Object) -> Object:
    """Return the pull secrets and the security context, to which the chart's settings may have added."""
    overlay = _pick(merged_template, {"spec": {"imagePullSecrets": None, "securityContext": None}})
    context = overlay.get("spec", {}).get("securityContext")
    if isinstance(context, dict):
        # A user or group ID that the aggregator's pod lacks, as on OpenShift, is removed from the reader too.
        overlay["spec"]["securityContext"] = dict.fromkeys(FIXED_IDS, DELETE) | context
    return overlay


def _credential_files_overlay(user_template: Object, credentials: Object) -> Object:
    """Return the user's volumes that may hold keys for the object store, with their mounts."""
    if not credentials:
        return {}
    spec = _pick(user_template, {"spec": {"volumes": None}}).get("spec", {})
    sources = {"secret", "configMap", "projected"}
    volumes = [volume for volume in _entries(spec.get("volumes")) if volume.keys() & sources]
    if not volumes:
        return {}
    volume_names = [volume.get("name") for volume in volumes]
    all_mounts = _entries(credentials.get("volumeMounts"))
    mounts = [mount for mount in all_mounts if mount.get("name") in volume_names]
    return {"spec": {"volumes": volumes, "containers": [{"name": READER, "volumeMounts": mounts}]}}


def _entries(value: Any) -> list[Object]:
    """Return the mappings in a list from a user's template, which may be malformed."""
    if not isinstance(value, list):
        return []
    return [entry for entry in value if isinstance(entry, dict)]


def _pick(source: Any, wanted: Object) -> Object:
    """Return the parts of `source` that `wanted` names. None in `wanted` takes the whole value."""
    if not isinstance(source, dict):
        return {}
    picked: Object = {}
    for key, parts in wanted.items():
        if key not in source:
            continue
        if parts:
            picked[key] = _pick(source[key], parts)
        else:
            picked[key] = source[key]
    return picked
