"""What holds for every rule and optimizer, and the invariants of Reddi et al.'s simulations."""

import numpy as np
import pytest

from fedkeel.tensors.dtypes import dtype_named
from tests.aggregation.playing import Rounds
from tests.builders import assert_identical, awkward_model

ROBUST = [
    {"method": "Median"},
    {"method": "TrimmedMean", "trimFraction": 0.2},
    {"method": "Krum", "byzantine": 1},
    {"method": "Krum", "byzantine": 1, "selected": 3},
    {"method": "GeometricMedian"},
]
OPTIMIZERS = [
    {"momentum": 0.5},
    *({"name": name, "learningRate": 0.3} for name in ("Adagrad", "Adam", "Yogi")),
]
X = np.random.default_rng(0).standard_normal((20, 2))
Y = X @ [2.0, -1.0]


def one(value, dtype=np.float32):
    return {"w": np.array([value], dtype)}


async def descend(rounds, count, weigh=lambda loss: 1, rate_at=None, prepare=lambda site, x: x):
    """Two sites take a step of SGD on a fixed batch each round. Returns the loss before each step."""
    losses = []
    for _ in range(count):
        rate, w = rate_at(rounds.number) if rate_at else await rounds.rate(), rounds.model["w"]
        batches = [prepare(site, x) for site, x in enumerate(np.split(X, 2))]
        errors = [x @ w - y for x, y in zip(batches, np.split(Y, 2), strict=True)]
        models = [{"w": w - rate * 2 * x.T @ e / 10} for x, e in zip(batches, errors, strict=True)]
        await rounds.play(models, [weigh(np.mean(e**2)) for e in errors])
        losses.append(np.mean(np.square(errors)))
    return losses


async def linear(stage, optimizer=None, **learner):
    options = {"learner": {"learningRate": 0.1, **learner}, "aggregation": {"optimizer": optimizer}}
    return await Rounds(stage).start({"w": np.zeros(2)}, 2, **options)


@pytest.mark.parametrize("aggregation", [*ROBUST, *({"optimizer": o} for o in OPTIMIZERS)], ids=str)
async def test_updates_equal_to_the_model_change_nothing_in_any_dtype_or_shape(stage, aggregation):
    model = awkward_model() | {"mask": np.array([0, -np.inf]), "large": np.array([2**63 - 1])}
    rounds = await Rounds(stage).start(model, 5, aggregation=aggregation)
    found = await rounds.play([model] * 5)
    np.testing.assert_allclose(found.pop("float64"), model.pop("float64"), rtol=1e-15)
    assert_identical(found, model)
    assert '"note"' not in (await finish(rounds))


async def finish(rounds):
    """Play one more round, so that the last one's history line is written."""
    await rounds.play([rounds.stage.last_model()] * len(rounds.sites))
    return (rounds.stage.folder / "history.jsonl").read_text()


@pytest.mark.parametrize("aggregation", ROBUST, ids=str)
@pytest.mark.parametrize("garbage", [1e3, -3e38])
async def test_a_robust_rule_shrugs_off_one_hostile_site_even_from_scratch_files(stage, aggregation, garbage):
    def model(value):
        return {"w": np.full(100_000, value, np.float32)}

    rounds = await Rounds(stage).start(model(0), 5, aggregation=aggregation, staging_bytes=0)
    found = (await rounds.play([model(value) for value in (garbage, 1, 1.5, 2, 3)]))["w"]
    assert 1 <= found.min() == found.max() <= 3


@pytest.mark.parametrize("garbage", [1e30, 1e200])
async def test_the_geometric_median_withstands_a_bare_minority_of_huge_values(stage, garbage):
    rounds = await Rounds(stage).start(one(0, float), 11, aggregation={"method": "GeometricMedian"})
    found = await rounds.play([one(value, float) for value in [garbage] * 5 + [1, 2, 3, 4, 5, 6]])
    assert 1 <= found["w"] <= 6.01


async def test_krum_keeps_the_model_when_too_few_updates_are_left_to_compare(stage):
    rounds = await Rounds(stage).start(one(0), 5, aggregation={"method": "Krum", "byzantine": 1})
    assert_identical(await rounds.play([one(5)] * 5, [1, 1, 1, 1, 0]), one(0))
    assert "Krum needs 5 updates to compare, and there were 4" in await finish(rounds)


