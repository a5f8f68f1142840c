"""Reads result folders, and finds the settings that set runs apart."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fedkeel.rounds.best import best_in
from fedkeel.spec.overrides import shown
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.absences import Absences
from fedkeel.status.history import Best, HistoryLine, SiteResult
from fedkeel.storage.results import CROSS_SITE, FAILURE, HISTORY, SPEC
from fedkeel.text import decoded, printable

Matrix = dict[str, dict[str, SiteResult]]

_OPERATORS_OWN = {"storage", "suspend", "ttl_seconds_after_finished"}
_OF_PODS = (
    "learner.image",
    "learner.code.",
    "learner.stateStorage.",
    "aggregator.image",
    "aggregator.service.",
)
"""Having or lacking one of these says only where a run ran, but two images may hold different code."""


class BadRun(Exception):
    """The message names the file."""


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    history: list[HistoryLine]
    settings: dict[str, Any] | None
    """By path, with defaults filled in. None if they were not recorded."""
    best: Best | None
    cross_site: Matrix
    """By the site that scored, then by the model's owner."""
    failure: str | None


def load_runs(folders: Sequence[Path], warn: Callable[[str], None]) -> list[Run]:
    found = list({run.resolve(): run for folder in folders for run in _runs_in(folder, warn)}.values())
    if not found:
        raise BadRun(
            f"no {HISTORY} is in {folders[0]}, or one folder below; "
            "name the output of fedkeel run or of kubectl fedkeel fetch"
        )
    parent = os.path.commonpath([folder.resolve().parent for folder in found])
    names = [
        os.fsencode(os.path.relpath(folder.resolve(), parent)).decode(errors="replace") for folder in found
    ]
    return [_load(name, folder, warn) for name, folder in zip(names, found, strict=True)]


def differing_settings(runs: Sequence[Run]) -> list[str]:
    known = [run.settings for run in runs if run.settings is not None]
    paths = dict.fromkeys(path for settings in known for path in settings)
    return [
        path
        for path in paths
        if len({shown(s.get(path)) for s in known if path in s or not path.startswith(_OF_PODS)}) > 1
    ]


def shared_settings(runs: Sequence[Run]) -> dict[str, Any]:
    first, *rest = [run.settings for run in runs if run.settings is not None] or [{}]
    return {
        path: value for path, value in first.items() if all(shown(s.get(path)) == shown(value) for s in rest)
    }


def _runs_in(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    try:
        if folder.name == HISTORY or (folder / HISTORY).exists():
            return [folder.parent if folder.name == HISTORY else folder]
        if not folder.exists():
            hint = "--csv takes no name, so use --output" if folder.suffix == ".csv" else "check the name"
            raise BadRun(f"{folder} does not exist; {hint}")
        below = sorted(path.parent for path in folder.glob(f"*/{HISTORY}"))
    except OSError as error:
        raise BadRun(f"{folder} cannot be read: {error.strerror}") from None
    if not below:
        warn(f"{folder} holds no run")
    return below


def _load(name: str, folder: Path, warn: Callable[[str], None]) -> Run:
    history, rule = list(read_history(folder / HISTORY)), None
    stored = _parsed(folder / SPEC, TypeAdapter(dict[str, Any]))
    if stored is None and history:
        warn(f"{folder} has no {SPEC}, so its settings are not compared")
    # A newer release's spec is compared as it is.
    with contextlib.suppress(ValidationError):
        spec = FederationSpec.model_validate(stored)
        stored, rule = (
            spec.model_dump(mode="json", by_alias=True, exclude=_OPERATORS_OWN),
            spec.evaluation.best,
        )
    settings = None if stored is None else dict(_flattened(stored, ""))
    matrix = _parsed(folder / CROSS_SITE, TypeAdapter(Matrix)) or {}
    failure = _text(folder / FAILURE).strip() if (folder / FAILURE).exists() else None
    if failure is not None:
        warn(f"{folder} failed: {printable(failure)}")
    for absence in Absences(history).worst():
        warn(printable(f"in {folder}, {absence}"))
    return Run(name, folder, history, settings, best_in(history, rule), matrix, failure)


def read_history(path: Path) -> Iterator[HistoryLine]:
    *whole, last = _text(path).split("\n")
    for number, line in enumerate(whole, 1):
        try:
            if line.strip():
                yield HistoryLine.model_validate_json(line)
        except ValidationError as error:
            raise BadRun(f"{path}, line {number}: {_problem(error)}") from None
    # A run that is under way may be writing its last line.
    with contextlib.suppress(ValidationError):
        yield HistoryLine.model_validate_json(last)


def _parsed(path: Path, kind: TypeAdapter[Any]) -> Any:
    try:
        return kind.validate_json(_text(path)) if path.exists() else None
    except ValidationError as error:
        raise BadRun(f"{path}: {_problem(error)}") from None


def _text(path: Path) -> str:
    try:
        return decoded(path.read_bytes(), errors="replace")
    except OSError as error:
        raise BadRun(f"{path} cannot be read: {error.strerror}") from None


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    what = ": ".join(filter(None, (".".join(map(str, first["loc"]))[:100], first["msg"])))
    return f"not as fedkeel writes it ({what}); run or fetch again, which writes it anew"


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """In the notation of --set."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}{'.' * bool(path)}" + key.replace(".", "\\."))
    elif path in ("collaborators", "participation.groups") and isinstance(value, list):
        for entry in filter(lambda entry: isinstance(entry, dict), value):
            rest = {key: inner for key, inner in entry.items() if key != "name"}
            yield from _flattened(rest, f"{path}[{entry.get('name')}]")
    elif value not in (None, "", []) or ".config." in path:
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        yield path, int(value) if is_whole else value
