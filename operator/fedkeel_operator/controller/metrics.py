"""The operator's metrics. Their names are public: docs/monitoring.md lists them."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from fedkeel_operator.controller.states import holds
from fedkeel_operator.manifests.names import Object

_FEDERATION = ["namespace", "federation"]
_CONSORTIUM = ["namespace", "consortium"]
_MEMBER = [*_CONSORTIUM, "site"]

PASSES = Counter(
    "fedkeel_operator_reconciles", "Passes over a Federation or a Consortium, by outcome.", ["outcome"]
)
PASS_SECONDS = Histogram("fedkeel_operator_reconcile_duration_seconds", "How long a pass takes.")
REQUESTS = Counter(
    "fedkeel_operator_api_requests", "Calls to the API server, but watches.", ["method", "code"]
)
_PHASE = Gauge("fedkeel_operator_federation_phase", "1 for a Federation's phase.", [*_FEDERATION, "phase"])
_DEGRADED = Gauge(
    "fedkeel_operator_federation_degraded", "1 while a Federation is Degraded.", [*_FEDERATION, "reason"]
)
_READY = Gauge("fedkeel_operator_federation_ready", "1 while a Federation is Ready, else 0.", _FEDERATION)
_CONSORTIUM_READY = Gauge(
    "fedkeel_operator_consortium_ready", "1 while a Consortium is Ready, else 0.", _CONSORTIUM
)
_ENROLLED = Gauge("fedkeel_operator_member_enrolled", "1 if a member has enrolled, else 0.", _MEMBER)
_ONLINE = Gauge("fedkeel_operator_member_online", "1 while a member is online, else 0.", _MEMBER)
_VERSION = Gauge("fedkeel_operator_member_info", "1 for a member's fedkeel release.", [*_MEMBER, "version"])
_DECISION = Gauge(
    "fedkeel_operator_member_decision",
    "1 for a member's answer to an unfinished run.",
    [*_MEMBER, "federation", "decision"],
)
for _outcome in ("ok", "error"):
    PASSES.labels(_outcome)


def show(federations: Iterable[Object]) -> None:
    """Set the gauges from a listing of all Federations, and drop the series of those that have gone."""
    _PHASE.clear()
    _DEGRADED.clear()
    _READY.clear()
    for federation in federations:
        meta = federation["metadata"]
        status = federation.get("status", {})
        _PHASE.labels(meta["namespace"], meta["name"], status.get("phase", "Pending")).set(1)
        _READY.labels(meta["namespace"], meta["name"]).set(holds(federation, "Ready"))
        for condition in status.get("conditions", ()):
            if (condition["type"], condition["status"]) == ("Degraded", "True"):
                _DEGRADED.labels(meta["namespace"], meta["name"], condition["reason"]).set(1)


def show_consortia(consortia: Iterable[Object]) -> None:
    """Set the gauges from a listing of all Consortia, and drop the series of those that have gone."""
    for gauge in (_CONSORTIUM_READY, _ENROLLED, _ONLINE, _VERSION, _DECISION):
        gauge.clear()
    for consortium in consortia:
        meta = consortium["metadata"]
        _CONSORTIUM_READY.labels(meta["namespace"], meta["name"]).set(holds(consortium, "Ready"))
        for member in consortium.get("status", {}).get("members", ()):
            labels = (meta["namespace"], meta["name"], member["name"])
            _ENROLLED.labels(*labels).set(member["enrolled"])
            _ONLINE.labels(*labels).set(member["online"])
            if "version" in member:
                _VERSION.labels(*labels, member["version"]).set(1)
            for federation, decision in member.get("decisions", {}).items():
                _DECISION.labels(*labels, federation, decision).set(1)
