"""Converts between the typed values of `fedkeel.protocol` and the messages on the wire."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any

from fedkeel.pooling.parts import Part
from fedkeel.protocol.cohorts import Offer, offer_from_json, offer_to_json
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome, Reason, Report, Software, Verdict
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import first_release
from fedkeel.transport.framing import frame, unframe

PROTOCOL_VERSION = 1
BEAT = "beat"
PUSH = "push"
RENEW = "renew"
BEAT_SECONDS = 8
SILENCE_SECONDS = 25
FEATURES = (str(Kind.CONFIGURE), BEAT, PUSH, RENEW, *SiteSettings.known_features())
AGGREGATOR_SERVICE = "fedkeel.v1.Aggregator"
SITE_HEADER = "fedkeel-site"
INSTANCE_HEADER = "fedkeel-instance"

_OUTCOMES = frozenset(Outcome)
_REASONS = {str(reason): reason for reason in Reason}
_VERDICTS = {
    Verdict.COUNTED: pb.Receipt.COUNTED,
    Verdict.DUPLICATE: pb.Receipt.DUPLICATE,
    Verdict.LATE: pb.Receipt.LATE,
}


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


@dataclass(frozen=True)
class Welcome:
    """What a site is told when it joins, before any task."""

    index: int
    count: int
    seed: int
    config: dict[str, Any]
    settings: SiteSettings
    max_unasked_bytes: int | None = None
    """An upload that is larger than this waits until the aggregator asks for it."""
    paces_transfers: bool = True
    """False for an aggregator of the first release."""


@dataclass(frozen=True)
class Assignment:
    """All of a site's open tasks. The site aborts a running task that is not among them."""

    orders: tuple[Order, ...] = ()
    aggregator_id: str = ""
    model: bytes | memoryview = field(default=b"", repr=False)
    """The last order's input as one chunk, if it is small enough to come along."""
    statistics_json: str = field(default="", repr=False)
    """What tasks get as `task.statistics` from now on, if that is news to the site."""
    cohort_json: str = field(default="", repr=False)
    """The sealed cohort, if there is a MASK order."""


@dataclass(frozen=True)
class Stop:
    """The run is over."""

    message: str
    failed: bool = False
    without_models: bool = False
    """Whether the run's workflow hands out no models at its end."""


Directive = Welcome | Assignment | Stop


@dataclass(frozen=True)
class Receipt:
    """The aggregator's answer to a report."""

    verdict: Verdict
    aggregator_id: str
    refusal: str = ""
    """Why a report that the site sent as a success was counted as a failed attempt."""
    stays_open: bool = False
    """Whether the site may send its next report in the same call."""


def write_directive(directive: Directive) -> bytes:
    match directive:
        case Welcome():
            return pb.Directive(welcome=write_welcome(directive)).SerializeToString()
        case Assignment(orders, aggregator_id, model, statistics_json, cohort_json):
            assignment = pb.Assignment(
                orders=map(_write_order, orders),
                aggregator_id=aggregator_id,
                statistics_json=statistics_json,
                cohort_json=cohort_json,
            )
            return frame([model], pb.Directive(assignment=assignment).SerializeToString())
        case Stop():
            return pb.Directive(stop=pb.Stop(**vars(directive))).SerializeToString()


def read_directive(content: bytes) -> Directive:
    model, other_fields = unframe(content)
    message = pb.Directive.FromString(other_fields)
    match message.WhichOneof("kind"):
        case "welcome":
            return read_welcome(message.welcome)
        case "assignment":
            sent = message.assignment
            orders = tuple(map(_read_order, sent.orders))
            return Assignment(
                orders, sent.aggregator_id, message.model or model, sent.statistics_json, sent.cohort_json
            )
        case "stop":
            return Stop(message.stop.message, message.stop.failed, message.stop.without_models)
    raise ProtocolError("the aggregator sent a directive of an unknown kind")


def write_welcome(welcome: Welcome) -> pb.Welcome:
    return pb.Welcome(
        index=welcome.index,
        count=welcome.count,
        seed=welcome.seed,
        # In this form a config is no longer than its manifest, so it fits in a message.
        config_json=json.dumps(welcome.config, ensure_ascii=False, separators=(",", ":")),
        settings_json=welcome.settings.model_dump_json(by_alias=True, exclude_defaults=True),
        max_unasked_bytes=welcome.max_unasked_bytes,
        paces_transfers=welcome.paces_transfers,
    )


def read_welcome(message: pb.Welcome) -> Welcome:
    return Welcome(
        message.index,
        message.count,
        message.seed,
        json.loads(message.config_json),
        SiteSettings.model_validate_json(message.settings_json or "{}"),
        message.max_unasked_bytes if message.HasField("max_unasked_bytes") else None,
        message.paces_transfers,
    )


