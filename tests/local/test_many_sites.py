"""How a local run hosts many sites."""

import os

import psutil
import pytest

from fedkeel.launcher.workers import Machine, TooFewFiles, worker_count
from fedkeel.tensors.shared_buffer import SharedBuffer

LARGE = """
import numpy as np
from fedkeel import Learner, Result

class Large(Learner):
    def __init__(self, site):
        pass

    def initial_model(self):
        return {"w": np.random.default_rng(0).random(2**18)}

    def train(self, model, task):
        return Result(model={"w": np.random.default_rng(task.seed).random(2**18)})
"""
ROOMY = Machine(cores=4, max_open_files=2**19)
CRAMPED = Machine(cores=2, max_open_files=4096)


@pytest.mark.parametrize(
    ("sites", "wanted", "machine", "expected"),
    [
        (0, None, ROOMY, 0),
        (16, None, ROOMY, 16),
        (17, None, ROOMY, 4),
        (17, None, Machine(cores=64, max_open_files=4096), 17),
        (10_000, None, ROOMY, 4),
        (4000, None, CRAMPED, 3),
        (100, 7, ROOMY, 7),
        (3, 7, ROOMY, 3),
    ],
)
def test_the_number_of_workers(sites, wanted, machine, expected):
    assert worker_count(sites, wanted, machine) == expected


def test_more_sites_get_a_worker_each_if_waiting_could_make_them_late():
    assert [worker_count(sites, None, ROOMY, may_close_early=True) for sites in (64, 65)] == [64, 4]


@pytest.mark.parametrize(
    ("sites", "advice"), [(4000, "need --workers 3 or more"), (5000, "raise the hard limit")]
)
def test_too_low_a_limit_on_open_files_is_refused_with_advice(sites, advice):
    with pytest.raises(TooFewFiles, match=advice):
        worker_count(sites, 2, CRAMPED)


def test_many_sites_share_a_worker_for_each_core_and_the_run_says_so(project):
    cores = len(os.sched_getaffinity(0))
    sites = max(17, cores + 1)
    said = project.write(sites=[{"name": "s", "replicas": sites}], rounds=1).run(0)
    assert f"The sites take turns in {cores} worker" in said
    assert len(list(project.output.glob("logs/worker-*"))) == cores
    assert len(project.history()[1]["sites"]) == sites


def test_a_site_that_does_not_evaluate_fetches_a_model_only_to_train_it(project):
    sampled = {"sampleFraction": 0.25}
    project.write("mine:Large", sites=[{"name": "s", "replicas": 4}], rounds=2, participation=sampled)
    (project.folder / "mine.py").write_text(LARGE)
    project.play()
    first, second, last = project.history()
    assert [tasks["evaluate"]["outcome"] for tasks in first["sites"].values()] == ["unsupported"] * 4
    assert [round(line["bytesDown"] / 2**21) for line in (first, second, last)] == [1, 1, 0]


def test_a_mapped_buffer_holds_one_descriptor_and_keeps_its_content_as_it_grows():
    before = psutil.Process().num_fds()
    buffer = SharedBuffer.create()
    early = buffer.view(8)
    early[:] = 7
    grown = buffer.view(2**20)
    assert psutil.Process().num_fds() == before + 1
    assert grown[:9].tolist() == [7] * 8 + [0]
    grown[0] = 1
    assert early[0] == 1
    buffer.close()
