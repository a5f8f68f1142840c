"""Runs atheris. Arguments go to libFuzzer, and a finding is saved in `findings`, where it is a test."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fedkeel"]):
    from tests.fuzz.targets import decode, seeds

findings = Path(__file__).with_name("findings")
findings.mkdir(exist_ok=True)
corpus = Path(__file__).parents[2] / "build/fuzz-corpus"
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(
    [sys.argv[0], str(corpus), f"-artifact_prefix={findings}/", "-timeout=5", *sys.argv[1:]], decode
)
atheris.Fuzz()
