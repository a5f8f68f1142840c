"""External sites that pin each other, as real `fedkeel join` processes in a local run."""

import stat

import pytest

from tests.builders import assert_identical, wait_until
from tests.faults.rig import free_port
from tests.outside import conftest as outside

new_hospital = outside.new_hospital
OTHER_KEY = f"sha256:{'0' * 64}"


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    """The folder of the signing keys, which starts empty."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "fedkeel/signing-keys"


class Study:
    """A local run with these hospitals, by name, as its external sites."""

    def __init__(self, project, hospitals):
        self.project = project
        self.hospitals = hospitals
        self.digests = {}
        self.fingerprints = {}
        self._address = f"127.0.0.1:{free_port()}"

    def start(self, inside="", **options):
        sites = [*inside, *({"name": name, "external": True} for name in self.hospitals)]
        self.project.write(sites=sites, aggregator={"externalAddress": self._address}, **options)
        self._launcher = self.project.start()

    def invite(self, name):
        path = self.project.output / f"invites/{name}.invite"
        wait_until(path.exists)
        return path

    def check(self):
        for name, hospital in self.hospitals.items():
            self.digests[name], self.fingerprints[name] = hospital.check(self.invite(name))

    def join(self, terms, **fields):
        """Start each hospital with its own secureAggregation, which `terms` has by name."""
        self._sites = {}
        for name, hospital in self.hospitals.items():
            hospital.write(
                name=name, settingsDigest=self.digests[name], secureAggregation=terms[name], **fields
            )
            self._sites[hospital] = hospital.start(self.invite(name))

    def finish(self, expect=0):
        """Return what the launcher has shown."""
        for hospital, process in self._sites.items():
            hospital.finish(process, expect)
        return self.project.finish(self._launcher, expect)


def test_wrong_pins_are_named_before_any_upload_and_the_run_goes_on_once_they_are_right(
    project, new_hospital, keys
):
    hospitals = {name: new_hospital(name=name) for name in ("basel", "lyon", "zurich")}
    basel = hospitals["basel"]
    study = Study(project, hospitals)
    study.start(secureAggregation={})
    study.check()
    assert f"Made a new signing key, {keys / 'basel.pem'}" in basel.log()
    assert stat.S_IMODE((keys / "basel.pem").stat().st_mode) == 0o600
    assert len(set(study.fingerprints.values())) == 3

    right = {"peers": study.fingerprints}
    shown = basel.write(name="basel", secureAggregation=right).join(study.invite("basel"), expect=2)
    assert "needs settingsDigest too" in shown
    assert not basel.state.exists()

    study.join({"basel": {"peers": study.fingerprints | {"zurich": OTHER_KEY}}, "lyon": {}, "zurich": right})
    shown = study.finish(1)
    assert "the site.yaml of lyon does not pin basel" in shown
    assert "zurich has not signed with the key that basel pins" in shown
    assert "compare secureAggregation in site.yaml with the peers'" in basel.log()
    assert [hospital.uploads(1) for hospital in hospitals.values()] == [[], [], []]

    study.start(secureAggregation={})
    study.join(dict.fromkeys(hospitals, right))
    study.finish()
    assert project.model()["w"].tolist() == [2, 2, 2]
    assert_identical(basel.model(), project.model())
    in_clear = {line["task"] for line in basel.sent() if "tensors" in line and "masked" not in line}
    assert in_clear == {"initialize"}
    uploads = [upload for hospital in hospitals.values() for upload in hospital.uploads(1)]
    assert [upload["masked"]["members"] for upload in uploads] == [list(hospitals)] * 3
    assert len({upload["masked"]["cohort"] for upload in uploads}) == 1
    # All three have trained the same update, so only the masks tell their uploads apart.
    assert len({upload["sha256"] for upload in uploads}) == 3
    assert basel.uploads(2)[0]["masked"]["cohort"] != uploads[0]["masked"]["cohort"]


def test_a_round_is_given_up_only_if_the_sites_agree_and_their_keys_serve_for_the_next_run(
    new_project, new_hospital
):
    hospitals = {name: new_hospital(name=name) for name in ("basel", "zurich")}
    study = Study(project := new_project(), hospitals)
    options = {"rounds": 3, "config": {"holdAt": 2}}
    study.start("ab", secureAggregation={}, **options)
    study.check()
    pins = {"peers": study.fingerprints}
    study.join(dict.fromkeys(hospitals, pins), config={"holdAt": 0})
    project.wait_until_held("a", "b")
    wait_until(lambda: any("held" in line and line["round"] == 2 for line in hospitals["zurich"].sent()))
    (hospitals["zurich"].state / "held/00000002-0001.safetensors").unlink()
    project.let_go()
    assert "set spec.secureAggregation.abandonRound to 2" in study.finish(1)

    study.start("ab", secureAggregation={"abandonRound": 2}, **options)
    study.join(dict.fromkeys(hospitals, pins))
    assert "add 2 to secureAggregation.abandonRound in site.yaml" in study.finish(1)
    assert any("the federation gives up round 2" in hospital.log() for hospital in hospitals.values())

    study.start("ab", secureAggregation={"abandonRound": 2}, **options)
    study.join(dict.fromkeys(hospitals, pins | {"abandonRound": 2}))
    study.finish()
    assert project.model()["w"].tolist() == [2, 2, 2]

    again = Study(new_project(), hospitals)
    again.start("a", secureAggregation={}, rounds=1)
    for name, hospital in hospitals.items():
        hospital.write(name=name, stateDir="next")
    again.check()
    assert again.fingerprints == study.fingerprints
    again.join(dict.fromkeys(hospitals, pins), stateDir="next")
    again.finish()
    assert '"masked"' in (hospitals["basel"].folder / "next/sent.jsonl").read_text()
