import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedkeel import Task
from fedkeel.learning.torch import TorchLearner
from fedkeel.learning.torch_batches import examples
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


def test_a_bfloat16_modules_optimizer_state_keeps_its_type():
    result = train(learner(linear().bfloat16(), train_data=[(INPUTS.bfloat16(), LABELS)]), optimizer_state={})
    assert {t.dtype.name for t in (*result.model.values(), *result.optimizer_state.values())} == {"bfloat16"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_used_unless_the_cpu_is_asked_for():
    on_gpu, on_cpu = learner(linear()), learner(linear(), device="cpu")
    assert [ours.module.weight.device.type for ours in (on_gpu, on_cpu)] == ["cuda", "cpu"]
    np.testing.assert_allclose(train(on_gpu).model["weight"], train(on_cpu).model["weight"], atol=1e-4)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
def test_mixed_precision_computes_in_16_bits_and_comes_close_to_full_precision(device):
    module = linear()
    seen = set()
    module.register_forward_hook(lambda _, __, output: seen.add((output.device.type, output.dtype)))
    mixed = train(learner(module, device=device, autocast=torch.bfloat16)).model
    assert seen == {(device, torch.bfloat16)}
    full = train(learner(linear(), device=device)).model
    np.testing.assert_allclose(mixed["weight"], full["weight"], atol=0.01)


def test_a_subclass_may_use_any_attribute_name():
    ours = learner(linear())
    ours._steps, ours._device, ours._weight, ours._optimizer = 0, "mine", None, None
    assert_identical(train(ours).model, train(learner(linear())).model)


@pytest.mark.parametrize(
    "batch",
    [
        (torch.zeros(4, 2), [{"boxes": torch.zeros(9, 4)}] * 4),
        ([torch.zeros(3, 5)] * 4, [torch.zeros(9)] * 4),
        ({"ids": torch.zeros(4, 9)},),
    ],
    ids=["boxes", "lists", "nested"],
)
def test_a_batch_weighs_its_examples_whatever_its_targets_are(batch):
    assert examples(batch) == 4


def test_a_parameter_that_is_frozen_at_one_site_only_is_named():
    ours = learner(linear(), share="trainable")
    with pytest.raises(ValueError, match="'bias' is trainable at some sites only"):
        train(ours, {"weight": ours.initial_model()["weight"]})


def test_a_gpu_that_torch_cannot_use_is_told_unless_the_cpu_is_asked_for(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("fedkeel.learning.torch._DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="an NVIDIA GPU that torch cannot use") as told:
        for device in (None, "cpu"):
            learner(linear(), device=device)
    assert len(told) == 1
