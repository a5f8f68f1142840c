"""Codecs in whole runs, first of all on cases computed by other libraries."""

import json
from itertools import pairwise

import numpy as np
import pytest

from fedkeel.collaborator.state import SiteState
from tests.builders import ROOT, assert_identical, wait_until

CASES = [json.loads(line) for line in (ROOT / "tests/codec/cases.jsonl").read_text().splitlines()]
BOTH_WAYS = {
    "entrypoint": "learners:Noisy",
    "sites": [{"name": "s", "replicas": 2}],
    "rounds": 5,
    "compression": {
        "upload": {"codec": "STC"},
        "download": {"codec": "EDEN", "bits": 2},
        "errorFeedback": True,
    },
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reference_case(project, case):
    parameters, inputs, expected = case["params"], case["inputs"], case["expected"]
    if "threshold" in parameters:
        upload = {"codec": "SCR", "threshold": parameters["threshold"]}
    else:
        upload = {"codec": "STC", "keep": 1 - parameters["sparsity"]}
    deltas = inputs.get("deltas") or [inputs["tensors"]]
    options = {"sites": "a", "rounds": len(deltas), "compression": {"upload": upload}}
    project.write("learners:Scripted", {"deltas": deltas}, **options).play()
    models = [np.load(project.folder / f"model-{round}.npz") for round in range(len(deltas) + 1)]
    found = [{name: new[name] - old[name] for name in new} for old, new in pairwise(models)]
    wanted = expected.get("sent") or [expected["tensors"]]
    if "final_residual" in expected:
        found.append(SiteState(project.output / "sites/a/state").load("residuals", len(deltas)))
        wanted = [*wanted, expected["final_residual"]]
    for ours, theirs in zip(found, wanted, strict=True):
        for name, values in theirs.items():
            np.testing.assert_allclose(ours[name], np.float32(values), rtol=case["rtol"], atol=case["atol"])


def test_without_error_feedback_what_is_left_out_is_lost_and_no_state_is_kept(project):
    compression = {"upload": {"codec": "STC", "keep": 0.5}, "errorFeedback": False}
    deltas = [{"w": [4, 1]}, {"w": [0, 0]}]
    project.write("learners:Scripted", {"deltas": deltas}, sites="a", compression=compression).play()
    assert project.model()["w"].tolist() == [4, 0]
    assert not (project.output / "sites/a/state").exists()


def test_residuals_in_both_directions_survive_killing_every_process(project, new_project):
    process = project.write(config={"holdAt": 3, "size": 5000}, **BOTH_WAYS).start()
    project.wait_until_held("s-0", "s-1")
    project.kill_all()
    process.communicate()
    wait_until(lambda: not project.processes())
    project.let_go()
    project.play()
    calm = new_project().write(config={"size": 5000}, **BOTH_WAYS)
    calm.play()
    assert_identical(project.model(), calm.model())
    whole = calm.history()[0]["bytesDown"]
    assert max(line[name] for line in calm.history()[1:] for name in ("bytesUp", "bytesDown")) < whole / 8
