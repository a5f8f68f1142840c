"""Whether a Federation may use its results claim, and whether its claims go when it does."""

from fedkeel.spec.schema import KIND, Federation
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.reporting import CLAIM_IN_USE, CLAIM_UNBOUND, RESULTS_LOST, Finding
from fedkeel_operator.manifests import claims, names

_CLAIM = "PersistentVolumeClaim"


async def find_origin(api: Api, federation: Federation, round: int) -> str | Finding:
    """NAME/UID of the Federation that began this run, or why the run cannot go on."""
    storage, namespace = federation.spec.storage, federation.metadata.namespace
    us = claims.identity(federation)
    if storage.url:
        return us
    name = claims.results_claim_name(federation)
    if (claim := await api.get(_CLAIM, namespace, name)) is None:
        if round:
            lost = f"Claim {name}, which held round {round}, is gone"
            return Finding(RESULTS_LOST, f"{lost}; restore it, or create the Federation anew")
        if not storage.existing_claim:
            return us
        return Finding(
            CLAIM_UNBOUND, f"The claim {name} of spec.storage.existingClaim does not exist; create it"
        )
    notes = claim["metadata"].get("annotations", {})
    if (user := notes.get(claims.USER_ANNOTATION, us)) != us:
        other_name, _, uid = user.partition("/")
        other = await api.get(KIND, namespace, other_name)
        phase = (other or {}).get("status", {}).get("phase")
        if other and other["metadata"]["uid"] == uid and phase not in (*FINAL_PHASES, "Suspended"):
            return Finding(
                CLAIM_IN_USE, f"Federation {other_name} is using claim {name}; suspend or delete it"
            )
    return str(notes.get(claims.ORIGIN_ANNOTATION, us))


async def apply_reclaim_policy(api: Api, federation: Federation) -> None:
    """It covers the claims of sites that have been removed, too, and none that another run has taken over."""
    meta, storage, us = federation.metadata, federation.spec.storage, claims.identity(federation)
    found = await api.find(_CLAIM, meta.namespace, f"{names.FEDERATION_LABEL}={meta.name}")
    for claim in found:
        name = claim["metadata"]["name"]
        notes, is_owned = claim["metadata"].get("annotations", {}), names.is_owned(claim, federation)
        # Earlier releases noted no origin.
        is_first_results = name == claims.results_claim_name(federation) and not storage.existing_claim
        if not (is_owned or notes.get(claims.ORIGIN_ANNOTATION, us if is_first_results else "") == us):
            continue
        wanted = storage.reclaim_policy == "Delete"
        if wanted != is_owned or claims.ORIGIN_ANNOTATION not in notes:
            owners = [o for o in claim["metadata"].get("ownerReferences", ()) if o["uid"] != meta.uid]
            owners += names.metadata(federation, "")["ownerReferences"] if wanted else []
            change = {"ownerReferences": owners, "annotations": {claims.ORIGIN_ANNOTATION: us}}
            await api.patch(_CLAIM, meta.namespace, name, {"metadata": change})
