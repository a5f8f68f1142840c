import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedkeel import Task
from fedkeel.collaborator.checkpoints import Checkpoints
from fedkeel.learning.torch import TorchLearner
from fedkeel.rounds.tasks import Kind, Order
from tests.builders import assert_identical
from tests.learning.test_torch import BATCHES, INPUTS, LABELS, learner

cross_entropy = nn.functional.cross_entropy


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


def train(ours, model=None, **task):
    return copy.deepcopy(ours.train(copy.deepcopy(model or ours.initial_model()), Task(**task)))


class TwoInputs(nn.Linear):
    def forward(self, left, right, labels=None):
        logits = super().forward(torch.cat([left, right], 1))
        return (
            SimpleNamespace(logits=logits, loss=cross_entropy(logits, labels))
            if labels is not None
            else logits
        )


@pytest.mark.parametrize(
    ("kind", "shape", "loss"),
    [
        (nn.Linear, lambda x, y: {"image": x, "label": y}, cross_entropy),
        (TwoInputs, lambda x, y: (x[:, :1], x[:, 1:], y), cross_entropy),
        (TwoInputs, lambda x, y: {"y": y, "right": x[:, 1:], "left": x[:, :1]}, cross_entropy),
        (TwoInputs, lambda x, y: {"left": x[:, :1], "right": x[:, 1:], "labels": y}, None),
    ],
    ids=["dict", "triple", "keywords", "own loss"],
)
def test_every_form_of_batch_trains_alike(kind, shape, loss):
    expected = train(learner(linear()))
    torch.manual_seed(0)
    found = train(learner(kind(4, 3), loss=loss, train_data=[shape(*batch) for batch in BATCHES]))
    assert_identical(found.model, expected.model)
    assert (found.weight, found.metrics) == (expected.weight, expected.metrics)


def test_both_steps_can_be_overridden_and_metrics_follow_the_weight_function():
    class Mine(TorchLearner):
        def training_step(self, batch):
            return self.module(batch[0]).square().mean()

        def evaluation_step(self, batch):
            return {"rows": len(batch[0])}

    data = {"train_data": BATCHES, "evaluate_data": BATCHES}
    ours = Mine(linear(), optimizer=torch.optim.Adam, weight=lambda batch: 10 - len(batch[0]), **data)
    scored = ours.evaluate(ours.initial_model(), Task())
    assert (list(train(ours).metrics), scored.metrics) == (["loss"], {"rows": (7 * 3 + 3 * 7) / 10})


def test_steps_go_round_the_data_and_weigh_what_they_saw():
    by_steps, by_list = (
        train(learner(linear(), steps=3)),
        train(learner(linear(), train_data=[*BATCHES, BATCHES[0]])),
    )
    assert_identical(by_steps.model, by_list.model)
    assert (by_steps.weight, train(learner(steps=3, weight=5)).weight) == (17, 5)


def test_fedprox_equals_adding_its_term_to_the_loss():
    plain, start = linear(), list(linear().parameters())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for inputs, labels in BATCHES * 3:
        distance = sum(
            (p - p0.detach()).square().sum() for p, p0 in zip(plain.parameters(), start, strict=True)
        )
        optimizer.zero_grad()
        (cross_entropy(plain(inputs), labels) + 2 / 2 * distance).backward()
        optimizer.step()
    found = train(learner(linear(), epochs=3, proximal_mu=2)).model["weight"]
    np.testing.assert_allclose(found, plain.weight.detach(), atol=1e-6)
    assert not np.allclose(found, train(learner(linear(), epochs=3)).model["weight"], atol=1e-3)


