"""The names, labels and ownership of a Federation's children."""

import hashlib
import json
import re
from typing import Any

from fedkeel.spec.fields import MAX_NAME_CHARS
from fedkeel.spec.schema import API_VERSION, GROUP, KIND, Federation

Object = dict[str, Any]

FEDERATION_LABEL = f"{GROUP}/federation"
SITE_LABEL = f"{GROUP}/site"
KEPT_LABEL = f"{GROUP}/kept"
"""On a pod that has ended, and is kept for its log after its Job has been replaced."""
APP_LABEL = "app.kubernetes.io/name"
COMPONENT_LABEL = "app.kubernetes.io/component"
APP = "fedkeel"
AGGREGATOR = "aggregator"
COLLABORATOR = "collaborator"

_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_DIGEST_CHARS = 8


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:_DIGEST_CHARS]


def child_name(federation: Federation, role: str, *unique_to: object) -> str:
    """NAME-ROLE-DIGEST, fit for any kind. The digest keeps `a-b`'s `c` apart from `a`'s `b-c`."""
    name = federation.metadata.name
    readable = f"{'' if name[0].isalpha() else 'f'}{name.replace('.', '-')}-{role}"
    return f"{readable[: MAX_NAME_CHARS - _DIGEST_CHARS - 1].rstrip('-')}-{digest(name, role, *unique_to)}"


def run_key(federation: Federation) -> str:
    """Tells a run from every other of the same name: UID, or UID/RUN-ID."""
    return "/".join(filter(None, (federation.metadata.uid, federation.spec.run_id)))


def plain_name(federation: Federation, role: str) -> str:
    """People type it, so it has no digest when it can do without."""
    plain = f"{federation.metadata.name}-{role}"
    return plain if _SERVICE_NAME.fullmatch(plain) else child_name(federation, role)


def aggregator_name(federation: Federation) -> str:
    """Of its Job, its Service and its NetworkPolicy."""
    return plain_name(federation, AGGREGATOR)


def labels(federation_name: str, component: str, site: str | None = None) -> dict[str, str]:
    found = {APP_LABEL: APP, COMPONENT_LABEL: component, FEDERATION_LABEL: federation_name}
    return found | {SITE_LABEL: site} if site else found


def metadata(federation: Federation, name: str, site: str | None = None, *, owned: bool = True) -> Object:
    """The Federation's own labels are not copied, or a GitOps tool would take its children for strays."""
    meta = federation.metadata
    component = COLLABORATOR if site else AGGREGATOR
    result: Object = {"name": name, "namespace": meta.namespace, "labels": labels(meta.name, component, site)}
    if owned:
        result["ownerReferences"] = [
            {"apiVersion": API_VERSION, "kind": KIND, "name": meta.name, "uid": meta.uid, "controller": True}
        ]
    return result


def is_owned(child: Object, federation: Federation) -> bool:
    owners = child["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == federation.metadata.uid for owner in owners)
