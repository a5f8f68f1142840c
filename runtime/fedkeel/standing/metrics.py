"""The Prometheus metrics of `fedkeel site serve`. docs/standing-site.md lists them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedkeel.standing.budgets import accounts_in_use, spent_epsilon
from fedkeel.standing.run import Tally
from fedkeel.standing.serving import Server
from fedkeel.transport import addresses

_PREFIX = "fedkeel_member_"


def serve_metrics(server: Server, host: str, port: int) -> None:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_SiteCollector(server))
    try:
        start_http_server(port, addresses.bindable(host), registry)
    except OSError as error:
        raise OSError(f"cannot serve metrics on {addresses.join(host, port)}: {error.strerror}") from None


class _SiteCollector(Collector):
    """Reads the server's last view at each scrape."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        server = self._server
        view = server.view
        expiry = view.enrolled.identity.expires_at.timestamp()
        yield _gauge("connected", "1 if the last call to the consortium worked.", server.courier.is_connected)
        yield _gauge(
            "stopped", "1 while a broken site.yaml or state folder stops all runs.", bool(server.problem)
        )
        yield _gauge("max_runs", "How many runs the site works on at once.", view.site.file.max_runs)
        yield _gauge("certificate_expiry_timestamp_seconds", "When the site's certificate expires.", expiry)
        yield from self._runs()
        yield from self._privacy()

    def _runs(self) -> Iterator[Metric]:
        processes = self._server.processes
        by_run = ["federation"]
        decision = GaugeMetricFamily(
            f"{_PREFIX}run_decision", "1 for each offered run.", labels=[*by_run, "learner", "decision"]
        )
        running = GaugeMetricFamily(f"{_PREFIX}run_running", "1 if the site works on the run.", labels=by_run)
        round = GaugeMetricFamily(f"{_PREFIX}run_round", "The last round of a report.", labels=by_run)
        reports = CounterMetricFamily(f"{_PREFIX}run_sent_reports", "Reports on tasks.", labels=by_run)
        sent = CounterMetricFamily(f"{_PREFIX}run_sent_bytes", "Tensors, before compression.", labels=by_run)
        restarts = CounterMetricFamily(f"{_PREFIX}run_restarts", "Failures of its process.", labels=by_run)
        active = processes.running()
        for case in self._server.view.cases:
            decision.add_metric([case.offer.federation, case.offer.terms.learner, case.verdict], 1)
        # A run that has ended stays, or a short one could fall between two scrapes.
        for name, folder in self._server.folders.items():
            tally = Tally.read(folder)
            running.add_metric([name], name in active)
            round.add_metric([name], tally.round)
            reports.add_metric([name], tally.reports)
            sent.add_metric([name], tally.bytes)
            restarts.add_metric([name], processes.restarts[name])
        yield from (decision, running, round, reports, sent, restarts)

    def _privacy(self) -> Iterator[Metric]:
        labels = ["data", "mode"]
        spent = GaugeMetricFamily(f"{_PREFIX}epsilon_spent", "By all runs together.", labels=labels)
        limit = GaugeMetricFamily(f"{_PREFIX}epsilon_limit", "The data set's maxEpsilon.", labels=labels)
        for data, account in accounts_in_use(self._server.view.site):
            spent.add_metric([data.name, account.budget.mode], spent_epsilon(account))
            if account.budget.max_epsilon:
                limit.add_metric([data.name, account.budget.mode], account.budget.max_epsilon)
        yield from (spent, limit)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, description, value)
