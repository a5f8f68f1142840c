"""Masked updates and sums come out as exact fractions say that they should."""

import math
from fractions import Fraction

import numpy as np
import pytest

from fedkeel.aggregation.sum import CannotAdd
from fedkeel.limits import MAX_COHORT
from fedkeel.masking import changes, sums
from fedkeel.masking.masks import Masks
from fedkeel.privacy.clipping import clipping_factor
from fedkeel.protocol.cohorts import Cohort
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.dtypes import DTYPE_NAMES, TensorError, dtype_named, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor
from tests.builders import awkward_model
from tests.secure.arithmetic import (
    bundle_of,
    cohort_of,
    common_infos,
    key_of,
    masked_answer,
    masked_answers,
    masked_update,
    masked_updates,
    masks_of,
    mean_of,
    secure_spec,
    totals_of,
)

MAX_CHANGE = 2**20
ULP = Fraction(1, 2**52)
LARGEST = np.finfo(np.float64).max
WEIGHTS = {
    "ten of 60,000": [60_000] * 10,
    "all 1e18": [1e18] * 4,
    "uneven": [1e18, 1, 0.3, 7e17, 1e-300],
}


def exact(values):
    wide = values.astype(np.float64) if is_float(values.dtype) else values
    return [Fraction(value) for value in wide.reshape(-1).tolist()]


def range_of(dtype):
    return (0, 1) if dtype == np.bool_ else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def no_masks():
    return Masks("a", key_of("a"), Cohort(()))


def secure_mean(received, models, weights, max_change=MAX_CHANGE, buffers=()):
    spec = secure_spec(max_change)
    bundle = bundle_of(received, buffers)
    return mean_of(spec, bundle, masked_updates(spec, bundle, models, weights))


def assert_is_the_mean(received, models, weights, max_change=MAX_CHANGE):
    found = secure_mean(received, models, weights, max_change)
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    on_the_grid = len(models) * Fraction(max_change, 2**63)
    for name, tensor in received.items():
        columns = zip(*(exact(model[name]) for model in models), strict=True)
        for value, before, column in zip(exact(found[name]), exact(tensor), columns, strict=True):
            mean = sum(share * trained for share, trained in zip(shares, column, strict=True))
            in_float64 = 3 * ULP * max(abs(trained - before) for trained in column)
            to_the_type = ULP * abs(mean) if is_float(tensor.dtype) else Fraction(1, 2)
            assert abs(value - mean) <= on_the_grid + in_float64 + to_the_type, name