def test_only_trainable_tensors_are_shared_and_moving_buffers_become_site_state():
    def frozen_stem():
        return learner(nn.Sequential(linear().requires_grad_(False), nn.BatchNorm1d(3)), share="trainable")

    ours = frozen_stem()
    first = train(ours)
    assert (list(first.model), ours.buffers()) == (["1.weight", "1.bias"], [])
    train(ours, first.model, state=first.state)
    again, restarted = (train(site, first.model, state=first.state) for site in (ours, frozen_stem()))
    assert_identical(*(result.state["unshared buffers"] for result in (again, restarted)))
    assert again.state["unshared buffers"]["1.num_batches_tracked"] == 4
    assert train(learner(linear(), share="trainable")).state is None


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad", "NAdam", "RMSprop"])
def test_two_rounds_with_the_optimizers_state_equal_two_epochs(kind):
    def make(**options):
        extra = {"momentum": 0.9} if kind == "SGD" else {}
        return learner(
            linear(), optimizer=lambda p: getattr(torch.optim, kind)(p, lr=0.1, **extra), **options
        )

    probed = make()
    slots = probed.initial_optimizer_state()
    first = train(probed, optimizer_state={})
    assert {n: t.shape for n, t in slots.items()} == {n: t.shape for n, t in first.optimizer_state.items()}
    second = train(make(), first.model, optimizer_state=first.optimizer_state)
    assert_identical(second.model, train(make(epochs=2)).model)
    assert train(make()).optimizer_state is None


@pytest.mark.parametrize("share", ["all", "trainable"])
def test_tied_weights_stay_tied_and_load_back(share):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    result = train(learner(module, share=share), optimizer_state={})
    assert np.array_equal(result.model["0.weight"], result.model["1.weight"])
    assert module[1].weight is module[0].weight
    module.load_state_dict({name: torch.tensor(array) for name, array in result.model.items()})


def test_a_bfloat16_module_takes_float32_batches():
    result = train(learner(linear().bfloat16()), optimizer_state={})
    assert {t.dtype.name for t in (*result.model.values(), *result.optimizer_state.values())} == {"bfloat16"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_used_unless_the_cpu_is_asked_for():
    on_gpu, on_cpu = learner(linear()), learner(linear(), device="cpu")
    assert [ours.module.weight.device.type for ours in (on_gpu, on_cpu)] == ["cuda", "cpu"]
    np.testing.assert_allclose(train(on_gpu).model["weight"], train(on_cpu).model["weight"], atol=1e-4)


class Augmented(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return INPUTS[index] + torch.randn(4), LABELS[index]


@pytest.mark.parametrize("stop_after", [1, 3, 5])
@pytest.mark.parametrize("loader", [{}, {"num_workers": 1}, {"generator": 5}], ids=str)
def test_an_interrupted_round_goes_on_in_a_new_learner_to_the_same_result(tmp_path, loader, stop_after):
    def attempt(limit=None):
        ran = []
        own = {"generator": torch.Generator().manual_seed(5)} if "generator" in loader else {}
        ours = learner(
            nn.Sequential(linear(), nn.BatchNorm1d(3), nn.Dropout(0.2)),
            optimizer=torch.optim.Adam,
            train_data=DataLoader(Augmented(), batch_size=3, shuffle=True, **loader | own),
            weight=lambda batch: ran.append(batch) or 3,
            epochs=2,
            proximal_mu=1,
        )
        keeper = Checkpoints(tmp_path, Order(Kind.TRAIN, 1), lambda: True, lambda: None)
        return train(ours, _is_aborted=lambda: len(ran) == limit, _checkpoints=keeper), len(ran)

    (calm, _), _, (resumed, ran) = attempt(), attempt(stop_after), attempt()
    assert ran == 6 - stop_after
    assert_identical(resumed.model, calm.model)
    assert (resumed.weight, resumed.metrics) == (calm.weight, calm.metrics)


@pytest.mark.parametrize("change", ["attempt", "damage"])
def test_a_checkpoint_of_another_attempt_or_a_damaged_one_is_passed_over(tmp_path, change):
    def attempt(number, aborted):
        keeper = Checkpoints(tmp_path, Order(Kind.TRAIN, 1, number), lambda: True, lambda: None)
        ours = learner(linear(), weight=lambda batch: ran.append(batch) or 1)
        train(ours, _is_aborted=lambda: aborted and bool(ran), _checkpoints=keeper)

    ran = []
    attempt(1, aborted=True)
    if change == "damage":
        (file,) = tmp_path.glob("*/*")
        file.write_bytes(file.read_bytes()[:-9])
    attempt(1 + (change == "attempt"), aborted=False)
    assert len(ran) == 3
