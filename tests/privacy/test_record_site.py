"""DP-SGD and the account, through a site's real executor."""

import json
import random
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule, PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from fedkeel.collaborator.executor import Executor
from fedkeel.collaborator.process.ipc import Build, LearnerSource, Run
from fedkeel.collaborator.site import Signals
from fedkeel.learning.torch import TorchLearner
from fedkeel.privacy.entropy import poisson_indices
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.shared_buffer import SharedBuffer
from tests.privacy.gaussian import assert_standard_normal, assert_unrelated
from tests.privacy.records import RECORD, after, by_opacus, same
from tests.record_learners import loader

QUIET = RECORD | {"noiseMultiplier": 0.001, "clipNorm": 0.01, "sampleRate": 1}


def learner(module=None, kind=TorchLearner, **options):
    torch.manual_seed(0)
    defaults = {
        "loss": nn.functional.cross_entropy,
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1),
        "train_data": loader(20, seed=1),
    }
    return kind(module or nn.Linear(4, 2), **defaults | options)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Each call starts a new process's executor, on the same state folder."""
    inbox, outbox = SharedBuffer.create(), SharedBuffer.create()

    def start(built, privacy=RECORD, **settings):
        monkeypatch.setitem(sys.modules, "built", SimpleNamespace(build=lambda _: built))
        source = LearnerSource(
            site="a", entrypoint="built:build", code=None, state_dir=tmp_path, cache_dir=tmp_path
        )
        settings = SiteSettings.model_validate({"recordPrivacy": privacy, **settings})
        model = {name: tensor.copy() for name, tensor in built.initial_model().items()}
        layout = Layout.of(model)
        executor = Executor(
            Build(source=source, index=0, count=1, seed=0, config={}, settings=settings), inbox, outbox
        )

        def ask(kind=Kind.TRAIN, is_aborted=lambda: False, **fields):
            """Return the report, and the change to the model as one vector."""
            layout.gather(model, inbox.view(layout.nbytes))
            request = Run("a", Order(kind, 1, **fields), BundleLayout.of(layout).text)
            report = executor.run(request, Signals(is_aborted, is_aborted, lambda: None)).report
            sent = layout.views(inbox.view(layout.nbytes))
            return report, np.concatenate(
                [(sent[name].astype(float) - model[name]).ravel() for name in model]
            )

        return ask

    yield start
    inbox.close()
    outbox.close()


class Untraceable(TorchLearner):
    def training_step(self, batch):
        batch[0].sum().item()
        return super().training_step(batch)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.GroupNorm(2, 6), nn.Tanh(), nn.Linear(6, 2))


@pytest.mark.parametrize("kind", [TorchLearner, Untraceable])
@pytest.mark.filterwarnings("ignore")
def test_a_step_is_that_of_make_private(site, kind, capsys):
    data = loader(20, seed=1)
    privacy = QUIET | {"clipNorm": 2}
    _, change = site(learner(network(), kind, train_data=data), privacy)()
    assert ("one record at a time" in capsys.readouterr().out) == (kind is Untraceable)

    module = network()
    before = nn.utils.parameters_to_vector(module.parameters()).detach()
    module, optimizer, whole = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), lr=20 / 4),
        data_loader=DataLoader(data.dataset, batch_size=20),
        noise_multiplier=0,
        max_grad_norm=2,
    )
    ((inputs, targets),) = whole
    nn.functional.cross_entropy(module(inputs), targets).backward()
    optimizer.step()
    expected = nn.utils.parameters_to_vector(module.parameters()).detach() - before
    assert expected.abs().max() > 0.2
    np.testing.assert_allclose(change, expected, atol=0.004)


def with_penalty():
    module = network()
    held = list(module.parameters())

    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets) + sum(tensor.abs().sum() for tensor in held)

    return {"module": module, "loss": loss}


