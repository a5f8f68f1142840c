"""What trains in plain torch trains alike in TorchLearner."""

import copy
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from fedkeel import Task
from fedkeel.learning.torch import TorchLearner
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.trees import as_restored
from tests.builders import assert_identical
from tests.learning.test_torch import BATCHES, INPUTS, LABELS, learner

cross_entropy = nn.functional.cross_entropy
WORDS = [
    (torch.tensor([[0, 1], [2, 3], [1, 4]]), torch.arange(3)),
    (torch.tensor([[5, 0]]), torch.tensor([1])),
]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def arrays(module):
    return {name: t.numpy().copy() for name, t in module.state_dict().items() if isinstance(t, torch.Tensor)}


def rounds(make, count, optimizer_state=None):
    """Each round has a new learner, as after a restart, and gets only what a site would have saved."""
    model, state = copy.deepcopy(make().initial_model()), {}
    for _ in range(count):
        result = make().train(model, Task(state=state, optimizer_state=optimizer_state))
        model, optimizer_state = copy.deepcopy((result.model, result.optimizer_state))
        state = as_restored(result.state or state)
    return model, state


def plain_epochs(module, optimizers, count=1, batches=BATCHES):
    for inputs, labels in batches * count:
        for optimizer in optimizers:
            optimizer.zero_grad()
        cross_entropy(module(inputs), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
    return arrays(module)


def seeded(make):
    torch.manual_seed(0)
    return make()


def test_a_lazy_module_gets_its_shapes_and_no_statistics_from_the_data():
    def lazy():
        return seeded(lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.BatchNorm1d(3)))

    first = learner(lazy()).initial_model()
    assert first["0.weight"].shape == (3, 4)
    assert not first["1.running_mean"].any()
    assert not first["2.running_mean"].any()
    plain = lazy()
    expected = plain_epochs(plain, [sgd(plain.parameters())])
    assert_identical(rounds(lambda: learner(lazy(), optimizer=sgd), 1)[0], expected)


def test_a_step_that_trains_by_itself_leaves_model_0_alone_and_is_not_stepped_again():
    class Stepping(TorchLearner):
        def __init__(self):
            module = seeded(lambda: nn.LazyLinear(3))
            self.optimizer = sgd(module.parameters())
            super().__init__(
                module, loss=cross_entropy, optimizer=lambda _: self.optimizer, train_data=BATCHES
            )

        def training_step(self, batch):
            self.optimizer.zero_grad()
            loss = super().training_step(batch)["loss"]
            loss.backward(retain_graph=True)
            self.optimizer.step()
            return loss

    plain = linear()
    assert_identical(Stepping().initial_model(), arrays(plain))
    assert_identical(rounds(Stepping, 1)[0], plain_epochs(plain, [sgd(plain.parameters())]))


def test_a_lazy_layer_that_no_batch_reaches_is_named():
    module = nn.Linear(4, 3)
    module.spare = nn.LazyLinear(2)
    with pytest.raises(TensorError, match=r"entry 'spare\.weight' has no shape"):
        learner(module).initial_model()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("backend", "version"), [("x86", 1), ("qnnpack", 1), ("x86", 0)])
def test_quantization_aware_training(backend, version):
    def quantizing():
        layers = seeded(lambda: [nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)])
        module = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
        module.qconfig = quantization.get_default_qat_qconfig(backend, version)
        return quantization.prepare_qat(module)

    plain = quantizing()
    expected = plain_epochs(plain, [sgd(plain.parameters())], 2)
    assert_identical(rounds(lambda: learner(quantizing(), optimizer=sgd), 2)[0], expected)


class Warming(nn.Linear):
    """Its extra state shapes its training."""

    def __init__(self):
        super().__init__(4, 3)
        self.steps, self.mean = 0, torch.zeros(4)

    def forward(self, inputs):
        self.steps, self.mean = self.steps + 1, self.mean / 2 + inputs.mean(0)
        return super().forward(inputs - self.mean) * self.steps / 4

    def get_extra_state(self):
        return {"steps": self.steps, "means": [self.mean]}

    def set_extra_state(self, state):
        self.steps, (self.mean,) = state["steps"], state["means"]


