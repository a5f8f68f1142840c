"""The invariants of syft.js's PlanTrainer, and exact resumption."""

import json
import random

import numpy as np
import pytest
import torch

from fedkeel.learning.trainer import Checkpoint, Input, Output, Trainer
from tests.builders import ROOT, assert_identical, awkward_model

LOTS = np.random.default_rng(0)
X, Y = LOTS.standard_normal((14, 5)), LOTS.integers(3, size=14)
MODEL = {"weight": LOTS.standard_normal((5, 3)), "bias": np.zeros(3)}
EVENTS = ("start", "epochStart", "batchStart", "batchEnd", "epochEnd", "stop", "end")
PARAMETERS = [Input("modelParam", index=0), Input("modelParam", name="bias")]
OUTPUTS = [
    Output("loss"),
    Output("metric", name="accuracy"),
    Output("modelParam", index=0),
    Output("modelParam", index=1),
]


def softmax_step(x, y, size, rate, weight, bias):
    scores = x @ weight + bias
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    slope = (chances - np.eye(3)[y]) / size
    weight -= rate * x.T @ slope
    loss, accuracy = -np.log(chances[range(size), y]).mean(), (scores.argmax(1) == y).mean()
    return loss, accuracy, weight, bias - rate * slope.sum(0)


def trainer(loader=False, **options):
    batch = [Input("data", index=0), Input("data", index=1)] if loader else [Input("data"), Input("target")]
    data = {"data": [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]} if loader else {"data": X, "target": Y}
    defaults = {
        "inputs": [*batch, Input("batchSize"), Input("clientConfigParam", name="lr"), *PARAMETERS],
        "outputs": OUTPUTS,
        "model": MODEL,
        "batch_size": 4,
        "client_config": {"lr": 0.1},
    }
    made = Trainer(softmax_step, **defaults | data | options)
    made.seen = []
    for name in EVENTS:
        made.on(name, made.seen.append)
    return made


def places(made, name):
    return [(event.epoch, event.batch) for event in made.seen if event.name == name]


@pytest.mark.parametrize("loader", [False, True], ids=["arrays", "loader"])
def test_one_step_gives_what_torchs_autograd_does_and_spares_the_original(loader):
    weight, bias = (torch.tensor(tensor, requires_grad=True) for tensor in MODEL.values())
    scores = torch.tensor(X[:4]) @ weight + bias
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor(Y[:4]))
    loss.backward()
    made, at_batch_end = trainer(loader, steps_per_epoch=1), {}
    made.on("batchEnd", lambda _: at_batch_end.update(made.model))
    assert made.start() is None
    (event,) = (event for event in made.seen if event.name == "batchEnd")
    assert (event.epoch, event.batch, event.loss) == (0, 0, pytest.approx(loss.item()))
    assert event.metrics == {"accuracy": (scores.argmax(1).numpy() == Y[:4]).mean()}
    for name, tensor in (("weight", weight), ("bias", bias)):
        assert np.abs(at_batch_end[name] - (tensor - 0.1 * tensor.grad).detach().numpy()).sum() < 1e-7
        assert np.array_equal(MODEL[name], tensor.detach())


def test_events_come_in_order_and_arrays_give_only_whole_batches():
    made = trainer(epochs=2)
    made.start()
    epoch = ["epochStart", *["batchStart", "batchEnd"] * 3, "epochEnd"]
    assert [event.name for event in made.seen] == ["start", *epoch, *epoch, "end"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"epochs": 2, "steps_per_epoch": 2}, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ({"steps": 4}, [(0, 0), (0, 1), (0, 2), (1, 0)]),
        ({"steps": 4, "data": []}, []),
    ],
)
def test_a_loader_is_rewound_and_capped(options, expected):
    made = trainer(loader=True, **options)
    made.start()
    assert places(made, "batchEnd") == expected


@pytest.mark.parametrize("when", ["batchEnd", "epochEnd"])
def test_stopping_in_epoch_1_gives_epoch_2_and_both_ways_on_reach_the_same_end(when):
    calm, made, epochs = *(trainer(epochs=3, steps_per_epoch=1) for _ in range(2)), []
    made.on(when, lambda event: event.epoch == 1 and made.stop())
    for name in ("start", "stop"):
        made.on(name, lambda _: epochs.append(made.epoch))
    checkpoint = made.start()
    assert (checkpoint.epoch, checkpoint.batch, made.seen[-1].checkpoint) == (2, 0, checkpoint)
    assert places(made, "end") == []
    restored = trainer(model=None, client_config=None, checkpoint=Checkpoint.from_json(checkpoint.to_json()))
    assert restored.stopped
    assert_identical(restored.model, made.model)
    assert (calm.start(), made.resume(), restored.resume()) == (None, None, None)
    assert epochs == [0, 2, 2]
    for other in (made, restored):
        assert other.seen[-1].name == "end"
        assert_identical(other.model, calm.model)


