import re
from importlib.metadata import requires

import lupa
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedkeel_operator.manifests.crd import generated_files
from tests.builders import ROOT
from tests.operator.tools import tool


@pytest.mark.parametrize("path", generated_files())
def test_the_crd_has_not_drifted_from_the_schema(path):
    assert (ROOT / path).read_text() == generated_files()[path], "run make generate"


@pytest.mark.parametrize("plural", ["federations", "consortiums", "invitations"])
def test_every_field_has_a_description(plural):
    def undescribed(node, path):
        for name, child in node.get("items", node).get("properties", {}).items():
            yield from [] if "description" in child else [f"{path}.{name}"]
            yield from undescribed(child, f"{path}.{name}")

    crd = yaml.safe_load((ROOT / f"crds/{plural}.fedkeel.io.yaml").read_text())
    root = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(root, "")) == [".apiVersion", ".kind", ".metadata", ".metadata.name"]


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
    block = re.search(r"```yaml\n(resource\.custom.*?)```", (ROOT / "docs/gitops.md").read_text(), re.S)[1]
    lua, found = lupa.LuaRuntime(), {"status": {"observedGeneration": 2, **status}} if status else {}
    lua.globals().obj = lua.table_from({"metadata": {"generation": 2}, **found}, recursive=True)
    assert lua.execute(*yaml.safe_load(block).values())["status"] == health


@pytest.mark.parametrize("name", ["test", "release"])
def test_the_workflows_pass_actionlint(name):
    assert tool("actionlint", f".github/workflows/{name}.yaml") == ""


def test_the_lock_pins_all_that_the_images_install_but_torch():
    def needed_by(name, extras):
        for wanted in map(Requirement, requires(name) or ()):
            if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                yield wanted
                yield from needed_by(wanted.name, wanted.extras)

    pins = dict(line.split("==") for line in (ROOT / "images.lock").read_text().splitlines()[1:])
    for wanted in needed_by("fedkeel", ("operator", "buckets", "torch", "examples")):
        if not re.fullmatch("torch|triton|(nvidia|cuda)-.*", name := canonicalize_name(wanted.name)):
            assert wanted.specifier.contains(pins.get(name, "0")) and name in pins, f"{wanted}: run make lock"
