import pytest

OWN = (
    "notes.txt",
    "logs/site-b.log",
    "sites/a/data.csv",
    "sites/b/cache/data.csv",
    "store/mine",
    "ca/tls.key",
)


def test_fresh_starts_again_and_spares_the_users_own_files(project):
    own = [project.output / name for name in OWN]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    project.write(sites="a", evaluation={"crossSite": True}, rounds=3).run(0, "--fresh")
    changes = ("--set=evaluation=null", "--set=learner.config.step=5", "--set=rounds=1")
    assert "--fresh" in project.run(2, *changes)
    project.run(2, "--fresh", "--set=rounds=0")
    assert project.model()["steps"] == 3

    assert "Resuming" not in project.run(0, "--fresh", *changes)
    assert (project.model()["w"][0], len(project.history())) == (5, 2)
    assert not [*project.output.glob("cross-site.json"), *project.output.glob("sites/a/state/best")]
    assert [path.read_text() for path in own] == ["mine"] * len(own)


def test_fresh_clears_the_caches_of_a_run_that_committed_nothing(project):
    project.write("nowhere:Learner", sites="a").run(1)
    (cached := project.output / "sites/a/cache/half").parent.mkdir(parents=True, exist_ok=True)
    cached.touch()
    project.write(sites="a").run(0, "--fresh")
    assert not cached.exists()


def test_fresh_leaves_a_run_that_is_under_way_alone(project):
    running = project.write(sites="a", config={"holdAt": 2}).start()
    project.wait_until_held("a")
    assert "another fedkeel run is using" in project.start("--fresh").communicate()[0]
    project.let_go()
    project.finish(running)
    assert len(project.history()) == 3


@pytest.mark.parametrize("name", ["models/resnet.pt", "commits/list.txt"])
def test_fresh_deletes_nothing_from_a_folder_that_only_looks_like_a_runs(project, name):
    for path in (own := [project.output / "store" / name, project.output / "best.safetensors"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert f"{name} is not of a run" in project.write(sites="a").run(1, "--fresh")
    assert [path.read_text() for path in own] == ["mine"] * 2


def files_of(project):
    kept = (path for path in project.output.rglob("*") if path.is_file() and "failed-fresh" not in path.parts)
    return {path: path.read_bytes() for path in kept}


def test_fresh_loses_nothing_to_a_new_run_that_cannot_work(project):
    project.write("learners:Noisy", sites="a").run()
    before = files_of(project)
    (project.folder / "link").symlink_to("out/last.safetensors")
    refused = {
        "initialModel.url=link": "spec.initialModel.url needs",
        f"initialModel.url={(project.output / 'best.safetensors').as_uri()}": "spec.initialModel.url needs",
        "collaborators.a.config={teachers: [out/sites/a/state/rounds]}": "config.teachers[0] needs",
        "learner.config={warm: out}": "spec.learner.config.warm needs",
        "initialModel.url=absent": "the one before is back in out",
        "learner={entrypoint: 'learners:Faulty', config: {fault: raise}}": "the one before is back in out",
    }
    for change, message in refused.items():
        assert message in project.run(1, "--fresh", f"--set={change}")
        assert files_of(project) == before
    assert "KeyError" in (project.output / "logs/failed-fresh/site-a.log").read_text()
    assert "Nothing was trained" in project.run()


def test_the_old_run_outlasts_a_fresh_one_that_is_stopped_before_its_first_round(project):
    project.write(sites="a", config={"step": 7}).play()
    launcher = project.write(sites="a", config={"holdAt": 1}).start("--fresh")
    project.wait_until_held("a")
    launcher.terminate()
    assert "stays in out/.replaced" in project.finish(launcher, 143)
    project.run(1, "--fresh", "--set=learner.entrypoint=nowhere:Learner")
    assert project.model()["w"][0] == 14

    project.let_go()
    assert "Nothing was trained" not in project.run(0, "--fresh")
    assert project.model()["w"][0] == 2
    assert not [*project.output.glob(".replaced"), *project.output.glob("logs/failed-fresh")]


def test_a_launcher_that_was_killed_while_it_moved_the_old_run_leaves_it_whole(project):
    project.write(sites="a").play()
    (project.output / ".moving/store").mkdir(parents=True)
    (project.output / "store/commits").rename(project.output / ".moving/store/commits")
    assert "Nothing was trained" in project.run()