@pytest.mark.parametrize(("buffers", "mask", "counter"), [("Combine", 3, 3), ("Frozen", 1, 1)])
async def test_buffers_skip_the_optimizer_and_may_be_frozen(stage, buffers, mask, counter):
    def model(value):
        return {"w": np.float32([value]), "mask": np.float32([value]), "counter": np.array(value)}

    rounds = await Rounds(stage).start(
        model(1), 2, aggregation={"buffers": buffers, "optimizer": {"learningRate": 0.5}}
    )
    found = await rounds.play([model(2), model(4)])
    assert (found["w"], found["mask"], found["counter"]) == (2, mask, counter)


async def test_a_change_too_small_for_a_narrow_float_still_reaches_the_optimizer(stage):
    narrow = dtype_named("bfloat16")
    rounds = await Rounds(stage).start(one(1, narrow), 2, aggregation={"optimizer": {"learningRate": 8}})
    assert_identical(
        await rounds.play([one(1, narrow), one(1 + 2**-7, narrow)], [7, 1]), one(1 + 2**-7, narrow)
    )


@pytest.mark.parametrize(("value", "weight"), [(3e38, 1), (5, 0)], ids=["overflow", "no weight"])
async def test_an_unusable_round_leaves_the_model_the_optimizer_and_the_schedules(stage, value, weight):
    halving = {"decay": "Exponential", "rate": 0.5}
    options = {
        "aggregation": {"optimizer": {"learningRate": 4, "momentum": 0.5, "schedule": halving}},
        "learner": {"learningRate": 1, "schedule": halving},
    }
    rounds = await Rounds(stage).start(one(0), 1, **options)
    assert_identical(await rounds.play([one(1)]), one(4))
    assert_identical(await rounds.play([one(value)], [weight]), one(4))
    assert await rounds.rate() == 0.5
    assert_identical(await rounds.play([one(5)]), one(4 + 0.5 * 4 + 2 * 1))


@pytest.mark.parametrize("optimizer", [None, *OPTIMIZERS], ids=str)
async def test_every_optimizer_lowers_the_loss(stage, optimizer):
    losses = await descend(await linear(stage, optimizer), 5)
    assert losses[-1] < 0.7 * losses[0]


async def test_the_loss_falls_with_weights_chosen_by_the_learner(stage):
    losses = await descend(await linear(stage), 5, weigh=lambda loss: 1 / (1 + loss))
    assert losses == sorted(losses, reverse=True)


async def test_a_server_rate_of_0_stops_learning(stage):
    stop_after_two = {"decay": "Exponential", "rate": 0, "decayRounds": 2, "staircase": True}
    losses = await descend(await linear(stage, {"schedule": stop_after_two}), 4)
    assert losses[0] > losses[1] > losses[2] == losses[3]


async def test_decaying_rates_slow_learning_down(stage):
    decay = {"decay": "InverseLinear", "rate": 1}
    losses = await descend(await linear(stage, {"schedule": decay}, schedule=decay), 6)
    assert 0 < losses[3] - losses[5] < losses[0] - losses[2]


def inverse_square(model, updates, state, round):
    """The mean, at a server rate that no schedule of the manifest has."""
    return {"w": model["w"] + (np.mean([u.tensors["w"] for u in updates], 0) - model["w"]) / round**2}


@pytest.mark.parametrize(
    ("rate", "prepare"),
    [(0.1, lambda site, x: x), (0.01, lambda site, x: (2 + site) * x)],
    ids=["raw", "preprocessed"],
)
async def test_inverse_square_rates_on_both_sides_slow_learning_down(stage, rate, prepare):
    aggregation = {"method": "Custom", "entrypoint": f"{__name__}:inverse_square"}
    rounds = await Rounds(stage).start({"w": np.zeros(2)}, 2, aggregation=aggregation)
    losses = await descend(rounds, 6, rate_at=lambda r: rate / (r + 1) ** 2, prepare=prepare)
    assert losses[5] < losses[0]
    assert losses[3] - losses[5] < losses[0] - losses[2]
