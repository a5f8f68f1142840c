"""The benchmarks use private code, so a change to it can break them. Nothing here is timed."""

import importlib
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("side", ["fedkeel", "grpc", "tcp"])
def test_a_small_workload_runs_to_its_end(side, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    systems = importlib.import_module("systems")
    workload = systems.Workload("1 MB", sites=2, rounds=3)
    if side == "fedkeel":
        measure = systems.fedkeel(workload)
    else:
        measure = systems.server_and_clients(workload, [sys.executable, BENCHMARKS / f"{side}_side.py"], {})
    assert measure.round_seconds > 0


def test_a_small_simulation_ends_in_the_plain_loops_model_and_no_other(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    simulation = importlib.import_module("simulation")
    size = simulation.Size(sites=8, drawn=2, rounds=3)
    outcome = simulation.fedkeel(size)
    simulation.task.check(size, outcome.draws, outcome.model)
    with pytest.raises(AssertionError, match="the model is off"):
        simulation.task.check(size, [[8, 9], *outcome.draws[1:]], outcome.model)


def test_an_external_sites_link_counts_one_model_each_way_in_a_round(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    slow_links = importlib.import_module("slow_links")
    workload = slow_links.Workload("1 MB", sites=2, rounds=2)
    with slow_links.checked_run(workload, BENCHMARKS.parent / "runtime", slow_links.Shape()) as outcome:
        cost = slow_links.steady_round(outcome.meters)
    assert cost.bytes_up == pytest.approx(workload.nbytes, rel=0.05)
    assert cost.bytes_down == pytest.approx(workload.nbytes, rel=0.05)
