"""Manages a run's claims: who may use the results claim, its size, and whether claims outlive the run."""

import contextlib
import re
from decimal import Decimal

from fedkeel.spec.schema import KIND, Federation
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.reporting import CLAIM_IN_USE, CLAIM_UNBOUND, RESULTS_LOST, Finding
from fedkeel_operator.manifests import claims, names
from fedkeel_operator.manifests.status import FederationStatus

_CLAIM = "PersistentVolumeClaim"
_UNITS = {
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
    "m": Decimal("0.001"),
}


async def find_origin(api: Api, federation: Federation, round: int) -> str | Finding:
    """Return the identity under which this run began, or a Finding if it cannot use its results claim.

    `round` is the last committed round that the status shows.
    """
    storage = federation.spec.storage
    identity = claims.identity(federation)
    if storage.url:
        return identity
    name = claims.results_claim_name(federation)
    claim = await api.get(_CLAIM, federation.metadata.namespace, name)
    if claim is None:
        if round:
            lost = f"Claim {name}, which held round {round}, is gone"
            return Finding(RESULTS_LOST, f"{lost}; restore it, or change spec.runId to start again")
        if storage.existing_claim:
            message = f"The claim {name} of spec.storage.existingClaim does not exist; create it"
            return Finding(CLAIM_UNBOUND, message)
        return identity
    annotations = claim["metadata"].get("annotations", {})
    user = annotations.get(claims.USER_ANNOTATION, identity)
    if user != identity and await _is_active(api, federation.metadata.namespace, user):
        other = claims.name_in(user)
        return Finding(CLAIM_IN_USE, f"Federation {other} is using claim {name}; suspend or delete it")
    return str(annotations.get(claims.ORIGIN_ANNOTATION, identity))


async def apply_reclaim_policy(api: Api, federation: Federation) -> None:
    """Make the Federation an owner of its claims, or not, so that Kubernetes deletes or keeps them.

    `Delete` applies to this run's claims, including those of removed sites. `Retain` applies to the
    claims of earlier runs as well.
    """
    meta = federation.metadata
    should_own = federation.spec.storage.reclaim_policy == "Delete"
    for claim in await api.find(_CLAIM, meta.namespace, f"{names.FEDERATION_LABEL}={meta.name}"):
        if names.is_owned(claim, federation) == should_own:
            continue
        origin = claim["metadata"].get("annotations", {}).get(claims.ORIGIN_ANNOTATION)
        if should_own and origin != claims.identity(federation):
            continue
        owners = [owner for owner in claim["metadata"].get("ownerReferences", ()) if owner["uid"] != meta.uid]
        if should_own:
            owners.append(names.owner_reference(federation))
        changes = {"metadata": {"ownerReferences": owners}}
        await api.patch(_CLAIM, meta.namespace, claim["metadata"]["name"], changes)


async def grow_results(api: Api, federation: Federation) -> Finding | None:
    """Enlarge the results claim to `spec.storage.size`, or say why that failed. It never shrinks one."""
    size = federation.spec.storage.size
    if not size:
        return None
    namespace = federation.metadata.namespace
    name = claims.results_claim_name(federation)
    claim = await api.get(_CLAIM, namespace, name)
    if not claim:
        return None
    try:
        if _bytes(size) > _bytes(claim["spec"]["resources"]["requests"]["storage"]):
            await api.patch(_CLAIM, namespace, name, {"spec": {"resources": {"requests": {"storage": size}}}})
    except Refused as error:
        advice = "it has to be bound, and its StorageClass needs allowVolumeExpansion"
        return Finding("ClaimNotGrown", f"Claim {name} cannot grow to {size}: {advice}. {error}")
    return None


async def note_outcome(api: Api, federation: Federation, status: FederationStatus) -> None:
    """Annotate the results with how the run ended, or remove the annotation if the run goes on.

    The annotation keeps the outcome once the Federation and its status have gone. A refused patch is
    ignored, so that it cannot block the pass.
    """
    annotation = None
    if status.phase in FINAL_PHASES:
        annotation = claims.Outcome(status.phase, status.message).to_annotation()
    kind = "ConfigMap" if federation.spec.storage.url else _CLAIM
    changes = {"metadata": {"annotations": {claims.OUTCOME_ANNOTATION: annotation}}}
    with contextlib.suppress(Refused):
        await api.patch(kind, federation.metadata.namespace, claims.results_claim_name(federation), changes)


async def _is_active(api: Api, namespace: str, identity: str) -> bool:
    """Say whether the run with this identity still exists, and has neither ended nor been suspended."""
    federation = await api.get(KIND, namespace, claims.name_in(identity))
    if not federation or claims.identity_of(federation) != identity:
        return False
    return federation.get("status", {}).get("phase") not in (*FINAL_PHASES, "Suspended")


def _bytes(quantity: str) -> Decimal:
    """Convert a Kubernetes quantity, such as `10Gi`, to bytes."""
    number, unit = re.findall(r"(.*\d)(\D*)", quantity)[0]
    return Decimal(number) * Decimal(str(_UNITS.get(unit, 1)))
