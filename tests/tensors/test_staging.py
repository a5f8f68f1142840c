import os
import weakref
from pathlib import Path

import numpy as np
import pytest

from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import FileRegion, MemoryRegion, StoredBundle, StoredTensor, allocate_tensors
from tests.builders import awkward_model


def address_of(region):
    return region.read(0, 1).ctypes.data


def test_what_exceeds_the_budget_lies_in_a_file_until_memory_comes_free(tmp_path):
    staging = Staging(100, tmp_path)
    regions = [staging.allocate_own(nbytes) for nbytes in (60, 60, 40)]
    assert list(map(type, regions)) == [MemoryRegion, FileRegion, MemoryRegion]
    regions.clear()
    assert isinstance(staging.allocate_own(60), MemoryRegion)


def test_updates_leave_most_of_the_budget_to_models(tmp_path):
    staging = Staging(300, tmp_path)
    updates = [staging.allocate(100) for _ in range(2)]
    models = [staging.allocate_own(100) for _ in range(2)]
    assert list(map(type, updates)) == [MemoryRegion, FileRegion]
    assert list(map(type, models)) == [MemoryRegion, MemoryRegion]


def test_a_buffer_is_not_lent_again_while_a_view_of_it_lives(tmp_path):
    staging = Staging(32, tmp_path)
    view = staging.allocate_own(16).read(0, 16).view(np.float64)[1:]
    address = view.ctypes.data - 8
    other = staging.allocate_own(16)
    assert address_of(other) != address
    del view
    assert address_of(staging.allocate_own(16)) == address


def test_buffers_of_sizes_that_do_not_come_again_are_freed_and_give_back_their_budget(tmp_path):
    staging = Staging(40, tmp_path)
    buffers = []
    for size in (8, 16, 24):
        buffers.append(weakref.ref(staging.allocate_own(size).read(0, 1).base.base.obj))
        staging.free_unused_sizes()
    assert [buffer() is not None for buffer in buffers] == [False, False, True]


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


def test_a_small_region_does_not_keep_a_large_file_on_the_disk(tmp_path):
    staging = Staging(0, tmp_path)
    staging.allocate_own(2**20).write(0, np.frombuffer(os.urandom(2**20), np.uint8))
    assert staging.disk_bytes() >= 2**20
    small = staging.allocate(8)
    staging.sweep(everything=True)
    assert staging.disk_bytes() < 2**20
    assert len(small.read(0, 8)) == 8


@pytest.mark.parametrize("budget_bytes", [0, 2**20], ids=["file", "memory"])
def test_a_joined_bundle_has_the_same_bytes_at_every_offset(tmp_path, budget_bytes):
    model = awkward_model()
    infos = list(Layout.of(model))
    scattered = allocate_tensors(reversed(infos), Staging(budget_bytes, tmp_path).allocate_own)[::-1]
    for tensor in scattered:
        tensor.fill(StoredTensor.wrap(tensor.info, model[tensor.info.name]))
    joined = StoredBundle.joining(scattered).region
    whole = Bundle.of(Section.MODEL, model).buffer
    for start in range(len(whole)):
        for nbytes in (0, 1, 13, len(whole)):
            expected = whole[start : start + nbytes]
            assert joined.read(start, len(expected)).tobytes() == expected.tobytes()


def test_reading_a_file_that_was_cut_short_is_an_error(tmp_path):
    (tmp_path / "f").write_bytes(bytes(7))
    with (tmp_path / "f").open("rb") as file, pytest.raises(OSError, match="cut short"):
        FileRegion(file).read(0, 8)
