"""Writes the status of a Federation or a Consortium, and only then posts its Events."""

import json
import logging
from collections.abc import Iterable, Sequence
from datetime import datetime

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.spec.schema import API_VERSION
from fedkeel.status.history import Record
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
    events = reporting.events_for(published_status, new_status, planned_rounds(body["spec"]), findings)
    await publish_change(api, body, new_status, events, round=new_status.round)


async def publish_change(
    api: Api, body: Object, status: Record, events: Iterable[reporting.Event], **log_fields: object
) -> None:
    """Write the status of the object `body`, and then post these Events on it."""
    identity = {key: body["metadata"][key] for key in ("name", "namespace", "uid")}
    kind = {"apiVersion": API_VERSION, "kind": body["kind"]}
    change = {**kind, "metadata": identity, "status": json.loads(status.to_json())}
    await _write_status(api, change, body["metadata"]["resourceVersion"])
    where = f"{identity['namespace']}/{identity['name']}"
    fields = {"namespace": identity["namespace"], body["kind"].lower(): identity["name"], **log_fields}
    for event in events:
        log.info("%s: %s: %s", where, event.reason, event.message, extra=fields)
        try:
            await api.create(_event(event, kind | identity))
        except Refused as error:
            log.warning("%s: cannot post an Event: %s", where, error, extra=fields)


async def _write_status(api: Api, change: Object, version: str) -> None:
    """Write the status, and retry if the object has been edited since it was read.

    The API server checks the resourceVersion but not the UID. So each retry checks the UID here, to keep
    the status off a new object of the same name.
    """
    meta = change["metadata"]
    while True:
        try:
            await api.apply(change | {"metadata": meta | {"resourceVersion": version}}, "status")
            return
        except Refused as error:
            if error.code != 409:
                raise
            current = await api.get(change["kind"], meta["namespace"], meta["name"])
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