def join_request(*, takes_pushes: bool = True) -> pb.JoinRequest:
    features = [feature for feature in FEATURES if takes_pushes or feature != PUSH]
    return pb.JoinRequest(protocol_version=PROTOCOL_VERSION, features=features)


def write_report(report: Report) -> pb.Report:
    return pb.Report(
        order=_write_order(report.order),
        outcome=report.outcome,
        weight=report.weight,
        metrics={**report.metrics, **dict.fromkeys(report.not_finite, math.nan)},
        saved_state=report.saved_state,
        reason=report.reason,
        message=report.message,
        traceback=report.traceback,
        tuned=write_report(report.tuned) if report.tuned else None,
        is_lasting=report.lacks_method,
        notices=report.notices,
        local_tensors=report.local_tensors,
        offer_json=offer_to_json(report.offer) if report.offer else "",
        software=pb.Software(**vars(report.software)),
        pooled={name: pb.PooledPart(kind=part.kind, data=part.data) for name, part in report.pooled.items()},
        epsilon=report.epsilon,
        is_budget_spent=report.is_budget_spent,
    )


def read_report(message: pb.Report) -> Report:
    report = _read_report(message, _read_order(message.order))
    if not report.order.kind.is_known:
        raise ProtocolError(f"a report is on {report.order}, which is unknown")
    if not message.HasField("tuned"):
        return report
    return replace(report, tuned=_read_report(message.tuned, Order(Kind.EVALUATE, report.order.round)))


def _read_report(message: pb.Report, order: Order) -> Report:
    if message.outcome not in _OUTCOMES:
        raise ProtocolError(f"a report has the unknown outcome {message.outcome!r:.40}")
    report = Report(
        order,
        Outcome(message.outcome),
        weight=message.weight,
        metrics=dict(message.metrics),
        saved_state=message.saved_state,
        # A reason that only a newer site knows is one that nothing here acts on.
        reason=_REASONS.get(message.reason),
        message=message.message,
        traceback=message.traceback,
        lacks_method=message.is_lasting,
        notices=tuple(message.notices),
        local_tensors=tuple(message.local_tensors),
        offer=_read_offer(message.offer_json),
        software=Software(message.software.code, message.software.image, message.software.device),
        pooled={name: Part(part.kind, part.data) for name, part in message.pooled.items()},
        epsilon=message.epsilon if message.HasField("epsilon") else None,
        is_budget_spent=message.is_budget_spent,
    )
    return first_release.with_typed_fields(report)


def _read_offer(text: str) -> Offer | None:
    try:
        return offer_from_json(text) if text else None
    except ValueError:
        raise ProtocolError("a report has an offer that cannot be read") from None


def write_receipt(receipt: Receipt) -> pb.Receipt:
    return pb.Receipt(
        verdict=_VERDICTS[receipt.verdict],
        aggregator_id=receipt.aggregator_id,
        refusal=receipt.refusal,
        stays_open=receipt.stays_open,
    )


def read_receipt(message: pb.Receipt) -> Receipt:
    for verdict, number in _VERDICTS.items():
        if number == message.verdict:
            return Receipt(verdict, message.aggregator_id, message.refusal, message.stays_open)
    raise ProtocolError(f"a receipt has the unexpected verdict {message.verdict}")


def _write_order(order: Order) -> pb.Order:
    message = pb.Order(
        kind=order.kind,
        round=order.round,
        attempt=order.attempt,
        seed=order.seed,
        learning_rate=order.learning_rate,
        state_round=order.state_round,
        site_count=order.site_count,
        score_tuned=order.score_tuned,
        exchange=order.exchange,
        known_epsilon=order.known_epsilon,
    )
    if order.input:
        message.model_id = order.input.id
        message.input.CopyFrom(pb.Reference(**vars(order.input)))
    return message


def _read_input(message: pb.Order) -> Reference | None:
    if message.HasField("input"):
        return Reference(message.input.round, message.input.crc32, message.input.owner)
    if not message.model_id:
        return None
    if reference := first_release.reference_in(message.model_id):
        return reference
    raise ProtocolError(f"an order names the model {message.model_id!r:.40}, which cannot exist")


def _read_order(message: pb.Order) -> Order:
    return Order(
        Kind(message.kind),
        message.round,
        message.attempt,
        _read_input(message),
        message.seed,
        message.learning_rate if message.HasField("learning_rate") else None,
        message.state_round,
        message.site_count,
        message.score_tuned,
        message.known_epsilon,
        message.exchange,
    )
