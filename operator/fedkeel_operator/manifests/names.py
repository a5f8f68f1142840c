"""The names, labels and ownership of the objects that the operator makes."""

import hashlib
import json
import re
from typing import Any

from fedkeel.limits import MAX_PODS
from fedkeel.spec.fields import MAX_NAME_CHARS
from fedkeel.spec.schema import API_VERSION, GROUP, KIND, Federation

Object = dict[str, Any]

FEDERATION_LABEL = f"{GROUP}/federation"
CONSORTIUM_LABEL = f"{GROUP}/consortium"
SITE_LABEL = f"{GROUP}/site"
POD_LABEL = f"{GROUP}/pod"
"""In a site of several pods, this tells the first pod from the others. The others' Job has it too."""
FIRST = "first"
OTHER = "other"
KEPT_LABEL = f"{GROUP}/kept"
"""Marks a pod that has ended, and that is kept for its log after its Job has been replaced."""
APP_LABEL = "app.kubernetes.io/name"
COMPONENT_LABEL = "app.kubernetes.io/component"
APP = "fedkeel"
AGGREGATOR = "aggregator"
COLLABORATOR = "collaborator"
GATEWAY = "gateway"

_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_DIGEST_CHARS = 8


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:_DIGEST_CHARS]


def child_name(federation: Federation, role: str, *unique_to: object, max_chars: int = MAX_NAME_CHARS) -> str:
    """Return NAME-ROLE-DIGEST, shortened to be a valid name for any kind of object.

    The digest keeps role `c` of Federation `a-b` apart from role `b-c` of Federation `a`.
    """
    name = federation.metadata.name
    readable = f"{name.replace('.', '-')}-{role}"
    if not name[0].isalpha():
        # A Service's name has to start with a letter.
        readable = f"f{readable}"
    shortened = readable[: max_chars - _DIGEST_CHARS - 1].rstrip("-")
    return f"{shortened}-{digest(name, role, *unique_to)}"


def run_key(federation: Federation) -> str:
    """Return UID or UID/RUN-ID, which tells a run from every other under the same Federation name."""
    return "/".join(filter(None, (federation.metadata.uid, federation.spec.run_id)))


def plain_name(federation: Federation, role: str) -> str:
    """Return NAME-ROLE for an object whose name people type. If that is invalid, use `child_name`."""
    plain = f"{federation.metadata.name}-{role}"
    return plain if _SERVICE_NAME.fullmatch(plain) else child_name(federation, role)


def aggregator_name(federation: Federation) -> str:
    """Return the name of the aggregator's Job, Service and NetworkPolicy."""
    return plain_name(federation, AGGREGATOR)


def other_pods_name(federation: Federation, site: str) -> str:
    """Return the name of the Job of a site's other pods, and of the site's Service and NetworkPolicy."""
    # The hostname of an Indexed Job's pod is JOB-INDEX, which has to be a valid name too.
    return child_name(federation, f"{site}-pods", max_chars=MAX_NAME_CHARS - len(f"-{MAX_PODS}"))


def labels(federation_name: str, component: str, site: str | None = None) -> dict[str, str]:
    found = {APP_LABEL: APP, COMPONENT_LABEL: component, FEDERATION_LABEL: federation_name}
    if site:
        found[SITE_LABEL] = site
    return found


def gateway_labels(consortium: str) -> dict[str, str]:
    return {APP_LABEL: APP, COMPONENT_LABEL: GATEWAY, CONSORTIUM_LABEL: consortium}


def metadata(federation: Federation, name: str, site: str | None = None, *, owned: bool = True) -> Object:
    """Build a child's metadata.

    The Federation's own labels are not copied. A GitOps tool would take children with its labels for
    objects that have been removed from git.
    """
    meta = federation.metadata
    component = COLLABORATOR if site else AGGREGATOR
    result: Object = {"name": name, "namespace": meta.namespace, "labels": labels(meta.name, component, site)}
    if owned:
        result["ownerReferences"] = [owner_reference(federation)]
    return result


def owner_reference(federation: Federation) -> Object:
    meta = federation.metadata
    return {"apiVersion": API_VERSION, "kind": KIND, "name": meta.name, "uid": meta.uid, "controller": True}


def is_owned(child: Object, federation: Federation) -> bool:
    owners = child["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == federation.metadata.uid for owner in owners)
