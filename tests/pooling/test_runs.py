"""Pooled metrics in whole runs, with the real aggregator and sites."""

import json
import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from fedkeel import metrics
from fedkeel.aggregator.rpc import joins
from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.spec.site_file import SiteFile
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.site_transfers import Outgoing
from tests.manual.pages import run, script, text
from tests.outside.test_joining import host
from tests.pooling.scored import line_of, sent

LEARNER = """
import numpy as np
from fedkeel import Ask, Finish, Learner, Result, metrics

ROWS = {"a": ([0, 1, 1], [0.1, 0.4, 0.8]), "b": ([0], [0.6]), "zurich": ([0], [0.6])}

class Clinic(Learner):
    def __init__(self, site):
        self.y, self.scores = map(np.array, ROWS[site.name])
        self.is_plain = site.config.get("plain")

    def initial_model(self):
        return {"w": np.zeros(1)}

    def scored(self, **fields):
        found = {
            "loss": 1,
            "auroc": metrics.auroc(self.y, self.scores),
            "classes": metrics.confusion(self.y, self.scores > 0.5, classes=2),
            "rows": len(self.y) if self.is_plain else metrics.total(len(self.y)),
        }
        return Result(weight=len(self.y), metrics=found, **fields)

    def train(self, model, task):
        return self.scored(model=model)

    def evaluate(self, model, task):
        return self.scored()

    def answer(self, question, task):
        return self.scored(sums={"n": 1})

def ask_once(round):
    return Finish({}) if round.number else Ask({})
"""
POOLED = {"auroc": 0.75, "classes/accuracy": 0.5, "rows": 4}
EVALUATE = {"workflow": {"type": "Evaluate"}, "rounds": None}


@pytest.fixture
def clinics(project):
    (project.folder / "clinic.py").write_text(LEARNER)
    return lambda **options: project.write("clinic:Clinic", **options)


def test_the_manuals_example(tmp_path):
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", text("docs/metrics.md"), re.DOTALL):
        (tmp_path / name).write_text(content)
    shown = run(script("docs/metrics.md"), tmp_path)
    assert "auroc 0.8889, patients 6," in shown
    assert "highest classes/f1/macro" in shown


def test_training_pools_every_task_and_the_cross_site_scores(clinics):
    evaluation = {"locallyTuned": True, "crossSite": True, "best": {"metric": "auroc"}}
    project = clinics(rounds=1, evaluation=evaluation)
    project.play()
    line = project.history()[1]
    for task in ("train", "evaluate", "locallyTuned"):
        assert POOLED.items() <= line[task].items()
        assert line["pooled"][task]["classes"]["matrix"] == [[1, 1], [1, 1]]
        assert line["sites"]["a"][task]["metrics"]["auroc"] == 1
    matrix = json.loads((project.output / "cross-site.json").read_text())
    assert list(matrix) == ["a", "b", "all:pooled"]
    assert list(matrix["all:pooled"]) == ["global:best", "global:last", "a", "b"]
    assert POOLED.items() <= matrix["all:pooled"]["a"]["metrics"].items()
    own = [line["sites"]["a"]["train"], line["sites"]["a"]["evaluate"], *matrix["a"].values()]
    assert all("classes/f1/macro" in result["metrics"] for result in own)
    assert not any("classes/f1/1" in result["metrics"] for result in own)


def test_a_custom_workflow_pools_the_metrics_of_its_answers(clinics):
    project = clinics(workflow={"type": "Custom", "entrypoint": "clinic:ask_once"})
    project.play()
    assert POOLED.items() <= project.history()[1]["answer"].items()


def test_evaluate_counts_a_site_with_one_class_and_warns_of_a_disputed_name(clinics):
    project = clinics(sites=["a", {"name": "b", "config": {"plain": True}}], **EVALUATE)
    said = project.play()
    assert "Scored the model at 2 of 2 sites" in said
    assert "'rows' is left out, because it is total at a and a plain number at b" in said
    assert project.history()[0]["evaluate"]["auroc"] == 0.75


