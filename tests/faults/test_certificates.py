"""The certificates that the operator and the launcher replace under running processes."""

from datetime import UTC, datetime, timedelta

import pytest

from fedkeel.launcher.certificates import Certificates
from fedkeel.pki.authority import Authority, is_due
from fedkeel.pki.credentials import CredentialsFolder
from fedkeel.pki.identity import Identity
from tests.faults.rig import until

NOW = datetime.now(UTC)


@pytest.mark.parametrize("options", [{}, {"aggregator": {"certificateSeconds": 4}}])
async def test_a_run_outlasts_the_certificates_that_its_processes_began_with(rig, options):
    rig.write({"holdAt": 2}, **options)
    expiry = rig.reissue(timedelta(seconds=12))
    processes = [rig.aggregator(), rig.site("a"), rig.site("b")]
    await until(lambda: "listening" in rig.log("aggregator") and all(map(rig.log, "ab")))
    rig.reissue()
    await rig.held("a", "b")
    await until(lambda: datetime.now(UTC) > expiry)
    assert [process.poll() for process in processes] == [None] * 3
    rig.let_go()
    await rig.assert_ends_as_if_undisturbed()
    for site in "ab":
        assert ("Read a new certificate" in rig.log(site), "Aborted" in rig.log(site)) == (True, False)


@pytest.mark.parametrize("options", [{}, {"aggregator": {"certificateSeconds": 4}}])
async def test_a_site_says_once_that_its_certificate_has_expired_and_goes_on_with_the_next(rig, options):
    rig.write(**options).reissue(timedelta(seconds=-1))
    for site in "ab":
        rig.site(site)
    await until(lambda: all("Its certificate has expired; check that" in rig.log(s) for s in "ab"))
    rig.reissue()
    rig.aggregator()
    await rig.assert_ends_as_if_undisturbed()
    assert rig.log("a").count("has expired") == 1


def test_a_certificate_from_a_clock_that_was_ahead_is_issued_anew():
    certificate = Authority.create(NOW).issue_client("a", NOW + timedelta(days=3)).certificate
    assert [is_due(certificate, NOW + timedelta(days=days)) for days in (0, 3)] == [True, False]


def test_the_launcher_issues_a_week_at_a_time_with_a_new_key_each_day(tmp_path):
    certificates = Certificates(Authority.create(NOW), tmp_path, "127.0.0.1", ["a"])
    certificates.issue_if_due(NOW)
    for folder, start in (
        (certificates.aggregator_folder, NOW),
        (certificates.site_folder("a"), NOW + timedelta(hours=25)),
    ):
        first = (source := CredentialsFolder(folder))()
        certificates.issue_if_due(start + timedelta(hours=23))
        assert source() is first
        certificates.issue_if_due(later := start + timedelta(hours=25))
        assert source().key != first.key
        assert Identity.of(source().certificate).expires_at == later.replace(microsecond=0) + timedelta(
            days=7
        )


@pytest.mark.parametrize("name", ["ca.crt", "tls.crt", "tls.key"])
def test_files_that_are_caught_in_the_middle_of_a_change_are_not_taken(tmp_path, name):
    (first := (authority := Authority.create(NOW)).issue_client("a", NOW)).write(tmp_path)
    source = CredentialsFolder(tmp_path)
    (second := authority.issue_client("a", NOW)).write(tmp_path)
    for content in (b"", Authority.create(NOW).issue_client("a", NOW).files()[name]):
        (tmp_path / name).write_bytes(content)
        assert source() == first
    second.write(tmp_path)
    assert source() == second
