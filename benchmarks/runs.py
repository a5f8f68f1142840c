"""Runs variants of the examples."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

HERE = Path(__file__).absolute().parent
EXAMPLES = HERE.parent / "examples"


def example(name: str) -> dict:
    return yaml.safe_load((EXAMPLES / name / "federation.yaml").read_text())


@contextmanager
def run(manifest: dict, example: str, *flags: str) -> Iterator[Path]:
    """Yield the output folder. The learner may import from here and from the example."""
    path = [HERE, EXAMPLES / example, HERE.parent / "runtime"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "f.json").write_text(json.dumps(manifest))
        subprocess.run(
            [sys.executable, "-m", "fedkeel", "run", f"{folder}/f.json", "--output", folder, *flags],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        yield Path(folder)


def history(manifest: dict, example: str, *flags: str) -> list[dict]:
    with run(manifest, example, *flags) as output:
        return [json.loads(line) for line in (output / "history.jsonl").read_text().splitlines()]
