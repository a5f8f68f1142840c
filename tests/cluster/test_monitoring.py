import json
import re

from tests.builders import ROOT, STATEFUL, wait_until
from tests.cluster.prometheus import running_prometheus


def test_the_pod_monitors_find_data_for_every_query_of_the_dashboard(namespace):
    dashboard = json.loads((ROOT / "charts/fedkeel/files/dashboard.json").read_text())
    with running_prometheus(namespace.name, by_pod_monitors=True) as prometheus:
        namespace.federate(learner=STATEFUL["learner"] | {"config": {"seconds": 0.5}}, sites="a", rounds=9999)
        values = {"$__rate_interval": "30s"}

        def query(expression):
            for name, value in values.items():
                expression = expression.replace(name, value)
            return wait_until(lambda: [r for r in prometheus.query(expression) if r["value"][1] != "NaN"])

        for variable in dashboard["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            values[f"${variable['name']}"] = query(series)[0]["metric"][label]
        assert (values["$namespace"], values["$federation"]) == (namespace.name, "test")
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                print(panel["title"])
                labels = query(target["expr"])[0]["metric"]
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == labels.keys()
        query('fedkeel_operator_federation_phase{namespace="$namespace", federation="test", phase="Running"}')
        query("fedkeel_rounds_completed > 2")
        phases = query('fedkeel_round_phase_seconds_total{namespace="$namespace"} > 0')
        assert {series["metric"]["phase"] for series in phases} == {"sites", "combine", "commit", "encode"}
