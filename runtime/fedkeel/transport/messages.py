"""Converts between the round machine's vocabulary and the protocol's messages."""

import json
from dataclasses import dataclass
from typing import Any

from fedkeel.rounds.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.transport import federation_pb2 as pb

PROTOCOL_VERSION = 1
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
        case Welcome(index, count, seed, config):
            welcome = pb.Welcome(index=index, count=count, seed=seed, config_json=json.dumps(config))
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
            return Welcome(welcome.index, welcome.count, welcome.seed, json.loads(welcome.config_json))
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
    )


def read_report(message: pb.Report) -> Report:
    if message.outcome not in set(Outcome):
        raise ProtocolError(f"a report has the unknown outcome {message.outcome!r:.40}")
    return Report(
        _read_order(message.order),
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
    if message.kind not in set(Kind):
        raise ProtocolError(f"a task has the unknown kind {message.kind!r:.40}")
    return Order(
        Kind(message.kind),
        message.round,
        message.attempt,
        message.model_id,
        message.seed,
        message.learning_rate if message.HasField("learning_rate") else None,
        message.state_round,
        message.site_count,
    )
