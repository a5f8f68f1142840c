"""A real site against a real aggregator: how each task's end shows."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from fedkeel.collaborator.process.ipc import LearnerSource
from fedkeel.collaborator.session import run_sites
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages
from tests.builders import ROOT, wait_until


@pytest.fixture
def join(stage, tmp_path):
    def join(site, entrypoint):
        (tmp_path / "learners.py").write_text((ROOT / "tests/learners.py").read_text())
        source = LearnerSource(
            site=site, entrypoint=entrypoint, code=tmp_path, state_dir=tmp_path, cache_dir=tmp_path
        )
        keys = stage.keys(site)
        life = asyncio.create_task(run_sites(stage.address, [(lambda: keys, source)]))
        stage.stack.push_async_callback(asyncio.wait, [life])
        stage.stack.callback(life.cancel)
        return life

    return join


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


def last_of(status, name):
    (site,) = (site for site in status.collaborators.sites if site.name == name)
    return site.last_task, site.last_outcome


async def test_each_task_shows_in_history_status_and_metrics(stage, join):
    await stage.start(sites="ab", rounds=1, learner={"maxAttempts": 1})
    lives = join("a", "learners:Counter"), join("b", "learners:Forgetful")
    status = await stage.status_when(lambda status: status.phase == "Succeeded")
    assert await asyncio.gather(*lives) == [0, 0]
    assert [last_of(status, site) for site in "ab"] == [("evaluate", "ok"), ("train", "empty")]
    counts = {
        key[2:]: value for key, value in (await stage.scrape()).items() if key[0] == "fedkeel_tasks_total"
    }
    assert counts == {
        ("ok", "shareConfig"): 2,
        ("ok", "initialize"): 1,
        ("ok", "evaluate"): 2,
        ("ok", "train"): 1,
        ("unsupported", "evaluate"): 1,
        ("empty", "train"): 1,
    }
    first, second = history(stage.folder)
    assert {site: result["outcome"] for site, result in first["shareConfig"].items()} == {
        "a": "ok",
        "b": "ok",
    }
    assert (second["sites"]["b"]["train"]["outcome"], "shareConfig" in second) == ("empty", False)


async def test_a_site_that_cannot_build_says_so_before_it_has_other_work(stage, join):
    await stage.start(sites="ab")
    join("b", "learners:Absent")
    status = await stage.status_when(lambda status: last_of(status, "b") == ("shareConfig", "exception"))
    assert "building its learner: " in status.collaborators.sites[1].problem


async def test_a_site_survives_a_task_that_it_does_not_know(stage, join, monkeypatch):
    """The aggregator is real. Only the name of the task on the wire is from a later release."""
    write, read = messages.write_directive, messages.read_report

    def from_the_future(directive):
        message = pb.Directive.FromString(write(directive))
        for order in message.assignment.orders:
            if (order.kind, order.attempt) == ("train", 1):
                order.kind = "dream"
        return message.SerializeToString()

    def understood(message):
        message.order.kind = message.order.kind.replace("dream", "train")
        return read(message)

    monkeypatch.setattr(messages, "write_directive", from_the_future)
    monkeypatch.setattr(messages, "read_report", understood)
    await stage.start(sites="a", rounds=1)
    assert await join("a", "learners:Counter") == 0
    assert (await stage.scrape())["fedkeel_tasks_total", "test", "unknown", "train"] == 1
    assert history(stage.folder)[1]["sites"]["a"]["train"]["attempts"] == 2


async def test_an_abort_reaches_a_running_task_and_shows(stage, join):
    model = {"w": np.zeros(3, "float32"), "steps": np.array(0)}
    await stage.start(model, participation={"closeAtFraction": 0.5})
    join("b", "learners:Straggler")
    for round in (1, 2):
        await asyncio.to_thread(wait_until, (stage.folder / f"b-in-{round}").exists)
        await stage.a.evaluate(round - 1)
        await stage.a.train(round, model)
    await stage.status_when(lambda status: status.phase == "Succeeded")
    assert (await stage.scrape())["fedkeel_tasks_total", "test", "aborted", "train"] == 2
    assert [line["sites"]["b"]["train"]["outcome"] for line in history(stage.folder)[1:]] == ["aborted"] * 2


async def test_an_abort_that_reaches_a_restarted_aggregator_costs_no_attempt(stage):
    await stage.start(sites="a")
    site = stage.site("a")
    order = await site.order(Kind.INITIALIZE, 0)
    await site.client.submit(Report(order, Outcome.ABORTED))
    await site.client.submit(Report(order, Outcome.EXCEPTION))
    assert await site.order(Kind.INITIALIZE, 0, attempt=2) == replace(order, attempt=2)
