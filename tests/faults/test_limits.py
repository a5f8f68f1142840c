import numpy as np
import pytest

from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.layout import Layout, TensorInfo


@pytest.mark.parametrize(
    ("limit", "past", "fields"),
    [
        (1e18, np.nextafter(1e18, np.inf), lambda n: {"weight": n}),
        (256, 257, lambda n: {"metrics": dict.fromkeys(map(str, range(n)), 0)}),
        (128, 129, lambda n: {"metrics": {"é" * n: 0}}),
    ],
    ids=["weight", "metrics", "metric name"],
)
def test_a_result_is_taken_at_a_limit_and_refused_past_it(limit, past, fields):
    reports = (screen(Report(Order(Kind.TRAIN, 1), Outcome.OK, **fields(n))) for n in (limit, past))
    assert [report.outcome for report in reports] == [Outcome.OK, Outcome.REFUSED]


@pytest.mark.parametrize(
    ("limit", "tensors"),
    [
        (100_000, lambda n: [TensorInfo(str(i), "bool", ()) for i in range(n)]),
        (1024, lambda n: [TensorInfo("w" * n, "bool", ())]),
        (32, lambda n: [TensorInfo("w", "bool", (1,) * n)]),
    ],
    ids=["tensors", "tensor name", "dimensions"],
)
def test_a_model_is_taken_at_a_limit_and_refused_past_it(limit, tensors):
    assert Layout(tensors(limit)).nbytes
    with pytest.raises(TensorError):
        Layout(tensors(limit + 1))