def test_extra_state_stays_on_the_site_and_outlives_its_process():
    plain = seeded(Warming)
    expected = plain_epochs(plain, [sgd(plain.parameters())], 3)
    with pytest.warns(UserWarning, match="entries that cannot travel: _extra_state"):
        assert_identical(rounds(lambda: learner(seeded(Warming), optimizer=sgd), 3)[0], expected)


def test_entries_that_can_be_neither_sent_nor_saved_are_named_and_need_no_storage():
    class Odd(nn.Linear):
        def get_extra_state(self):
            return range(3)

        def set_extra_state(self, state):
            assert state == range(3)

    def odd():
        module = Odd(4, 3)
        module.register_buffer("graph", torch.eye(3).to_sparse())
        return learner(module)

    with pytest.warns(UserWarning) as caught:
        model, state = rounds(odd, 1)
    assert (list(model), state) == (["weight", "bias"], {})
    assert "cannot travel: graph, _extra_state" in str(caught[0].message)
    assert "If training changes _extra_state" in str(caught[1].message)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_setter", [True, False])
def test_extra_state_that_cannot_be_saved_goes_on_in_the_process(has_setter):
    class Counting(nn.Linear):
        seen = None

        def forward(self, inputs):
            self.seen = (self.seen or Counter()) + Counter([len(inputs)])
            return super().forward(inputs)

        def get_extra_state(self):
            return self.seen

    if has_setter:
        Counting.set_extra_state = lambda self, state: setattr(self, "seen", state)
    ours = learner(Counting(4, 3))
    for _ in range(2):
        assert ours.train(arrays(linear()), Task()).state is None
    assert ours.module.seen == {7: 2, 3: 2}


def test_a_weight_that_cannot_travel_is_named_with_the_fix():
    with pytest.raises(TensorError, match=r"'weight' is torch\.complex64.*view_as_real"):
        learner(nn.Linear(4, 3, dtype=torch.cfloat)).initial_model()


def bag():
    return seeded(lambda: nn.Sequential(nn.EmbeddingBag(7, 4, sparse=True), nn.Linear(4, 3)))


def two_optimizers(parameters):
    table, *dense = parameters
    return [torch.optim.SparseAdam([table], lr=0.1), torch.optim.Adam(dense, lr=0.1)]


def test_sparse_gradients_with_an_optimizer_of_their_own():
    def make(**options):
        return learner(bag(), optimizer=two_optimizers, train_data=WORDS, **options)

    plain = bag()
    expected = plain_epochs(plain, two_optimizers(plain.parameters()), 2, WORDS)
    assert_identical(rounds(make, 2, optimizer_state={})[0], expected)
    assert "0.weight/exp_avg" in make().initial_optimizer_state()
    start, pulled = (
        arrays(bag())["0.weight"],
        rounds(lambda: make(proximal_mu=50, epochs=2), 1)[0]["0.weight"],
    )
    assert np.abs(pulled - start).sum() < np.abs(expected["0.weight"] - start).sum()


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")


def linear():
    return seeded(lambda: nn.Linear(4, 3))


def test_lbfgs_goes_on_from_its_history():
    plain = linear()
    optimizer = lbfgs(plain.parameters())
    for inputs, labels in BATCHES * 2:

        def closure(inputs=inputs, labels=labels):
            optimizer.zero_grad()
            (loss := cross_entropy(plain(inputs), labels)).backward()
            return loss

        optimizer.step(closure)
    assert_identical(
        rounds(lambda: learner(linear(), optimizer=lbfgs), 2, optimizer_state={})[0], arrays(plain)
    )
    with pytest.raises(TypeError, match="use optimizerState: ContinueLocal"):
        learner(optimizer=lbfgs).initial_optimizer_state()


def new_scaler():
    # The first steps overflow, and are skipped.
    return torch.amp.GradScaler("cpu", init_scale=2.0**20)


def mixed_step(module, optimizer, scaler, batch):
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy(module(batch[0]), batch[1])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss


@pytest.fixture
def mixed_in_plain_torch():
    module, scaler = linear(), new_scaler()
    optimizer = sgd(module.parameters())
    for batch in BATCHES * 4:
        mixed_step(module, optimizer, scaler, batch)
    assert scaler.get_scale() < 2**20
    assert not np.array_equal(arrays(module)["bias"], arrays(linear())["bias"])
    return arrays(module)


