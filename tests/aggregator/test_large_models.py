"""Models that do not fit the aggregator's memory, and so lie in scratch files."""

import errno
import os
import shutil
import threading
import tracemalloc
from contextlib import AsyncExitStack
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from fedkeel.aggregation import weighted_mean
from fedkeel.aggregator import storage_wait
from fedkeel.aggregator.disk_needs import disk_needs
from fedkeel.protocol.tasks import Kind
from fedkeel.spec.storage import SCRATCH_LIMIT_VARIABLE
from fedkeel.status.live import WAITING_FOR_STORAGE
from fedkeel.tensors.dtypes import dtype_named
from fedkeel.tensors.stored import BLOCK_ELEMENTS
from tests.builders import assert_identical, federation, layout_of
from tests.stage import Stage

YOGI = {"optimizer": {"name": "Yogi", "learningRate": 0.1}}
SITES = "abcd"


def mixed_model(seed):
    random = np.random.default_rng(seed)
    return {
        "w": random.standard_normal(2 * BLOCK_ELEMENTS + 3, np.float32),
        "narrow": random.standard_normal(5).astype(dtype_named("bfloat16")),
        "mask": np.float32([-np.inf, random.random()]),
        "counts": np.array([2**63 - 1, random.integers(100)]),
    }


async def play_round(sites, round, model_of):
    for number, site in enumerate(sites, 1):
        await site.evaluate(round - 1)
        await site.train(round, model_of(10 * round + number), weight=number)


async def two_rounds(folder, staging_bytes, restarts=False, **options):
    """Return the last model and the server's state, as the bytes of their files."""
    folder.mkdir()
    save_file(mixed_model(1), folder / "start")
    options |= {"sites": SITES, "rounds": 3, "initialModel": {"url": str(folder / "start")}}
    async with AsyncExitStack() as stack:
        stage = Stage(folder, stack)
        await stage.start(mixed_model(0), staging_bytes, **options)
        sites = [stage.a, *map(stage.site, SITES[1:])]
        await play_round(sites, 1, mixed_model)
        await stage.model_after(1)
        if restarts:
            await stack.aclose()
            await stage.start(None, staging_bytes, **options)
            sites = list(map(stage.site, SITES))
        await play_round(sites, 2, mixed_model)
        await stage.model_after(2)
    return [path.read_bytes() for path in sorted(folder.glob("store/models/00000002-*"))]


@pytest.fixture
def refused_writes(monkeypatch):
    """Fail every fifth of the worker's writes to scratch files, after destroying half of its target.

    A job has to get through in the end, so each place fails only three times.
    """
    refused = []
    numbers = count()
    pwrite = os.pwrite

    def write(descriptor, data, offset):
        is_worker = threading.current_thread().name.startswith("worker")
        if is_worker and next(numbers) % 5 == 0 and refused.count((offset, len(data))) < 3:
            refused.append((offset, len(data)))
            pwrite(descriptor, b"\xff" * (len(data) // 2), offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write)
    monkeypatch.setattr(storage_wait, "RETRY_SECONDS", 0)
    return refused


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aggregation": YOGI},
        {"aggregation": {"method": "Median", "buffers": "Frozen"} | YOGI},
        {"aggregation": YOGI, "compression": {"download": {"codec": "Float16"}}},
    ],
    ids=["FedAvg", "Yogi", "Median", "lossy"],
)
async def test_files_a_restart_and_a_disk_that_keeps_filling_change_no_bit(tmp_path, refused_writes, options):
    in_memory = await two_rounds(tmp_path / "memory", 2**27, **options)
    assert in_memory
    assert not refused_writes
    assert await two_rounds(tmp_path / "files", 0, restarts=True, **options) == in_memory
    assert len(refused_writes) > 5


async def peak_of_a_run(folder, weights, **options):
    """Return the most bytes that Python and numpy held during two rounds with a restart between them."""
    model = {"w": np.ones(weights, np.float32), "quantised": np.ones(weights // 4, np.int8)}
    folder.mkdir()
    save_file(model, folder / "start")
    options |= {"sites": "abc", "rounds": 3, "initialModel": {"url": str(folder / "start")}}
    tracemalloc.start()
    try:
        for round in (1, 2):
            async with AsyncExitStack() as stack:
                stage = Stage(folder, stack)
                await stage.start(model if round == 1 else None, 0, **options)
                first = stage.a if round == 1 else stage.site("a")
                await play_round([first, stage.site("b"), stage.site("c")], round, lambda _: model)
                await stage.status_when(lambda status, round=round: status.round == round)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"aggregation": YOGI},
        {"aggregation": {"method": "Median"}},
        {"privacy": {"mode": "Central", "clipNorm": 1, "noiseMultiplier": 1, "delta": 1e-5}},
    ],
    ids=["Yogi", "Median", "PrivateMean"],
)
async def test_memory_stays_far_below_the_largest_tensor(tmp_path, monkeypatch, options):
    # Each thread has blocks of its own, so their number must not depend on the machine.
    monkeypatch.setattr(weighted_mean, "_THREADS", 1)
    weights = 2**23
    assert await peak_of_a_run(tmp_path / "run", weights, **options) < 4 * weights / 2


