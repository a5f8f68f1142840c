import numpy as np

from fedkeel.aggregation.reducer import Contribution
from fedkeel.aggregation.weighted_mean import mean_of
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import dtype_named
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.stored import StoredTensor
from tests.builders import assert_identical, awkward_model


def stored(array):
    return StoredTensor.wrap(next(iter(Layout.of({"t": array}))), array)


def mean(arrays, weights):
    info = stored(arrays[0]).info
    updates = [
        Contribution("", weight, {}, {info: stored(array)})
        for array, weight in zip(arrays, weights, strict=True)
    ]
    result = np.empty(info.shape, info.dtype)
    mean_of([info], updates).write(info, result.reshape(-1))
    return result


def test_equal_updates_come_back_unchanged_in_every_dtype_and_shape():
    model = awkward_model() | {"large": np.array([2**63 - 1, -(2**63), 2**53 + 1])}
    assert_identical({name: mean([tensor] * 3, [1, 2, 5]) for name, tensor in model.items()}, model)


def test_counters_are_rounded_and_flags_follow_the_majority():
    assert mean([np.array(10), np.array(13)], [1, 3]) == 12
    assert mean([np.array([True, False]), np.array([False, True])], [2, 1]).tolist() == [True, False]


def test_narrow_floats_are_summed_in_a_wide_one():
    assert mean([np.ones(1, dtype_named("bfloat16"))] * 1000, [1] * 1000)[0] == 1
    assert mean([np.full(1, 60_000, np.float16)] * 2, [500, 500])[0] == 60_000


def test_the_db_gives_an_upload_away_once_and_keeps_sections_apart():
    db = TensorDB()
    keys = [trained_key("t", 1, section=section).from_site("a") for section in Section]
    db.cache({key: stored(np.array(number)) for number, key in enumerate(keys)})
    assert [tensor.array() for tensor in db.take(keys)] == list(range(len(keys)))
    assert db.get(keys[0]) is None


def test_the_db_drops_earlier_rounds():
    db, keys = TensorDB(), [model_key("t", 1), model_key("t", 2)]
    db.cache({key: stored(np.zeros(1)) for key in keys})
    db.drop_before(2)
    assert [db.get(key) is not None for key in keys] == [False, True]
