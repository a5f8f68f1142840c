"""`--debug` and `--logs`, on a real terminal."""

import subprocess
import sys
import termios

import pexpect
import pytest

from fedkeel.launcher.printed import Printed
from fedkeel.logs import printed_file
from tests.builders import wait_until

STOPPING = """
from learners import Counter

class Stopping(Counter):
    def train(self, model, task):
        secret = 40 + task.round
        if self.site.name == "a" and task.round == 1:
            breakpoint()
        if self.site.name == "a" and task.round == 2:
            raise ValueError("no such patient")
        if self.site.name == "b" and task.round == 1:
            self.hold(task)
            print("b has trained")
        return super().train(model, task)
"""

FAILING_TOGETHER = """
from learners import Counter

class Failing(Counter):
    def answer(self, question, task):
        if self.site.name == "a":
            breakpoint()
        self.hold(task)
        raise ValueError("b gives up")
"""

PRINTING = """
import os
from learners import Counter

class Printing(Counter):
    def train(self, model, task):
        print(f"[red]{self.site.name}[/red] trains in round {task.round}\\x1b]0;title\\x07")
        os.system(f"echo a child of {self.site.name} >&2")
        if self.site.name == "bb" and task.round == 2:
            breakpoint()
        return super().train(model, task)
"""

SCRIPT = """
import sys
from pathlib import Path
import numpy as np
import fedkeel

site = fedkeel.connect(initial_model=lambda: {"w": np.zeros(1)})
for task in site.tasks():
    if task.kind != "train":
        continue
    if task.round == 2:
        breakpoint()
        raise ValueError("no such patient")
    Path(f"began-{site.name}").touch()
    site.finish(fedkeel.Result(model=task.model))
    while not (Path("began-a").exists() and Path("began-b").exists()):
        pass
    print(f"{site.name} has finished", file=sys.stderr)
"""
SCRIPTED = {"entrypoint": None, "learner": {"command": [sys.executable, "train.py"]}}
slow_with_scripts = pytest.mark.slow("runtime/fedkeel/scripts/*.py", "runtime/fedkeel/debugging/*.py")


@pytest.fixture
def at_terminal(project):
    started = []

    def start(*arguments):
        program, *words = project.command
        terminal = pexpect.spawn(
            program, [*words, *arguments], cwd=project.folder, env=project.environment(), encoding="utf-8"
        )
        terminal.timeout = 120
        started.append(terminal)
        return terminal

    yield start
    for terminal in started:
        terminal.close(force=True)


def ask(terminal, command):
    """Type a command at the prompt, and return all that appears up to the next prompt."""
    terminal.sendline(command)
    terminal.expect_exact("(Pdb) ")
    return terminal.before


def log_of(project, name):
    return (project.output / "logs" / name).read_text()


def test_a_site_stops_at_its_breakpoint_and_after_its_exception_and_quitting_stops_the_run(
    project, at_terminal
):
    (project.folder / "mine.py").write_text(STOPPING)
    participation = {"deadlineSeconds": 0.01, "closeAtFraction": 0.5}
    config = {"gate": str(project.folder)}
    project.write("mine:Stopping", config, {"maxAttempts": 1}, participation=participation)
    terminal = at_terminal("--debug", "a", "--workers", "1", "--logs")
    terminal.expect_exact("rounds wait for every site")
    terminal.expect_exact("(Pdb) ")

    project.let_go()
    wait_until(lambda: "Finished train" in log_of(project, "site-b.log"))
    # The launcher takes the interrupt and passes it on, so it has had its chance to print.
    terminal.sendintr()
    terminal.expect_exact("--KeyboardInterrupt--")
    assert "b has trained" not in terminal.before
    terminal.expect_exact("(Pdb) ")
    assert ask(terminal, "p secret").split() == ["p", "secret", "41"]

    shown = ask(terminal, "continue")
    assert 'raise ValueError("no such patient")' in shown
    assert "Post mortem" in shown
    assert "42" in ask(terminal, "p secret")

    terminal.sendline("quit")
    terminal.expect(pexpect.EOF)
    assert "b | b has trained" in shown + terminal.before
    assert "the same command resumes the run" in terminal.before
    assert terminal.wait() == 130
    assert project.processes() == []
    assert project.model()["steps"] == 1
    assert "Failed at" not in log_of(project, "site-a.log")


