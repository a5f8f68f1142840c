import json
import subprocess

import pytest
from click.testing import CliRunner

from fedkeel.cli import main
from tests.local.conftest import Project, new_project, project  # noqa: F401

MARKUP = '</script><img src=x onerror="window.hacked=1"><b>$x$ &amp; %{x}'
FORMULA = '=HYPERLINK("x"),\u00e9'
LEARNER = """
from learners import Counter, Result

class Odd(Counter):
    def train(self, model, task):
        if (self.site.name, task.round) == ("007", 2):
            raise ValueError(self.config["note"])
        return super().train(model, task)

    def evaluate(self, model, task):
        loss = abs(model["w"][0] - 4) + len(self.site.name)
        return Result(metrics={"loss": loss, **dict.fromkeys(self.config["names"], 1)})
"""


def report(*words, expect=0):
    done = CliRunner().invoke(main, ["report", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Two real runs, with markup and formulas wherever a user chooses the text."""
    made = Project(tmp_path_factory.mktemp("reports") / "project")
    (made.folder / "odd.py").write_text(LEARNER)
    config = {"note": MARKUP, "names": [MARKUP, FORMULA], "step": 2}
    made.write(
        "odd:Odd", config, {"maxAttempts": 1}, sites=["007", "b"], rounds=3, evaluation={"crossSite": True}
    )
    private = [
        "evaluation=null",
        "privacy={mode: Central, clipNorm: 9, noiseMultiplier: 2}",
        f"learner.config.note='{FORMULA}'",
    ]
    for name, changes in (("<i>plain", []), ("=private", private)):
        flags = [f"--output=runs/{name}", "--workers=1", *(f"--set={change}" for change in changes)]
        subprocess.run([*made.command, *flags], cwd=made.folder, check=True)
    return made.folder / "runs"
