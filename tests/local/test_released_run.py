import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.builders import ROOT
from tests.local import in_process


@pytest.mark.parametrize("stored", ["plain-headers", "checked-headers"])
def test_a_stored_run_of_format_1_goes_on_with_all_its_state(project, stored):
    shutil.copytree(ROOT / "tests/storage/format-1-run", project.folder, dirs_exist_ok=True)
    (project.folder / stored).rename(project.output)
    status = in_process.play(project.folder, project.output)
    assert status.resumed_round == 2
    assert "damaged" not in str(status.warnings)
    for name, expected in load_file(project.folder / "expected.safetensors").items():
        np.testing.assert_allclose(project.model()[name], expected, rtol=1e-6)
    history = project.history()
    assert [line["round"] for line in history] == [0, 1, 2, 3, 4]
    assert {
        result["outcome"] for line in history for site in line["sites"].values() for result in site.values()
    } == {"ok"}
