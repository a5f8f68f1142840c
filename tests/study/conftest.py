import json

import pytest

from tests.local.conftest import new_project, project  # noqa: F401
from tests.outside.conftest import new_hospital  # noqa: F401

FRAMES = """
from pathlib import Path
import pandas as pd
from fedkeel import Learner

class Frames(Learner):
    def __init__(self, site):
        self.name = site.name

    def table(self):
        return pd.read_pickle(f"{self.name}.pickle")

    def test_table(self):
        path = Path(f"{self.name}.test.pickle")
        return pd.read_pickle(path) if path.exists() else None
"""


class Study:
    """A project whose sites hold data frames."""

    def __init__(self, project):  # noqa: F811
        self.project = project
        (project.folder / "frames.py").write_text(FRAMES)

    def write(self, frames, tests=None, entrypoint="frames:Frames", **options):
        for suffix, tables in ((".pickle", frames), (".test.pickle", tests or {})):
            for site, frame in tables.items():
                frame.to_pickle(self.project.folder / f"{site}{suffix}")
        self.project.write(entrypoint, learner={"maxAttempts": 1}, **{"sites": list(frames)} | options)
        return self.project

    def describe(self, frames, expect="Succeeded", **statistics):
        """Return statistics.json, or what the run said if it fails."""
        options = {"workflow": {"type": "Statistics"}, "rounds": None, "statistics": statistics}
        self.said = self.write(frames, **options).play(expect)
        return self.statistics() if expect == "Succeeded" else self.said

    def statistics(self):
        return json.loads((self.project.output / "statistics.json").read_text())

    def grow(self, frames, tests=None, expect="Succeeded", trees=None, **options):
        workflow = {"type": "BoostedTrees", "trees": {"target": "ill", "maxDepth": 3} | (trees or {})}
        return self.write(frames, tests, workflow=workflow, **{"rounds": 5} | options).play(expect)

    def booster(self, name="last"):
        import xgboost

        return xgboost.Booster({"nthread": 1}, model_file=self.project.output / f"{name}.xgboost.json")


@pytest.fixture
def new_study(new_project):  # noqa: F811
    return lambda: Study(new_project())


@pytest.fixture
def study(new_study):
    return new_study()
