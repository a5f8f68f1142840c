import shutil
import subprocess
from importlib.metadata import version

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


def test_the_workflow_passes_actionlint():
    assert tool("actionlint", ".github/workflows/test.yaml") == ""