@pytest.mark.parametrize(
    ("options", "store", "scratch"),
    [
        ({}, 5, 2 + 3),
        ({"rounds": 1}, 2, 2 + 2),
        ({"aggregation": YOGI}, 5 + 3 * 4, 2 + 3 + 4),
        ({"sites": "abcdefgh"}, 5, 8 + 3 + 4),
        ({"sites": "abcdefgh", "participation": {"sampleFraction": 0.5}}, 5, 4 + 3 + 4),
        ({"sites": "abcdefgh", "aggregation": {"method": "Median"}}, 5, 8 + 3),
        ({"compression": {"download": {"codec": "Float16"}}}, 5 + 3 * 2, 2 + 3),
        ({"rounds": None, "workflow": {"type": "Evaluate"}}, 1, 1),
    ],
    ids=str,
)
def test_the_disk_needs_of_a_bfloat16_model_in_copies_of_it(options, store, scratch):
    layout = layout_of({"w": np.zeros(500, dtype_named("bfloat16"))})
    spec = federation(**{"rounds": 10} | options).spec
    needs = disk_needs(spec, layout, is_in_bucket=False)
    assert needs.store == 1000 * store
    assert needs.scratch == 1000 * scratch


def test_a_bucket_needs_room_in_the_scratch_folder_for_the_last_state_and_for_a_file_on_its_way():
    layout = layout_of({"w": np.zeros(500, dtype_named("bfloat16"))})
    needs = disk_needs(federation(rounds=10, aggregation=YOGI).spec, layout, is_in_bucket=True)
    assert needs.store == 0
    assert needs.scratch == 1000 * ((2 + 3 + 4) + 4 + 4)


MEGABYTE = {"w": np.zeros(250_000, np.float32)}


@pytest.fixture
def disk(monkeypatch):
    """A disk whose size and free space the test sets."""
    disk = SimpleNamespace(total=10**9, free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(storage_wait, "RETRY_SECONDS", 0.01)
    return disk


async def storage_message(stage):
    return (await stage.status_when(lambda status: status.reason == WAITING_FOR_STORAGE)).message


async def warning(stage):
    (text,) = (await stage.status_when(lambda status: status.warnings)).warnings
    return text


async def test_a_run_does_not_start_until_its_disk_is_large_enough(stage, disk):
    disk.free = 10**6
    await stage.start(MEGABYTE, staging_bytes=0, rounds=10, aggregation=YOGI)
    message = await storage_message(stage)
    folder = stage.folder
    assert f"at least 9 MB in {folder}/store for its store and 6 MB in {folder} for scratch" in message
    assert "has room for 2 MB" in message
    assert "raise spec.storage.size or spec.storage.scratchSize" in message
    assert not (folder / "store/commits").exists()
    disk.free = 14 * 10**6
    await stage.a.order(Kind.TRAIN, 1)
    assert "may need up to 11 MB" in await warning(stage)
    assert_identical(stage.last_model(), MEGABYTE)


async def test_a_resumed_run_counts_what_it_has_stored_as_its_own_and_is_only_warned(stage, disk):
    await stage.start(MEGABYTE, staging_bytes=0, rounds=10)
    await stage.a.order(Kind.TRAIN, 1)
    await stage.stack.aclose()
    disk.free = 8 * 10**6
    await stage.start(staging_bytes=0, rounds=10)
    await play_round([stage.site("a"), stage.site("b")], 1, lambda _: MEGABYTE)
    await stage.model_after(1)
    assert "has room for 9 MB" in await warning(stage)


async def test_a_run_is_warned_if_its_scratch_files_could_get_its_pod_evicted(stage, disk, monkeypatch):
    monkeypatch.setenv(SCRATCH_LIMIT_VARIABLE, str(4 * 10**6))
    await stage.start(MEGABYTE, staging_bytes=0, rounds=10)
    await stage.a.order(Kind.TRAIN, 1)
    assert f"up to 5 MB in {stage.folder} for scratch files, and has room for 4 MB" in await warning(stage)


async def test_a_run_starts_without_room_for_all_updates_at_once(stage, disk):
    disk.free = 10 * 10**6
    await stage.start(MEGABYTE, staging_bytes=0, rounds=10, sites=["a", {"name": "b", "replicas": 99}])
    await stage.a.order(Kind.TRAIN, 1)
    assert "105 MB" in await warning(stage)


async def test_a_model_that_is_larger_than_the_whole_scratch_disk_is_refused(stage, disk):
    disk.total = 900_000
    await stage.start(staging_bytes=0)
    site = stage.site("a")
    receipt = await site.send(await site.order(Kind.INITIALIZE, 0), MEGABYTE)
    assert "take 1,000,000 bytes" in receipt.refusal
    assert "900,000" in receipt.refusal
