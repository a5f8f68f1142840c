import json
import re
import shutil
import subprocess
from importlib.metadata import version

import lupa
import pytest
import yaml

from fedkeel_operator.manifests.crd import generated_files
from tests.builders import ROOT


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"needs {name}: run make cluster-tools")
    return subprocess.run([name, *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("path", generated_files())
def test_the_crd_has_not_drifted_from_the_schema(path):
    assert (ROOT / path).read_text() == generated_files()[path], "run make generate"


def test_every_field_has_a_description():
    def undescribed(node, path):
        for name, child in node.get("items", node).get("properties", {}).items():
            yield from [] if "description" in child else [f"{path}.{name}"]
            yield from undescribed(child, f"{path}.{name}")

    crd = yaml.safe_load(next((ROOT / "crds").iterdir()).read_text())
    root = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(root, "")) == [".apiVersion", ".kind", ".metadata", ".metadata.name"]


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
    "values", ["watchNamespace={a}", "logFormat=xml", "image.digest=abc", "lingerSeconds=-1"]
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
    assert all(text in rendered for text in ('"--resources={}"', "release-name-editor", "> 3600"))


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


@pytest.mark.parametrize(
    ("status", "health"),
    [
        (None, "Progressing"),
        ({"phase": "Succeeded", "observedGeneration": 1}, "Progressing"),
        ({"phase": "Pending"}, "Progressing"),
        ({"phase": "Running"}, "Healthy"),
        (
            {"phase": "Running", "conditions": [{"type": "Degraded", "status": "True", "message": "m"}]},
            "Degraded",
        ),
        ({"phase": "Suspended"}, "Suspended"),
        ({"phase": "Succeeded"}, "Healthy"),
        ({"phase": "Failed"}, "Degraded"),
    ],
    ids=str,
)
def test_the_manuals_argo_cd_health_check(status, health):
    block = re.search(r"```yaml\n(resource\.custom.*?)```", (ROOT / "docs/operations.md").read_text(), re.S)[
        1
    ]
    lua, found = lupa.LuaRuntime(), {"status": {"observedGeneration": 2, **status}} if status else {}
    lua.globals().obj = lua.table_from({"metadata": {"generation": 2}, **found}, recursive=True)
    assert lua.execute(*yaml.safe_load(block).values())["status"] == health


def test_the_workflow_passes_actionlint():
    assert tool("actionlint", ".github/workflows/test.yaml") == ""
