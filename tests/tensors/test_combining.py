import weakref
from pathlib import Path

import numpy as np

from fedkeel.aggregation.reducer import Contribution
from fedkeel.aggregation.weighted_mean import mean_of
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import as_bytes, dtype_named
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import FileRegion, MemoryRegion, StoredTensor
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


def test_staging_spills_to_a_file_past_its_budget_and_reuses_memory(tmp_path):
    array = np.arange(200_000, dtype=np.float32)
    staging = Staging(array.nbytes, tmp_path)
    first, second = staging.allocate(array.nbytes), staging.allocate(array.nbytes)
    assert (type(first), type(second)) == (MemoryRegion, FileRegion)
    second.write(0, as_bytes(array))
    assert np.array_equal(StoredTensor(stored(array).info, second).array(), array)
    del first
    assert isinstance(staging.allocate(array.nbytes), MemoryRegion)


def test_a_buffer_is_not_lent_again_while_a_view_of_it_lives(tmp_path):
    staging = Staging(0, tmp_path)
    view = Layout.of({"t": np.zeros(2)}).views(staging.memory(16))["t"][1:]
    address = view.ctypes.data - 8
    other = staging.memory(16)
    assert other.ctypes.data != address
    del view
    assert staging.memory(16).ctypes.data == address


def test_memory_does_not_grow_over_rounds_in_which_every_update_waits(tmp_path):
    staging, seen = Staging(16, tmp_path), {}
    model = staging.memory(64)
    for _ in range(9):
        updates = [staging.allocate(64) for _ in range(5)]
        model = staging.memory(64)
        loans = [model, *(update.read(0, 1).base for update in updates if isinstance(update, MemoryRegion))]
        seen |= {loan.ctypes.data: loan.base for loan in loans}
        del updates, loans
    assert len(seen) == 3


def test_scratch_files_are_reused_and_closed_once_nobody_needs_them(tmp_path):
    def open_files():
        return sum(str(tmp_path) in str(link.resolve()) for link in Path("/proc/self/fd").iterdir())

    staging = Staging(0, tmp_path)
    regions = [staging.allocate(8) for _ in range(3)]
    regions.clear()
    staging.sweep()
    staging.allocate(8)
    assert open_files() == 3
    staging.sweep()
    assert open_files() == 1
    staging.sweep()
    assert open_files() == 0


def test_buffers_of_sizes_that_do_not_come_again_are_freed(tmp_path):
    staging = Staging(0, tmp_path)
    buffers = []
    for size in (8, 16, 24):
        buffers.append(weakref.ref(staging.memory(size).base.obj))
        staging.free_unused_sizes()
    assert [buffer() is not None for buffer in buffers] == [False, False, True]
