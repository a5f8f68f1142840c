"""A peer of the first release sends some typed fields only inside text."""

import pytest

from fedkeel.protocol.references import OFFERED, Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome, Reason, Report
from fedkeel.transport import messages


def without_new_fields(report):
    message = messages.write_report(report)
    message.ClearField("reason")
    message.order.ClearField("input")
    return messages.read_report(message)


@pytest.mark.parametrize("owner", ["", OFFERED, "offered", "global:best", "site-12"])
def test_an_order_that_comes_back_without_its_reference_is_the_same_order(owner):
    order = Order(Kind.CROSS, 7, input=Reference(3, 0xAB, owner))
    assert without_new_fields(Report(order, Outcome.OK)).order == order


def test_an_id_of_no_known_form_is_refused():
    message = messages.write_report(Report(Order(Kind.TRAIN, 1), Outcome.OK))
    message.order.model_id = "latest"
    with pytest.raises(messages.ProtocolError, match="cannot exist"):
        messages.read_report(message)


def test_a_full_disk_is_known_by_its_reason_and_from_the_first_release_by_its_message():
    order = Order(Kind.TRAIN, 1)
    typed = Report(order, Outcome.ABORTED, reason=Reason.DISK_FULL, message="in any words")
    assert messages.read_report(messages.write_report(typed)).is_disk_full
    assert without_new_fields(Report(order, Outcome.ABORTED, message="DiskFull: no room")).is_disk_full
    assert not without_new_fields(Report(order, Outcome.EXCEPTION, message="DiskFull: mine")).is_disk_full


def test_dropped_metrics_are_taken_from_the_message():
    report = Report(
        Order(Kind.EVALUATE, 1), Outcome.OK, message="metrics left out as NaN or infinite: f1, loss"
    )
    assert without_new_fields(report).not_finite == ("f1", "loss")
