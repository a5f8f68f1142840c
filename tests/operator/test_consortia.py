"""The parts of the consortium controller that need no API server."""

from base64 import b64encode
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from prometheus_client import REGISTRY

from fedkeel.consortium.messages import Applicant, Enrolment
from fedkeel.consortium.signing import Signed
from fedkeel.pki.authority import Authority, hosts_in
from fedkeel.pki.keys import load_private, new_key, public_part
from fedkeel.spec.consortium import Consortium, MemberSpec
from fedkeel_operator.controller import metrics
from fedkeel_operator.controller.consortia import Blocked
from fedkeel_operator.controller.consortia.directory import DirectoryWriter
from fedkeel_operator.controller.consortia.invitations import Invitations
from fedkeel_operator.controller.consortia.offer_changes import OfferChanges
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.consortia.vault import Vault, refuse_exposure

NOW = datetime.now(UTC)
DAY = timedelta(days=1)
CA = Authority.create(NOW)
KEY = public_part(new_key()).hex()
META = {"name": "c", "namespace": "n", "resourceVersion": "1"}
CONSORTIUM = Consortium.model_validate(
    {
        "apiVersion": "fedkeel.io/v1alpha1",
        "kind": "Consortium",
        "metadata": META,
        "spec": {"members": [], "ca": {"secretName": "mine"}},
    }
)


def listing(credential_generation):
    """The Consortium's members: `a` with this credentialGeneration, or nobody."""
    if credential_generation is None:
        return []
    return [MemberSpec(name="a", credentialGeneration=credential_generation)]


@pytest.mark.parametrize(
    ("edits", "generation", "is_enrolled"),
    [
        ([3], 3, True),
        ([4], 4, False),
        ([9], 9, False),
        ([None, None, 1], 4, False),
        ([None, 1, 2], 5, False),
        ([1], 3, True),
        ([1, 2], 4, False),
    ],
    ids=str,
)
def test_a_generation_rises_with_each_revocation_or_removal_and_never_falls(edits, generation, is_enrolled):
    roster = Roster.create(NOW).following(listing(3)).with_key("a", KEY)
    for edit in edits:
        roster = roster.following(listing(edit))
    assert roster.members["a"].generation == generation
    assert (roster.members["a"].public_key == KEY) == is_enrolled


def test_the_desk_is_certified_daily_and_stays_under_an_earlier_ca_until_it_expires():
    first = Roster.create(NOW).with_desk(CA, "fl.example:443", NOW)
    assert first.with_desk(CA, "fl.example:443", NOW + DAY / 2) == first
    assert first.with_desk(CA, "fl.example:443", NOW + 2 * DAY) != first
    [moved] = first.with_desk(CA, "new.example:443", NOW).desks
    assert hosts_in(moved.certificate.encode())[0].endswith(".new.example")

    renewed = Authority.create(NOW)
    assert first.with_desk(renewed, "fl.example:443", NOW + 364 * DAY).desks[0] == first.desks[0]
    assert len(first.with_desk(renewed, "fl.example:443", NOW + 366 * DAY).desks) == 1


def test_a_directory_changes_only_when_its_certificates_are_a_day_old():
    roster = Roster.create(NOW).following(listing(1)).with_key("a", KEY)
    writer = DirectoryWriter("c")
    first = writer.write(roster, CA, [], {}, NOW)
    assert writer.write(roster, CA, [], {}, NOW + DAY / 2) == first
    assert writer.write(roster, CA, [], {}, NOW + DAY) != first


async def authority_from(certificate, key, now=NOW):
    data = {"tls.crt": b64encode(certificate), "tls.key": b64encode(key)}
    return await Vault(mock.AsyncMock(**{"get.return_value": {"data": data}}), CONSORTIUM).authority(now)


@pytest.mark.parametrize(
    ("certificate", "key", "now", "problem"),
    [
        (b"", CA.key, NOW, "tls.crt has no certificate"),
        (CA.issue_client("a", NOW).certificate, CA.key, NOW, "is not that of a CA"),
        (CA.certificate, b"text", NOW, "no unencrypted private key"),
        (CA.certificate, new_key(), NOW, "tls.key does not match"),
        (CA.certificate, CA.key, NOW + 4000 * DAY, "expired at"),
        (CA.certificate, CA.key, NOW - DAY, "is not valid until"),
    ],
    ids=range(6),
)
async def test_a_secret_that_is_no_usable_ca_is_refused(certificate, key, now, problem):
    with pytest.raises(Blocked, match=f"The Secret mine cannot serve as the CA: .*{problem}"):
        await authority_from(certificate, key, now)


