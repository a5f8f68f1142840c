"""Works out what an edit of a Federation means for its run. It makes no API calls."""

import json

from fedkeel.spec.schema import Federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.status import Applied, FederationStatus


def status_of_run(published_status: FederationStatus, run_id: str | None) -> FederationStatus:
    """Return the published status if it describes this run, or else the status of a run that is new."""
    if published_status.run_id == run_id:
        return published_status
    return FederationStatus(run_id=run_id)


def applied_spec(federation: Federation, status: FederationStatus) -> Applied:
    """Return the last generation that changed the run, with a digest of the fields that count as a change.

    `federation` is as its author wrote it, so a change of a consortium's members restarts no finished run.
    """
    digest = names.digest(json.loads(federation.to_json())["spec"])
    if status.applied and status.applied.digest == digest:
        return status.applied
    return Applied(generation=federation.metadata.generation, digest=digest)
