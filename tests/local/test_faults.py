import signal

import pytest

from tests.builders import assert_identical, wait_until

NOISY = {
    "entrypoint": "learners:Noisy",
    "sites": [{"name": "s", "replicas": 2}],
    "rounds": 5,
    "aggregation": {"optimizer": {"name": "Yogi", "biasCorrection": True, "schedule": {"warmupRounds": 4}}},
}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import absent_package", ['mine.py", line 1', "No module named 'absent_package'"]),
        ("def build(:", ['mine.py", line 1', "SyntaxError"]),
        (
            "def build(site):\n    return site.config['path']",
            ['mine.py", line 2, in build', "KeyError: 'path'"],
        ),
    ],
    ids=["import", "syntax", "build"],
)
def test_a_learner_that_cannot_be_built_ends_with_the_users_own_traceback(project, source, expected):
    (project.folder / "mine.py").write_text(source)
    output = project.write("mine:build").run(1, "--workers=1")
    assert all(text in output for text in expected), output
    assert output.count('File "') == 1


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raise", 'raise KeyError("no column [bold]age[/bold]")'),
        ("exit", "SystemExit: 3"),
        ("segfault", "the learner's process was killed by SIGSEGV"),
    ],
)
def test_a_learner_that_fails_everywhere_ends_the_run(project, fault, expected):
    output = project.write("learners:Faulty", {"fault": fault}).run(1, "--workers=1")
    assert expected in output
    assert "Failed: No site succeeded in training in round 1" in output
    assert output.count("Traceback") <= 1


def test_a_passing_fault_is_retried_and_a_lasting_one_excuses_its_site(project):
    sites = [{"name": "a", "config": {"fault": "once"}}, {"name": "b", "config": {"fault": "nan"}}]
    output = project.write("learners:Faulty", sites=sites).run()
    results = {site: tasks["train"] for site, tasks in project.history()[1]["sites"].items()}
    assert [(r["outcome"], r["attempts"]) for r in results.values()] == [("ok", 2), ("refused", 3)]
    assert project.model()["w"].tolist() == [2, 2, 2]
    assert "b gave no update in 2 of 2 rounds: tensor 'w' holds NaN" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_stopped_run_leaves_no_process_and_resumes_to_the_same_model(project, new_project, number):
    process = project.write(config={"holdAt": 3}, **NOISY).start()
    project.wait_until_held("s-0", "s-1")
    process.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not project.processes())
        project.finish(process, -number)
    else:
        output = project.finish(process, 128 + number)
        assert "the same command resumes" in output
        assert "Traceback" not in output
    assert project.model()["steps"] == 2
    project.let_go()
    project.run(0, "--workers=1")
    assert_same_as_undisturbed(project, new_project())


@pytest.mark.parametrize("victim", ["aggregator", "s-1"])
def test_a_killed_process_is_restarted_and_changes_nothing(project, new_project, victim):
    process = project.write(config={"holdAt": 3}, **NOISY).start()
    project.wait_until_held("s-0", "s-1")
    project.processes(victim)[0].kill()
    project.let_go()
    assert "was killed by SIGKILL (often a lack of memory); restarting it" in project.finish(process)
    assert_same_as_undisturbed(project, new_project())


def test_an_aggregator_that_dies_after_the_end_is_not_waited_for(project):
    process = project.write("learners:SlowToClose").start()
    wait_until((project.folder / "closing").exists)
    next(line for line in process.stdout if line.startswith("round 2/2"))
    for aggregator in project.processes("aggregator"):
        aggregator.kill()
    project.let_go()
    assert "Completed 2 rounds" in project.finish(process)


def assert_same_as_undisturbed(project, other):
    other.write(**NOISY).play()
    assert_identical(project.model(), other.model())
    assert [line["round"] for line in project.history()] == list(range(6))
