"""Follows CONTRIBUTING.md in a copy of the package: a module, its schema and one line in a table."""

import json
import re
import shutil
import textwrap

from safetensors.numpy import load_file

from tests.builders import ROOT, manifest
from tests.manual.pages import run, text

LEARNER = """
from fedkeel import Result
from learners import Counter

class Rows(Counter):
    def answer(self, question, task):
        return Result(sums={question["count"]: self.config["step"]})
"""


def test_a_new_workflow_and_a_new_rule_need_only_the_steps_that_are_shown(tmp_path):
    package = shutil.copytree(ROOT / "runtime/fedkeel", tmp_path / "source/fedkeel")

    def edit(name, old, new):
        content = (package / name).read_text()
        assert content.count(old) == 1
        (package / name).write_text(content.replace(old, new))

    workflow, rule = map(
        textwrap.dedent, re.findall(r"```python\n(.*?) *```", text("CONTRIBUTING.md"), re.DOTALL)
    )
    (package / "workflows/count.py").write_text(workflow)
    edit("spec/workflow.py", 'Literal["Train",', 'Literal["CountRows", "Train",')
    edit("spec/workflow.py", "ASK_QUESTIONS = (", 'ASK_QUESTIONS = ("CountRows", ')
    edit("workflows/table.py", "\nWORKFLOWS", "from fedkeel.workflows.count import CountRows\nWORKFLOWS")
    edit("workflows/table.py", '"Train":', '"CountRows": CountRows(), "Train":')
    (package / "aggregation/midrange.py").write_text(rule)
    edit("spec/aggregation.py", 'Literal["WeightedMean",', 'Literal["Midrange", "WeightedMean",')
    edit("aggregation/rules.py", "\nRULES", "from fedkeel.aggregation.midrange import Midrange\nRULES")
    edit("aggregation/rules.py", '"Krum":', '"Midrange": Midrange, "Krum":')

    shutil.copy(ROOT / "tests/learners.py", tmp_path)
    (tmp_path / "rows.py").write_text(LEARNER)
    sites = [{"name": name, "config": {"step": step}} for name, step in (("a", 1), ("b", 2), ("c", 9))]
    (tmp_path / "f.json").write_text(
        json.dumps(manifest(sites=sites, learner={"entrypoint": "rows:Rows"}, rounds=1))
    )
    commands = """
        fedkeel run f.json --workers 1 --output counted --set workflow.type=CountRows
        fedkeel run f.json --workers 1 --output trained --set aggregation.method=Midrange
    """
    run(commands, tmp_path, PYTHONPATH=str(package.parent))
    assert (tmp_path / "counted/rows.txt").read_text() == "12\n"
    assert load_file(tmp_path / "trained/last.safetensors")["w"].tolist() == [5, 5, 5]
