"""Merges a user's `podTemplate` into the pods that fedkeel builds."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from fedkeel.spec.pods import Mounts, restricted_pod
from fedkeel_operator.manifests.names import Object

DELETE = {"$patch": "delete"}
"""The value with which an overlay removes a key.

Null cannot be used for that, because `kubectl apply` drops nulls and `kubectl create` keeps them.
"""
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}


def pod_template(
    container: Object,
    mounts: Mounts,
    labels: Mapping[str, str],
    overlays: Sequence[Object],
) -> Object:
    """Build a restricted pod around one container, and merge the overlays into it in order."""
    template = restricted_pod(container, mounts)
    # Our labels come last, because the Service and the NetworkPolicy select by them.
    for overlay in (*overlays, {"metadata": {"labels": dict(labels)}}):
        template = _merge(template, overlay)
    return template


def default_resources(name: str, defaults: Object, overlays: Sequence[Object]) -> Object:
    """Return the default resources of container `name`.

    A resource that the user has requested gets no default limit, which could lie below that request.
    """
    sized: set[str] = set()
    for overlay in overlays:
        with contextlib.suppress(AttributeError, TypeError):
            sized.update(container_named(name, overlay).get("resources", {}).get("requests", ()))
    limits = {
        resource: amount for resource, amount in defaults.get("limits", {}).items() if resource not in sized
    }
    resources = {"requests": defaults.get("requests", {})}
    if limits:
        resources["limits"] = limits
    return resources


def container_named(name: str, template: Object) -> Object:
    """Return the template's container of this name, or an empty dict.

    A malformed template also gives an empty dict, and is left for the API server to reject.
    """
    spec = template.get("spec")
    found = spec.get("containers") if isinstance(spec, dict) else None
    if not isinstance(found, list):
        return {}
    return next((c for c in found if isinstance(c, dict) and c.get("name") == name), {})


def _merge(base: Any, overlay: Any, field: str = "") -> Any:
    """Merge `overlay` into `base`. Mappings and the lists in _MERGE_KEYS merge, and other values replace."""
    if isinstance(overlay, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for name, value in overlay.items():
            if value == DELETE:
                merged.pop(name, None)
            elif value is not None:
                merged[name] = _merge(merged.get(name), value, name)
        return merged
    key = _MERGE_KEYS.get(field)
    if key and _is_keyed(base, key) and _is_keyed(overlay, key):
        entries = {entry[key]: entry for entry in base}
        for entry in overlay:
            if field in ("env", "volumes", "volumeMounts"):
                # Replace the whole entry, because a variable or a volume has exactly one source.
                entries[entry[key]] = entry
            else:
                entries[entry[key]] = _merge(entries.get(entry[key]), entry)
        return list(entries.values())
    return overlay


def _is_keyed(entries: Any, key: str) -> bool:
    return isinstance(entries, list) and all(
        isinstance(entry, dict) and isinstance(entry.get(key), str | int) for entry in entries
    )
