"""Refuses a Federation whose author wrote `secureAggregation:` with no value, and so expects masks.

The API server cannot do that with a clear message, because CEL takes a null for an absent field.
"""

import json

from fedkeel.spec.loader import ManifestError, has_blank_masking
from fedkeel_operator.manifests.names import Object

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def refuse_blank_masking(federation: Object) -> None:
    if federation["spec"].get("secureAggregation") is not None:
        return
    if has_blank_masking(federation) or has_blank_masking(_as_last_applied(federation)):
        raise ManifestError(
            "spec.secureAggregation: it is blank, so nothing would be masked; to turn it on, write {} and "
            "set a new spec.runId, or else remove the line and apply again"
        )


def _as_last_applied(federation: Object) -> object:
    """Return what a client-side `kubectl apply` was given. It sends no nulls, but keeps them in this copy."""
    try:
        return json.loads(federation["metadata"]["annotations"][_LAST_APPLIED])
    except (KeyError, ValueError):
        return None
