"""`fedkeel.run`, in a real Jupyter kernel and in a program."""

import asyncio
import functools
import os
import re
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import pexpect
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

import fedkeel
from tests.builders import QUESTIONS, manifest, wait_until
from tests.faults.rig import free_port
from tests.learners import Counter
from tests.manual.pages import blocks
from tests.outside.hospital import Hospital

slow = pytest.mark.slow("runtime/fedkeel/launcher/**/*.py", "runtime/fedkeel/collaborator/pickled.py")

HELD = """
import fedkeel
from learners import Counter

class Held(Counter):
    pass

run = fedkeel.run("federation.yaml", learner=Held, output="out")
"""


@dataclass
class Cell:
    """What a cell has shown."""

    text: str = ""
    bars: list = field(default_factory=list)
    error: str = ""


class Notebook:
    """A kernel in the project's folder."""

    def __init__(self, project):
        # With no folders to search, the kernel is this interpreter's, whatever the user has installed.
        self.manager = KernelManager(
            ip="127.0.0.1",
            connection_file=str(project.folder / "kernel.json"),
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        )
        environment = project.environment() | {"IPYTHONDIR": str(project.folder / ".ipython")}
        self.manager.start_kernel(cwd=str(project.folder), env=environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def start(self, code):
        return self.client.execute(code, stop_on_error=False)

    def finish(self, request):
        cell = Cell()
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            match message["msg_type"]:
                case "stream":
                    cell.text += content["text"]
                case "display_data" | "update_display_data":
                    cell.bars.append(content["data"]["text/html"])
                case "error":
                    cell.error = f"{content['ename']}: {content['evalue']}"
                case "status" if content["execution_state"] == "idle":
                    return cell

    def run(self, code):
        return self.finish(self.start(code))


@pytest.fixture
def notebook(project):
    started = Notebook(project)
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel(now=True)


def private_files(project):
    return list(project.folder.parent.glob("fedkeel-*/**/*.pickle"))


def test_the_manuals_learner_fails_is_mended_runs_and_is_edited_in_a_notebook(project, notebook):
    (example,) = blocks("docs/python.md", "python")
    example = example.replace("learner=Mean,", "learner=Mean, workers=1,")

    failed = notebook.run(example.replace("self.values.mean()", "self.values.maen()"))
    assert failed.error.startswith("RunFailed: ")
    assert "At basel, bern:\nTraceback" in failed.error
    assert 'step = task.learning_rate * (self.values.maen() - model["mean"])' in failed.error

    mended = notebook.run(example)
    assert not mended.error
    assert "[3.5] [28.5, 16.5, 13.5, 12.75]" in mended.text
    assert "round 3/3" in mended.text
    assert "\x1b[?25l" not in mended.text
    assert any(bar.startswith('<progress value="3" max="3">') for bar in mended.bars)
    assert mended.bars[-1] == ""

    edited = notebook.run(example.replace("[10.0]", "[11.0]"))
    assert "the learner, or something that it refers to, has changed" in edited.error
    assert "pass fresh=True or choose another output" in edited.error

    assert len(project.processes()) == 1
    assert private_files(project) == []
    assert notebook.run("import sys; print('grpc' in sys.modules)").text == "False\n"


@slow
def test_an_interrupted_or_killed_kernel_leaves_nothing_and_a_new_one_resumes(project, notebook):
    project.write(config={"holdAt": 2}, sites="a")
    state = (
        "import os, signal; print(os.getcwd(), dict(os.environ), signal.getsignal(2), signal.getsignal(15))"
    )
    before = notebook.run(state).text

    request = notebook.start(HELD)
    project.wait_until_held("a")
    (file,) = private_files(project)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent, file.parent.parent)]
    assert modes == [0o600, 0o700, 0o700]
    notebook.manager.interrupt_kernel()
    interrupted = notebook.finish(request)
    assert interrupted.error.startswith("KeyboardInterrupt")
    assert "the same call resumes the run" in interrupted.text
    assert len(project.processes()) == 1
    assert private_files(project) == []
    assert notebook.run(state).text == before

    (project.folder / "held-a").unlink()
    notebook.start(HELD)
    project.wait_until_held("a")
    notebook.manager.signal_kernel(signal.SIGKILL)
    wait_until(lambda: project.processes() == [])
    assert private_files(project) == []

    project.let_go()
    notebook.manager.restart_kernel(now=True)
    notebook.client.wait_for_ready(120)
    resumed = notebook.run(f"# The lines have moved.\n{HELD}print(run.last['steps'])")
    assert "Resuming from model 1" in resumed.text
    assert resumed.text.endswith("\n2\n")


