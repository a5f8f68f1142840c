"""Each example, run as its manifest stands. digits and clipping have their tests in tests/local."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from tests.builders import ROOT

HEART_DATA = ROOT.parent / "shared/data/heart"


def run(folder, output, *flags, expect=0):
    command = [sys.executable, "-m", "fedkeel", "run", folder / "federation.yaml", "--output", output, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stderr, [json.loads(line) for line in (output / "history.jsonl").read_text().splitlines()]


@pytest.fixture
def heart(tmp_path):
    return shutil.copytree(ROOT / "examples/heart", tmp_path / "heart", ignore=shutil.ignore_patterns("data"))


@pytest.mark.skipif(not HEART_DATA.exists(), reason="needs the UCI Heart Disease files")
def test_heart_has_flambys_split_and_learns_from_files_saved_on_windows(heart, tmp_path):
    (heart / "data").mkdir()
    for file in HEART_DATA.glob("*.data"):
        (heart / "data" / file.name).write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    _, history = run(heart, tmp_path / "out", "--workers=1")
    sizes = [
        (tasks["train"]["weight"], tasks["evaluate"]["weight"]) for tasks in history[-1]["sites"].values()
    ]
    assert sizes == [(199, 104), (172, 89), (30, 16), (85, 45)]
    assert history[-1]["evaluate"]["accuracy"] > 0.7
    assert [len(row) for row in json.loads((tmp_path / "out/cross-site.json").read_text()).values()] == [
        6
    ] * 4


def test_heart_says_where_to_get_its_files(heart, tmp_path):
    assert "archive.ics.uci.edu" in run(heart, tmp_path / "out", "--workers=1", expect=1)[0]


def test_sklearn_learns_without_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert (
        run(ROOT / "examples/sklearn", tmp_path / "out", "--workers=1")[1][-1]["evaluate"]["accuracy"] > 0.9
    )


@pytest.mark.timeout(600)
@pytest.mark.slow("examples/lora/*", "runtime/fedkeel/learning/*.py")
def test_lora_lowers_the_held_out_loss_and_sends_only_its_adapters(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs the model from the hub: {error}")
    _, history = run(ROOT / "examples/lora", tmp_path)
    assert history[-1]["evaluate"]["loss"] < history[0]["evaluate"]["loss"] - 0.1
    model = load_file(tmp_path / "last.safetensors")
    assert all(".lora_" in name for name in model)
    both_sites = 2 * sum(tensor.nbytes for tensor in model.values())
    assert all(
        both_sites < line[name] < 1.01 * both_sites
        for line in history[1:]
        for name in ("bytesUp", "bytesDown")
    )
