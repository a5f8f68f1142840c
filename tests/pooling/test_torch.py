"""TorchLearner merges pooled metrics over its batches."""

import math

import pytest
import torch
from sklearn.metrics import confusion_matrix, roc_auc_score
from torch import nn

from fedkeel import Task, metrics
from fedkeel.learning.torch import TorchLearner
from fedkeel.pooling import parts
from tests.learning.test_torch_resuming import keeper

INPUTS = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, :1] + INPUTS[:, 1:2] > 0).float()
BATCHES = list(zip(INPUTS.split(4), LABELS.split(4), strict=True))


def pooled(y, logits):
    return {
        "auroc": metrics.auroc(y, logits),
        "classes": metrics.confusion(y, logits > 0, classes=2),
        "rows": metrics.total(len(y)),
    }


class Pooling(TorchLearner):
    def __init__(self, extra=pooled, batches=BATCHES):
        torch.manual_seed(0)
        super().__init__(
            nn.Linear(4, 1),
            optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
            train_data=batches,
            evaluate_data=batches,
        )
        self.extra = extra
        self.steps = 0

    def training_step(self, batch):
        self.steps += 1
        logits = self.module(batch[0])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch[1])
        return {"loss": loss, **self.extra(batch[1], logits)}


def evaluate(learner):
    return learner.evaluate(learner.initial_model(), Task()).metrics


def test_the_batches_give_the_values_of_all_rows():
    learner = Pooling()
    found = evaluate(learner)
    logits = learner.module(INPUTS).detach()
    assert found["auroc"].values_named("auroc")["auroc"] == pytest.approx(
        roc_auc_score(LABELS, logits), abs=0.002
    )
    assert found["classes"].matrix.tolist() == confusion_matrix(LABELS, logits > 0).tolist()
    assert found["rows"] == metrics.total(300)


def test_the_counts_that_are_kept_between_batches_are_bounded(monkeypatch):
    monkeypatch.setattr(parts, "_MAX_KEPT_CELLS", 100)
    learner = Pooling()
    found = evaluate(learner)["auroc"]
    assert len(found.data) < 16 * 150
    expected = roc_auc_score(LABELS, learner.module(INPUTS).detach())
    assert found.values_named("auroc")["auroc"] == pytest.approx(expected, abs=found.max_error)


def test_tensors_of_a_type_that_numpy_lacks_are_read():
    scores = torch.tensor([0.25, 0.5], dtype=torch.bfloat16, requires_grad=True)
    assert metrics.auroc(torch.tensor([0, 1]), scores) == metrics.auroc([0, 1], [0.25, 0.5])


def test_a_round_that_is_interrupted_ends_with_the_same_counts(tmp_path):
    def train(learner, **task):
        return learner.train(learner.initial_model(), Task(**task)).metrics

    stopped = Pooling()
    train(stopped, _checkpoints=keeper(tmp_path), _is_aborted=lambda: stopped.steps >= 40)
    resumed = Pooling()
    assert train(resumed, _checkpoints=keeper(tmp_path)) == train(Pooling())
    assert resumed.steps == len(BATCHES) - 40


def test_nan_in_one_batch_makes_the_sites_metric_nan():
    batches = [*BATCHES[:2], (INPUTS[:4] * math.nan, LABELS[:4])]
    assert math.isnan(evaluate(Pooling(batches=batches))["auroc"])


@pytest.mark.parametrize(
    ("other", "message"),
    [(1.0, "pooled for some batches only"), (metrics.maximum(1), "make the batches agree")],
)
def test_batches_that_disagree_about_a_metric_are_refused(other, message):
    def extra(y, logits):
        return {"m": metrics.total(1) if y[0] else other}

    with pytest.raises(ValueError, match=message):
        evaluate(Pooling(extra))