def test_a_private_run_says_that_the_counts_are_not_private(clinics):
    privacy = {"mode": "Central", "clipNorm": 1, "noiseMultiplier": 1}
    assert "spec.privacy does not cover metrics" in clinics(rounds=1, privacy=privacy).play()


def test_the_first_releases_aggregator_gets_no_number_that_it_would_average(clinics):
    write_directive = joins.messages.write_directive

    def as_the_first_release(directive):
        if isinstance(directive, joins.messages.Welcome):
            directive = replace(directive, paces_transfers=False)
        return write_directive(directive)

    project = clinics(**EVALUATE)
    with patch.object(joins.messages, "write_directive", as_the_first_release):
        project.play()
    (line,) = project.history()
    assert line["evaluate"] == {"loss": 1}
    assert "upgraded to pool them: auroc, classes, rows" in line["sites"]["a"]["evaluate"]["message"]


def test_an_external_site_sends_and_logs_only_what_it_allows(clinics, project, new_hospital):
    launcher, invite = host(project, entrypoint="clinic:Clinic", **EVALUATE)
    hospital = new_hospital(entrypoint="clinic:Clinic", metrics=["auroc", "rows"])
    (hospital.folder / "clinic.py").write_text(LEARNER)
    hospital.join(invite)
    shown = project.finish(launcher)
    assert "evaluate: loss 1.000, auroc 0.7500, rows 4," in shown
    assert "'classes' lacks the rows of zurich" in shown
    (entry,) = (entry for entry in hospital.sent() if entry["task"] == "evaluate")
    assert list(entry["pooled"]) == ["auroc", "rows"]
    assert entry["pooled"]["rows"]["values"] == {"rows": 1}
    assert entry["pooled"]["auroc"]["bytes"] == 16


@pytest.mark.parametrize(
    ("limits", "leaving"),
    [
        ({}, ["auroc", "classes", "rows"]),
        ({"minCount": 5}, ["rows"]),
        ({"minCount": 5, "metrics": ["auroc"]}, ["auroc"]),
    ],
)
async def test_a_site_with_a_min_count_sends_only_the_counts_that_it_names(tmp_path, caplog, limits, leaving):
    policy = ExternalSitePolicy(
        SiteFile.model_validate({"name": "z", "entrypoint": "a:b"} | limits), tmp_path
    )
    whole = sent(
        auroc=metrics.auroc([0, 1], [1, 2]),
        classes=metrics.confusion([0, 1], [1, 1], classes=2),
        rows=metrics.total(2),
    )
    for _ in range(2):
        report = await policy.prepare_to_send(replace(whole, tuned=whole), None)
    assert list(report.pooled) == leaving
    assert list(report.tuned.pooled) == leaving
    warnings = " ".join(line_of(whole, report).warnings or ())
    for name in ("auroc", "classes"):
        assert caplog.text.count(f"{name!r} stays on this site") == (name not in leaving)
    assert ("has to list it if the file has a minCount" in warnings) == bool(limits)


async def test_the_status_and_prometheus_show_the_pooled_value_and_each_sites_own(stage):
    model = {"w": np.zeros(1, np.float32), "mask": np.zeros(1, np.float32)}
    await stage.start(model, rounds=1)
    for site, rows in ((stage.a, 3), (stage.site("b"), 4)):
        await site.evaluate(0)
        order = await site.order(Kind.TRAIN, 1)
        report = Report(order, Outcome.OK, 1, pooled={"rows": metrics.total(rows)})
        await site.client.submit(report, Outgoing(Parcel.of(site.encode(order, model))))
    status = await stage.status_when(lambda status: status.round == 1)
    assert status.metrics.train == {"rows": 7}
    samples = await stage.scrape()
    name = next(key[1] for key in samples if key[0] == "fedkeel_model_metric")
    assert samples["fedkeel_model_metric", name, "rows", "train"] == 7
    assert samples["fedkeel_site_metric", name, "rows", "b", "train"] == 4