def random_models(rng, dtype, count):
    """Return a model, and trained ones within maxChange of it. Integers include their type's extremes."""
    if is_float(dtype):
        before = rng.normal(size=24) * 10.0 ** rng.integers(-12, 4, 24)
        steps = rng.normal(size=(count, 24)) * 10.0 ** rng.integers(-12, 4, 24)
        return [{"w": values.astype(dtype)} for values in (before, *(before + steps))]
    low, high = range_of(dtype)
    before = np.array([low, high, (low + high) // 2] * 8, object)
    reach = min(MAX_CHANGE, high - low)
    steps = rng.integers(-reach, reach + 1, (count, 24)).astype(object)
    return [{"w": values.astype(dtype)} for values in (before, *np.clip(before + steps, low, high))]


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_the_mean_of_every_dtype_is_within_the_bound(dtype, weights):
    received, *models = random_models(np.random.default_rng(0), dtype_named(dtype), len(weights))
    assert_is_the_mean(received, models, weights)


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("max_change", [1, MAX_CHANGE, 2**52])
def test_the_total_does_not_wrap_with_all_sites_at_max_change(max_change, weights):
    received = {dtype: np.zeros(2, dtype) for dtype in ("float64", "float32", "int64")}
    trained = {dtype: np.array([max_change, -max_change], dtype) for dtype in received}
    assert_is_the_mean(received, [trained] * len(weights), weights, max_change)


def test_the_largest_cohort_at_max_change_is_within_the_bound():
    spec = secure_spec()
    received = bundle_of({"w": np.zeros(2)})
    trained = {"w": np.array([MAX_CHANGE, -MAX_CHANGE], np.float64)}
    upload = masked_update(
        spec, received, trained, changes.share_of(3, cohort_of([3] * MAX_COHORT)), no_masks()
    )
    found = mean_of(spec, received, [upload] * MAX_COHORT)["w"]
    assert np.abs(found - trained["w"]).max() <= MAX_COHORT * 2.0**-43 + MAX_CHANGE * 2.0**-52


def test_every_tensor_of_an_awkward_model_keeps_its_place():
    rng = np.random.default_rng(1)
    received = awkward_model()
    models = [
        {name: rng.integers(0, 50, tensor.shape).astype(tensor.dtype) for name, tensor in received.items()}
        for _ in range(3)
    ]
    assert_is_the_mean(received, models, [1, 2, 4])


def test_a_model_of_many_blocks_keeps_its_order():
    ramp = np.arange(150_001, dtype=np.float32)
    received = {"first": np.zeros(3, np.int8), "long": ramp, "last": np.zeros(1)}
    models = [received | {"long": ramp * factor, "last": np.ones(1)} for factor in (0, 2, 3)]
    found = secure_mean(received, models, [1, 1, 2])
    assert np.array_equal(found["long"], 2 * ramp)
    assert found["last"].tolist() == [1]


def test_large_constants_and_a_buffers_infinities_survive():
    received = {
        "id": np.array([2**63 - 1, -(2**63), 2**53 + 1]),
        "hash": np.array([2**64 - 1], np.uint64),
        "scale": np.array([LARGEST, 5e-324]),
        "mask": np.array([-np.inf, np.inf, 0], np.float32),
    }
    found = secure_mean(received, [received] * 3, [1, 2, 4], buffers=["mask"])
    assert {name: found[name].tolist() for name in received} == {n: t.tolist() for n, t in received.items()}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool", "int64", "uint64"])
def test_an_integer_is_clamped_to_its_type(dtype):
    low, high = range_of(np.dtype(dtype))
    found = changes.changed(np.array([high - 1, low + 1], dtype), np.array([300.0, -300.0]))
    assert found.tolist() == [high, low]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (0.0, np.nan, "NaN or infinity"),
        (0.0, np.inf, "NaN or infinity"),
        (np.inf, -np.inf, "NaN or infinity"),
        (np.nan, np.nan, "NaN or infinity"),
        (-LARGEST, LARGEST, "NaN or infinity"),
        (0.0, np.nextafter(MAX_CHANGE, np.inf), "maxChange"),
        (0.0, -np.nextafter(MAX_CHANGE, np.inf), "maxChange"),
        (2**62, 2**62 + MAX_CHANGE + 1, "maxChange"),
        (2**63 - 1, -(2**63), "maxChange"),
        (np.uint64(0), np.uint64(2**64 - 1), "maxChange"),
    ],
)
def test_a_change_that_does_not_fit_is_refused_and_not_clipped(before, after, words):
    received = bundle_of({"w": np.array([before, before])})
    with pytest.raises(TensorError, match=f"'w'.*{words}"):
        masked_update(secure_spec(), received, {"w": np.array([before, after])}, 1, no_masks())


def central(clip_norm):
    return secure_spec(privacy={"mode": "Central", "clipNorm": clip_norm, "noiseMultiplier": 1e-3})


def clipped_update(spec, received, trained, masks):
    info = TensorInfo("w", "float64", trained["w"].shape)
    pair = (StoredTensor.wrap(info, trained["w"]), received.arrays()[info])
    factor = clipping_factor([pair], spec.privacy.clip_norm)
    return factor, masked_update(spec, received, trained, factor, masks)


@pytest.mark.parametrize("clip_norm", [1e-12, 0.3, 1, 1e12])
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_central_privacy_rounds_towards_zero_so_the_norm_stays_within_clip_norm(clip_norm, size):
    spec = central(clip_norm)
    change = np.random.default_rng(2).normal(size=200) * clip_norm * size
    received = bundle_of({"w": np.zeros(200), "mean": np.zeros(1), "steps": np.array([0])}, ["mean"])
    trained = {"w": change, "mean": np.array([1e30]), "steps": np.array([9])}
    factor, upload = clipped_update(spec, received, trained, no_masks())
    words = upload.view(np.int64).tolist()
    scale = Fraction(changes.scale_of(SiteSettings.of(spec).secure_aggregation))
    for word, unrounded in zip(words[:200], exact(change * factor), strict=True):
        assert word == math.trunc(unrounded * scale)
    assert sum(word**2 for word in words[:200]) <= (Fraction(clip_norm) * scale) ** 2 * (1 + 4 * ULP)
    assert words[200:202] == [0, 0], "buffers get no noise, so nothing of them may leave"


