"""What `fedkeel.run` returns or raises."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedkeel.spec.schema import FederationSpec
from fedkeel.status import result_files as files
from fedkeel.storage.tensor_files import in_written_order, read_tensors
from fedkeel.workflows.table import result_files_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """The results of a run that has succeeded. Those that its workflow does not make are None."""

    output: Path
    """The folder that has the same results as files, and the logs."""
    history: list[dict[str, Any]] = field(repr=False)
    """The lines of history.jsonl, one for each round from 0."""
    last: Any = field(repr=False)
    """The newest model, as name -> array. Boosted trees are a bytearray, which `xgboost.Booster` loads."""
    best: Any = field(repr=False)
    """The model with the best score, in the form of `last`."""
    statistics: dict[str, Any] | None = field(repr=False)
    """The content of statistics.json."""
    cross_site: dict[str, Any] | None = field(repr=False)
    """The content of cross-site.json."""
    result: dict[str, Any] | None = field(repr=False)
    """A custom workflow's result. An array in a nested dict is named by its keys, joined with dots."""


class RunFailed(Exception):
    """A run has failed, or could not start. The error's text ends with the tracebacks."""

    tracebacks: dict[str, str]
    """By site, the traceback of its learner. A custom rule's or workflow's is listed too."""

    def __init__(self, message: str, tracebacks: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.tracebacks = dict(tracebacks or {})

    def __str__(self) -> str:
        places: dict[str, list[str]] = {}
        for place, traceback in self.tracebacks.items():
            places.setdefault(traceback.rstrip(), []).append(place)
        parts = [f"At {', '.join(names)}:\n{traceback}" for traceback, names in places.items()]
        return "\n\n".join([super().__str__(), *parts])


def read_run(folder: Path, spec: FederationSpec) -> Run:
    """Read all results at once, because a later run may replace the files."""
    found = {name: _read(folder / name) for name in result_files_of(spec) if (folder / name).exists()}
    result = found.get(files.RESULT_JSON)
    if result is not None:
        result |= found.get(files.RESULT_TENSORS, {})
    return Run(
        output=folder,
        history=[json.loads(line) for line in (folder / files.HISTORY).read_bytes().splitlines()],
        last=found.get(files.LAST, found.get(files.LAST_TREES)),
        best=found.get(files.BEST, found.get(files.BEST_TREES)),
        statistics=found.get(files.STATISTICS),
        cross_site=found.get(files.CROSS_SITE),
        result=result,
    )


def _read(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return in_written_order(*read_tensors(file))
    if file.name in (files.LAST_TREES, files.BEST_TREES):
        return bytearray(file.read_bytes())
    return json.loads(file.read_bytes())
