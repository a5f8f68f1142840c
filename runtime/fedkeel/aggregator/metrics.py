"""The round metrics. Their names are public: docs/monitoring.md lists them."""

import time
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedkeel.protocol.tasks import Outcome, Report, Verdict
from fedkeel.spec.members import members
from fedkeel.spec.schema import Federation
from fedkeel.status.history import HistoryLine, ScoredTask
from fedkeel.storage.records import CommitRecord

RoundPhase = Literal["sites", "combine", "commit", "encode"]
_ROUND_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)
_OUTCOMES = (Outcome.OK, *(outcome for outcome in Outcome if outcome.failed), Verdict.DUPLICATE, Verdict.LATE)


class RunMetrics(Collector):
    """Gauges are read from one commit, so a scrape never mixes two rounds."""

    def __init__(
        self, federation: Federation, connected: Callable[[], Set[str]], epsilon: Callable[[], float | None]
    ) -> None:
        self._name = name = federation.metadata.name
        self._epsilon = epsilon
        self._rounds = federation.spec.rounds
        self._sites = list(members(federation.spec))
        self._connected = connected
        self._record: CommitRecord | None = None
        self.registry = registry = CollectorRegistry()
        updates = Counter(
            "fedkeel_updates", "Training results, by outcome.", ["federation", "outcome"], registry=registry
        )
        transfer = Counter(
            "fedkeel_transfer_bytes",
            "Bytes from (up) and to (down) sites.",
            ["federation", "direction"],
            registry=registry,
        )
        self._tasks = Counter(
            "fedkeel_tasks",
            "Attempts at tasks, by outcome.",
            ["federation", "task", "outcome"],
            registry=registry,
        )
        self._updates = {str(outcome): updates.labels(name, outcome) for outcome in _OUTCOMES}
        self._up, self._down = transfer.labels(name, "up"), transfer.labels(name, "down")
        self._duration = Histogram(
            "fedkeel_round_duration_seconds",
            "Time from one model to the next.",
            ["federation"],
            buckets=_ROUND_SECONDS,
            registry=registry,
        ).labels(name)
        phases = Counter(
            "fedkeel_round_phase_seconds",
            "Time spent in each phase of a round.",
            ["federation", "phase"],
            registry=registry,
        )
        self._phases = {phase: phases.labels(name, phase) for phase in get_args(RoundPhase)}
        self._phase_began_at = time.monotonic()
        ProcessCollector(registry=registry)
        registry.register(self)

    def show(self, record: CommitRecord) -> None:
        self._record = record

    def count_round(self, line: HistoryLine) -> None:
        """A site that was cut off aborts its task and sends nothing, so it is counted here."""
        self._duration.observe(line.seconds)
        self._updates[Outcome.LATE].inc(sum(t["train"].outcome == Outcome.LATE for t in line.sites.values()))

    def end_phase(self, phase: RoundPhase) -> None:
        """It began when the one before it ended."""
        began_at, self._phase_began_at = self._phase_began_at, time.monotonic()
        self._phases[phase].inc(self._phase_began_at - began_at)

    def count_update(self, outcome: str) -> None:
        self._updates[outcome].inc()

    def count_task(self, report: Report) -> None:
        self._tasks.labels(self._name, report.order.kind, report.outcome).inc()

    def count_transfer(self, bytes_up: int, bytes_down: int) -> None:
        self._up.inc(bytes_up)
        self._down.inc(bytes_down)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        record, connected = self._record, self._connected()
        lines: list[tuple[ScoredTask, HistoryLine]] = []
        if record:
            lines += [("train", record.progress.line), ("locallyTuned", record.progress.line)]
        if record and record.progress.newest_scores:
            lines.append(("evaluate", record.progress.newest_scores))
        yield self._gauge(
            "rounds_completed", "Rounds committed.", [], [([], record.progress.round if record else 0)]
        )
        yield self._gauge("rounds_target", "The spec's rounds.", [], [([], self._rounds)])
        yield self._gauge(
            "last_commit_timestamp_seconds",
            "When the last commit was made.",
            [],
            [([], record.time)] if record else [],
        )
        spent = self._epsilon()
        yield self._gauge("privacy_epsilon", "The privacy spent.", [], [] if spent is None else [([], spent)])
        yield self._gauge(
            "model_metric",
            "The weighted mean of a learner's metric.",
            ["task", "metric"],
            (([task, name], value) for task, line in lines for name, value in line.means(task).items()),
        )
        yield self._gauge(
            "site_metric",
            "A learner's metric at one site.",
            ["site", "task", "metric"],
            (
                ([site, task, name], value)
                for task, line in lines
                for site, results in line.sites.items()
                if task in results
                for name, value in results[task].metrics.items()
            ),
        )
        yield self._gauge(
            "site_connected",
            "1 while the site is connected.",
            ["site"],
            (([s], s in connected) for s in self._sites),
        )

    def _gauge(
        self, name: str, help: str, labels: list[str], samples: Iterable[tuple[list[str], float]]
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"fedkeel_{name}", help, labels=["federation", *labels])
        for values, value in samples:
            family.add_metric([self._name, *values], value)
        return family