@pytest.mark.slow(
    "runtime/fedkeel/launcher/*.py",
    "runtime/fedkeel/debugging/*.py",
    "runtime/fedkeel/collaborator/process/*.py",
)
def test_a_learner_in_the_debugger_outlives_a_run_that_fails_but_not_its_launcher(project, at_terminal):
    (project.folder / "mine.py").write_text(FAILING_TOGETHER)
    workflow = {"type": "Custom", "entrypoint": "learners:explore"}
    project.write("mine:Failing", {"gate": str(project.folder)}, workflow=workflow, rounds=None)
    terminal = at_terminal("--debug", "a")
    terminal.expect_exact("(Pdb) ")
    project.let_go()
    wait_until(lambda: "Killing the learner's process" in log_of(project, "site-a.log"))
    assert (project.output / "run-failure.txt").exists()
    assert ask(terminal, "p task.round, task.aborted").split()[-2:] == ["(1,", "True)"]

    terminal.kill(15)
    terminal.expect_exact("b gives up")
    terminal.expect_exact("Stopped.")
    assert termios.tcgetattr(terminal.child_fd)[3] & termios.ECHO
    assert terminal.wait() == 143
    assert project.processes() == []


def test_logs_name_the_site_in_a_shared_worker_and_a_breakpoint_without_debug_says_what_to_do(project):
    (project.folder / "mine.py").write_text(PRINTING)
    shown = project.write("mine:Printing", sites=["a", "bb"]).run(0, "--logs", "--workers", "1")
    lines = shown.splitlines()
    for site in ("a", "bb"):
        assert lines.count(f"{site:2} | [red]{site}[/red] trains in round 1?]0;title?") == 1
        assert f"{site:2} | a child of {site}" in lines
        assert f"{site:2} | the learner was closed" in lines
    assert "use fedkeel run --debug SITE" in shown


@slow_with_scripts
def test_a_scripts_errors_keep_its_name_while_another_site_has_its_turn(project):
    (project.folder / "train.py").write_text(SCRIPT)
    lines = project.write(**SCRIPTED, rounds=1).run(0, "--logs", "--workers", "1").splitlines()
    assert sorted(line for line in lines if "has finished" in line) == [
        "a | a has finished",
        "b | b has finished",
    ]


@slow_with_scripts
def test_a_script_stops_at_its_breakpoint_and_once_after_its_exception(project, at_terminal):
    (project.folder / "train.py").write_text(SCRIPT)
    (project.folder / "began-b").touch()
    project.write(**SCRIPTED, sites="a")
    terminal = at_terminal("--debug", "a")
    terminal.expect_exact("(Pdb) ")
    assert ask(terminal, "continue").count("ValueError: no such patient") == 1
    assert ask(terminal, "p task.round").split() == ["p", "task.round", "2"]
    terminal.sendline("quit")
    assert "Traceback" not in terminal.read()
    assert terminal.wait() == 130
    assert project.processes() == []


@pytest.mark.slow("runtime/fedkeel/launcher/*.py", "runtime/fedkeel/debugging/*.py")
def test_without_a_terminal_the_debugger_reads_what_is_piped_and_the_run_says_so(project):
    (project.folder / "mine.py").write_text("secret = 41\nimport not_installed")
    process = project.write("mine:Absent", sites="a").start("--debug", "a", stdin=subprocess.PIPE)
    shown, _ = process.communicate("p secret + 1\n")
    assert "--debug finds no terminal" in shown
    assert "(Pdb) 42\n" in shown
    assert process.returncode == 130
    assert project.processes() == []


@pytest.mark.slow("runtime/fedkeel/launcher/*.py")
def test_a_baseline_that_leaves_the_debugged_site_out_runs_without_it(project):
    project.write(sites=[{"name": "a", "tasks": ["Train"]}, "b"], rounds=1)
    project.finish(project.start("--debug", "a", "--baselines", stdin=subprocess.DEVNULL))
    assert (project.output / "alone-b/last.safetensors").exists()
    assert not (project.output / "alone-b/logs/site-a.log").exists()


def test_only_a_local_site_can_be_debugged(project):
    sites = ["a", {"name": "zurich", "external": True}]
    project.write(sites=sites, aggregator={"externalAddress": "localhost:1"})
    assert "no site called 'zurich' runs on this machine; name one of a" in project.run(2, "--debug=zurich")


def test_printed_lines_are_shown_once_and_whole_and_as_text(tmp_path):
    file = printed_file(tmp_path, "a")
    file.write_bytes(b"of an earlier run\n")
    shown = []
    printed = Printed(tmp_path, ["a", "quiet"], shown.append)
    with file.open("ab", buffering=0) as output:
        output.write(b"10%\r\x1b[32m100%\x1b[0m\r\ncaf\xc3")
        printed.show_new()
        output.write(b"\xa9\t\xff\nno end")
        printed.show_new()
    assert shown == ["a     | 100%", "a     | café    \N{REPLACEMENT CHARACTER}"]
    printed.show_new(has_ended=True)
    assert shown[2:] == ["a     | no end"]
