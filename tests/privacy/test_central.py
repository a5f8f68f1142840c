import numpy as np
import pytest

from fedkeel.privacy import entropy
from fedkeel.protocol.tasks import Kind, Outcome, Report
from tests.aggregation.playing import Rounds
from tests.privacy.gaussian import assert_standard_normal, assert_unrelated

SIZE = 70_000
FAINT = {"mode": "Central", "clipNorm": 5, "noiseMultiplier": 0.001}
LOUD = {"mode": "Central", "clipNorm": 3, "noiseMultiplier": 2}


def pair(first, second, mask=0.0):
    return {"first": np.array([first], float), "mask": np.array([mask]), "second": np.float32([second])}


@pytest.mark.parametrize("optimizer", [None, {"learningRate": 0.999999}], ids=["fused", "by tensor"])
async def test_updates_are_clipped_as_a_whole_and_count_equally(stage, optimizer):
    rounds = await Rounds(stage).start(pair(1, 1), 4, privacy=FAINT, aggregation={"optimizer": optimizer})
    updates = [pair(31, 41, mask=9.0), pair(2, 1), pair(1, 1), pair(1e300, 1)]
    model = await rounds.play(updates, [1000, 1, 1, 1])
    found = [model[name][0] for name in ("first", "second", "mask")]
    assert found[:2] == pytest.approx([1 + (3 + 1) / 4, 1 + 4 / 4], abs=0.01)
    assert found[2] == 0


async def test_a_sparse_update_leaves_the_right_noise_on_every_coordinate(stage):
    def zeros():
        return {"w": np.zeros(SIZE, np.float32), "steps": np.array(0), "v": np.zeros(SIZE)}

    rounds = await Rounds(stage).start(zeros(), 2, privacy=LOUD)
    (sparse := zeros())["w"][0] = 1e-3
    first = await rounds.play([sparse, zeros()])
    second = await rounds.play([first, first])
    noises = [first["w"], first["v"], second["w"] - first["w"]]
    for noise in noises:
        assert_standard_normal(noise.astype(float) * 2 / (2 * 3))
    assert_unrelated(noises[0], noises[1])
    assert_unrelated(noises[0], noises[2])
    status = await stage.status_when(lambda _: True)
    assert status.epsilon == (await stage.scrape())["fedkeel_privacy_epsilon", "test"] > 0


@pytest.mark.parametrize("drawn", [set(), {"a"}], ids=["nobody", "one who fails"])
async def test_a_round_with_no_update_adds_its_noise_over_the_same_denominator(stage, monkeypatch, drawn):
    monkeypatch.setattr(entropy, "poisson_sample", lambda sites, rate: drawn)
    trainers = [{"name": "b", "replicas": 7, "tasks": ["Train"]}]
    options = {"participation": {"sampleFraction": 0.25}, "learner": {"maxAttempts": 1}, "rounds": 1}
    await stage.start({"w": np.zeros(SIZE)}, sites=["a", *trainers], privacy=LOUD, **options)
    await stage.a.evaluate(0)
    if drawn:
        await stage.a.client.submit(Report(await stage.a.order(Kind.TRAIN, 1), Outcome.EXCEPTION))
    assert_standard_normal((await stage.model_after(1))["w"] * (0.25 * 8) / (2 * 3))


def test_each_site_is_drawn_by_itself_at_the_rate():
    sizes = np.array([len(entropy.poisson_sample(map(str, range(20)), 0.3)) for _ in range(5000)])
    assert sizes.mean() == pytest.approx(20 * 0.3, abs=0.2)
    assert sizes.var() == pytest.approx(20 * 0.3 * 0.7, abs=0.6)


def test_the_sample_does_not_follow_the_seed(new_project):
    options = {"sites": [{"name": "s", "replicas": 8}], "participation": {"sampleFraction": 0.5}, "rounds": 6}
    runs = [new_project().write(privacy=LOUD, **options) for _ in range(2)]
    for run in runs:
        run.run(0, "--workers=1")
    samples = [
        [[s for s, tasks in line["sites"].items() if "train" in tasks] for line in run.history()]
        for run in runs
    ]
    assert samples[0] != samples[1]


@pytest.mark.parametrize("mode", ["Central", "Local"])
def test_the_noise_does_not_follow_the_seed(new_project, mode):
    runs = [new_project().write(privacy=LOUD | {"mode": mode}, sites="a", rounds=1) for _ in range(2)]
    for run in runs:
        run.run()
    assert (runs[0].model()["w"] != runs[1].model()["w"]).all()