@pytest.mark.parametrize("clip_norm", [1e-12, 1, 1.0001, 1e12])
def test_central_privacy_has_room_for_the_largest_cohort_at_clip_norm(clip_norm):
    spec = central(clip_norm)
    received = bundle_of({"w": np.zeros(2)})
    _, upload = clipped_update(spec, received, {"w": np.array([-1e9 * clip_norm, 0])}, no_masks())
    found = mean_of(spec, received, [upload] * MAX_COHORT)["w"]
    assert found / clip_norm == pytest.approx([-1, 0], abs=1e-4)


def test_central_privacy_gives_equal_shares_and_adds_noise():
    spec = central(2)
    received = bundle_of({"w": np.ones(2000)})
    steps = 100 * np.eye(3, 2000)
    pairs = zip(steps, masks_of(cohort_of([1, 10, 1000])), strict=True)
    uploads = [clipped_update(spec, received, {"w": 1 + step}, masks)[1] for step, masks in pairs]
    change = mean_of(spec, received, uploads)["w"] - 1
    assert change[:3] == pytest.approx([2 / 3] * 3, abs=0.01)
    assert change[3:].std() == pytest.approx(2e-3 / 3, rel=0.2)


def secure_totals(answers):
    return totals_of(*masked_answers(answers))


def assert_are_the_totals(found, answers):
    assert found.keys() == answers[0].keys()
    for name, total in found.items():
        has_floats = any(is_float(answer[name].dtype) for answer in answers)
        assert total.dtype == (np.float64 if has_floats else np.int64)
        assert total.shape == answers[0][name].shape
        expected = [sum(column) for column in zip(*(exact(answer[name]) for answer in answers), strict=True)]
        for value, wanted in zip(exact(total), expected, strict=True):
            # A total that its type can hold is exact. Any other is off by less than the last place.
            is_exact = not has_floats or Fraction(float(wanted)) == wanted
            assert abs(value - wanted) <= (0 if is_exact else ULP * abs(wanted)), name


def random_values(rng, dtype, count):
    """Return random bits, which reach every exponent. Four such arrays have a total that fits."""
    if dtype == np.bool_:
        return rng.random(count) < 0.5
    values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    if not is_float(dtype):
        return values >> 3 if dtype.itemsize == 8 else values
    with np.errstate(invalid="ignore"):
        values[~(np.abs(values.astype(np.float64)) < LARGEST / 4)] = 0
    return values


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_sums_of_every_dtype_are_exact(dtype):
    rng = np.random.default_rng(3)
    answers = [{"x": random_values(rng, dtype_named(dtype), 300)} for _ in range(4)]
    assert_are_the_totals(secure_totals(answers), answers)


@pytest.mark.parametrize("seed", range(20))
def test_sites_may_give_a_sum_in_different_types(seed):
    rng = np.random.default_rng(seed)
    shapes = {"scalar": (), "empty": (0, 2), "row": (7,), "table": (2, 3), "é": (1,)}
    answers = [
        {
            name: random_values(rng, dtype_named(rng.choice(DTYPE_NAMES)), math.prod(shape)).reshape(shape)
            for name, shape in shapes.items()
        }
        for _ in range(4)
    ]
    assert_are_the_totals(secure_totals(answers), answers)


def test_small_values_survive_beside_large_ones_that_cancel():
    rng = np.random.default_rng(4)
    large = random_values(rng, np.dtype(np.float64), 200)
    small = np.ldexp(rng.normal(size=200), rng.integers(-1074, 0, 200))
    assert secure_totals([{"x": large}, {"x": small}, {"x": -large}])["x"].tolist() == small.tolist()


