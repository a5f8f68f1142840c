"""Reads result folders, and finds the settings that set runs apart."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from fedkeel.protocol.tasks import Outcome
from fedkeel.reports.baselines import is_subfolder
from fedkeel.reports.statistics import Statistics
from fedkeel.spec.overrides import shown
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.absences import Absences
from fedkeel.status.history import Best, HistoryLine, SiteResult
from fedkeel.status.result_files import CROSS_SITE, FAILURE, HISTORY, SPEC, STATISTICS
from fedkeel.text import decoded, printable
from fedkeel.workflows.train.best import best_in
from fedkeel.workflows.train.budget import forecast

Matrix = dict[str, dict[str, SiteResult]]

TO_REPLACE = ".to-replace"
"""This file marks a run of a series that `--fresh` has yet to replace."""

_OPERATOR_ONLY_FIELDS = {"storage", "suspend", "ttl_seconds_after_finished"}
_CLUSTER_ONLY_PATHS = (
    "learner.image",
    "learner.code.",
    "learner.stateStorage.",
    "aggregator.image",
    "aggregator.service.",
)
"""These settings are compared only among the runs that have them.

A run that lacks one merely ran somewhere else, but two different images may hold different code.
"""


class BadRun(Exception):
    """A folder cannot be read as a run. The message names the file."""


@dataclass(frozen=True, eq=False)
class Run:
    """What the result files in one folder say of their run."""

    name: str
    folder: Path
    history: list[HistoryLine]
    spec: FederationSpec | None
    """This is None if the spec was not recorded, or if this release cannot parse it."""
    settings: dict[str, Any] | None
    """The spec's values by path, with defaults filled in, or None if the spec was not recorded."""
    best: Best | None
    cross_site: Matrix
    """The cross-site scores, by the site that scored and then by the model's owner."""
    statistics: Statistics | None
    failure: str | None

    @property
    def seed(self) -> int:
        return self.spec.seed if self.spec else 0

    @cached_property
    def is_finished(self) -> bool:
        """Whether the run has had all its rounds, or has stopped early. If that is unknown, it has."""
        if self.failure is not None or not self.history:
            return False
        if self.spec is None or self.spec.planned_rounds is None:
            return True
        last = self.history[-1].round
        affordable, _ = forecast(self.spec)
        if last >= affordable:
            return True
        evaluation = self.spec.evaluation
        if not (self.best and evaluation.patience):
            return False
        return last - self.best.round >= evaluation.patience * evaluation.every_rounds

    @property
    def compared_model(self) -> Literal["last", "best"]:
        """The model by which the run is compared with others. `comparison.py` gives the reason."""
        return "best" if self.spec and self.spec.evaluation.patience else "last"

    @cached_property
    def last_scored_line(self) -> HistoryLine | None:
        """The line of the last model that the sites were to score, even if it got no score."""
        return next(filter(_was_to_be_scored, reversed(self.history)), None)

    @cached_property
    def compared_line(self) -> HistoryLine | None:
        """The history line of the compared model, or None if no model was to be scored."""
        if self.best and self.compared_model == "best":
            return next(line for line in self.history if line.round == self.best.round)
        return self.last_scored_line


def _was_to_be_scored(line: HistoryLine) -> bool:
    outcomes = {result.outcome for result in line.results_of("evaluate").values()}
    return bool(line.evaluate or outcomes - {Outcome.UNSUPPORTED})


def load_runs(folders: Sequence[Path], warn: Callable[[str], None]) -> list[Run]:
    """Load each run that is in one of the folders or one level below, with its seeds and baselines.

    A run is loaded once, however often it is named.
    """
    by_real_path = {run.resolve(): run for folder in folders for run in _runs_in(folder, warn)}
    found = list(by_real_path.values())
    if not found:
        raise BadRun(
            f"no {HISTORY} is in {folders[0]}, or one folder below; "
            "name the output of fedkeel run or of kubectl fedkeel fetch"
        )
    parent = os.path.commonpath([study_folder(folder).parent for folder in found])
    return [_load(_run_name(folder, parent), folder, warn) for folder in found]


def load_run(folder: Path) -> Run:
    """Load one run, and name it after its folder."""
    return _load(_run_name(folder, "."), folder, lambda _: None)


def study_folder(folder: Path) -> Path:
    """Return the `--output` of the command that made the run in this folder."""
    real = folder.resolve()
    return real.parent if is_subfolder(real) else real


def runs_of_study(output: Path) -> list[Path]:
    """List the runs that `fedkeel run` has left in an output: its own, and its seeds and baselines."""
    below = sorted(path.parent for path in output.glob(f"*/{HISTORY}") if is_subfolder(path.parent))
    return [output, *below] if any(output.glob(HISTORY)) else below


def _run_name(folder: Path, parent: str) -> str:
    """Name a run by its path from `parent`, and replace any bytes of it that are not UTF-8."""
    return os.fsencode(os.path.relpath(folder.resolve(), parent)).decode(errors="replace")


