"""A short-lived pod through which the results are read from their claim or URL.

How to start it is noted on the claim, or on a ConfigMap that names the URL. Both outlive the Federation.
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
    image: str, aggregator_template: Object, finished: Object, credentials: Object
) -> dict[str, str]:
    """The reader is placed, admitted and pulled as the user arranged for the aggregator.

    `finished` is its whole pod, and `credentials` a container whose environment and mounted keys it needs.
    """
    volumes = _pick(aggregator_template, {"spec": {"volumes": None}}).get("spec", {}).get("volumes")
    files = [v for v in _entries(volumes) if credentials and v.keys() & {"secret", "configMap", "projected"}]
    mounts = [
        m
        for m in _entries(credentials.get("volumeMounts"))
        if any(m.get("name") == v.get("name") for v in files)
    ]
    from_the_chart = _pick(finished, {"spec": {"imagePullSecrets": None, "securityContext": None}})
    if isinstance(context := from_the_chart.get("spec", {}).get("securityContext"), dict):
        from_the_chart["spec"]["securityContext"] = dict.fromkeys(FIXED_IDS, DELETE) | context
    settings = {
        "image": image,
        "pod": _pick(aggregator_template, _INHERITED),
        "container": _pick(container_named(names.AGGREGATOR, aggregator_template), {"securityContext": None})
        | _pick(container_named(names.AGGREGATOR, finished), _INHERITED_BY_CONTAINER)
        | _pick(credentials, {"env": None, "envFrom": None}),
        "pulling": from_the_chart,
        "files": {"spec": {"volumes": files, "containers": [{"name": READER, "volumeMounts": mounts}]}}
        if files
        else {},
    }
    return {_ANNOTATION: json.dumps(settings, sort_keys=True)}


def holds_results(record: Object) -> bool:
    return _ANNOTATION in record["metadata"].get("annotations", {})


def reader_pod(claim: Object, node: str | None, image: str | None = None) -> Object:
    """`claim` may be a ConfigMap that names a URL. `node` is where the claim is in use now."""
    meta = claim["metadata"]
    settings = json.loads(meta["annotations"][_ANNOTATION])
    container = {
        "name": READER,
        "image": image or settings["image"],
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}},
    }
    source = {"persistentVolumeClaim": {"claimName": meta["name"], "readOnly": True}}
    spec = {
        "containers": [settings["container"] | {"name": READER}],
        "terminationGracePeriodSeconds": 1,
        "nodeName": node,
    }
    labels = names.labels(meta["labels"][names.FEDERATION_LABEL], READER)
    mounts = {} if "data" in claim else {"fedkeel-store": (STORE_PATH, source)}
    pod = pod_template(
        container,
        mounts,
        labels,
        [settings["pod"], *(settings.get(k, {}) for k in ("pulling", "files")), {"spec": spec}],
    )
    pod["metadata"] |= {
        "generateName": f"{meta['name'][:50].rstrip('-')}-{READER}-",
        "namespace": meta["namespace"],
    }
    return {"apiVersion": "v1", "kind": "Pod", **pod}


def _entries(value: Any) -> list[Object]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _pick(source: Any, wanted: Object) -> Object:
    """The parts of `source` that `wanted` names; None there takes the whole value."""
    if not isinstance(source, dict):
        return {}
    return {k: _pick(source[k], part) if part else source[k] for k, part in wanted.items() if k in source}
