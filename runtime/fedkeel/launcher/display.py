"""Shows a run: a line per scored model, and its progress between them."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

from pydantic import ValidationError

from fedkeel.launcher.screens import Screen, screen_of_this_process
from fedkeel.launcher.summaries import show_notes, show_statistics
from fedkeel.protocol.tasks import Outcome
from fedkeel.reports.metric_names import ranked
from fedkeel.reports.runs import BadRun, read_statistics
from fedkeel.spec.schema import Federation
from fedkeel.spec.workflow import WITH_ROUNDS
from fedkeel.status.history import Best, HistoryLine, ScoredTask
from fedkeel.status.live import WAITING_FOR_STORAGE, RunStatus
from fedkeel.status.result_files import BEST, BEST_TREES, HISTORY, LAST, LAST_TREES
from fedkeel.workflows.table import result_files_of

_METRICS_PER_LINE = 4
_QUIET_SECONDS = 60
"""Plain output says what the run waits for after this long without a line."""


class Display:
    """Prints a run's progress, warnings and closing summary, and remembers its latest status.

    A brief display, which is for one run of many, leaves out the rounds' metrics and the result files. Runs
    that share the set `warned_of` do not repeat each other's warnings.
    """

    def __init__(
        self,
        federation: Federation,
        output: Path,
        *,
        screen: Screen | None = None,
        is_brief: bool = False,
        warned_of: set[str] | None = None,
    ) -> None:
        self._federation = federation
        self._output = output
        self._trains = federation.spec.workflow.type in WITH_ROUNDS
        self._is_brief = is_brief
        self.screen = screen or screen_of_this_process()
        self._started_at = self._printed_at = time.monotonic()
        self._seen = set() if warned_of is None else warned_of
        self._history_bytes_read = 0
        self._next_round = 0
        self._last_scored: HistoryLine | None = None
        self._had_ended_before = False
        self.status: RunStatus | None = None
        self.on_history: Callable[[list[HistoryLine]], None] = lambda _: None

    def __enter__(self) -> Self:
        spec = self._federation.spec
        if not self._is_brief:
            self.say(f"Federation {self._federation.metadata.name} ({spec.describe_size()})")
        self.screen.show_progress(0, spec.planned_rounds, "Starting")
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.screen.end_progress()

    def update(self, status: RunStatus) -> None:
        if self.status is None and status.resumed_round is not None:
            self._had_ended_before = status.had_ended
            self._next_round = status.resumed_round
            what = "model" if self._trains else "round"
            if not (self._is_brief and status.had_ended):
                self.say(
                    f"Resuming from {what} {status.resumed_round} in {self._output}. "
                    "To start again, add --fresh or choose another --output."
                )
        self.status = status
        self.screen.show_progress(status.round, self._federation.spec.planned_rounds, status.message)
        for line in self._new_history():
            self.on_history([line])
            if line.evaluate:
                self._last_scored = line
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
        if not self.screen.shows_progress and self.status and quiet_seconds >= _QUIET_SECONDS:
            self.say(self.status.message)

    def warn(self, text: str) -> None:
        self.screen.warn(text)

    def fail(self, text: str) -> None:
        self.screen.fail(text)

    def summarize(self, status: RunStatus) -> None:
        if status.phase != "Succeeded":
            self.fail(f"Failed: {status.message}")
            self._show_absences(status)
            return
        if self._had_ended_before:
            self.say(
                f"{status.message} before. Nothing was {'trained' if self._trains else 'done'} this time."
            )
        else:
            seconds = time.monotonic() - self._started_at
            style = "yellow" if status.absences else "green"
            self.screen.say(f"{status.message} in {seconds:.1f} s", style)
        self._show_absences(status)
        for doubt in status.doubts_about_best:
            self.warn(doubt)
        if not self._is_brief:
            self._show_statistics()
            self._show_epsilons(status)
            self._show_result_files(status)

    def _show_epsilons(self, status: RunStatus) -> None:
        sites = status.collaborators.sites
        if spent := [f"{site.name} {site.epsilon:.3g}" for site in sites if site.epsilon is not None]:
            more = f"; {HISTORY} has all sites" if len(sites) < status.collaborators.total else ""
            self.say(f"Epsilon by site: {', '.join(spent)}{more}")

    def _show_statistics(self) -> None:
        try:
            statistics = read_statistics(self._output)
        except BadRun as error:
            self.warn(str(error))
            return
        if statistics is None:
            return
        if not self._trains:
            show_statistics(statistics, self.screen)
        show_notes([note for note in statistics.notes if note not in self._seen], self.screen)

    def _show_result_files(self, status: RunStatus) -> None:
        spec = self._federation.spec
        files = result_files_of(spec)
        rows = {name: description for name, description in files.items() if (self._output / name).exists()}
        for name in rows:
            if name in (BEST, BEST_TREES) and status.best:
                rows[name] = _describe_best(status.best)
            if name in (LAST, LAST_TREES):
                scores = self._last_scored and self._describe_metrics(self._last_scored, "evaluate")
                rows[name] = scores or f"from round {status.round}"
        rows[HISTORY] = "every round's metrics"
        if spec.workflow.type == "Train" and spec.learner.local_tensors:
            rows[f"sites/SITE/state/{LAST}"] = "each site's own whole model"
        width = max(map(len, rows))
        for name, description in rows.items():
            padding = " " * (width - len(name))
            self.say(f"  {self._output / name}{padding}  {description}")

    def _show_absences(self, status: RunStatus) -> None:
        for absence in status.absences:
            self.warn(str(absence))

    def _show_round(self, line: HistoryLine) -> None:
        rounds = self._federation.spec.planned_rounds
        parts = [f"round {line.round:>{len(str(rounds))}}/{rounds}" if rounds else f"round {line.round}"]
        tasks: tuple[ScoredTask, ...] = ("train", "locallyTuned", "evaluate", "answer")
        parts += [f"{task}: {self._describe_metrics(line, task)}" for task in tasks if line.means(task)]
        if line.epsilon:
            parts.append(f"{'largest ' if line.site_epsilons else ''}epsilon {line.epsilon:.3g}")
        parts.append(f"{line.seconds:.2f} s" if line.round else "initial model")
        has_initial_model = self._federation.spec.workflow.type in ("Train", "Evaluate")
        is_worth_a_line = line.round or has_initial_model
        if is_worth_a_line and not self._is_brief:
            self.say("  ".join(parts))
        for site, reason in (line.state_reset or {}).items():
            self.warn(f"The state of {site} was reset: {reason}")
        if line.note:
            self.warn(line.note)
        for site, results in line.sites.items():
            for task, result in results.items():
                # A learner that has no score to give has said why in a notice, once for all sites.
                if result.message and result.outcome != Outcome.UNSUPPORTED:
                    self.warn_once(f"{site}, {task}: {result.message}")

    def _describe_metrics(self, line: HistoryLine, task: ScoredTask) -> str:
        """List a task's first few metrics with their values."""
        rule = self._federation.spec.evaluation.best
        first = ranked([line], task, [rule.metric] if rule else [])[:_METRICS_PER_LINE]
        return ", ".join(f"{name} {_describe_value(line, task, name)}" for name in first)

    def _new_history(self) -> Iterator[HistoryLine]:
        """Yield the whole lines that the history file has gained since the last call."""
        try:
            with (self._output / HISTORY).open("rb") as file:
                file.seek(self._history_bytes_read)
                for text in file:
                    if not text.endswith(b"\n"):
                        return
                    line = HistoryLine.model_validate_json(text)
                    self._history_bytes_read += len(text)
                    yield line
        except (OSError, ValidationError):
            # The aggregator rewrites the file when it starts, so the next call reads from the beginning.
            self._history_bytes_read = 0

    def warn_once(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            self.warn(text)

    def say(self, text: str) -> None:
        self._printed_at = time.monotonic()
        self.screen.say(text)


def _describe_value(line: HistoryLine, task: ScoredTask, name: str) -> str:
    """Write a metric with four digits, but a count in full."""
    value = line.means(task)[name]
    pooled = line.pooled_in(task).get(name)
    is_count = pooled and pooled.kind != "auroc" and value.is_integer() and abs(value) < 2**53
    return f"{value:.0f}" if is_count else f"{value:#.4g}"


def _describe_best(best: Best) -> str:
    extreme = "highest" if best.goal == "Maximize" else "lowest"
    return f"{extreme} {best.metric}, {best.value:.4g}, from round {best.round}"