def differing_settings(runs: Iterable[dict[str, Any] | None]) -> list[str]:
    """Return the paths of the settings in which the runs differ."""
    known = [settings for settings in runs if settings is not None]
    paths = dict.fromkeys(path for settings in known for path in settings)
    return [path for path in paths if _differs(path, known)]


def _differs(path: str, compared: Sequence[dict[str, Any]]) -> bool:
    if path.startswith(_CLUSTER_ONLY_PATHS):
        compared = [settings for settings in compared if path in settings]
    return len({shown(settings.get(path)) for settings in compared}) > 1


def shared_settings(runs: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
    """Return the settings that have the same value in every run whose spec was recorded."""
    known = [settings for settings in runs if settings is not None]
    if not known:
        return {}
    first, *rest = known
    return {
        path: value
        for path, value in first.items()
        if all(shown(settings.get(path)) == shown(value) for settings in rest)
    }


def _runs_in(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    try:
        if folder.name == HISTORY:
            return [folder.parent]
        if (folder / HISTORY).exists():
            return runs_of_study(folder)
        if not folder.exists():
            hint = "--csv takes no name, so use --output" if folder.suffix == ".csv" else "check the name"
            raise BadRun(f"{folder} does not exist; {hint}")
        below = [run for output in sorted(folder.glob("*/")) for run in runs_of_study(output)]
    except OSError as error:
        raise BadRun(f"{folder} cannot be read: {error.strerror}") from None
    if not below:
        warn(f"{folder} holds no run")
    return below


def _load(name: str, folder: Path, warn: Callable[[str], None]) -> Run:
    history = list(read_history(folder / HISTORY))
    stored = _read_json(folder / SPEC, TypeAdapter(dict[str, Any]))
    if stored is None and history:
        warn(f"{folder} has no {SPEC}, so its settings are not compared")
    spec = None
    # A spec that this release cannot parse, such as a newer release's, is compared as it was stored.
    with contextlib.suppress(ValidationError):
        spec = FederationSpec.model_validate(stored)
        stored = spec.model_dump(mode="json", by_alias=True, exclude=_OPERATOR_ONLY_FIELDS)
    settings = None if stored is None else dict(flattened(stored, ""))
    matrix = _read_json(folder / CROSS_SITE, TypeAdapter(Matrix)) or {}
    failure = None
    if (folder / FAILURE).exists():
        failure = _read_text(folder / FAILURE).strip()
        warn(f"{folder} failed: {printable(failure)}")
    for absence in Absences(history).worst():
        warn(printable(f"in {folder}, {absence}"))
    if (folder / TO_REPLACE).exists():
        warn(f"{folder} is an old run that --fresh has yet to replace; run the command again without --fresh")
    best = best_in(history, spec.evaluation.best if spec else None)
    return Run(name, folder, history, spec, settings, best, matrix, read_statistics(folder), failure)


def read_history(path: Path) -> Iterator[HistoryLine]:
    *whole, last = _read_text(path).split("\n")
    for number, line in enumerate(whole, 1):
        try:
            if line.strip():
                yield HistoryLine.model_validate_json(line)
        except ValidationError as error:
            raise BadRun(f"{path}, line {number}: {_problem(error)}") from None
    # A run that is under way may be writing its last line.
    with contextlib.suppress(ValidationError):
        yield HistoryLine.model_validate_json(last)


def read_statistics(folder: Path) -> Statistics | None:
    statistics: Statistics | None = _read_json(folder / STATISTICS, TypeAdapter(Statistics))
    return statistics


def _read_json(path: Path, kind: TypeAdapter[Any]) -> Any:
    try:
        return kind.validate_json(_read_text(path)) if path.exists() else None
    except ValidationError as error:
        raise BadRun(f"{path}: {_problem(error)}") from None


def _read_text(path: Path) -> str:
    try:
        return decoded(path.read_bytes(), errors="replace")
    except OSError as error:
        raise BadRun(f"{path} cannot be read: {error.strerror}") from None


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))[:100]
    what = f"{place}: {first['msg']}" if place else first["msg"]
    return f"not as fedkeel writes it ({what}); run or fetch again, which writes it anew"


def flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each setting with its path, in the notation of --set. An empty value counts only in a config."""
    if isinstance(value, dict):
        for key, inner in value.items():
            escaped = key.replace(".", "\\.")
            yield from flattened(inner, f"{path}.{escaped}" if path else escaped)
    elif path in ("collaborators", "participation.groups") and isinstance(value, list):
        for entry in value:
            if isinstance(entry, dict):
                rest = {key: inner for key, inner in entry.items() if key != "name"}
                yield from flattened(rest, f"{path}[{entry.get('name')}]")
    elif value not in (None, "", []) or ".config." in path:
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        yield path, int(value) if is_whole else value
