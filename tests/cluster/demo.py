"""The example on a cluster, as a user would run it. `make cluster-demo` shows it, and a test checks it."""

import sys
from dataclasses import dataclass

from tests.cluster.kube import TIMEOUT, installed_chart, restricted_namespace
from tests.cluster.prometheus import running_prometheus

ACCURACY = 'fedkeel_model_metric{federation="digits",task="evaluate",metric="accuracy"}'
ROUNDS = 'fedkeel_rounds_completed{federation="digits"}'


@dataclass(frozen=True)
class Outcome:
    table: str
    scraped: list[tuple[int, float]]
    """(rounds completed, accuracy), each distinct pair in the order in which Prometheus saw it."""
    pods: list[dict]


def run_example(namespace, output):
    def show(*arguments):
        print(f"\n$ kubectl {' '.join(arguments)}", flush=True)
        text = namespace.kubectl(*arguments).stdout
        print(text, end="", flush=True)
        return text

    with running_prometheus(namespace.name) as prometheus:
        show("apply", "-k", "examples/digits")
        show("wait", "federation/digits", "--for=condition=Complete", TIMEOUT)
        table = show("get", "federations")
        pods = namespace.ended_pods()
        show("get", "pods")
        rounds, accuracy = (dict(prometheus.query(f"{name}[1h]")[0]["values"]) for name in (ROUNDS, ACCURACY))
    scraped = list(dict.fromkeys((int(rounds[time]), float(value)) for time, value in accuracy.items()))
    print(f"\nFrom Prometheus: {ACCURACY}")
    for completed, value in scraped:
        print(f"  with {completed:2} rounds completed  {value:.4f}")
    show("fedkeel", "fetch", "digits", "--output", str(output))
    return Outcome(table, scraped, pods)


if __name__ == "__main__":
    print("$ helm install fedkeel-test charts/fedkeel", flush=True)
    with installed_chart(), restricted_namespace() as namespace:
        run_example(namespace, sys.argv[1])
