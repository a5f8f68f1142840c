"""Writes a Federation's status if it has changed, and only then posts its Events."""

import json
import logging
from collections.abc import Sequence
from datetime import datetime

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.spec.schema import API_VERSION, KIND
from fedkeel_operator.controller import reporting
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import FederationStatus, planned_rounds

log = logging.getLogger(__name__)


async def publish(
    api: Api,
    body: Object,
    published_status: FederationStatus,
    new_status: FederationStatus,
    findings: Sequence[reporting.Finding] = (),
) -> None:
    """Write `new_status` to the Federation `body` if it differs, and then post the Events for the change."""
    if new_status == published_status:
        return
    identity = {key: body["metadata"][key] for key in ("name", "namespace", "uid")}
    kind = {"apiVersion": API_VERSION, "kind": KIND}
    change = {**kind, "metadata": identity, "status": json.loads(new_status.to_json())}
    await _write_status(api, change, body["metadata"]["resourceVersion"])
    where = f"{identity['namespace']}/{identity['name']}"
    fields = {"namespace": identity["namespace"], "federation": identity["name"], "round": new_status.round}
    rounds = planned_rounds(body["spec"])
    for event in reporting.events_for(published_status, new_status, rounds, findings):
        log.info("%s: %s: %s", where, event.reason, event.message, extra=fields)
        try:
            await api.create(_event(event, kind | identity))
        except Refused as error:
            log.warning("%s: cannot post an Event: %s", where, error, extra=fields)


async def _write_status(api: Api, change: Object, version: str) -> None:
    """Write the status, and retry if the Federation has been edited since it was read.

    The API server checks the resourceVersion but not the UID. So each retry checks the UID here, to keep
    the status off a new Federation of the same name.
    """
    meta = change["metadata"]
    while True:
        try:
            await api.apply(change | {"metadata": meta | {"resourceVersion": version}}, "status")
            return
        except Refused as error:
            if error.code != 409:
                raise
            current = await api.get(KIND, meta["namespace"], meta["name"])
            if not current or current["metadata"]["uid"] != meta["uid"]:
                raise
            if current["metadata"]["resourceVersion"] == version:
                raise
            version = current["metadata"]["resourceVersion"]


def _event(event: reporting.Event, subject: Object) -> Object:
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{subject['name']}-", "namespace": subject["namespace"]},
        "involvedObject": subject,
        "source": {"component": "fedkeel-operator"},
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:MAX_MESSAGE_CHARS],
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
