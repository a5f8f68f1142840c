"""Scripts together with the rest of fedkeel: external sites, secure aggregation and the debugger."""

import pexpect
import pytest

from tests.local.test_debug import ask, at_terminal  # noqa: F401
from tests.outside.conftest import new_hospital  # noqa: F401
from tests.outside.test_joining import ZURICH, host
from tests.scripts.conftest import write_script

ADDING = """
site = fedkeel.connect({"w": np.zeros(2)})
for task in site.tasks():
    if len(sys.argv) > 2 and not os.path.exists("failed"):
        pathlib.Path("failed").touch()
        raise KeyError("patient 4711")
    site.finish(Result(model={"w": task.model["w"] + int(sys.argv[1])}, metrics={"loss": 1, "age": 50}))
"""


def test_an_external_site_runs_its_own_command_under_its_own_policy_and_masks(project, new_hospital):  # noqa: F811
    write_script(project.folder, ADDING)
    learner = {"command": ["python", "train.py", "1"]}
    options = {"entrypoint": None, "learner": learner, "secureAggregation": {}}
    launcher, invite = host(project, sites=["a", "b", ZURICH], **options)
    hospital = new_hospital(entrypoint=None, command=["python", "train.py", "4", "fail"], metrics=["loss"])
    write_script(hospital.folder, ADDING)
    assert "patient 4711" in hospital.join(invite, XDG_CONFIG_HOME=str(hospital.folder))
    shown = project.finish(launcher)
    assert project.model()["w"] == pytest.approx([4, 4])
    assert project.history()[1]["sites"]["zurich"]["train"]["metrics"] == {"loss": 1}
    logged = (project.output / "logs/aggregator.log").read_text()
    assert "KeyError (the details stay on the site)" in logged
    assert "patient" not in shown + logged


def test_a_script_stops_at_its_breakpoint_and_after_its_exception(project, at_terminal):  # noqa: F811
    write_script(
        project.folder,
        """
        site = fedkeel.connect({"w": np.zeros(2)})
        for task in site.tasks():
            secret = 40 + task.round
            if task.round == 1 and task.kind == "train":
                breakpoint()
            if task.round == 2:
                raise ValueError("no such patient")
            site.finish(Result(model=task.model))
        """,
    )
    project.write(None, learner={"command": ["python", "train.py"]}, sites="a")
    terminal = at_terminal("--debug", "a")
    terminal.expect_exact("(Pdb) ")
    assert "41" in ask(terminal, "p secret")
    assert "Post mortem" in ask(terminal, "continue")
    assert "42" in ask(terminal, "p secret")
    terminal.sendline("quit")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130
    assert project.processes() == []
