"""Whether a run may use its results claim, how large that is, and whether its claims go when it does."""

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
    """The identity under which this run began, or why the run cannot go on."""
    storage, namespace = federation.spec.storage, federation.metadata.namespace
    us = claims.identity(federation)
    if storage.url:
        return us
    name = claims.results_claim_name(federation)
    if (claim := await api.get(_CLAIM, namespace, name)) is None:
        if round:
            lost = f"Claim {name}, which held round {round}, is gone"
            return Finding(RESULTS_LOST, f"{lost}; restore it, or change spec.runId to start again")
        if not storage.existing_claim:
            return us
        return Finding(
            CLAIM_UNBOUND, f"The claim {name} of spec.storage.existingClaim does not exist; create it"
        )
    notes = claim["metadata"].get("annotations", {})
    if (user := notes.get(claims.USER_ANNOTATION, us)) != us:
        other_name = user.partition("/")[0]
        other = await api.get(KIND, namespace, other_name)
        phase = (other or {}).get("status", {}).get("phase")
        if other and claims.identity_of(other) == user and phase not in (*FINAL_PHASES, "Suspended"):
            return Finding(
                CLAIM_IN_USE, f"Federation {other_name} is using claim {name}; suspend or delete it"
            )
    return str(notes.get(claims.ORIGIN_ANNOTATION, us))


async def apply_reclaim_policy(api: Api, federation: Federation) -> None:
    """Delete covers this run's claims, those of removed sites too. Retain covers earlier runs' as well."""
    meta, wanted = federation.metadata, federation.spec.storage.reclaim_policy == "Delete"
    for claim in await api.find(_CLAIM, meta.namespace, f"{names.FEDERATION_LABEL}={meta.name}"):
        origin = claim["metadata"].get("annotations", {}).get(claims.ORIGIN_ANNOTATION)
        if wanted != names.is_owned(claim, federation) and (
            origin == claims.identity(federation) or not wanted
        ):
            owners = [o for o in claim["metadata"].get("ownerReferences", ()) if o["uid"] != meta.uid]
            owners += names.metadata(federation, "")["ownerReferences"] if wanted else []
            await api.patch(
                _CLAIM, meta.namespace, claim["metadata"]["name"], {"metadata": {"ownerReferences": owners}}
            )


async def grow_results(api: Api, federation: Federation) -> Finding | None:
    """A claim that someone has made larger stays so."""
    size, namespace = federation.spec.storage.size, federation.metadata.namespace
    name = claims.results_claim_name(federation)
    if not size or not (claim := await api.get(_CLAIM, namespace, name)):
        return None
    try:
        if _bytes(size) > _bytes(claim["spec"]["resources"]["requests"]["storage"]):
            await api.patch(_CLAIM, namespace, name, {"spec": {"resources": {"requests": {"storage": size}}}})
    except Refused as error:
        advice = "it has to be bound, and its StorageClass needs allowVolumeExpansion"
        return Finding("ClaimNotGrown", f"Claim {name} cannot grow to {size}: {advice}. {error}")
    return None


async def note_outcome(api: Api, federation: Federation, status: FederationStatus) -> None:
    """The results outlive the status. A note that cannot be made holds nothing up."""
    outcome = f"{status.phase}: {status.message}" if status.phase in FINAL_PHASES else None
    kind, name = "ConfigMap" if federation.spec.storage.url else _CLAIM, claims.results_claim_name(federation)
    with contextlib.suppress(Refused):
        change = {"metadata": {"annotations": {claims.OUTCOME_ANNOTATION: outcome}}}
        await api.patch(kind, federation.metadata.namespace, name, change)


def _bytes(quantity: str) -> Decimal:
    number, unit = re.findall(r"(.*\d)(\D*)", quantity)[0]
    return Decimal(number) * Decimal(str(_UNITS.get(unit, 1)))
