"""Training follows the task's seed, and privacy noise never does."""

import copy

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from fedkeel import Learner, Task
from fedkeel.collaborator.noise import warn_of_known_noise
from fedkeel.learning.torch import TorchLearner
from fedkeel.learning.torch_seeds import keep_dp_sgd_secret
from tests.builders import assert_identical
from tests.learning.test_torch import INPUTS, LABELS, learner
from tests.learning.test_torch_modules import arrays, linear, sgd

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = TensorDataset(INPUTS, LABELS)


def known():
    return torch.Generator().manual_seed(1)


class Shuffler:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        return iter(self.rng.permutation(10).tolist())


LOADERS = {
    "the loader's": lambda: DataLoader(DATA, 2, shuffle=True, generator=known()),
    "a sampler's": lambda: DataLoader(
        DATA, batch_sampler=BatchSampler(RandomSampler(DATA, generator=known()), 2, False)
    ),
    "numpy's": lambda: DataLoader(DATA, 2, sampler=Shuffler()),
    "lasting workers": lambda: DataLoader(DATA, 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def trained(ours, seed=5):
    start = dict(zip(ours.initial_model(), arrays(linear()).values(), strict=True))
    return copy.deepcopy(ours.train(start, Task(seed=seed)).model)


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_round_is_the_same_in_a_new_process_whatever_generator_shuffles(loader):
    running = learner(linear(), train_data=loader())
    other_round = trained(running, seed=4)
    expected = trained(running)
    assert_identical(trained(learner(linear(), train_data=loader())), expected)
    assert not np.array_equal(other_round["bias"], expected["bias"])


class Reseeding(TorchLearner):
    def training_step(self, batch):
        torch.manual_seed(0)
        return super().training_step(batch)


def private(noise=1, generator=None, wrap=lambda optimizer: optimizer, inner=sgd, **options):
    module = linear()
    module, optimizer, _ = PrivacyEngine().make_private(
        module=module,
        optimizer=inner(module.parameters()),
        data_loader=DataLoader(DATA, 10),
        noise_multiplier=noise,
        max_grad_norm=1,
        noise_generator=generator,
    )
    options |= {"loss": nn.functional.cross_entropy, "train_data": [(INPUTS, LABELS)], "plain_names": True}
    return Reseeding(module, optimizer=lambda _: wrap(optimizer), **options)


@pytest.mark.parametrize("generator", [lambda: None, known], ids=["global", "seeded by the user"])
def test_the_noise_of_opacus_cannot_be_drawn_again(generator):
    first, second = (trained(private(generator=generator()))["weight"] for _ in range(2))
    assert np.abs(first - second).max() > 1e-3
    assert_identical(trained(private(noise=0)), trained(private(noise=0)))


@pytest.mark.parametrize("generator", [lambda: None, known], ids=["global", "seeded by the user"])
def test_nor_can_its_sample(generator):
    def sample():
        rows = []
        loader = DPDataLoader(
            TensorDataset(torch.ones(99, 4), torch.arange(99)), sample_rate=0.5, generator=generator()
        )

        def loss(outputs, numbers):
            rows.append(numbers.tolist())
            return outputs.sum()

        trained(Reseeding(linear(), loss=loss, optimizer=sgd, train_data=loader))
        return rows

    assert all(first != second for first, second in zip(sample(), sample(), strict=True))


def test_the_generator_has_more_entropy_than_its_seed_and_still_gives_normal_noise():
    loader = DPDataLoader(DATA, sample_rate=0.5, generator=known())
    keep_dp_sgd_secret(linear(), loader)
    from_its_seed = torch.Generator().manual_seed(loader.generator.initial_seed())
    noise = torch.randn(100_000, generator=loader.generator)
    assert not torch.equal(noise, torch.randn(100_000, generator=from_its_seed))
    assert noise.std().item() == pytest.approx(1, abs=0.03)


def test_fedprox_reaches_an_optimizer_of_opacus():
    plain, pulled = (trained(private(noise=0, epochs=2, proximal_mu=mu))["weight"] for mu in (0, 5))
    assert not np.allclose(plain, pulled)


def test_a_learner_of_ones_own_that_seeds_opacus_is_warned(recwarn):
    class Own(Learner):
        initial_model = train = None

    torch.manual_seed(7)
    warn_of_known_noise(Own(), known_seeds=[8])
    warn_of_known_noise(learner(), known_seeds=[7])
    assert not recwarn
    with pytest.warns(UserWarning, match="can draw noise that follows those again"):
        warn_of_known_noise(Own(), known_seeds=[7])


class Wrapper:
    def __init__(self, optimizer):
        self.param_groups, self.step, self.zero_grad = (
            optimizer.param_groups,
            optimizer.step,
            optimizer.zero_grad,
        )


def test_an_optimizer_of_opacus_is_found_inside_a_wrapper():
    first, second = (trained(private(generator=known(), wrap=Wrapper))["weight"] for _ in range(2))
    assert np.abs(first - second).max() > 1e-3


def test_opacus_with_a_forgotten_optimizer_or_with_a_scaler_does_not_pass_in_silence():
    with pytest.warns(UserWarning, match="nothing is clipped or noised"):
        trained(learner(linear(), train_data=DPDataLoader(DATA, sample_rate=1)))
    with pytest.raises(TypeError, match="would clip the scaled gradients"):
        trained(private(scaler=torch.amp.GradScaler("cpu")))


def test_an_optimizer_that_is_used_again_starts_afresh():
    ours = private(inner=torch.optim.Adam)
    assert "weight/exp_avg" in ours.initial_optimizer_state()
    for _ in range(2):
        assert ours.train(arrays(linear()), Task(optimizer_state={})).optimizer_state["weight/step"] == 1


def test_a_generator_that_the_user_keeps_secret_is_never_seeded():
    (unknown := torch.Generator()).seed()
    shared, sampler = known(), Shuffler()
    sampler.rng = unseeded = np.random.default_rng()
    loaders = [DataLoader(DATA, 2, sampler=sampler, generator=generator) for generator in (unknown, shared)]
    for loader in loaders:
        trained(learner(linear(), train_data=loader))
    assert loaders[0].generator is unknown
    assert sampler.rng is unseeded
    assert torch.equal(shared.get_state(), known().get_state())
