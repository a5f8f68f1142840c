from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedkeel.cli import main
from fedkeel.external.signing_key import SigningKey
from fedkeel.pki.authority import Authority
from fedkeel.pki.invites import Invite
from fedkeel.pki.keys import new_key
from fedkeel.spec.site_file import load_site_file
from tests.stage import NOW

DIGEST = f"sha256:{'0' * 64}"
PINS = {"signingKey": "own.pem", "secureAggregation": {"peers": {"basel": DIGEST}, "abandonRound": 3}}


@pytest.fixture
def hospital(new_hospital):
    return new_hospital()


@pytest.fixture
def join(hospital):
    site_file = hospital.folder / "site.yaml"

    def join(*flags):
        invite = Invite.issue(Authority.create(NOW), "127.0.0.1:1", "zurich", 1, NOW, timedelta(days=1))
        return CliRunner().invoke(main, ["join", invite.to_text(), f"--site={site_file}", *flags])

    return join


def printed(join, *flags):
    return list(yaml.safe_load_all(join("--print-manifest", "--image=mine", *flags).stdout))


def test_another_run_gets_objects_of_its_own_by_name(join):
    objects = printed(join, "--name=second")
    secret, *others = (found["metadata"]["name"] for found in objects)
    assert secret.startswith("second-")
    assert others == ["second", "second"]
    assert "fedkeel-zurich" not in str(objects)


def test_another_invite_changes_the_jobs_template_which_an_api_server_refuses(join):
    first, second = (printed(join)[-1] for _ in range(2))
    assert first["metadata"] == second["metadata"]
    assert first["spec"]["template"] != second["spec"]["template"]


@pytest.mark.parametrize(("flags", "ids"), [((), 3), (("--openshift",), 0)])
def test_openshift_is_left_to_choose_the_ids(join, flags, ids):
    context = printed(join, *flags)[-1]["spec"]["template"]["spec"]["securityContext"]
    assert len(context.keys() & {"runAsUser", "runAsGroup", "fsGroup"}) == ids
    assert context["runAsNonRoot"]


def test_these_flags_are_refused_where_they_would_do_nothing(join):
    assert "go with --print-manifest" in join("--name=second").stderr


def test_a_site_that_pins_takes_its_signing_key_along(join, hospital, tmp_path):
    original = load_site_file(hospital.write(settingsDigest=DIGEST, **PINS).folder / "site.yaml")
    (key := SigningKey(original, hospital.folder)).fingerprint()
    secret, _, job = printed(join)
    (tmp_path / "site.yaml").write_text(secret["stringData"]["site.yaml"])
    loaded = load_site_file(tmp_path / "site.yaml")
    assert loaded.model_copy(update={"signing_key": "own.pem"}) == original
    in_pod = Path(loaded.signing_key)
    assert secret["stringData"][in_pod.name] == key.path.read_text()
    mounts = job["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert {mount["name"]: mount["mountPath"] for mount in mounts}["site"] == str(in_pod.parent)
    assert "Keep it private" in join("--print-manifest", "--image=mine").stdout


def test_a_site_that_pins_gets_no_manifest_that_could_not_work(join, hospital):
    def refusal():
        result = join("--print-manifest", "--image=mine")
        assert (result.exit_code, result.stdout) == (2, "")
        return result.stderr

    hospital.write(**PINS)
    assert "needs settingsDigest too" in refusal()
    hospital.write(settingsDigest=DIGEST, **PINS)
    assert "own.pem is missing; set signingKey" in refusal()
    other_curve = ec.generate_private_key(ec.SECP384R1())
    (key := hospital.folder / "own.pem").write_bytes(
        other_curve.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    assert "own.pem is no unencrypted P-256 key" in refusal()
    key.write_bytes(new_key())
    lists_itself = {"secureAggregation": {"peers": {"basel": DIGEST, "zurich": DIGEST}}}
    hospital.write(settingsDigest=DIGEST, **PINS | lists_itself)
    assert "lists this site with another fingerprint" in refusal()
