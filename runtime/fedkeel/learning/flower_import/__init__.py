"""Turns a Flower app into a Federation's spec, for `fedkeel init --from-flower`.

A strategy's settings are Python and not data, so the ServerApp is run until it starts its strategy. That
happens in a process of its own (`__main__.py`), which ends on the spot. The app's `finally` blocks therefore
never run, and cannot save an untrained model over a trained one. This module imports no Flower.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL_FILE = "initial.safetensors"
ANSWER_FILE = "answer.json"


class CannotImport(Exception):
    """The app cannot become a project. The message gives the cause and the fix."""


@dataclass(frozen=True)
class ImportedApp:
    """What a project needs of a Flower app."""

    strategy: str
    """The name of the strategy's class."""
    spec: dict[str, Any]
    requirements: list[str]
    files: list[str]
    """The paths, within the app's folder, of the files that Flower would send to its nodes."""
    notes: list[str]
    """Everything that was not carried over, or that works differently."""


def import_app(folder: Path, scratch: Path) -> ImportedApp:
    """Read the app in `folder`. If it has a first model, write that to MODEL_FILE in `scratch`."""
    # With -P, a module in the working folder cannot hide one that fedkeel needs.
    command = [sys.executable, "-P", "-B", "-m", __name__, str(folder.resolve()), str(scratch)]
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0"}
    process = subprocess.run(command, env=environment, check=False)
    if not (scratch / ANSWER_FILE).exists():
        raise CannotImport(
            f"the app's process ended with code {process.returncode} before it started a strategy; "
            "check that the app runs under Flower"
        )
    answer = json.loads((scratch / ANSWER_FILE).read_text("utf-8"))
    if "error" in answer:
        raise CannotImport(answer["error"])
    return ImportedApp(**answer)
