"""The benchmark of large models, at a size that takes seconds. Nothing here is timed."""

import importlib

from tests.builders import ROOT


def test_the_large_models_benchmark_resumes_and_checks_its_result(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    lives, seconds = importlib.import_module("large_model").measure(megabytes=1, sites=2, rounds=2)
    assert all(peaks.anonymous for peaks in lives)
    assert len(seconds) == 2
