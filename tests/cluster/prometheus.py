"""A real Prometheus that finds pods by their annotations, or as the chart's PodMonitors say.

It runs outside the cluster and scrapes through `kubectl proxy`, so it needs no image and no route to pods.
"""

import json
import re
import subprocess
import tempfile
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from tests.builders import wait_until
from tests.cluster.kube import RELEASE, SYSTEM, api_proxy, call
from tests.faults.rig import free_port

_POD = "__meta_kubernetes_pod_"


class Prometheus:
    def __init__(self, address):
        self._address = address

    def query(self, expression):
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return json.load(response)["data"]["result"]

    def is_ready(self):
        with suppress(OSError):
            return bool(self.query("vector(1)"))
        return False


@contextmanager
def running_prometheus(namespace, by_pod_monitors=False):
    with ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.terminate)
            return process

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = (_pod_monitors_config if by_pod_monitors else _config)(api_proxy(), namespace)
        (folder / "config.json").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={folder}/config.json", f"--storage.tsdb.path={folder}", "--log.level=error"]
        start("prometheus", *flags, f"--web.listen-address={address}")
        prometheus = Prometheus(address)
        wait_until(prometheus.is_ready)
        yield prometheus


def _pod_monitors_config(proxy, namespace):
    """What the Prometheus Operator would make of them, which is not installed here."""
    values = f"--set=monitoring.podMonitor.enabled=true,watchNamespaces={{{namespace}}}"
    flags = (
        "--kube-version=1.31.0",
        f"--namespace={SYSTEM}",
        "--show-only=templates/monitoring.yaml",
        values,
    )
    jobs = []
    for monitor in yaml.safe_load_all(call("helm", "template", RELEASE, "charts/fedkeel", *flags).stdout):
        spec, (endpoint,) = monitor["spec"], monitor["spec"]["podMetricsEndpoints"]
        wanted = {f"label_{re.sub(r'[^a-z]', '_', k)}": v for k, v in spec["selector"]["matchLabels"].items()}
        wanted["container_port_name"] = endpoint["port"]
        relabel = [
            {"source_labels": [_POD + name], "regex": v, "action": "keep"} for name, v in wanted.items()
        ]
        relabel += [
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {
                "source_labels": ["namespace", f"{_POD}name", f"{_POD}container_port_number"],
                "regex": "(.+);(.+);(.+)",
                "replacement": "/api/v1/namespaces/$1/pods/$2:$3/proxy/metrics",
                "target_label": "__metrics_path__",
            },
            {"replacement": proxy, "target_label": "__address__"},
        ]
        names = spec.get("namespaceSelector", {}).get("matchNames", [SYSTEM])
        jobs.append(
            {
                "job_name": monitor["metadata"]["name"],
                "honor_labels": endpoint.get("honorLabels", False),
                "kubernetes_sd_configs": [
                    {"role": "pod", "api_server": f"http://{proxy}", "namespaces": {"names": names}}
                ],
                "relabel_configs": relabel,
            }
        )
    return {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}


def _config(proxy, namespace):
    relabel = [
        {"source_labels": [f"{_POD}annotation_prometheus_io_scrape"], "regex": "true", "action": "keep"},
        {"source_labels": [f"{_POD}container_port_name"], "regex": "metrics", "action": "keep"},
        {
            "source_labels": [f"{_POD}name", f"{_POD}annotation_prometheus_io_port"],
            "regex": "(.+);(.+)",
            "replacement": f"/api/v1/namespaces/{namespace}/pods/$1:$2/proxy/metrics",
            "target_label": "__metrics_path__",
        },
        {"replacement": proxy, "target_label": "__address__"},
    ]
    discovery = {"role": "pod", "api_server": f"http://{proxy}", "namespaces": {"names": [namespace]}}
    return {
        # A scrape may take no longer than the interval, and a busy machine misses a shorter one.
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [
            {"job_name": "pods", "kubernetes_sd_configs": [discovery], "relabel_configs": relabel}
        ],
    }
