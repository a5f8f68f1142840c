"""The first release's sites and aggregator, taken from git, work with this one's."""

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


@pytest.mark.parametrize(
    ("earlier", "size", "options"),
    [("aggregator", 400_000, {"aggregation": {}, "compression": {}}), ("aggregator", 9, {}), ("a", 9, {})],
    ids=["aggregator, plain and large", "aggregator", "site"],
)
async def test_a_mixed_federation_ends_like_any_other(rig, release, earlier, size, options):
    rig.sources[earlier] = release
    rig.write({"size": size}, **options).aggregator()
    for site in "ab":
        rig.site(site)
    await rig.assert_ends_as_if_undisturbed()
    assert rig.log(earlier).startswith("earlier")
    assert (await rig.status_when(lambda _: True)).warnings == []
