"""A round that is interrupted ends as it would have: by going on if that is exact, else by starting again."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedkeel import Task
from fedkeel.collaborator.checkpoints import Checkpoints
from fedkeel.learning.trainer import Input, Output, Trainer
from fedkeel.protocol.tasks import Kind, Order
from tests.builders import assert_identical
from tests.learning.test_torch import INPUTS, LABELS, learner
from tests.learning.test_torch_modules import Warming, seeded
from tests.learning.test_torch_options import linear, train


class Augmented(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return INPUTS[index] + torch.randn(4), LABELS[index]


class Stream(IterableDataset):
    """Shuffles as it goes, between the steps' own draws."""

    def __iter__(self):
        left = list(range(9))
        while left:
            index = left.pop(torch.randint(len(left), ()))
            yield INPUTS[index], LABELS[index]


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("drift", torch.ones(()), persistent=False)

    def forward(self, x):
        self.drift *= 0.9
        return x * self.drift.clone()


class Counting(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for p in group["params"]:
                self.state[p]["n"] = self.state[p].get("n", 0) + 1
                p.data -= group["lr"] * p.grad / group["k"] / len(range(self.state[p]["n"]))


def scheduled(parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def loader(**options):
    return {"train_data": DataLoader(Augmented(), batch_size=3, shuffle=True, **options)}


def with_temperature():
    scale = nn.Parameter(torch.ones(()))
    return {
        "loss": lambda scores, labels: nn.functional.cross_entropy(scores * scale, labels),
        "optimizer": lambda parameters: torch.optim.SGD([*parameters, scale], lr=0.5),
    }


def narrow():
    data = [(INPUTS[i : i + 3].bfloat16(), LABELS[i : i + 3]) for i in (0, 3, 6)]
    return {
        "module": linear().bfloat16(),
        "train_data": data,
        "optimizer": lambda p: torch.optim.NAdam(p, 0.3),
    }


EXACT = {
    "plain": dict,
    "workers": lambda: loader(num_workers=1),
    "own generator": lambda: loader(generator=torch.Generator().manual_seed(5)),
    "state in groups": lambda: {"optimizer": Counting},
    "parameter outside": with_temperature,
    "unshared buffers": lambda: {"share": "trainable"},
    "wide slots": narrow,
    "extra state": lambda: {"module": seeded(Warming)},
    "scaler": lambda: {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=2)},
}
AGAIN = {
    "scheduler": lambda: {"optimizer": scheduled},
    "lazy shuffle": lambda: {"train_data": DataLoader(Stream(), batch_size=3)},
    "turned off": lambda: {"resume": False},
}


def keeper(folder, attempt=1, is_interrupted=True):
    return Checkpoints(folder, Order(Kind.TRAIN, 1, attempt), lambda: is_interrupted, lambda: None)


def attempt(checkpoints, options=dict, stop_after=None, is_aborted=None):
    """Return the result, and how many batches it took."""
    ran = []
    defaults = {
        "module": nn.Sequential(linear(), nn.BatchNorm1d(3), nn.Dropout(0.2), Drifting()),
        "optimizer": torch.optim.Adam,
        **loader(),
    }
    ours = learner(
        weight=lambda batch: ran.append(batch) or 3, epochs=2, proximal_mu=1, **defaults | options()
    )
    is_aborted = is_aborted or (lambda: len(ran) == stop_after)
    return train(ours, _is_aborted=is_aborted, _checkpoints=checkpoints), len(ran)


@pytest.mark.parametrize(
    ("case", "stop_after"),
    [*(("plain", n) for n in (0, 1, 3, 6)), *((case, 5) for case in EXACT | AGAIN)],
)
def test_a_new_learner_ends_in_the_same_result(tmp_path, case, stop_after):
    options = (EXACT | AGAIN)[case]
    calm, _ = attempt(None, options)
    attempt(keeper(tmp_path), options, stop_after)
    resumed, ran = attempt(keeper(tmp_path), options)
    assert ran == (6 - stop_after if case in EXACT else 6)
    assert_identical(resumed.model, calm.model)
    assert (resumed.weight, resumed.metrics) == (calm.weight, calm.metrics)


@pytest.mark.parametrize("why", ["another attempt", "damaged", "no longer wanted"])
def test_a_round_starts_again(tmp_path, why):
    attempt(keeper(tmp_path, is_interrupted=why != "no longer wanted"), stop_after=2)
    if why == "damaged":
        (file,) = tmp_path.glob("*/*")
        file.write_bytes(file.read_bytes()[:-9])
    assert attempt(keeper(tmp_path, 1 + (why == "another attempt")))[1] == 6


@pytest.mark.parametrize(("stop_after", "expected"), [(2, 6), (6, 6)], ids=["in the first", "in the second"])
def test_of_a_tasks_two_loops_only_the_one_that_was_running_goes_on(tmp_path, stop_after, expected):
    def both(limit=None):
        ran, model = [], {"w": np.zeros(())}
        task = Task(_is_aborted=lambda: len(ran) == limit, _checkpoints=keeper(tmp_path))
        for data in ([1, 2, 3, 4], [10, 20, 30, 40]):
            plan = {
                "inputs": [Input("data"), Input("modelParam", index=0)],
                "outputs": [Output("modelParam", index=0)],
            }
            trainer = Trainer(lambda x, w: ran.append(x) or w + x, **plan, data=data, model=model)
            trainer.run(task)
            model = trainer.model
        return model["w"], len(ran)

    both(stop_after)
    assert both() == (110, expected)


def test_an_abort_while_a_batch_is_fetched_resumes_exactly(tmp_path):
    fetched = []

    class Watched(Augmented):
        def __getitem__(self, index):
            fetched.append(index)
            return super().__getitem__(index)

    def options():
        return {"train_data": DataLoader(Watched(), batch_size=3, shuffle=True)}

    calm, _ = attempt(None, options)
    fetched.clear()
    attempt(keeper(tmp_path), options, is_aborted=lambda: len(fetched) > 3)
    resumed, ran = attempt(keeper(tmp_path), options)
    assert ran == 4
    assert_identical(resumed.model, calm.model)
