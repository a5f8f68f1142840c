"""Runs variants of the digits example."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

HERE = Path(__file__).absolute().parent
EXAMPLE = HERE.parent / "examples/digits"


def example() -> dict:
    return yaml.safe_load((EXAMPLE / "federation.yaml").read_text())


def history(manifest: dict) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "f.json").write_text(json.dumps(manifest))
        subprocess.run(
            [sys.executable, "-m", "fedkeel", "run", f"{folder}/f.json", "--output", folder],
            env=os.environ | {"PYTHONPATH": f"{HERE}{os.pathsep}{EXAMPLE}"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return [json.loads(line) for line in Path(folder, "history.jsonl").read_text().splitlines()]