async def test_the_ca_is_the_first_certificate_of_a_chain_and_may_have_an_rsa_key():
    key = rsa.generate_private_key(65537, 2048)
    root = x509.load_pem_x509_certificate(CA.certificate)
    name = x509.Name.from_rfc4514_string("CN=intermediate")
    builder = x509.CertificateBuilder(root.subject, name, key.public_key(), 1, NOW - DAY, NOW + DAY)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    intermediate = builder.sign(load_private(CA.key), hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )

    authority = await authority_from(intermediate.public_bytes(pem) + CA.certificate, key_pem)
    assert authority.certificate == intermediate.public_bytes(pem)
    issued = x509.load_pem_x509_certificate(authority.issue_client("a", NOW).certificate)
    issued.verify_directly_issued_by(intermediate)


@pytest.mark.parametrize(
    ("claimed", "signer", "enrolment", "is_enrolled"),
    [
        ("invite", "invite", Enrolment(member="a", public_key=KEY), True),
        ("invite", "other", Enrolment(member="a", public_key=KEY), False),
        ("other", "other", Enrolment(member="a", public_key=KEY), False),
        ("invite", "invite", Enrolment(member="b", public_key=KEY), False),
        ("invite", "invite", Enrolment(member="a", public_key="00"), False),
    ],
)
async def test_only_a_key_that_a_live_invite_has_signed_is_enrolled(claimed, signer, enrolment, is_enrolled):
    keys = {"invite": new_key(), "other": new_key()}
    spec = {
        "consortium": "c",
        "member": "a",
        "generation": 1,
        "publicKey": public_part(keys["invite"]).hex(),
        "expiresAt": (NOW + DAY).isoformat(),
    }
    api = mock.AsyncMock(**{"find_if_served.return_value": [{"metadata": META, "spec": spec}]})
    roster = Roster.create(NOW).following(listing(1))
    invitations = await Invitations.sift(api, "n", "c", roster, NOW)
    signed = Signed.of(enrolment, keys[signer])
    applicants = {"a": Applicant(invite_key=public_part(keys[claimed]).hex(), enrolment=signed)}
    assert (invitations.enrol(roster, applicants) != roster) == is_enrolled
    taken = roster.with_key("a", public_part(new_key()).hex())
    assert invitations.enrol(taken, applicants) == taken


@pytest.mark.parametrize(
    "settings",
    [
        {"volumes": [{"secret": {"secretName": "mine"}}]},
        {"volumes": [{"projected": {"sources": [{"secret": {"name": "c-roster"}}]}}]},
        {"env": [{"valueFrom": {"secretKeyRef": {"name": "c-consortium-ca"}}}]},
    ],
)
def test_every_way_to_name_a_consortiums_secret_is_refused(settings):
    with pytest.raises(Blocked, match="podTemplate names the Secret"):
        refuse_exposure(CONSORTIUM, Roster.create(NOW), settings, "podTemplate")


def test_another_object_may_have_the_name_of_a_consortiums_secret():
    settings = {
        "volumes": [{"name": "mine", "configMap": {"name": "mine"}, "secret": {"secretName": "data"}}]
    }
    refuse_exposure(CONSORTIUM, Roster.create(NOW), settings, "podTemplate")


def test_a_consortium_is_woken_by_what_changes_an_offer_and_not_by_each_round():
    woken = []
    changes = OfferChanges(lambda *consortium: woken.append(consortium))

    def wakes(is_deleted=False, **status):
        woken.clear()
        meta = {"uid": "u", "namespace": "n", "generation": 1}
        federation = {"metadata": meta, "status": {"consortium": {"name": "c"}, **status}}
        changes.note(federation, is_deleted=is_deleted)
        return woken == [("n", "c")]

    assert wakes(round=1)
    assert not wakes(round=2)
    assert wakes(phase="Succeeded")
    assert wakes(phase="Succeeded", is_deleted=True)


def test_the_metrics_follow_the_status_and_go_with_the_consortium():
    def sample(name, **labels):
        usual = {"namespace": "n", "consortium": "c", "site": "a"}
        return REGISTRY.get_sample_value(f"fedkeel_operator_member_{name}", usual | labels)

    member = {"name": "a", "enrolled": True, "online": False, "version": "2", "decisions": {"f": "Declined"}}
    metrics.show_consortia([{"metadata": META, "status": {"members": [member]}}])
    assert sample("enrolled") == 1
    assert sample("online") == 0
    assert sample("info", version="2") == 1
    assert sample("decision", federation="f", decision="Declined") == 1
    metrics.show_consortia([])
    assert sample("enrolled") is None
