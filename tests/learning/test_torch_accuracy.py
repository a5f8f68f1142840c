from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, log_softmax, nll_loss, normalize, one_hot

from fedkeel import Task
from tests.learning.test_torch import learner

PREDICTED = torch.tensor([1, 2, 0, 1])
LABELS = torch.tensor([1, 2, 0, 3])
CENTRES = torch.eye(4).flip(0)


class Echo(nn.Linear):
    def forward(self, scores):
        return scores + 0 * self.bias.sum()


def scores_of(loss, *labels):
    batches = [(5.0 * one_hot(PREDICTED, 4), each) for each in labels or [LABELS]]
    ours = learner(Echo(1, 1), loss=loss, evaluate_data=batches)
    return ours.evaluate(ours.initial_model(), Task()).metrics


def focal(scores, labels):
    right = log_softmax(scores / 2, 1)[torch.arange(len(labels)), labels]
    return -((1 - right.exp()) ** 2 * right).mean()


def supervised_contrastive(embeddings, labels):
    similarity = normalize(embeddings) @ normalize(embeddings).T
    return -(log_softmax(similarity, 1) * (labels[:, None] == labels)).mean()


OF_CLASSES = {
    "module": nn.CrossEntropyLoss(label_smoothing=0.1),
    "two steps": lambda scores, labels: nll_loss(scores.float().log_softmax(1), labels),
    "margin": nn.MultiMarginLoss(),
    "focal": focal,
    "one against the rest": lambda scores, labels: nn.BCEWithLogitsLoss()(scores, one_hot(labels, 4).float()),
    "in parts": lambda scores, labels: cross_entropy(scores.split(9)[0], labels),
    "soft labels": lambda scores, labels: cross_entropy(scores, one_hot(labels, 4).float()),
    "adjusted": lambda scores, labels: cross_entropy(scores + torch.tensor([9, 0, 0, 0]), labels),
    "compiled": torch.compile(lambda scores, labels: cross_entropy(scores, labels), backend="eager"),
}
OF_EMBEDDINGS = {
    "contrastive": supervised_contrastive,
    "neighbours": lambda z, labels: cross_entropy(-(z[:, None] - z[None]).square().sum(2), labels),
    "proxies": lambda z, labels: cross_entropy(z @ CENTRES, labels),
    "values": lambda q, actions: q.gather(1, actions[:, None]).square().mean(),
    "centres": lambda z, labels: (z - CENTRES[labels]).square().mean(),
}


@pytest.mark.parametrize("loss", OF_CLASSES.values(), ids=OF_CLASSES)
def test_scores_of_classes_have_an_accuracy(loss):
    assert scores_of(loss)["accuracy"] == 0.75


@pytest.mark.parametrize("loss", OF_EMBEDDINGS.values(), ids=OF_EMBEDDINGS)
def test_embeddings_have_none(loss):
    assert list(scores_of(loss)) == ["loss"]


@pytest.mark.parametrize(
    "loss",
    [
        nn.NLLLoss(ignore_index=3),
        partial(cross_entropy, ignore_index=3),
        lambda s, labels: cross_entropy(s, s.softmax(1)) + cross_entropy(s, labels, ignore_index=3),
        lambda scores, labels: cross_entropy(scores, labels, None, None, 3) + scores.sum(),
        lambda scores, labels: cross_entropy(scores[labels != 3], labels[labels != 3]),
    ],
)
def test_what_the_loss_ignores_is_not_counted(loss):
    assert scores_of(loss)["accuracy"] == 1


def test_a_batch_with_no_label_does_not_make_the_loss_nan():
    loss = nn.CrossEntropyLoss(ignore_index=255)
    assert scores_of(loss, LABELS, torch.full((4,), 255)) == scores_of(loss)


def test_nor_does_one_of_a_language_model():
    def loss(outputs, tokens):
        return cross_entropy(outputs.view(-1, 4), tokens.view(-1), ignore_index=0)

    batches = [(torch.ones(1, 3, 4), tokens) for tokens in (LABELS[None, :3], torch.zeros(1, 3, dtype=int))]
    ours = learner(Echo(1, 1), loss=loss, evaluate_data=batches)
    assert ours.evaluate(ours.initial_model(), Task()).metrics == {"loss": pytest.approx(1.3863, abs=1e-4)}


def test_targets_that_are_no_classes_keep_their_loss():
    ages = torch.tensor([40, 50, 60, 70])
    assert list(scores_of(lambda bins, ages: (bins.softmax(1)[:, 0] - ages).abs().mean(), ages)) == ["loss"]


def test_probabilities_have_an_accuracy_whatever_the_loss():
    batches = [(one_hot(PREDICTED, 4).float().log_softmax(1), LABELS)]
    ours = learner(
        Echo(1, 1), loss=lambda logs, labels: -logs[range(4), labels].mean(), evaluate_data=batches
    )
    assert ours.evaluate(ours.initial_model(), Task()).metrics["accuracy"] == 0.75
