import json

import numpy as np
import pytest

from fedkeel.protocol.tasks import Kind, Outcome, Report, Verdict
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import CallFailed, open_channel
from fedkeel.transport.chunks import CHUNK_BYTES, Parcel
from tests.builders import assert_identical, awkward_model

SIZES = pytest.mark.parametrize("size", [4, 2 * CHUNK_BYTES], ids=["one chunk", "many chunks"])


def filled(value, size=4):
    return {"w": np.full(size, value, np.float32)}


async def two_sites(stage, model, **options):
    await stage.start(model, **options)
    a, b = stage.a, stage.site("b")
    await a.evaluate(0)
    await b.evaluate(0)
    return a, b


async def test_every_dtype_and_shape_survives_a_round(stage):
    for site in await two_sites(stage, awkward_model()):
        await site.train(1, awkward_model())
    assert_identical(await stage.model_after(1), awkward_model())


@pytest.mark.parametrize("staging_bytes", [0, 2**27], ids=["scratch files", "memory"])
@pytest.mark.parametrize("arrival", ["abc", "cab"])
async def test_the_model_is_the_same_whatever_the_arrival_order(stage, arrival, staging_bytes):
    # Summed in name order these give 1; with c before b they give 0.
    values = {"a": 3e30, "b": -3e30, "c": 3}
    await stage.start(filled(0, CHUNK_BYTES), staging_bytes, sites="abc")
    for site in [stage.a if name == "a" else stage.site(name) for name in arrival]:
        await site.evaluate(0)
        await site.train(1, filled(values[site.name], CHUNK_BYTES))
    assert_identical(await stage.model_after(1), filled(1, CHUNK_BYTES))


@pytest.mark.parametrize("sites", ["ab", "abc"])
async def test_fedavg_is_the_plain_float64_formula_to_the_last_bit(stage, sites):
    """The large tensor is shared among threads, and with two sites no sum is kept."""
    random, sizes = np.random.default_rng(0), {"odd": 3, "large": 2**22 + 2, "small": 5, "last": 2}
    models = [{n: random.standard_normal(size, np.float32) for n, size in sizes.items()} for _ in sites]
    await stage.start(models[0], 2**25, sites=sites)
    weights = [0.3, 7, 11][: len(sites)]
    for name, model, weight in zip(sites, models, weights, strict=True):
        site = stage.a if name == "a" else stage.site(name)
        await site.evaluate(0)
        await site.train(1, model, weight=weight)
    sums = {n: sum(m[n].astype(np.float64) * w for m, w in zip(models, weights, strict=True)) for n in sizes}
    expected = {name: np.float32(total / sum(weights)) for name, total in sums.items()}
    assert_identical(await stage.model_after(1), expected)


async def test_the_tensor_at_fault_is_named_although_it_is_handled_with_its_neighbours(stage):
    def model(value):
        return {"first": np.zeros(2), "empty": np.zeros(0), "second": np.full(2, value), "third": np.zeros(2)}

    a, b = await two_sites(stage, model(0.0))
    assert "'second' holds NaN" in (await a.train(1, model(np.nan))).refusal
    await a.send(await a.order(Kind.TRAIN, 1, 2), model(1e308))
    await b.train(1, model(1e308))
    await a.evaluate(1)
    await a.train(2, model(0.0))
    await b.evaluate(1)
    await b.train(2, model(0.0))
    await stage.model_after(2)
    assert "'second' overflowed" in (stage.folder / "history.jsonl").read_text()


async def test_a_site_that_stands_in_for_one_with_no_data_is_told_at_once(stage):
    await stage.start(filled(0), participation={"sampleFraction": 0.5})
    sites = {"a": stage.a, "b": stage.site("b")}
    for site in sites.values():
        await site.evaluate(0)
    status = await stage.status_when(
        lambda status: any(s.task == "train" for s in status.collaborators.sites)
    )
    (drawn,) = (site.name for site in status.collaborators.sites if site.task == "train")
    await sites.pop(drawn).train(1, filled(1), weight=0)
    await sites.popitem()[1].train(1, filled(2))
    assert_identical(await stage.model_after(1), filled(2))


@SIZES
async def test_a_repeated_upload_is_acknowledged_and_counted_once(stage, size):
    a, b = await two_sites(stage, filled(0, size))
    order = await a.order(Kind.TRAIN, 1)
    verdicts = [(await a.send(order, filled(value, size))).verdict for value in (2, 100)]
    await b.train(1, filled(4, size))
    assert verdicts == [Verdict.COUNTED, Verdict.DUPLICATE]
    assert_identical(await stage.model_after(1), filled(3, size))


async def test_an_upload_cut_midway_counts_for_nothing_and_costs_no_attempt(stage):
    a, b = await two_sites(stage, filled(0, CHUNK_BYTES))
    order = await a.order(Kind.TRAIN, 1)
    first, second, *_ = Parcel.of(a.encode(order, filled(100, CHUNK_BYTES))).chunks(
        Report(order, Outcome.OK, 1)
    )
    async with open_channel(stage.address, stage.keys("a")) as channel:
        submit = channel.stream_stream("/fedkeel.v1.Aggregator/Submit", None, pb.Receipt.FromString)
        call = submit(iter([first, second]), metadata=[("fedkeel-site", "a")])
        assert (await call.read()).verdict == pb.Receipt.PROCEED
        assert "ended early" in await call.details()
    # That call ended the one that a had kept open, which a must have heard before it sends.
    await a.client._connections[0].open_submit.code()
    assert (await a.send(order, filled(2, CHUNK_BYTES))).verdict is Verdict.COUNTED
    await b.train(1, filled(4, CHUNK_BYTES))
    assert_identical(await stage.model_after(1), filled(3, CHUNK_BYTES))


