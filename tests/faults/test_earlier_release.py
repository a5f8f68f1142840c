"""An earlier release's sites and aggregator, taken from git, work with this one's."""

import subprocess

import pytest

from tests.builders import ROOT

RELEASE = "aec27e5"
"""The last one without pushed models, lasting answers and calls that stay open."""


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "runtime"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the repository has no history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    return tmp_path / "runtime"


async def test_the_aggregator_names_the_sites_that_read_their_certificate_once(rig, release):
    rig.sources["a"] = release
    rig.write({"holdAt": 1}, aggregation={}, compression={}).aggregator()
    for site in "ab":
        rig.site(site)
    assert (await rig.status_when(lambda status: status.collaborators.connected == 2)).dated_sites == ["a"]


@pytest.mark.parametrize(("earlier", "size"), [("aggregator", 9), ("a", 9), ("aggregator", 400_000)])
async def test_a_mixed_federation_ends_like_any_other(rig, release, earlier, size):
    rig.sources[earlier] = release
    (rig.sources[earlier] / "fedkeel/__init__.py").write_text(
        (rig.sources[earlier] / "fedkeel/__init__.py").read_text() + "print('earlier', flush=True)\n"
    )
    rig.write({"size": size}, aggregation={}, compression={}).aggregator()
    for site in "ab":
        rig.site(site)
    await rig.assert_ends_as_if_undisturbed()
    status = await rig.status_when(lambda _: True)
    assert (status.dated_sites is None) == (earlier == "aggregator")
    assert rig.log(earlier).startswith("earlier")
