"""The operator's metrics. Their names are public: docs/monitoring.md lists them."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from fedkeel_operator.controller.states import holds
from fedkeel_operator.manifests.names import Object

_FEDERATION = ["namespace", "federation"]

PASSES = Counter("fedkeel_operator_reconciles", "Passes over a Federation, by outcome.", ["outcome"])
PASS_SECONDS = Histogram("fedkeel_operator_reconcile_duration_seconds", "How long a pass takes.")
REQUESTS = Counter(
    "fedkeel_operator_api_requests", "Calls to the API server, but watches.", ["method", "code"]
)
_PHASE = Gauge("fedkeel_operator_federation_phase", "1 for a Federation's phase.", [*_FEDERATION, "phase"])
_DEGRADED = Gauge(
    "fedkeel_operator_federation_degraded", "1 while a Federation is Degraded.", [*_FEDERATION, "reason"]
)
_READY = Gauge("fedkeel_operator_federation_ready", "1 while a Federation is Ready, else 0.", _FEDERATION)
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
