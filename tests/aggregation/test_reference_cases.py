"""Cases computed by other libraries. Rules and optimizers are run through a real aggregator."""

import json
from pathlib import Path

import numpy as np
import pytest

from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.spec.aggregation import Schedule
from tests.aggregation.playing import Rounds

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]
METHODS = {
    "weighted_average": "WeightedMean",
    "median": "Median",
    "trimmed_mean": "TrimmedMean",
    "geometric_median": "GeometricMedian",
    "krum": "Krum",
    "multi_krum": "Krum",
}
OPTIMIZERS = {"fedavgm": "SGD", "fedadagrad": "Adagrad", "fedadam": "Adam", "fedyogi": "Yogi"}
DECAYS = {
    "constant": "Constant",
    "exp_decay": "Exponential",
    "inv_lin_decay": "InverseLinear",
    "inv_sqrt_decay": "InverseSqrt",
}
FIELDS = {
    **{name: name for name in ("momentum", "beta1", "beta2", "tau", "staircase")},
    "trim_fraction": "trimFraction",
    "num_byzantine": "byzantine",
    "num_selected": "selected",
    "lr": "learningRate",
    "initial_accumulator": "initialAccumulator",
    "bias_correction": "biasCorrection",
    "warmup_steps": "warmupRounds",
    "decay_steps": "decayRounds",
    "decay_rate": "rate",
}


def cases(kinds):
    return pytest.mark.parametrize("case", [c for c in CASES if c["kind"] in kinds], ids=lambda c: c["id"])


def fields(case):
    return {FIELDS[name]: value for name, value in case["params"].items() if name in FIELDS}


def arrays(model):
    return {name: np.array(values, np.float32) for name, values in model.items()}


def assert_close(found, expected, case):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=case["rtol"], atol=case["atol"])


@cases(METHODS)
async def test_rule(stage, case):
    models, aggregation = (
        [arrays(m) for m in case["inputs"]["models"]],
        {"method": METHODS[case["kind"]], **fields(case)},
    )
    rounds = await Rounds(stage).start(models[-1], len(models), aggregation=aggregation)
    assert_close(await rounds.play(models, case["inputs"]["weights"]), case["expected"]["model"], case)


@cases(OPTIMIZERS)
async def test_optimizer(stage, case):
    optimizer, steps = {"name": OPTIMIZERS[case["kind"]], **fields(case)}, case["inputs"]["rounds"]
    if optimizer["name"] == "Adagrad":
        del optimizer["biasCorrection"]
    if rates := case["params"].get("lr_per_round"):
        optimizer |= {
            "learningRate": rates[0],
            "schedule": {"decay": "Exponential", "rate": rates[1] / rates[0]},
        }
    rounds = await Rounds(stage).start(
        arrays(case["inputs"]["initial"]), len(steps[0]["deltas"]), aggregation={"optimizer": optimizer}
    )
    for step, expected in zip(steps, case["expected"]["models"], strict=True):
        trained = [
            {name: rounds.model[name] + delta for name, delta in arrays(d).items()} for d in step["deltas"]
        ]
        assert_close(await rounds.play(trained, step["weights"]), expected, case)


@cases(["lr_schedule"])
def test_schedule(case):
    schedule = Schedule.model_validate({"decay": DECAYS[case["params"]["schedule"]], **fields(case)})
    rates = [scheduled_rate(case["params"]["base_lr"], schedule, step) for step in case["inputs"]["rounds"]]
    assert_close({"lr": rates}, case["expected"], case)
