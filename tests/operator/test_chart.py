import json
import re
import shutil
import subprocess
from importlib.metadata import version

import pytest
import yaml

from fedkeel_operator.controller.__main__ import main
from tests.builders import ROOT
from tests.operator.tools import tool


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "charts/fedkeel/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("fedkeel")


def test_the_charts_values_reach_the_operator():
    tool("helm", "lint", "--strict", "charts/fedkeel")
    values = "image.tag=7,torchImage.repository=mine,crd.install=false,nodeSelector.disk=ssd"
    rendered = tool("helm", "template", "charts/fedkeel", "--kube-version=1.31.0", "--set", values)
    objects = {document["kind"]: document for document in yaml.safe_load_all(rendered)}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    images = ["--aggregator-image=localhost/fedkeel:7", f"--collaborator-image=mine:{version('fedkeel')}"]
    assert (pod["containers"][0]["args"][:2], pod["nodeSelector"]) == (images, {"disk": "ssd"})
    assert "CustomResourceDefinition" not in objects


def render(values):
    text = tool("helm", "template", "charts/fedkeel", "--kube-version=1.31.0", "--set", values)
    return [document for document in yaml.safe_load_all(text) if document]


def test_a_registry_and_a_digest_reach_both_images():
    digest = f"sha256:{'0' * 64}"
    objects = render(f"imageRegistry=r.example:5000,image.digest={digest},torchImage.repository=team/torch")
    (container,) = next(o for o in objects if o["kind"] == "Deployment")["spec"]["template"]["spec"][
        "containers"
    ]
    assert [container["image"], *(argument.partition("=")[2] for argument in container["args"][:2])] == [
        *[f"r.example:5000/fedkeel@{digest}"] * 2,
        f"r.example:5000/team/torch:{version('fedkeel')}",
    ]


@pytest.mark.parametrize(
    "values",
    [
        "watchNamespace={a}",
        "logFormat=xml",
        "image.digest=abc",
        "lingerSeconds=-1",
        "networkPolicy.enabled=false,networkPolicy.limitSiteEgress=true",
    ],
)
def test_a_mistaken_value_is_refused(values):
    with pytest.raises(subprocess.CalledProcessError):
        render(values)


def test_the_first_releases_values_still_render_as_with_reuse_values(tmp_path):
    chart = shutil.copytree(ROOT / "charts/fedkeel", tmp_path / "chart")
    shutil.copy(ROOT / "tests/operator/first-values.yaml", chart / "values.yaml")
    rendered = tool(
        "helm", "template", chart, "--kube-version=1.31.0", "--set=monitoring.alerts.enabled=true"
    )
    for text in ("--resources=", "release-name-editor", "> 3600", "kind: ServiceAccount"):
        assert text in rendered


def test_the_alerts_pass_promtool(tmp_path):
    objects = render(
        "monitoring.alerts.enabled=true,monitoring.alerts.stalledSeconds=600,monitoring.dashboard.enabled=true"
    )
    kinds = {found["kind"]: found for found in objects}
    (tmp_path / "rules.json").write_text(json.dumps(kinds["PrometheusRule"]["spec"]))
    assert "SUCCESS" in tool(
        "promtool", "test", "rules", shutil.copy(ROOT / "tests/operator/alerts.test.yaml", tmp_path)
    )
    assert kinds["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(kinds["ConfigMap"]["data"]["fedkeel.json"])["panels"]


def operator_pod(values):
    return next(found for found in render(values) if found["kind"] == "Deployment")["spec"]["template"]


def test_the_usual_values_reach_the_operators_pod():
    values = (
        "priorityClassName=high,affinity.podAffinity.key=v,podLabels.team=x,podAnnotations.note=y",
        "podSecurityContext.runAsUser=7,securityContext.runAsGroup=8,image.pullPolicy=Always",
        "extraEnv[0].name=MINE,extraVolumes[0].name=ca,extraVolumeMounts[0].name=ca",
        "global.imageRegistry=r.example,global.imagePullSecrets={pull},serviceAccount.name=own",
    )
    pod = operator_pod(",".join(values))
    meta, spec, (container,) = pod["metadata"], pod["spec"], pod["spec"]["containers"]
    assert (meta["labels"]["team"], meta["annotations"]) == ("x", {"note": "y"})
    assert (spec["priorityClassName"], spec["affinity"]) == ("high", {"podAffinity": {"key": "v"}})
    assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == ("own", [{"name": "pull"}])
    assert spec["securityContext"].items() >= {"runAsUser": 7, "runAsNonRoot": True}.items()
    assert container["securityContext"].items() >= {"runAsGroup": 8, "readOnlyRootFilesystem": True}.items()
    assert (container["image"], container["imagePullPolicy"]) == (
        f"r.example/fedkeel:{version('fedkeel')}",
        "Always",
    )
    assert [
        found[-1]["name"] for found in (container["env"], container["volumeMounts"], spec["volumes"])
    ] == ["MINE", "ca", "ca"]


@pytest.mark.parametrize(
    ("values", "flag"),
    [
        ("openShift=true", "--openshift"),
        ("networkPolicy.enabled=false", "--isolation=none"),
        ("networkPolicy.limitSiteEgress=true", "--isolation=egress"),
        ("image.pullPolicy=Never", "--pull-policy=Never"),
    ],
)
def test_a_value_for_federations_pods_becomes_a_flag_that_the_operator_takes(values, flag):
    (container,) = operator_pod(values)["spec"]["containers"]
    assert flag in container["args"]
    main.make_context("operator", container["args"])


def test_the_operators_own_pod_names_no_user_or_group():
    assert not re.search("runAsUser|runAsGroup|fsGroup", json.dumps(operator_pod("openShift=true")))


def test_a_service_account_gets_its_annotations_or_is_left_to_the_user():
    def accounts(values):
        return [found["metadata"] for found in render(values) if found["kind"] == "ServiceAccount"]

    assert accounts("serviceAccount.annotations.role=mine")[0]["annotations"] == {"role": "mine"}
    assert accounts("serviceAccount.create=false") == []
