"""Totals, extremes and confusion matrices, and what happens to input that is wrong."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from fedkeel import metrics
from fedkeel.pooling.grid import END
from fedkeel.pooling.parts import Part
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Outcome, Report
from tests.pooling.scored import ORDER, line_of, sent


def stays(days, weight=1):
    pooled = {"all": metrics.total(days), "most": metrics.maximum(days), "least": metrics.minimum(days)}
    return sent(weight, plain=np.size(days), **pooled)


def test_totals_and_extremes_are_over_all_rows_and_a_plain_number_is_still_a_mean():
    line = line_of(stays([3, 9, 4], weight=3), stays(-2), stays([], weight=0))
    assert line.evaluate == {"all": 14, "most": 9, "least": -2, "plain": 2.5}
    assert line.sites["c"]["evaluate"].metrics == {"all": 0, "plain": 0}
    assert list(line.pooled["evaluate"]) == ["all", "least", "most"]
    assert line.warnings is None


def test_rows_count_even_with_a_weight_of_0():
    assert line_of(stays([1]), stays([5, 5], weight=0)).evaluate == {
        "all": 11,
        "most": 5,
        "least": 1,
        "plain": 1,
    }


def test_a_total_does_not_overflow_its_arrays_type_or_lose_small_sites():
    assert line_of(stays(np.full(1000, 200, np.uint8))).evaluate["all"] == 200_000
    assert line_of(stays(1e17), stays(1), stays(-1e17)).evaluate["all"] == 1


@pytest.mark.parametrize("classes", [2, 5, 40])
def test_a_confusion_matrix_gives_scikit_learns_scores(classes):
    random = np.random.default_rng(0)
    # With more than two classes, the last never occurs, and the one before is never predicted.
    y = np.sort(random.integers(max(2, classes - 1), size=600))
    predicted = np.where(random.random(600) < 0.7, y, 0) % max(2, classes - 2)
    sites = np.split(np.arange(600), [0, 10, 300])
    line = line_of(*(sent(c=metrics.confusion(y[i], predicted[i], classes=classes)) for i in sites))
    expected = {"c/accuracy": sk.accuracy_score(y, predicted)}
    scorers = {
        "precision": sk.precision_score,
        "recall": sk.recall_score,
        "f1": sk.f1_score,
        "dice": sk.f1_score,
    }
    for name, score in scorers.items():
        expected[f"c/{name}/macro"] = score(y, predicted, average="macro", zero_division=0)
        by_class = score(y, predicted, labels=range(classes), average=None, zero_division=np.nan)
        if classes <= 32:
            expected |= {f"c/{name}/{n}": value for n, value in enumerate(by_class) if not np.isnan(value)}
    assert line.evaluate == pytest.approx(expected, abs=1e-12)
    record = line.pooled["evaluate"]["c"]
    assert record.matrix == sk.confusion_matrix(y, predicted, labels=range(classes)).tolist()
    assert set(record.names) == set(expected)


def test_masked_rows_are_left_out():
    days = np.ma.array([1, 999, -5, 2], mask=[0, 1, 1, 0])
    for function in (metrics.total, metrics.maximum, metrics.minimum):
        assert function(days) == function([1, 2])
    assert metrics.maximum(np.ma.masked) == metrics.maximum([])
    y = np.ma.masked_equal([0, -1, 1, 1], -1)
    scores = np.ma.masked_invalid([[0], [1], [math.nan], [1]])
    assert metrics.auroc(y, scores) == metrics.auroc([0, 1], [0, 1])
    assert metrics.confusion(y, scores, classes=2) == metrics.confusion([0, 1], [0, 1], classes=2)


def test_plain_and_overall_values_come_before_those_by_class():
    line = line_of(sent(c=metrics.confusion([0, 1], [0, 1], classes=2), loss=1, n=metrics.total(2)))
    assert list(line.evaluate)[:5] == ["loss", "n", "c/accuracy", "c/dice/macro", "c/f1/macro"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: np.array(values)[:, None],
        lambda values: np.array(values, np.float16),
        lambda values: np.array(values, ">f4"),
        lambda values: pd.Series(values, index=[9, 2, 5, 7]).convert_dtypes(),
        lambda values: pd.Series(values, dtype=object),
        lambda values: pd.DataFrame({"column": values}),
    ],
)
def test_columns_of_any_kind_are_read_alike(convert):
    y = [0, 1, 1, 0]
    scores = [0.25, 0.5, 0.125, 0.0625]
    assert metrics.auroc(y, convert(scores)) == metrics.auroc(y, scores)
    assert metrics.auroc(convert(y), scores) == metrics.auroc(y, scores)
    assert metrics.confusion(convert(y), y, classes=2) == metrics.confusion(y, y, classes=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.auroc([-1, 1], [0, 1]), "y holds a class outside 0 to 1"),
        (lambda: metrics.auroc([0.3, 0.8], [0, 1]), "y holds fractions or missing values"),
        (lambda: metrics.auroc([0, None], [0, 1]), "y holds fractions or missing values"),
        (lambda: metrics.auroc(["ill", "well"], [0, 1]), "y holds something other than numbers"),
        (lambda: metrics.auroc([0, 1, 1], [0, 1]), r"y has the shape \(3,\) and scores \(2,\)"),
        (lambda: metrics.auroc([0, 1], np.eye(2)), r"such as scores\[:, 1\]"),
        (lambda: metrics.confusion([0, 1], np.eye(2), classes=2), r"such as outputs.argmax\(1\)"),
        (lambda: metrics.confusion([0, 1], [0, 3], classes=3), "predicted holds a class outside 0 to 2"),
        (lambda: metrics.confusion([0, 1], [0.2, 0.9], classes=2), "predicted holds fractions"),
        (lambda: metrics.confusion([0], [0], classes=10**6), "give a number from 2 to 128"),
        (lambda: metrics.total(pd.Series(["ill"], dtype=object)), "x holds something other than numbers"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_no_cell(call, message):
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        call()
    assert "ill" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("metric", [metrics.total, metrics.maximum, lambda x: metrics.auroc([0, 1], x)])
def test_a_site_with_nan_is_left_out_and_named(metric, bad):
    line = line_of(sent(m=metric([0, 1])), sent(m=metric([0, bad])))
    assert line.evaluate["m"] == 1
    assert line.sites["b"]["evaluate"].not_finite == ["m"]
    assert "'m' lacks the rows of b" in line.warnings[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"m": 0.5}, "confusion of 2 classes at a and a plain number at b"),
        ({"m/accuracy": 0.5}, "a plain number at b"),
        ({"m": metrics.total(1)}, "and total at b"),
        ({"m": metrics.confusion([0], [0], classes=3)}, "and confusion of 3 classes at b"),
    ],
)
def test_a_name_that_means_two_things_gets_no_value(other, message):
    line = line_of(sent(loss=1, m=metrics.confusion([0], [0], classes=2)), sent(loss=3, **other))
    assert line.evaluate == {"loss": 2}
    assert message in line.warnings[0]


def integers(*values):
    return np.array(values, "<i8").tobytes()


@pytest.mark.parametrize(
    "part",
    [
        Part("median", b""),
        Part("total", b"123"),
        Part("total", np.float64("nan").tobytes()),
        Part("total", np.float64(1e308).tobytes()),
        Part("confusion", b""),
        Part("confusion", integers(1, 2, 3)),
        Part("confusion", integers(1, 2, 3, -4)),
        Part("confusion", integers(*[2**62] * 4)),
        Part("confusion", bytes(8 * 129**2)),
        Part("auroc", integers(1)),
        Part("auroc", integers(0, 1)),
        Part("auroc", integers(END, 1)),
        Part("auroc", integers(-(2**63), 1)),
        Part("auroc", integers(5, 0)),
        Part("auroc", integers(5, 1, 5, 1)),
    ],
    ids=lambda part: part.kind,
)
def test_the_aggregator_refuses_counts_that_are_not_valid(part):
    report = screen(Report(ORDER, Outcome.OK, pooled={"m": part}))
    assert report.outcome is Outcome.REFUSED
    assert "the metric 'm' is" in report.message


def square(classes):
    return metrics.confusion(range(classes), range(classes), classes=classes)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({f"m{n}": square(128) for n in range(9)}, "of at most 1,048,576"),
        ({"m": square(32), "n": square(32)}, "there are 266 metrics"),
        ({"m" * 120: square(2)}, "rename metric"),
        ({"m": square(2), "m/accuracy": 1}, "rename one of them"),
    ],
)
def test_a_result_past_a_limit_is_refused(returned, message):
    report = sent(**returned)
    assert report.outcome is Outcome.REFUSED
    assert message in report.message