def test_resume_acts_only_when_stopped_and_a_stop_after_the_last_batch_ends():
    made = trainer(steps_per_epoch=1)
    made.on("batchEnd", lambda _: made.stop())
    assert (made.resume(), made.seen) == (None, [])
    assert (made.start(), made.resume()) == (None, None)
    assert [len(places(made, name)) for name in ("start", "stop", "end")] == [1, 0, 1]


def test_a_checkpoint_from_before_the_first_batch_holds_the_whole_model_in_order():
    made = trainer(model=awkward_model(), epochs=np.int64(2), steps_per_epoch=3)
    made.stop()
    text = made.start().to_json()
    found = {
        k: v for k, v in json.loads(text).items() if not k.endswith("Base64") and k not in ("step", "steps")
    }
    assert found == {
        "epochs": 2,
        "stepsPerEpoch": 3,
        "batchSize": 4,
        "clientConfig": {"lr": 0.1},
        "epoch": 0,
        "batch": 0,
    }
    assert_identical(Checkpoint.from_json(text).model, awkward_model())
    assert list(Checkpoint.from_json(text).model) == list(awkward_model())


def test_a_checkpoint_with_only_syfts_fields_goes_on_too():
    made = trainer()
    made.on("batchEnd", lambda _: made.stop())
    fields = json.loads(made.start().to_json())
    bare = {name: fields[name] for name in ("epochs", "batchSize", "epoch", "batch", "currentModelBase64")}
    assert Checkpoint.from_json(json.dumps(bare)).client_config == {}
    restored = trainer(checkpoint=Checkpoint.from_json(json.dumps(bare | {"clientConfig": {"lr": 1}})))
    restored.resume()
    assert places(restored, "batchEnd") == [(0, 1), (0, 2)]


class Shuffling:
    """Shuffles, and draws noise for each batch, from the generator that the steps use too."""

    def __iter__(self):
        return ({"x": X[i] + np.random.normal(size=5)} for i in np.random.permutation(4))


def noisy_trainer(**options):
    own = np.random.default_rng(1)

    def step(x, scale, model, state):
        noise = np.random.normal() + random.random() + own.random()
        momentum = 0.9 * state.get("momentum", 0) + scale * x * noise
        return {"w": model["w"] + momentum}, momentum

    return Trainer(
        step,
        inputs=[Input("data", name="x"), Input("value", value=2), Input("modelParam"), Input("state")],
        outputs=[Output("modelParam"), Output("state", name="momentum")],
        **{"data": Shuffling(), "model": {"w": np.zeros(5)}, "steps": 10, "generators": [own], **options},
    )


@pytest.mark.parametrize("when", ["batchEnd", "epochEnd"])
def test_stopping_at_every_chance_and_starting_from_json_changes_nothing(when):
    def seed(number):
        np.random.seed(number)
        random.seed(number)

    seed(0)
    (calm := noisy_trainer()).start()
    seed(0)
    checkpoint, stops = None, 0
    while checkpoint or not stops:
        made = noisy_trainer(checkpoint=checkpoint and Checkpoint.from_json(checkpoint.to_json()))
        made.on(when, lambda _, made=made: made.stop())
        checkpoint, stops = made.resume() if checkpoint else made.start(), stops + 1
        seed(99)
    assert stops == (10 if when == "batchEnd" else 3)
    assert_identical(made.model, calm.model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 15}, "batch_size is 15; give 1 to 14"),
        ({"model": {"w": torch.ones(2)}}, "give numpy arrays, or override snapshot"),
        ({"generators": [random.Random()]}, "a generator is a Random"),
        ({"epochs": 0}, "epochs is 0"),
        ({"target": Y[:3]}, "data has 14 rows, and target has 3"),
        ({"data": iter([]), "target": None}, "would be empty after one pass"),
        ({"target": None}, "the step takes target, and the Trainer has none"),
        ({"client_config": {"rate": 1}}, r"clientConfigParam has no 'lr'; it has \['rate'\]"),
        ({"outputs": OUTPUTS[:2]}, "the step returned 4 values, and outputs lists 2"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(**options).start()


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"currentModelBase64": "AAAA"}'])
def test_text_that_is_no_checkpoint_is_refused(text):
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        Checkpoint.from_json(text)


def test_the_manuals_example_runs(capsys):
    exec((ROOT / "docs/trainer.md").read_text().split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out == "[1. 2. 3.]\n"
