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
