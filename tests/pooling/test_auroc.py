"""The pooled AUROC and average precision, against scikit-learn on the pooled rows."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from fedkeel import metrics
from fedkeel.pooling import curves, parts
from fedkeel.pooling.parts import Part
from fedkeel.rounds.scoring import with_scores
from fedkeel.status.history import HistoryLine
from fedkeel.trees import objectives
from tests.pooling.scored import line_of, sent

SCORES = {
    "logits": lambda z: 5 * z,
    "probabilities": expit,
    "near 0": lambda z: expit(z - 40),
    "near 0.5": lambda z: 0.5 + z * 1e-10,
    "near 1": lambda z: expit(z + 30),
    "untrained": lambda z: (0.4731 + z * 0.005).astype(np.float32),
    "saturated": lambda z: expit(30 * z),
    "ties": lambda z: z.round() / 10,
    "constant": np.zeros_like,
    "huge": lambda z: z * 1e300,
}


def rows(count, prevalence=0.4, scores=expit):
    random = np.random.default_rng(count)
    y = random.permutation(count) < max(2, prevalence * count)
    return y, scores(random.normal(size=count) + 1.5 * y)


def splits(y, scores):
    everyone = np.arange(len(y))
    yield np.array_split(everyone, 4)
    yield np.array_split(np.argsort(scores), 3)
    yield [everyone[y], everyone[~y]]
    yield np.split(everyone, [0, 1, 3])


def pooled(y, scores, split):
    return line_of(*(sent(len(site), auc=metrics.auroc(y[site], scores[site])) for site in split))


def expected(y, scores):
    return {"auc": roc_auc_score(y, scores), "auc/average_precision": average_precision_score(y, scores)}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("count", "prevalence"), [(50, 0.4), (50, 0.04), (6000, 0.4), (6000, 0.005)])
def test_it_is_that_of_the_pooled_rows_however_they_are_split(kind, count, prevalence):
    y, scores = rows(count, prevalence, SCORES[kind])
    truth = expected(y, scores)
    for split in splits(y, scores):
        line = pooled(y, scores, split)
        assert line.evaluate["auc"] == pytest.approx(truth["auc"], abs=0.002)
        assert line.evaluate == pytest.approx(truth, abs=0.02)
        assert line.warnings is None


def test_a_million_rows_of_a_rare_disease_take_a_few_thousand_counts():
    y, scores = rows(1_000_000, 0.001, lambda z: expit(z - 8))
    reports = [sent(auc=metrics.auroc(y[site::2], scores[site::2])) for site in range(2)]
    line = line_of(*reports)
    assert line.evaluate == pytest.approx(expected(y, scores), abs=0.002)
    assert line.warnings is None
    assert len(reports[0].pooled["auc"].data) < 100_000
    assert len(line.to_json()) < 3000


def test_scores_that_need_too_many_cells_are_sent_on_a_coarser_grid_with_a_warning(monkeypatch):
    monkeypatch.setattr(parts, "_MAX_SENT_CELLS", 200)
    y, scores = rows(6000)
    report = sent(auc=metrics.auroc(y, scores))
    assert max(len(histogram.cells) for histogram in report.pooled["auc"].histograms) <= 200
    assert "may be off by more than 0.002" in line_of(report).warnings[0]


@pytest.mark.parametrize("spread", [1e-2, 1e-5, 1e-13])
def test_scores_that_the_grid_cannot_rank_get_a_warning_whose_advice_works(spread):
    y, scores = rows(400, scores=lambda z: 5 + z * spread)
    halves = np.array_split(np.arange(400), 2)
    (warning,) = pooled(y, scores, halves).warnings
    assert "'auc' may be off by more than 0.002" in warning
    assert "subtract the value around which they lie" in warning
    assert pooled(y, scores - 5, halves).evaluate == pytest.approx(expected(y, scores), abs=0.002)


def test_a_sites_counts_do_not_have_the_fifth_digit_of_its_scores():
    y = [0, 1, 1]
    coarse = sent(auc=metrics.auroc(y, [0.22301, 0.65401, 3.21001]))
    assert coarse.pooled == sent(auc=metrics.auroc(y, [0.22302, 0.65402, 3.21002])).pooled


def test_two_of_a_few_scores_that_share_a_cell_by_chance_get_no_warning():
    y = np.arange(50) >= 48
    scores = np.arange(50.0)
    scores[48] = 47.0001
    line = line_of(sent(auc=metrics.auroc(y, scores)))
    assert line.evaluate["auc"] == pytest.approx(1 - 0.5 / 96)
    assert line.warnings is None


def test_a_bunch_of_the_highest_scores_gets_a_warning_although_the_auroc_is_right():
    y, scores = rows(3000, 0.01, lambda z: np.minimum(z, 2.5) + z * 1e-6)
    report = sent(auc=metrics.auroc(y, scores))
    assert curves.area_under_roc(*report.pooled["auc"].histograms).max_error < 0.002
    line = line_of(report)
    assert "its average precision by more than 0.02" in line.warnings[0]


def test_a_young_forest_is_ranked_wherever_its_base_margin_lies():
    y, margins = rows(1000, scores=lambda z: -3 + z * 1e-3)
    line = line_of(sent(**objectives.scores("Logistic", margins, y.astype(float), base_margin=-3)))
    assert line.evaluate["auroc"] == pytest.approx(roc_auc_score(y, margins), abs=0.002)
    assert line.warnings is None


def test_two_large_leaves_that_share_a_cell_draw_the_warning():
    y = np.repeat([1, 0, 0, 1], [20, 20, 10, 10])
    margins = np.repeat([-0.30001, -0.30002, -0.6, 0.9], [20, 20, 10, 10])
    line = line_of(sent(**objectives.scores("Logistic", margins, y.astype(float), base_margin=0)))
    assert abs(line.evaluate["auroc"] - roc_auc_score(y, margins)) > 0.002
    assert "may be off" in line.warnings[0]


def test_merging_many_sites_takes_less_memory_than_their_counts():
    part = metrics.auroc(*rows(2000)).for_sending()
    tracemalloc.start()
    try:
        whole = Part.merged([part] * 400)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 400 * len(part.data) / 2
    for one, merged in zip(part.histograms, whole.histograms, strict=True):
        assert np.array_equal(merged.counts, 400 * one.counts)


@pytest.mark.parametrize("fineness", [1, 4, 30])
def test_the_stated_error_is_a_bound_even_on_a_coarse_grid(fineness):
    y, scores = rows(500, scores=lambda z: z.round(2))
    for split in splits(y, scores):
        sites = [metrics.auroc(y[site], scores[site]).histograms for site in split]
        whole = Part.merged([Part.of_histograms(*(h.coarsened(fineness) for h in site)) for site in sites])
        assert 0 < whole.max_error < 1 / fineness
        assert whole.values_named("auc") == pytest.approx(expected(y, scores), abs=whole.max_error)


def test_the_order_of_the_sites_changes_no_bit():
    y, scores = rows(5000)
    reports = [(str(n), sent(auc=metrics.auroc(y[n::3], scores[n::3]))) for n in range(3)]
    forwards = with_scores(HistoryLine(round=0), dict(reports), 0)
    assert forwards == with_scores(HistoryLine(round=0), dict(reversed(reports)), 0)
    sites = [report.pooled["auc"] for _, report in reports]
    assert Part.merged([Part.merged(sites[1:]), sites[0]]) == Part.merged(sites)


def test_a_site_with_one_class_counts_although_it_has_no_value_of_its_own():
    line = line_of(sent(auc=metrics.auroc([0, 1], [0.2, 0.6])), sent(auc=metrics.auroc([0], [0.9])))
    assert line.evaluate["auc"] == 0.5
    assert line.sites["a"]["evaluate"].metrics == {"auc": 1, "auc/average_precision": 1}
    assert line.sites["b"]["evaluate"].metrics == {}


def test_one_class_at_all_sites_gives_a_warning_and_no_value():
    line = line_of(sent(auc=metrics.auroc([1], [0.2])), sent(auc=metrics.auroc([], [])))
    assert line.evaluate == {}
    assert "do not have rows of both classes" in line.warnings[0]


@pytest.mark.parametrize("kind", ["probabilities", "ties", "constant"])
def test_the_curve_is_short_and_has_the_area(kind):
    y, scores = rows(3000, scores=SCORES[kind])
    line = pooled(y, scores, next(splits(y, scores)))
    roc = line.pooled["evaluate"]["auc"].roc
    assert len(roc) <= 101
    assert (roc[0], roc[-1]) == ((0, 0), (1, 1))
    false, true = np.transpose(roc)
    assert np.trapezoid(true, false) == pytest.approx(roc_auc_score(y, scores), abs=0.002)