@slow
def test_a_program_in_a_terminal_gets_a_live_line_and_ctrl_c(project):
    project.write(config={"holdAt": 2}, sites="a")
    terminal = pexpect.spawn(
        sys.executable,
        ["-c", HELD],
        cwd=project.folder,
        env=project.environment(),
        # A shell that starts the tests in the background makes them and their children ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    terminal.expect_exact(b"Round 2 of 2: waiting for results", timeout=120)
    terminal.sendintr()
    shown = terminal.read()
    terminal.close()
    assert shown.index(b"\x1b[?25h") < shown.index(b"KeyboardInterrupt")
    assert project.processes() == []


@slow
async def test_sites_that_share_a_worker_get_their_own_globals_in_a_thread_beside_a_loop(project, capsys):
    calls = []

    @functools.cache
    def zeros(size):
        return np.zeros(size) if size > 0 else zeros(1)

    class Counting(fedkeel.Learner):
        def initial_model(self):
            return {"calls": zeros(0)}

        def train(self, model, task):
            calls.append(task.round)
            print("[bold]add --fresh", calls)
            return fedkeel.Result(model={"calls": np.array([float(len(calls))])})

    project.write(learner={"entrypoint": None, "command": ["false"]})
    options = {"output": project.output, "set": {"rounds": np.int64(3)}, "workers": np.int64(1), "logs": True}
    file = project.folder / "federation.yaml"
    run = await asyncio.to_thread(fedkeel.run, file, learner=lambda site: Counting(), **options)
    assert run.last["calls"] == [3]
    assert [line["round"] for line in run.history] == [0, 1, 2, 3]
    assert "b | [bold]add --fresh [1, 2, 3]\n" in capsys.readouterr().out
    assert calls == []


@slow
def test_other_workflows_return_their_results(project, monkeypatch):
    import xgboost

    monkeypatch.chdir(project.folder)
    (project.folder / "flow.py").write_text(
        "import fedkeel, numpy\n"
        "def finish(round): return fedkeel.Finish({'n': 1, 'fit': {'w': numpy.ones(2)}})"
    )
    workflow = {"type": "Custom", "entrypoint": "flow:finish"}
    custom = fedkeel.run(manifest(sites="a", **QUESTIONS), set={"workflow": workflow}, output="custom")
    assert custom.result["n"] == 1
    assert custom.result["fit.w"].tolist() == [1, 1]
    assert custom.last is None

    class Table(fedkeel.Learner):
        def table(self):
            return {"x": np.arange(100.0), "y": np.arange(100) // 50}

    workflow = {"type": "BoostedTrees", "trees": {"target": "y", "objective": "Logistic"}}
    trees = fedkeel.run(manifest(sites="a", workflow=workflow), learner=lambda site: Table())
    assert xgboost.Booster(model_file=trees.best).num_boosted_rounds() == 2
    assert re.fullmatch("test-[0-9a-f]{8}", trees.output.name)

    described = manifest(sites="a", workflow={"type": "Statistics"}, rounds=None)
    statistics = fedkeel.run(described, learner=lambda site: Table(), output="described").statistics
    assert statistics["columns"]["x"]["mean"] == 49.5
    with pytest.raises(fedkeel.RunFailed, match="has changed since the run in described"):
        fedkeel.run(described, learner=stepping(1), output="described")


DEEP = """
import numpy as np
import fedkeel
from sizes import layers

class Deep(fedkeel.Learner):
    def initial_model(self):
        return {str(layer): np.zeros(1) for layer in range(layers())}

    def train(self, model, task):
        return fedkeel.Result(model=model)

print(*fedkeel.run("other/federation.yaml", learner=lambda site: Deep(), workers=1).last)
"""

UNGUARDED = """
import glob, os
import fedkeel
from learners import Counter

# If a site did start a run, this would keep that run's sites from starting more.
if len(glob.glob("out-*")) < 2:
    fedkeel.run("federation.yaml", output=f"out-{os.getpid()}")
"""


def run_program(project, program, expect):
    (project.folder / "main.py").write_text(program)
    project.command = [sys.executable, "main.py"]
    return project.run(expect)


@slow
def test_a_programs_learner_has_the_programs_modules_and_gets_its_tensors_back_in_order(project):
    other = project.folder / "other"
    other.mkdir()
    (other / "sizes.py").write_text("def layers(): return 2")
    (project.folder / "sizes.py").write_text("def layers(): return 11")
    project.write(rounds=1)
    (project.folder / "federation.yaml").rename(other / "federation.yaml")
    assert run_program(project, DEEP, 0).endswith("\n0 1 2 3 4 5 6 7 8 9 10\n")


@slow
def test_a_site_that_imports_the_calling_program_starts_no_run(project):
    project.write("main:Counter", sites="a", learner={"maxAttempts": 1})
    assert "RuntimeError: fedkeel.run was called inside the run test" in run_program(project, UNGUARDED, 1)
    assert len(list(project.folder.glob("out-*"))) == 1


def stepping(step):
    return lambda site: Counter(replace(site, config={"step": step}))


@slow
def test_a_changed_learner_goes_on_or_starts_again_only_when_told_to(project):
    def run(step, rounds, **options):
        document = manifest(sites="a", rounds=rounds)
        return fedkeel.run(document, learner=stepping(step), output=project.output, **options)

    first = run(1, rounds=1)
    (project.output / "learner.sha256").unlink()
    went_on = run(10, rounds=2)
    assert went_on.last["w"][0] == 11
    assert went_on.history[1]["software"][0]["code"] != went_on.history[2]["software"][0]["code"]
    assert run(100, rounds=1, fresh=True).last["w"][0] == 100
    assert first.last["w"][0] == 1


@slow
def test_an_external_site_runs_its_own_learner_and_not_the_given_one(project, tmp_path, capsys):
    sites = ["a", {"name": "zurich", "external": True}]
    document = manifest(sites=sites, rounds=1, aggregator={"externalAddress": f"127.0.0.1:{free_port()}"})
    invite = project.output / "invites/zurich.invite"
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        run = pool.submit(fedkeel.run, document, learner=stepping(9), output=project.output)
        wait_until(lambda: invite.exists() or run.done())
        Hospital(tmp_path / "zurich", stack).write(entrypoint="learners:Counter").join(invite)
    assert run.result().last["w"][0] == (9 + 1) / 2
    assert "site.yaml has to name the learner at zurich" in capsys.readouterr().err


EXTERNAL = {"sites": [{"name": "z", "external": True}], "aggregator": {"externalAddress": "localhost:1"}}


@pytest.mark.parametrize(
    ("document", "options", "error", "message"),
    [
        ("absent.yaml", {}, ValueError, "absent.yaml: cannot be read"),
        ({"rounds": 1}, {}, ValueError, "one starts with 'apiVersion"),
        (manifest(), {"set": {"round": 1}}, ValueError, "spec.round: unknown field; did you mean rounds"),
        (manifest(), {"set": {"a..b": 1}}, ValueError, "'a..b' is not a field's path"),
        (manifest(), {"set": {"rounds": {1}}}, ValueError, r"set\['rounds'\]: JSON cannot hold a set"),
        (manifest(), {"set": {"seed": float("nan")}}, ValueError, "JSON cannot hold nan"),
        (manifest(), {"set": ["rounds=2"]}, ValueError, "set is a list; give a dict"),
        (manifest(), {"learner": "a:b"}, TypeError, "or set={'learner.entrypoint': 'a:b'}"),
        (manifest(), {"learner": fedkeel.Learner}, TypeError, "let its __init__ take the Site"),
        (manifest(), {"learner": lambda site, rows: None}, TypeError, "missing a required argument: 'rows'"),
        (manifest(), {"workers": 0}, ValueError, "give a whole number from 1"),
        (manifest(), {"learner": fedkeel.Learner()}, TypeError, "each site builds its own"),
        (manifest(), {"learner": print, "set": {"learner.entrypoint": "a:b"}}, ValueError, "not both"),
        (manifest(**EXTERNAL), {"learner": print}, ValueError, "every site is external"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, document, options, error, message):
    with pytest.raises(error, match=message):
        fedkeel.run(document, output=tmp_path / "out", **options)
    assert os.listdir(tmp_path) == []  # noqa: PTH208
