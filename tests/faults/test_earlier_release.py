"""An earlier release's sites and aggregator, taken from git, work with this one's."""

import subprocess
import sys
from datetime import timedelta

import pytest

from fedkeel.pki.authority import LIFETIME, REISSUE_AFTER
from tests.builders import ROOT
from tests.operator.test_manifests import build

RELEASE = "aec27e5"
"""The last one without pushed models, lasting answers and calls that stay open."""


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "runtime"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the repository has no history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    return tmp_path / "runtime"


def test_only_a_release_that_reads_its_certificate_once_fails_the_pods_probe(release):
    for workload in build().values():
        probe = workload.job["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]
        assert (
            timedelta(seconds=probe["initialDelaySeconds"] + 4 * probe["periodSeconds"])
            < LIFETIME - REISSUE_AFTER
        )
    command = [sys.executable, "-m", *probe["exec"]["command"]]
    assert [
        subprocess.run(command, cwd=folder, capture_output=True).returncode for folder in (release, ROOT)
    ] == [2, 0]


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
    assert rig.log(earlier).startswith("earlier")
