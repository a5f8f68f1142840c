import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedkeel import Task
from fedkeel.learning.torch import TorchLearner
from tests.builders import assert_identical

INPUTS = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(10) % 3
BATCHES = [(INPUTS[:7], LABELS[:7]), (INPUTS[7:], LABELS[7:])]


def learner(module=None, **options):
    defaults = {
        "loss": nn.functional.cross_entropy,
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        "train_data": BATCHES,
    }
    return TorchLearner(module or nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), **defaults | options)


def test_training_equals_a_plain_torch_loop_at_the_tasks_rate():
    ours = learner(epochs=2)
    plain = copy.deepcopy(ours.module)
    result = ours.train(copy.deepcopy(ours.initial_model()), Task(learning_rate=0.5))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5, momentum=0.9)
    for inputs, labels in BATCHES * 2:
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(inputs), labels).backward()
        optimizer.step()
    assert_identical(result.model, {name: tensor.numpy() for name, tensor in plain.state_dict().items()})
    assert result.weight == 10


def test_the_result_depends_on_the_task_and_not_on_what_came_before():
    ours = learner(train_data=DataLoader(TensorDataset(INPUTS, LABELS), batch_size=5, shuffle=True))
    start = copy.deepcopy(ours.initial_model())
    first, other, again = (copy.deepcopy(ours.train(start, Task(seed=seed)).model) for seed in (1, 2, 1))
    assert_identical(again, first)
    assert not np.array_equal(other["0.weight"], first["0.weight"])


def test_evaluation_is_over_examples_and_changes_nothing():
    ours = learner(evaluate_data=BATCHES)
    start = copy.deepcopy(ours.initial_model())
    result = ours.evaluate(start, Task())
    outputs = ours.module.eval()(INPUTS)
    assert result.metrics == {
        "loss": pytest.approx(nn.functional.cross_entropy(outputs, LABELS).item()),
        "accuracy": (outputs.argmax(1) == LABELS).sum().item() / 10,
    }
    assert_identical(ours.initial_model(), start)


def test_regression_has_no_accuracy():
    ours = learner(nn.Linear(4, 4), loss=nn.functional.mse_loss, train_data=[(INPUTS, INPUTS)])
    assert list(ours.train(ours.initial_model(), Task()).metrics) == ["loss"]


def test_batch_norm_statistics_are_buffers():
    assert learner().buffers() == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]


def test_bfloat16_keeps_its_type():
    ours = learner(nn.Linear(4, 3).bfloat16(), train_data=[(INPUTS.bfloat16(), LABELS)])
    trained = ours.train(copy.deepcopy(ours.initial_model()), Task()).model["weight"]
    assert trained.dtype.name == "bfloat16"
    assert trained.astype(np.float32).tolist() == ours.module.weight.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_data": iter(BATCHES)}, "would be empty after one pass"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)}, "must make an optimizer"),
        ({"train_data": [{"x": INPUTS}]}, "call its targets one of labels"),
    ],
)
def test_common_mistakes_are_explained(options, message):
    with pytest.raises(TypeError, match=message):
        ours = learner(**options)
        ours.train(ours.initial_model(), Task())
