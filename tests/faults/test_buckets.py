"""Runs whose store is on S3."""

import asyncio
import io
import os
import signal
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
from safetensors.numpy import save

from fedkeel.process import Exit
from fedkeel.protocol.cohorts import Step
from fedkeel.storage.bucket import Bucket
from fedkeel.storage.seals import prune_seals, seal, sealed_steps
from tests.faults.proxy import Proxy
from tests.faults.rig import free_port, until
from tests.s3 import running_s3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def url(s3, tmp_path):
    return f"s3://runs/{tmp_path.name}"


async def assert_stored_as_if_undisturbed(rig, url, port=None):
    await rig.status_when(lambda status: status.phase == "Succeeded", port)
    archive = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, "-m", "fedkeel", "export", url]
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            (rig.folder / member.name).write_bytes(tar.extractfile(member).read())
    await rig.assert_ends_as_if_undisturbed(port)


async def test_a_run_waits_out_its_store_survives_a_kill_and_falls_back_from_damage(
    rig, s3, url, monkeypatch
):
    proxy = await rig.stack.enter_async_context(Proxy(s3.port))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
    # Over 8 MiB, so it goes up in parts.
    aggregator = rig.write({"holdAt": 2, "size": 2_200_000}, sites="a", compression={}).aggregator(store=url)
    rig.site("a")
    await rig.held("a")
    proxy.cuts = [("up", 0)] * 10**5
    rig.let_go()
    status = await rig.status_when(lambda status: status.reason == "WaitingForStorage")
    assert (status.round, f"waiting for the object store ({url}" in status.message) == (1, True)
    proxy.cuts = []
    await rig.status_when(lambda status: status.round >= 2)
    aggregator.kill()
    aggregator.wait()
    s3.bucket().put(max(s3.names(f"{rig.folder.name}/commits")), b"{")
    rig.aggregator(store=url)
    rig.site("a")
    assert "fell back to round" in (await rig.status_when(lambda _: True)).warnings[0]
    await assert_stored_as_if_undisturbed(rig, url)
    assert len(s3.names(f"{rig.folder.name}/models")) <= 6


async def test_of_two_aggregators_on_one_prefix_the_loser_exits(rig, url):
    loser = rig.write({"holdAt": 2}, sites="a").aggregator(log="loser", store=url)
    stale_site = rig.site("a", log="stale")
    await rig.held("a")
    os.killpg(stale_site.pid, signal.SIGSTOP)
    rig.let_go()
    rig.aggregator(port := free_port(), store=url)
    rig.site("a", port)
    await rig.status_when(lambda status: status.phase == "Succeeded", port)
    os.killpg(stale_site.pid, signal.SIGCONT)
    await until(lambda: loser.poll() is not None)
    assert (loser.returncode, "another aggregator has committed" in rig.log("loser")) == (Exit.RETRY, True)
    await assert_stored_as_if_undisturbed(rig, url, port)


def test_a_bucket_keeps_the_first_seal_of_a_round_until_a_later_round_is_committed(url, tmp_path):
    store = Bucket(url, tmp_path)
    first = Step(1, 1)
    assert seal(store, first, '{"cohort": 1}') == b'{"cohort": 1}'
    assert seal(store, first, '{"cohort": 2}') == b'{"cohort": 1}'
    seal(store, Step(2, 1), "{}")
    assert sealed_steps(store) == {first, Step(2, 1)}
    prune_seals(store, 2)
    assert sealed_steps(store) == {Step(2, 1)}
    assert seal(store, first, None) is None


@pytest.mark.slow("runtime/fedkeel/storage/bucket.py", "tests/s3.py")
def test_of_writers_that_race_for_a_name_exactly_one_wins(url, tmp_path):
    buckets = [Bucket(url, tmp_path) for _ in range(4)]
    for number in range(10):
        winners, barrier = [], threading.Barrier(4)

        def write(content, number=number, winners=winners, barrier=barrier):
            bucket = buckets[content[0]]
            bucket.create(f"own/{number}-{content.hex()}", content)
            barrier.wait()
            try:
                bucket.create(f"commits/{number}", content)
            except FileExistsError:
                return
            winners.append(content)

        threads = [threading.Thread(target=write, args=(bytes([n]),)) for n in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        assert winners == [buckets[0].read(f"commits/{number}")]


async def test_wrong_credentials_fail_the_run_with_the_cause(rig, url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    rig.write().aggregator(store=url)
    status = await rig.status_when(lambda status: status.phase == "Failed")
    assert (
        "check the URL, the bucket and the credentials" in status.message,
        "mistyped" in status.message,
    ) == (True, False)


def test_the_initial_model_may_be_an_object(project, s3):
    s3.bucket().put("start here/é.safetensors", save({"w": np.full(3, 7, np.float32), "steps": np.array(0)}))
    assert "has no object 'absent'" in project.write(initialModel={"url": "s3://runs/absent"}).play("Failed")
    project.write(initialModel={"url": "s3://runs/start here/é.safetensors"}, sites="a").run()
    assert project.model()["w"].tolist() == [9, 9, 9]


def test_a_file_is_streamed_in_pieces(url, tmp_path):
    store = Bucket(url, tmp_path)
    content = os.urandom(12 * 2**20)
    store.put("models/large", lambda path: path.write_bytes(content))
    size, stream = store.stream("models/large")
    pieces = list(stream)
    assert size == len(content)
    assert b"".join(pieces) == content
    assert max(map(len, pieces)) < 4 * 2**20
