"""The first release's sites and aggregator, taken from git, work with this one's."""

import os
import signal
import subprocess

import pytest

from tests.builders import ROOT

RELEASE = "87c079d"


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "runtime"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the repository has no history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    with (tmp_path / "runtime/fedkeel/__init__.py").open("a") as file:
        file.write("print('earlier', flush=True)\n")
    return tmp_path / "runtime"


SHARED_OPTIMIZER = {"learner": {"optimizerState": "ContinueGlobal"}, "evaluation": {"crossSite": True}}
PLAIN = {"aggregation": {}, "compression": {}}


@pytest.mark.parametrize(
    ("earlier", "size", "options"),
    [
        ("aggregator", 400_000, PLAIN),
        ("aggregator", 9, {}),
        ("aggregator", 9, SHARED_OPTIMIZER),
        ("a", 900_000, PLAIN),
        ("a", 9, {}),
        ("a", 9, SHARED_OPTIMIZER | PLAIN),
    ],
    ids=[
        "aggregator, plain and large",
        "aggregator",
        "aggregator, all sections",
        "site, plain and large",
        "site",
        "site, all sections",
    ],
)
async def test_a_mixed_federation_ends_like_any_other(rig, release, earlier, size, options):
    rig.sources[earlier] = release
    rig.write({"size": size}, **options).aggregator()
    for site in "ab":
        rig.site(site)
    await rig.assert_ends_as_if_undisturbed()
    assert rig.log(earlier).startswith("earlier")
    assert (await rig.status_when(lambda _: True)).warnings == []


@pytest.mark.parametrize("options", [{}, SHARED_OPTIMIZER], ids=["own optimizers", "shared optimizer"])
async def test_a_run_that_the_release_began_goes_on_to_the_same_tensors(rig, release, options):
    rig.sources = dict.fromkeys(("aggregator", "a", "b"), release)
    rig.write({"holdAt": 3}, rounds=4, **options)
    processes = [rig.aggregator(), rig.site("a"), rig.site("b")]
    await rig.held("a", "b")
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    rig.let_go()
    rig.sources = {"rolled back": release}
    aggregator = rig.aggregator()
    for site in "ab":
        rig.site(site)
    await rig.assert_ends_as_if_undisturbed()
    status = await rig.status_when(lambda _: True)
    assert status.resumed_round == 2
    assert status.warnings == []

    aggregator.kill()
    aggregator.wait()
    rig.aggregator(log="rolled back")
    assert "use a newer fedkeel" in (await rig.status_when(lambda _: True)).message
