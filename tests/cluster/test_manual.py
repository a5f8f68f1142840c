"""The manual's kubectl commands, on a project that `fedkeel init` has written."""

import csv
import os
import re
from importlib.metadata import version

import pytest
from safetensors.numpy import load_file

from tests.builders import assert_identical
from tests.manual.pages import run, script


@pytest.mark.parametrize("has_image", [False, True], ids=["ConfigMap", "own image"])
def test_a_new_project_gives_the_same_model_on_the_cluster(namespace, tmp_path, monkeypatch, has_image):
    if has_image and "HELM_ARGS" in os.environ:
        pytest.skip("only a test cluster has the project's image")
    # These choose numpy's matrix kernels, and so the last bit of its products. Pods have none of them.
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        monkeypatch.delenv(name)
    run("fedkeel init mine && cd mine && fedkeel run federation.yaml --workers=1", tmp_path)
    project, kubeconfig = tmp_path / "mine", namespace.editors_kubeconfig(tmp_path)
    if has_image:
        image, path = f"image: localhost/fedkeel-project:{version('fedkeel')}", project / "federation.yaml"
        path.write_text(re.sub("code: .*", image, path.read_text()))
    run(script("docs/start.md", on_cluster=True), project, KUBECONFIG=kubeconfig)

    assert_identical(*(load_file(project / f"runs/{name}/last.safetensors") for name in ("cluster", "mine")))
    figures = csv.DictReader(run("fedkeel report runs --csv", project).splitlines())
    assert figures.fieldnames[9:] == []
    offers = run(
        "kubectl __complete fedkeel s; kubectl __complete fedkeel fetch m", project, KUBECONFIG=kubeconfig
    )
    assert re.findall(r"^[:\w]+", offers, re.MULTILINE) == ["status", "suspend", ":4", "mine", ":4"]