@SIZES
async def test_a_nan_update_never_reaches_the_model_and_status_names_it(stage, size):
    a, b = await two_sites(stage, filled(0, size), learner={"maxAttempts": 1})
    poisoned = filled(1, size)
    poisoned["w"][1] = np.nan
    assert "tensor 'w' holds NaN" in (await a.train(1, poisoned)).refusal
    await b.train(1, filled(4, size))
    assert_identical(await stage.model_after(1), filled(4, size))
    status = await stage.status_when(lambda _: True)
    assert [
        (site.name, site.problem and "tensor 'w'" in site.problem) for site in status.collaborators.sites
    ] == [
        ("a", True),
        ("b", None),
    ]


@pytest.mark.parametrize(("weight", "value", "note"), [(0, 9, "weight above 0"), (1e18, 1e300, "overflowed")])
async def test_a_round_with_no_usable_mean_keeps_the_model_and_says_so(stage, weight, value, note):
    await stage.start({"w": np.ones(2)}, sites="a", rounds=1)
    await stage.a.evaluate(0)
    await stage.a.train(1, {"w": np.full(2, value, np.float64)}, weight=weight)
    await stage.a.evaluate(1)
    await stage.status_when(lambda status: status.phase == "Succeeded")
    assert_identical(await stage.model_after(1), {"w": np.ones(2)})
    assert note in json.loads((stage.folder / "history.jsonl").read_text().splitlines()[1])["note"]


async def test_a_buffer_may_keep_its_infinities_but_not_gain_any(stage):
    a, b = await two_sites(stage, {"mask": np.array([0, -np.inf])}, learner={"maxAttempts": 1})
    assert "'mask' holds NaN or infinity" in (await a.train(1, {"mask": np.full(2, -np.inf)})).refusal
    await b.train(1, {"mask": np.array([1, -np.inf])})
    assert_identical(await stage.model_after(1), {"mask": np.array([1, -np.inf])})


@pytest.mark.parametrize("model", [{"w": np.array([np.inf])}, {"mask": np.array([np.nan])}], ids=str)
async def test_an_unsound_initial_model_is_refused(stage, model):
    await stage.start(model, learner={"maxAttempts": 1})
    status = await stage.status_when(lambda status: status.phase == "Failed")
    assert "only a buffer may hold infinities" in status.message


async def test_status_says_whom_the_run_waits_for(stage):
    await stage.start(filled(0))
    absent = await stage.status_when(lambda status: status.phase == "Running")
    await stage.site("b").evaluate(0)
    await stage.a.evaluate(0)
    await stage.a.train(1, filled(1))
    busy = await stage.status_when(lambda _: True)
    assert absent.message == "Round 1 of 2: waiting for b to connect"
    assert busy.message == "Round 1 of 2: waiting for results from b"


async def test_a_best_metric_that_nobody_reports_is_pointed_out(stage):
    await stage.start(filled(0), sites="a", evaluation={"best": {"metric": "acuracy"}})
    await stage.a.evaluate(0, accuracy=1)
    await stage.a.train(1, filled(1))
    status = await stage.status_when(lambda status: status.round == 1)
    assert "evaluate reports 'accuracy', and spec.evaluation.best.metric is 'acuracy'" in status.warnings[0]


async def test_a_store_that_cannot_be_written_fails_the_run_with_the_cause(stage):
    (stage.folder / "store").mkdir()
    await stage.start()
    (stage.folder / "store/models").touch()
    site = stage.site("a")
    await site.send(await site.order(Kind.INITIALIZE, 0), filled(0))
    status = await stage.status_when(lambda status: status.phase == "Failed")
    assert (status.reason, "store/models" in status.message) == ("StorageFailed", True)


async def test_a_bug_in_a_transition_ends_the_process_and_does_not_hang_the_run(stage, monkeypatch):
    await stage.start(filled(0), sites="a")
    await stage.a.evaluate(0)
    monkeypatch.setattr("fedkeel.workflows.train.round._Round.after_phase", lambda *_: 1 / 0)
    with pytest.raises(CallFailed):
        await stage.a.train(1, filled(1))
    with pytest.raises(ZeroDivisionError):
        await stage.server.finished


async def test_the_metrics_of_a_round_are_exported(stage):
    odd = 'f1 "macro" \\ é'
    await stage.start(filled(0), rounds=3)
    for site, weight in ((stage.a, 1), (stage.site("b"), 3)):
        await site.evaluate(0, weight=weight, **{odd: weight})
        await site.train(1, filled(1), weight=weight, loss=2 * weight)
    await stage.model_after(1)
    found = await stage.scrape()
    assert (
        found.items()
        >= {
            ("fedkeel_rounds_completed", "test"): 1,
            ("fedkeel_rounds_target", "test"): 3,
            ("fedkeel_round_duration_seconds_count", "test"): 1,
            ("fedkeel_model_metric", "test", "loss", "train"): 5,
            ("fedkeel_model_metric", "test", odd, "evaluate"): 2.5,
            ("fedkeel_site_metric", "test", "loss", "b", "train"): 6,
            ("fedkeel_site_connected", "test", "a"): 1,
            ("fedkeel_updates_total", "test", "ok"): 2,
            ("fedkeel_updates_total", "test", "refused"): 0,
        }.items()
    )
    assert found["fedkeel_transfer_bytes_total", "up", "test"] > 3 * filled(0)["w"].nbytes
    assert found["fedkeel_last_commit_timestamp_seconds", "test"] > 1e9