@pytest.mark.parametrize(
    "values",
    [
        [5e-324, 5e-324, -1.5e-323],
        [LARGEST, LARGEST, -LARGEST],
        [-LARGEST, -1.0, 0.0],
        [1e308, 5e-324, -1e308],
        [np.float32(3.4e38), np.float32(3.4e38), np.float32(-1e-45)],
        [np.float32(1e-45), np.int64(-(2**63)), np.uint64(2**63)],
        [2**63 - 1, 2**63 - 1, -(2**63) + 1],
        [-(2**63), -(2**63), np.uint64(2**63)],
        [np.uint64(2**64 - 1), -(2**63), 0],
        [np.uint64(2**64 - 1), 1.0, 0],
        [True, True, True],
        [np.zeros(0), np.zeros(0, np.int8), np.zeros(0, np.float32)],
    ],
    ids=str,
)
def test_sums_at_the_ends_of_their_types(values):
    answers = [{"x": np.array(value)} for value in values]
    assert_are_the_totals(secure_totals(answers), answers)


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        ([2**63 - 1, 1, 0], "int64; return it as a float"),
        ([-(2**63), -1, 0], "int64; return it as a float"),
        ([np.uint64(2**64 - 1), 1, 0], "int64; return it as a float"),
        ([-(2**63), -(2**63), 0], "int64; return it as a float"),
        ([LARGEST, 2.0**971, 0.0], "float64; scale it down"),
        ([-1e308, -1e308, 0.0], "float64; scale it down"),
    ],
)
def test_a_total_that_is_too_large_is_refused(values, fix):
    with pytest.raises(CannotAdd, match=f"the total of 'x' is too large for {fix}"):
        secure_totals([{"x": np.array(value), "y": np.array(1)} for value in values])


def totals_of_the_largest_cohort(answer):
    infos = common_infos([answer])
    return totals_of(infos, [masked_answer(answer, infos, no_masks())] * MAX_COHORT)


def test_the_largest_cohort_has_room_for_its_totals():
    # Every digit of a small negative number is full, so these uploads fill the words' spare bits.
    answer = {
        "integer": np.array([-1, (2**63 - 1) // MAX_COHORT]),
        "float32": np.array([-1e-45, 3.4e38, -3.4e38], np.float32),
        "float64": np.array([-5e-324, LARGEST / 1024]),
    }
    assert_are_the_totals(totals_of_the_largest_cohort(answer), [answer] * MAX_COHORT)


@pytest.mark.parametrize("value", [np.uint64(2**64 - 1), -(2**63), LARGEST, -LARGEST, 2.0**1023])
def test_the_largest_cohort_cannot_wrap_a_total_round(value):
    with pytest.raises(CannotAdd, match="too large"):
        totals_of_the_largest_cohort({"x": np.array(value)})


@pytest.mark.parametrize(("site", "sign"), [("a", 1), ("z", -1)])
def test_a_site_has_room_for_the_masks_of_the_largest_cohort(site, sign):
    """The first site by name adds every mask, and the last subtracts them. Python's integers cannot wrap."""
    answer = {"x": np.array([-1, 2**63 - 1])}
    infos = common_infos([answer])
    cohort = cohort_of([1] * (MAX_COHORT - 1), infos)
    masks = np.zeros(6, np.uint64)
    Masks(site, key_of(site), cohort).add_to(masks, 52)
    assert (sign * masks.view(np.int64) > 2**60).all()

    def numbers(words):
        low, high = words.view(np.int64).astype(object).reshape(2, -1)
        return low + high * 2**52

    upload = masked_answer(answer, infos, Masks(site, key_of(site), cohort))
    assert (upload < 2**52).all(), "an uncarried digit would show more than the total"
    assert ((numbers(upload) - numbers(masks)) % 2**104).tolist() == [2**104 - 1, 2**63 - 1, 2**63 - 2]


@pytest.mark.parametrize("value", [np.nan, np.inf, np.float32(-np.inf)])
def test_a_sum_that_is_not_finite_is_refused(value):
    with pytest.raises(TensorError, match="the sum 'x' holds NaN or infinity"):
        sums.infos_of({"x": np.array([value])})


def test_too_many_sums_are_refused():
    with pytest.raises(TensorError, match="put several into one array"):
        sums.infos_of({f"x{index}": np.array(1) for index in range(1001)})


def test_a_buffer_that_changes_too_much_is_not_blamed_on_the_learning_rate():
    received = bundle_of({"running_var": np.ones(2, np.float32)}, buffers=["running_var"])
    trained = {"running_var": np.full(2, 1e8, np.float32)}
    with pytest.raises(TensorError, match="scale the inputs down, or name the tensor in localTensors"):
        masked_update(secure_spec(), received, trained, 1, masks_of(cohort_of([1, 1, 1]))[0])
