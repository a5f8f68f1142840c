"""Shows a run: a line per scored model, and on a terminal a live line below them."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

from pydantic import ValidationError
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column

from fedkeel.spec.schema import Federation
from fedkeel.status.history import Best, HistoryLine, ScoredTask
from fedkeel.status.live import WAITING_FOR_STORAGE, RunStatus
from fedkeel.storage.results import BEST, CROSS_SITE, HISTORY, LAST

_METRICS_PER_LINE = 4
_GAUGE_COLUMNS = 44
"""The width that the live line keeps for its spinner, bar, count and clock."""
_QUIET_SECONDS = 60
"""Plain output says what the run waits for after this long without a line."""


class Display:
    """Prints a run's progress, warnings and closing summary, and remembers its latest status."""

    def __init__(self, federation: Federation, output: Path) -> None:
        self._federation = federation
        self._output = output
        self._out = _console(stderr=False)
        self._err = _console(stderr=True)
        message = Column(
            no_wrap=True, overflow="ellipsis", max_width=max(10, self._out.width - _GAUGE_COLUMNS)
        )
        self._live = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=message),
            console=self._out,
            transient=True,
            disable=not self._out.is_interactive,
        )
        self._task = self._live.add_task("Starting", total=federation.spec.rounds)
        self._started_at = self._printed_at = time.monotonic()
        self._seen: set[str] = set()
        self._history_bytes_read = 0
        self._next_round = 0
        self._resumed_round: int | None = None
        self.status: RunStatus | None = None
        self.on_history: Callable[[list[HistoryLine]], None] = lambda _: None

    def __enter__(self) -> Self:
        spec = self._federation.spec
        self._say(
            f"Federation {self._federation.metadata.name} (sites: {spec.site_count}, rounds: {spec.rounds})"
        )
        if not self._live.disable:
            self._live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._live.disable:
            self._live.stop()

    def update(self, status: RunStatus) -> None:
        if self.status is None and status.resumed_round is not None:
            self._next_round = self._resumed_round = status.resumed_round
            self._say(
                f"Resuming from model {status.resumed_round} in {self._output}. "
                "To start again, add --fresh or choose another --output."
            )
        self.status = status
        self._live.update(self._task, completed=status.round, description=status.message)
        lines = self._new_history()
        self.on_history(lines)
        for line in lines:
            if line.round >= self._next_round:
                self._next_round = line.round + 1
                self._show_round(line)
        self._show_warnings(status)

    def _show_warnings(self, status: RunStatus) -> None:
        if status.reason == WAITING_FOR_STORAGE:
            self.warn_once(status.message)
        for site in status.collaborators.sites:
            if site.problem:
                self.warn_once(f"{site.name} failed at {site.problem}")
        for text in (*status.tracebacks.values(), *status.warnings):
            is_in_summary = status.phase == "Succeeded" and text in status.doubts_about_best
            if not is_in_summary:
                self.warn_once(text.rstrip())

    def break_silence(self) -> None:
        """Print what the run waits for, if there is no live line and the output has long been quiet."""
        quiet_seconds = time.monotonic() - self._printed_at
        if self._live.disable and self.status and quiet_seconds >= _QUIET_SECONDS:
            self._say(self.status.message)

    def warn(self, text: str) -> None:
        # While the live line is up, only its own console can print without tearing it.
        console = self._out if self._live.live.is_started else self._err
        console.print(_encodable(text), style="yellow")

    def fail(self, text: str) -> None:
        self._err.print(_encodable(text), style="red")

    def summarize(self, status: RunStatus) -> None:
        if status.phase != "Succeeded":
            self.fail(f"Failed: {status.message}")
            self._show_absences(status)
            return
        if status.round == self._resumed_round:
            self._say(f"{status.message} before. Nothing was trained this time.")
        else:
            seconds = time.monotonic() - self._started_at
            style = "yellow" if status.absences else "green"
            self._out.print(f"{status.message} in {seconds:.1f} s", style=style)
        self._show_absences(status)
        for doubt in status.doubts_about_best:
            self.warn(doubt)
        self._show_result_files(status)

    def _show_result_files(self, status: RunStatus) -> None:
        rows = {
            BEST: _describe_best(status.best) if status.best else "the last model",
            LAST: _describe_metrics(status.metrics.evaluate) or f"from round {status.round}",
            HISTORY: "every round's metrics",
        }
        spec = self._federation.spec
        if spec.evaluation.cross_site:
            rows[CROSS_SITE] = "each site's scores of each model"
        if spec.learner.local_tensors:
            rows[f"sites/SITE/state/{LAST}"] = "each site's own whole model"
        width = max(map(len, rows))
        for name, description in rows.items():
            padding = " " * (width - len(name))
            self._say(f"  {self._output / name}{padding}  {description}")

    def _show_absences(self, status: RunStatus) -> None:
        for absence in status.absences:
            self.warn(str(absence))

    def _show_round(self, line: HistoryLine) -> None:
        rounds = self._federation.spec.rounds
        parts = [f"round {line.round:>{len(str(rounds))}}/{rounds}"]
        tasks: tuple[ScoredTask, ...] = ("train", "locallyTuned", "evaluate")
        parts += [f"{task}: {_describe_metrics(line.means(task))}" for task in tasks if line.means(task)]
        if line.epsilon:
            parts.append(f"epsilon {line.epsilon:.3g}")
        parts.append(f"{line.seconds:.2f} s" if line.round else "initial model")
        self._say("  ".join(parts))
        for site, reason in (line.state_reset or {}).items():
            self.warn(f"The state of {site} was reset: {reason}")
        if line.note:
            self.warn(line.note)
        for site, results in line.sites.items():
            for task, result in results.items():
                if result.message:
                    self.warn_once(f"{site}, {task}: {result.message}")

    def _new_history(self) -> list[HistoryLine]:
        """Read the whole lines that the history file has gained since the last call."""
        try:
            with (self._output / HISTORY).open("rb") as file:
                file.seek(self._history_bytes_read)
                whole, newline, _ = file.read().rpartition(b"\n")
            self._history_bytes_read += len(whole + newline)
            return [HistoryLine.model_validate_json(line) for line in whole.splitlines()]
        except (OSError, ValidationError):
            # The aggregator rewrites the file when it starts, so the next call reads from the beginning.
            self._history_bytes_read = 0
            return []

    def warn_once(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            self.warn(text)

    def _say(self, text: str) -> None:
        self._printed_at = time.monotonic()
        self._out.print(_encodable(text))


def _console(*, stderr: bool) -> Console:
    # Markup is off because names and messages are the user's text.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _encodable(text: str) -> str:
    """Replace what UTF-8 cannot encode. The text may quote a path, and a path need not be UTF-8."""
    return text.encode(errors="replace").decode()


def _describe_best(best: Best) -> str:
    extreme = "highest" if best.goal == "Maximize" else "lowest"
    return f"{extreme} {best.metric}, {best.value:.4g}, from round {best.round}"


def _describe_metrics(metrics: Mapping[str, float]) -> str:
    """List the first few metrics with their values, starting with accuracy and loss."""
    first = sorted(metrics, key=lambda name: name not in ("accuracy", "loss"))[:_METRICS_PER_LINE]
    return ", ".join(f"{name} {metrics[name]:#.4g}" for name in first)
