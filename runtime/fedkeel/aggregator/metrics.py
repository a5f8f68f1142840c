"""The round metrics. Their names are public: docs/monitoring.md lists them."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedkeel.protocol.tasks import Outcome, Report, Verdict
from fedkeel.spec.members import members
from fedkeel.spec.schema import Federation
from fedkeel.status.history import HistoryLine, ScoredTask
from fedkeel.storage.records import CommitRecord

RoundPart = Literal["sites", "combine", "commit", "encode"]
"""The parts of a round's time. They are the values of the label `phase`."""
_ROUND_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)
_OUTCOMES = (
    Outcome.OK,
    Outcome.SPENT,
    *(outcome for outcome in Outcome if outcome.failed),
    Verdict.DUPLICATE,
    Verdict.LATE,
)


class RunMetrics(Collector):
    """One run's metrics. The gauges are all read from one commit, so a scrape never mixes two rounds."""

    def __init__(
        self,
        federation: Federation,
        connected: Callable[[], Set[str]],
        epsilon: Callable[[], float | None],
        site_epsilons: Callable[[], Mapping[str, float]],
    ) -> None:
        self._name = name = federation.metadata.name
        self._epsilon = epsilon
        self._site_epsilons = site_epsilons
        self._rounds = federation.spec.planned_rounds or 0
        self._sites = list(members(federation.spec))
        self._connected = connected
        self._record: CommitRecord | None = None
        self.registry = registry = CollectorRegistry()
        updates = Counter(
            "fedkeel_updates",
            "Updates and answers, by outcome.",
            ["federation", "outcome"],
            registry=registry,
        )
        transfer = Counter(
            "fedkeel_transfer_bytes",
            "Bytes from (up) and to (down) sites.",
            ["federation", "direction"],
            registry=registry,
        )
        tasks = Counter(
            "fedkeel_tasks",
            "Attempts at tasks, by outcome.",
            ["federation", "task", "outcome"],
            registry=registry,
        )
        self._tasks = functools.cache(lambda kind, outcome: tasks.labels(name, kind, outcome))
        self._updates = {str(outcome): updates.labels(name, outcome) for outcome in _OUTCOMES}
        self._up = transfer.labels(name, "up")
        self._down = transfer.labels(name, "down")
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
        self._parts = {part: phases.labels(name, part) for part in get_args(RoundPart)}
        self._part_began_at = time.monotonic()
        ProcessCollector(registry=registry)
        registry.register(self)

    def show(self, record: CommitRecord) -> None:
        self._record = record

    def count_round(self, line: HistoryLine) -> None:
        """Count a committed round. Its late sites are counted here, because they abort and send nothing."""
        self._duration.observe(line.seconds)
        results = [result for tasks in line.sites.values() for result in tasks.values()]
        self._updates[Outcome.LATE].inc(sum(result.outcome == Outcome.LATE for result in results))

    def record_time_spent_on(self, part: RoundPart) -> None:
        """Count the time since the last call towards this part."""
        now = time.monotonic()
        self._parts[part].inc(now - self._part_began_at)
        self._part_began_at = now

    def count_update(self, outcome: str) -> None:
        self._updates[outcome].inc()

    def count_task(self, report: Report) -> None:
        self._tasks(report.order.kind, report.outcome).inc()

    def count_transfer(self, bytes_up: int, bytes_down: int) -> None:
        if bytes_up:
            self._up.inc(bytes_up)
        if bytes_down:
            self._down.inc(bytes_down)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        record = self._record
        yield self._single("rounds_completed", "Rounds committed.", record.progress.round if record else 0)
        yield self._single("rounds_target", "The rounds to train, or 0 for another workflow.", self._rounds)
        yield self._single(
            "last_commit_timestamp_seconds", "When the last commit was made.", record.time if record else None
        )
        yield self._single("privacy_epsilon", "The privacy spent.", self._epsilon())
        spent = [([site], epsilon) for site, epsilon in self._site_epsilons().items()]
        yield self._gauge("site_privacy_epsilon", "The privacy spent at one site.", ["site"], spent)
        means = []
        by_site = []
        for task, line in _newest_lines(record).items():
            means += [([task, name], value) for name, value in line.means(task).items()]
            for site, results in line.sites.items():
                if task in results:
                    by_site += [([site, task, name], value) for name, value in results[task].metrics.items()]
        yield self._gauge("model_metric", "A learner's metric over all sites.", ["task", "metric"], means)
        yield self._gauge(
            "site_metric", "A learner's metric at one site.", ["site", "task", "metric"], by_site
        )
        connected = self._connected()
        presence = [([site], site in connected) for site in self._sites]
        yield self._gauge("site_connected", "1 while the site is connected.", ["site"], presence)

    def _single(self, name: str, help: str, value: float | None) -> GaugeMetricFamily:
        """A gauge with one sample, or with none if there is no value."""
        return self._gauge(name, help, [], [] if value is None else [([], value)])

    def _gauge(
        self, name: str, help: str, labels: list[str], samples: Iterable[tuple[list[str], float]]
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"fedkeel_{name}", help, labels=["federation", *labels])
        for values, value in samples:
            family.add_metric([self._name, *values], value)
        return family


def _newest_lines(record: CommitRecord | None) -> dict[ScoredTask, HistoryLine]:
    """By task, the history line that has its newest metrics."""
    if record is None:
        return {}
    progress = record.progress
    lines: dict[ScoredTask, HistoryLine] = {
        "train": progress.line,
        "locallyTuned": progress.line,
        "answer": progress.line,
    }
    if progress.newest_scores:
        lines["evaluate"] = progress.newest_scores
    return lines
