"""Converts between the round machine's vocabulary and the protocol's messages."""

import json
from dataclasses import dataclass, replace
from typing import Any

from fedkeel.rounds.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.transport import federation_pb2 as pb

PROTOCOL_VERSION = 1
BEAT = "beat"
BEAT_SECONDS = 8
SILENCE_SECONDS = 25
FEATURES = (str(Kind.CONFIGURE), BEAT, *SiteSettings.known_features())
AGGREGATOR_SERVICE = "fedkeel.v1.Aggregator"
CONTROL_SERVICE = "fedkeel.v1.Control"
SITE_HEADER = "fedkeel-site"
INSTANCE_HEADER = "fedkeel-instance"

_VERDICTS = {
    Verdict.COUNTED: pb.Receipt.COUNTED,
    Verdict.DUPLICATE: pb.Receipt.DUPLICATE,
    Verdict.LATE: pb.Receipt.LATE,
}


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


@dataclass(frozen=True)
class Welcome:
    index: int
    count: int
    seed: int
    config: dict[str, Any]
    settings: SiteSettings


@dataclass(frozen=True)
class Assignment:
    orders: tuple[Order, ...] = ()
    aggregator_id: str = ""


@dataclass(frozen=True)
class Stop:
    message: str


Directive = Welcome | Assignment | Stop


@dataclass(frozen=True)
class Receipt:
    verdict: Verdict
    aggregator_id: str
    refusal: str = ""


def write_directive(directive: Directive) -> pb.Directive:
    match directive:
        case Welcome(index, count, seed, config, settings):
            # In this form a config is no longer than its manifest, so it fits in a message.
            text = json.dumps(config, ensure_ascii=False, separators=(",", ":"))
            welcome = pb.Welcome(index=index, count=count, seed=seed, config_json=text)
            welcome.settings_json = settings.model_dump_json(by_alias=True, exclude_defaults=True)
            return pb.Directive(welcome=welcome)
        case Assignment(orders, aggregator_id):
            assignment = pb.Assignment(orders=map(_write_order, orders), aggregator_id=aggregator_id)
            return pb.Directive(assignment=assignment)
        case Stop(message):
            return pb.Directive(stop=pb.Stop(message=message))


def read_directive(message: pb.Directive) -> Directive:
    match message.WhichOneof("kind"):
        case "welcome":
            welcome = message.welcome
            settings = SiteSettings.model_validate_json(welcome.settings_json or "{}")
            config = json.loads(welcome.config_json)
            return Welcome(welcome.index, welcome.count, welcome.seed, config, settings)
        case "assignment":
            assignment = message.assignment
            return Assignment(tuple(map(_read_order, assignment.orders)), assignment.aggregator_id)
        case "stop":
            return Stop(message.stop.message)
    raise ProtocolError("the aggregator sent a directive of an unknown kind")


def write_report(report: Report) -> pb.Report:
    return pb.Report(
        order=_write_order(report.order),
        outcome=report.outcome,
        weight=report.weight,
        metrics=report.metrics,
        saved_state=report.saved_state,
        message=report.message,
        traceback=report.traceback,
        tuned=write_report(report.tuned) if report.tuned else None,
    )


def read_report(message: pb.Report) -> Report:
    report = _read_report(message, _read_order(message.order))
    if not report.order.kind.is_known:
        raise ProtocolError(f"a report is on {report.order}, which is unknown")
    if not message.HasField("tuned"):
        return report
    return replace(report, tuned=_read_report(message.tuned, Order(Kind.EVALUATE, report.order.round)))


def _read_report(message: pb.Report, order: Order) -> Report:
    if message.outcome not in set(Outcome):
        raise ProtocolError(f"a report has the unknown outcome {message.outcome!r:.40}")
    return Report(
        order,
        Outcome(message.outcome),
        weight=message.weight,
        metrics=dict(message.metrics),
        saved_state=message.saved_state,
        message=message.message,
        traceback=message.traceback,
    )


def write_receipt(receipt: Receipt) -> pb.Receipt:
    return pb.Receipt(
        verdict=_VERDICTS[receipt.verdict], aggregator_id=receipt.aggregator_id, refusal=receipt.refusal
    )


def read_receipt(message: pb.Receipt) -> Receipt:
    for verdict, number in _VERDICTS.items():
        if number == message.verdict:
            return Receipt(verdict, message.aggregator_id, message.refusal)
    raise ProtocolError(f"a receipt has the unexpected verdict {message.verdict}")


def _write_order(order: Order) -> pb.Order:
    return pb.Order(**vars(order))


def _read_order(message: pb.Order) -> Order:
    return Order(
        Kind(message.kind),
        message.round,
        message.attempt,
        message.model_id,
        message.seed,
        message.learning_rate if message.HasField("learning_rate") else None,
        message.state_round,
        message.site_count,
        message.score_tuned,
    )