def with_teacher():
    module = network()
    teacher = nn.Linear(2, 2)
    return {"module": module, "loss": lambda outputs, y: nn.functional.cross_entropy(teacher(outputs), y)}


def with_only_the_head_in_the_optimizer():
    module = network()
    return {"module": module, "optimizer": lambda _: torch.optim.SGD(module[-1].parameters(), lr=1)}


def with_skipped_records():
    def loss(outputs, targets):
        return outputs.square().sum() if targets.any() else torch.tensor(0.0)

    return {"module": network(), "loss": loss}


def with_an_optional_input():
    class Scaled(nn.Linear):
        def forward(self, inputs, scale=1):
            return super().forward(inputs * scale)

    records = [{"inputs": inputs, "y": target} for inputs, target in loader(20, seed=1).dataset]
    for record in records[1::2]:
        record["scale"] = torch.tensor([-1.0])
    torch.manual_seed(0)
    return {"module": Scaled(4, 2), "train_data": DataLoader(records, batch_size=4)}


@pytest.mark.parametrize(
    "parts",
    [
        with_penalty,
        with_teacher,
        with_only_the_head_in_the_optimizer,
        with_skipped_records,
        with_an_optional_input,
    ],
)
def test_a_step_is_the_sum_of_each_records_own_clipped_gradient(site, parts):
    report, change = site(learner(**parts()), QUIET)()
    assert report.outcome is Outcome.OK, report.traceback

    options = {"train_data": loader(20, seed=1)} | parts()
    plain = learner(**options)
    weights = list(plain.module.parameters())
    stepped = options["optimizer"](None).param_groups[0]["params"] if "optimizer" in options else weights
    before = nn.utils.parameters_to_vector(weights).detach()
    total = [torch.zeros_like(tensor) for tensor in stepped]
    for single in DataLoader(options["train_data"].dataset):
        plain.module.zero_grad()
        loss = plain.training_step(single)["loss"]
        if loss.requires_grad:
            loss.backward()
            nn.utils.clip_grad_norm_(stepped, 0.01)
            total = [so_far + tensor.grad for so_far, tensor in zip(total, stepped, strict=True)]
    for tensor, gradient in zip(stepped, total, strict=True):
        tensor.data -= gradient / 4
    expected = nn.utils.parameters_to_vector(weights).detach() - before
    assert expected.abs().max() > 1e-3
    np.testing.assert_allclose(change, expected, atol=3e-5)


@pytest.mark.parametrize("generator", [random, np.random])
def test_records_share_no_draw_of_pythons_or_numpys_generator(site, generator):
    """With shared draws, one more record would change which of the others get the same."""
    flipping = learner(
        loss=lambda outputs, _: outputs.sum() * (generator.random() - 0.5),
        train_data=DataLoader(TensorDataset(torch.ones(400, 4), torch.ones(400)), batch_size=400),
    )
    _, change = site(flipping, QUIET | {"clipNorm": 1e-4})()
    # Independent signs cancel to about a twentieth of the clip norm. One sign for all would leave it whole.
    assert np.linalg.norm(change) < 0.5e-4


def test_a_scheduler_in_a_step_hook_follows_the_steps(site):
    schedulers = []

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=1)
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(made, 0.5))
        made.register_step_post_hook(lambda *_: schedulers[-1].step())
        return made

    assert site(learner(optimizer=optimizer))()[0].outcome is Outcome.OK
    assert schedulers[-1].get_last_lr() == [0.5**5]