def test_a_scaler_keeps_its_scale_from_round_to_round(mixed_in_plain_torch):
    def make():
        return learner(linear(), optimizer=sgd, autocast=torch.float16, scaler=new_scaler())

    assert_identical(rounds(make, 4)[0], mixed_in_plain_torch)


@pytest.mark.parametrize("style", ["steps itself", "steps itself and detaches", "returns the scaled loss"])
def test_a_training_step_may_use_a_scaler_of_its_own(style, mixed_in_plain_torch):
    class Mixed(TorchLearner):
        def __init__(self):
            module = linear()
            self.optimizer, self.scaler = sgd(module.parameters()), new_scaler()
            super().__init__(module, optimizer=lambda _: self.optimizer, train_data=BATCHES, epochs=4)

        def training_step(self, batch):
            if style == "returns the scaled loss":
                with torch.autocast("cpu", torch.float16):
                    return self.scaler.scale(cross_entropy(self.module(batch[0]), batch[1])) / 1
            loss = mixed_step(self.module, self.optimizer, self.scaler, batch)
            return loss.detach() if "detaches" in style else loss

    result = Mixed().train(arrays(linear()), Task())
    assert_identical(result.model, mixed_in_plain_torch)
    assert result.metrics["loss"] < 3


def test_a_step_that_trains_nothing_does_not_pass_in_silence():
    class Forgetful(TorchLearner):
        def training_step(self, batch):
            loss = super().training_step(batch)["loss"]
            loss.backward()
            return loss

    with pytest.warns(UserWarning, match="it has to step too"):
        Forgetful(linear(), loss=cross_entropy, optimizer=sgd, train_data=BATCHES).train(
            arrays(linear()), Task()
        )
    with pytest.raises(RuntimeError, match="does not require grad"):
        learner(linear(), loss=lambda *batch: cross_entropy(*batch).detach()).train(arrays(linear()), Task())


def test_a_steps_metric_that_is_no_number_becomes_none():
    class Wordy(TorchLearner):
        def training_step(self, batch):
            sometimes = 5 if len(batch[1]) == 3 else None
            return {"loss": super().training_step(batch)["loss"], "auc": sometimes, "ids": batch[1], "s": "1"}

    wordy = Wordy(linear(), loss=cross_entropy, optimizer=sgd, train_data=BATCHES)
    metrics = wordy.train(arrays(linear()), Task()).metrics
    assert (metrics["auc"], metrics["ids"], metrics["s"]) == (5, None, None)


def wrapped(kind):
    from opacus import GradSampleModule

    module = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)))
    if kind == "a compiled part":
        module[1] = torch.compile(module[1], backend="eager")
        return module
    return nn.DataParallel(module) if kind == "parallel" else GradSampleModule(module)


@pytest.mark.parametrize("kind", ["a compiled part", "parallel", "Opacus"])
def test_a_wrappers_prefix_is_pointed_out_and_plain_names_leaves_it_out(kind):
    with pytest.warns(UserWarning, match="plain_names=True"):
        prefixed, _ = rounds(lambda: learner(wrapped(kind), train_data=BATCHES[:1]), 1)
    assert list(prefixed) == list(wrapped(kind).state_dict())
    ours = learner(wrapped(kind), train_data=BATCHES[:1], plain_names=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = ours.train(copy.deepcopy(ours.initial_model()), Task(optimizer_state={}))
    assert not [warning for warning in caught if "plain_names" in str(warning.message)]
    assert_identical(
        result.model, dict(zip(["0.weight", "0.bias", "1.weight", "1.bias"], prefixed.values(), strict=True))
    )
    assert "1.bias/momentum_buffer" in result.optimizer_state


def test_a_layer_that_is_only_called_module_keeps_its_name():
    module = nn.Sequential()
    module.add_module("module", nn.Linear(4, 3))
    ours = learner(module, train_data=[(INPUTS, LABELS)], plain_names=True)
    assert list(ours.initial_model()) == ["module.weight", "module.bias"]