def contrastive(outputs, _):
    return nn.functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({}, ""),
        ({"loss": contrastive}, "No record had a gradient"),
        ({"loss": lambda outputs, _: outputs.std(0).sum()}, "No record had a gradient"),
        ({"train_data": loader(100, seed=1)}, "about 100 records, and batch_size is 4"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_only_the_sites_log_says_that_training_goes_astray(site, capsys, options, warning):
    fitting = {"train_data": DataLoader(loader(20, seed=1).dataset, batch_size=20)}
    report, _ = site(learner(**fitting | options), QUIET)()
    said = capsys.readouterr().err
    assert warning in said
    assert ("Warning" in said) == bool(warning)
    assert (report.outcome, report.message, report.notices) == (Outcome.OK, "", ())


class Centred(TorchLearner):
    """Given a whole batch, it would let one record change the gradients of all."""

    def training_step(self, batch):
        return super().training_step([batch[0] + batch[0].mean(0), batch[1]])


@pytest.mark.parametrize("outlier", [1e6, 1e30, np.nan])
def test_one_record_moves_a_step_by_at_most_the_clip_norm(site, outlier):
    inputs, targets = loader(20, seed=1).dataset.tensors
    changes = []
    for extra in (0, 1):
        records = TensorDataset(
            torch.cat([torch.full((extra, 4), outlier), inputs]), torch.cat([targets[:extra], targets])
        )
        report, change = site(learner(kind=Centred, train_data=DataLoader(records, batch_size=4)), QUIET)()
        assert report.outcome is Outcome.OK
        changes.append(change)
    assert np.linalg.norm(changes[0]) > 0.01
    assert np.linalg.norm(changes[1] - changes[0]) < 1.01 * 0.01 / 4


def test_the_noise_is_new_for_the_same_seed_and_neither_it_nor_epsilon_shows_the_count(site, tmp_path):
    privacy = RECORD | {"clipNorm": 3, "sampleRate": 1e-9}
    noises = []
    for number, count in enumerate((8, 800), 1):
        ask = site(learner(nn.Linear(4, 14_000), train_data=loader(count, seed=1), steps=1), privacy)
        report, change = ask(seed=5)
        noises.append(change / (2 * 3 / 4))
        assert_standard_normal(noises[-1])
        assert (report.weight, report.metrics) == (1, {})
        assert report.epsilon == same(by_opacus((2, 1e-9, number)))
    assert_unrelated(*noises)


def test_each_record_is_drawn_independently_at_the_sample_rate():
    drawn = np.zeros((4000, 5), bool)
    for row in drawn:
        row[poisson_indices(5, 0.3)] = True
    # The bounds are at least six standard deviations.
    np.testing.assert_allclose(drawn.mean(axis=0), 0.3, atol=0.045)
    np.testing.assert_allclose(np.corrcoef(drawn.T), np.eye(5), atol=0.1)


def test_the_batches_follow_neither_the_tasks_seed_nor_the_loaders(site):
    seen = []

    class Watched(TensorDataset):
        def __getitem__(self, index):
            seen[-1].append(index)
            return super().__getitem__(index)

    records = Watched(*loader(60, seed=1).dataset.tensors)
    ask = site(learner(train_data=DataLoader(records, batch_size=30), epochs=2))
    for _ in range(2):
        seen.append([])
        ask(seed=5)
    assert seen[0] != seen[1]


def test_a_change_of_the_noise_or_the_batches_is_charged_as_it_was(site):
    site(learner())()
    site(learner(), RECORD | {"noiseMultiplier": 1})()
    report, _ = site(learner(train_data=loader(8, seed=1), epochs=2))()
    assert report.epsilon == same(by_opacus((2, 0.2, 5), (1, 0.2, 5), (2, 0.5, 4)))


def test_the_sites_own_limit_holds_at_its_own_delta_and_a_repeat_counts(site):
    own = {"mode": "Record", "maxEpsilon": by_opacus((2, 0.2, 10), delta=1e-7) + 1e-6, "delta": 1e-7}
    ask = site(learner(), RECORD | {"maxEpsilon": 0.1}, ownBudget=own)
    reports = [ask()[0] for _ in range(3)]
    assert [(report.outcome, report.is_budget_spent) for report in reports] == [
        (Outcome.OK, False),
        (Outcome.OK, True),
        (Outcome.SPENT, True),
    ]
    assert [report.epsilon for report in reports] == [same(after(1)), same(after(2)), same(after(2))]


def test_of_two_copies_of_a_site_only_one_spends_the_last_of_the_budget(site):
    privacy = RECORD | {"maxEpsilon": after(1) + 0.01}
    rival = site(learner(), privacy)
    rivals_reports = []

    def is_aborted():
        if not rivals_reports:
            rivals_reports.append(rival()[0])
        return False

    report, _ = site(learner(), privacy)(is_aborted=is_aborted)
    assert (rivals_reports[0].outcome, report.outcome) == (Outcome.OK, Outcome.SPENT)
    assert report.epsilon == same(after(1))


def test_aborted_training_costs_nothing_and_cannot_leave_as_a_checkpoint_or_as_model_0(site, tmp_path):
    ask = site(learner())
    checks = iter([False, False])
    report, _ = ask(is_aborted=lambda: next(checks, True))
    assert (report.outcome, report.epsilon) == (Outcome.ABORTED, 0)
    assert list(tmp_path.iterdir()) == []
    assert "supplies no initial model" in ask(Kind.INITIALIZE)[0].message


@pytest.mark.parametrize("kind", [Kind.ANSWER, Kind.DESCRIBE, Kind.GROW])
def test_a_question_is_refused(site, kind):
    assert "would send sums with no noise" in site(learner(), questions=True)(kind)[0].message


def test_a_site_whose_account_is_damaged_does_not_train(site, tmp_path):
    ask = site(learner())
    ask()
    (file,) = (tmp_path / "account").iterdir()
    assert json.loads(file.read_text())["total"] == [{"noiseMultiplier": 2, "sampleRate": 0.2, "steps": 5}]
    file.write_text("")
    report, change = ask()
    assert "cannot be read; restore it" in report.message
    assert not change.any()


def test_every_loop_of_a_task_is_charged(site):
    class Twice(TorchLearner):
        def train(self, model, task):
            first = super().train(model, task)
            return replace(super().train(first.model, task), metrics={"secret": 1}, weight=20)

    report, _ = site(learner(kind=Twice))()
    assert report.epsilon == same(after(2))
    assert (report.weight, report.metrics) == (1, {})


def test_scores_leave_without_their_count_and_never_those_of_the_training_data(site):
    data = loader(20, seed=1)
    report, _ = site(learner(evaluate_data=data))(Kind.EVALUATE)
    assert (report.weight, set(report.metrics)) == (1, {"accuracy", "loss"})
    report, _ = site(learner(train_data=data, evaluate_data=DataLoader(data.dataset)))(Kind.EVALUATE)
    assert (report.outcome, report.metrics) == (Outcome.UNSUPPORTED, {})
    assert "evaluate_data has records of its training data" in report.notices[0]


@pytest.mark.parametrize(
    ("scored", "outcome"),
    [(range(10, 15), Outcome.OK), (range(4, 15), Outcome.UNSUPPORTED), (None, Outcome.UNSUPPORTED)],
)
def test_subsets_of_one_dataset_are_scored_only_if_they_share_no_record(site, scored, outcome):
    records = loader(20, seed=1).dataset
    trained = Subset(Subset(records, range(10)), range(5))
    held_out = Subset(records, scored) if scored else records
    ask = site(learner(train_data=DataLoader(trained), evaluate_data=DataLoader(held_out)))
    assert ask(Kind.EVALUATE)[0].outcome is outcome


def test_a_hugging_face_model_trains_on_records_of_different_lengths(site):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    module = BertForSequenceClassification(BertConfig(vocab_size=9, max_position_embeddings=8, **sizes))
    records = [{"input_ids": torch.arange(1, length), "labels": length % 2} for length in (3, 4, 5)]
    report, change = site(learner(module, loss=None, train_data=DataLoader(records, batch_size=3)), QUIET)()
    assert report.outcome is Outcome.OK, report.traceback
    assert 0.001 < np.linalg.norm(change) < 0.0101


class Retouches(TorchLearner):
    def train(self, model, task):
        result = super().train(model, task)
        return replace(result, model={name: tensor + 1 for name, tensor in result.model.items()})


class DropsTheTask(TorchLearner):
    def train(self, model, task):
        return super().train(model, type(task)(seed=task.seed))


class RunsBackward(TorchLearner):
    def training_step(self, batch):
        loss = super().training_step(batch)["loss"]
        loss.backward()
        return loss


class RemembersOnce(nn.Linear):
    """Takes a buffer from its first batch, so a second attempt would see no change."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("centre", None, persistent=False)

    def forward(self, inputs):
        if self.centre is None:
            self.centre = torch.tensor(inputs.tolist())
        return super().forward(inputs - self.centre)


def with_words():
    records = TensorDataset(torch.arange(8) % 4, torch.arange(8) % 2)
    return learner(nn.Embedding(4, 2, max_norm=0.01), train_data=DataLoader(records, batch_size=4))


def with_sampler():
    return learner(train_data=DataLoader(loader(20, seed=1).dataset, sampler=SubsetRandomSampler([0, 1])))


def with_scheduler_in_the_step():
    """The rate would follow the number of calls, so the size of the noise would show that of the sample."""
    schedulers = []

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=1)
        made.step()
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(made, 0.5))
        return made

    def loss(outputs, targets):
        schedulers[-1].step()
        return nn.functional.cross_entropy(outputs, targets)

    return learner(loss=loss, optimizer=optimizer)


def with_parameter_in_the_loss():
    scale = nn.Parameter(torch.ones(()))
    return learner(
        loss=lambda outputs, targets: nn.functional.cross_entropy(outputs * scale, targets),
        optimizer=lambda parameters: torch.optim.SGD([*parameters, scale], lr=1),
    )


UNFIT = {
    "BatchNorm": (
        lambda: learner(nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2))),
        "use GroupNorm",
    ),
    "a list of batches": (lambda: learner(train_data=list(loader(8, seed=1))), "as a plain DataLoader"),
    "a sampler": (with_sampler, "torch.utils.data.Subset"),
    "LBFGS": (lambda: learner(optimizer=torch.optim.LBFGS), "such as SGD or Adam"),
    "a scaler": (lambda: learner(scaler=torch.amp.GradScaler("cpu")), "use no scaler"),
    "bfloat16": (lambda: learner(nn.Linear(4, 2).bfloat16()), "keep it as float32"),
    "class weights": (lambda: learner(loss=nn.CrossEntropyLoss(torch.ones(2))), 'reduction="none"'),
    "class weights in a function": (
        lambda: learner(loss=partial(nn.functional.cross_entropy, weight=torch.ones(2))),
        'reduction="none"',
    ),
    "a scheduler in the step": (with_scheduler_in_the_step, "register_step_post_hook"),
    "a parameter outside the module": (with_parameter_in_the_loss, "make it a parameter of the module"),
    "make_private": (lambda: learner(GradSampleModule(nn.Linear(4, 2))), "remove that call"),
    "a retouched model": (lambda: learner(kind=Retouches), "outside TorchLearner.train"),
    "a task of its own": (lambda: learner(kind=DropsTheTask), "outside TorchLearner.train"),
    "its own backward": (lambda: learner(kind=RunsBackward), "runs backward itself"),
    "a buffer that learns": (lambda: learner(RemembersOnce()), "changes the module's weights or buffers"),
    "max_norm": (with_words, "changes the module's weights or buffers"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_learner_that_would_make_epsilon_false_is_refused_with_the_fix(site, case):
    build, fix = UNFIT[case]
    ask = site(build(), RECORD | {"sampleRate": 1})
    for attempt in (1, 2):
        report, _ = ask(attempt=attempt)
        assert report.outcome is Outcome.REFUSED, report.traceback
        assert fix in report.message
