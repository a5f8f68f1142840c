"""The API server and the loader agree."""

import json
import re
import uuid

import pytest
import yaml

from fedkeel.limits import MAX_COLLABORATOR_ENTRIES
from fedkeel.spec.loader import load_federation, parse_federation
from tests.builders import manifest, wait_until
from tests.cluster.kube import SYSTEM, Namespace
from tests.reconciler.consortium import KIND
from tests.spec.cases import (
    BAD_FILES,
    BAD_MANIFESTS,
    BAD_MASKING,
    BAD_MEMBERSHIP,
    EDGE_MANIFESTS,
    OPERATORS_FIELDS,
    SAVED_FORMS,
    YAML_SCALARS,
    masked,
    member,
    of_consortium,
)

pytestmark = pytest.mark.slow(
    "crds/*", "charts/**/*", "runtime/fedkeel/spec/*.py", "runtime/fedkeel/limits.py", "tests/spec/cases.py"
)
DRY_RUN = "--dry-run=server"
STORED = manifest(learner={"config": {"deep": {"a": 1}}}, sites=[{"name": "a", "config": {"x": 1}}])


@pytest.fixture(scope="module")
def namespace(kubeconfig):
    namespace = Namespace(f"schema-{uuid.uuid4().hex[:8]}", kubeconfig)
    namespace.kubectl("create", "namespace", namespace.name)
    namespace.apply(STORED | {"metadata": {"name": "stored"}})
    return namespace


@pytest.mark.parametrize("name", BAD_MANIFESTS)
def test_what_the_loader_refuses_the_api_server_refuses(namespace, name):
    document, message = BAD_MANIFESTS[name]
    error = namespace.apply(document, DRY_RUN, check=False).stderr
    assert "is invalid" in error or "unknown field" in error
    if name in BAD_MASKING | BAD_MEMBERSHIP:
        assert message in error


@pytest.mark.parametrize("document", EDGE_MANIFESTS.values(), ids=EDGE_MANIFESTS)
def test_what_is_just_allowed_is_allowed_on_both_sides(namespace, document):
    served = json.loads(namespace.apply(document, DRY_RUN, "--output=json").stdout)
    assert parse_federation(served).spec == parse_federation(document).spec


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_same_values_on_both_sides(namespace, tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    found = json.loads(namespace.kubectl("apply", "-f", tmp_path / "f", DRY_RUN, "--output=json").stdout)
    served = found.get("items", [found])[-1]
    assert parse_federation(served).spec == load_federation(tmp_path / "f").spec


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_file_that_the_loader_refuses_kubectl_refuses(namespace, name):
    error = namespace.apply(BAD_FILES[name][0], DRY_RUN, check=False).stderr
    assert re.search(
        "error (parsing|converting|validating)|too large|is invalid|unsupported value", error, re.I
    )


def test_values_and_defaults_are_the_same_on_both_sides(namespace, tmp_path):
    sites = [{"name": "s", "replicas": 3}, "s-3", "s-01"]
    optimizer = {"name": "Yogi", "beta1": 0, "schedule": {"decay": "Exponential", "rate": 1}}
    aggregation = {"method": "Krum", "byzantine": 1, "selected": 4, "optimizer": optimizer}
    text = yaml.safe_dump(
        manifest(
            sites=sites, aggregation=aggregation, learner={"config": {"values": "HERE"}, "stateStorage": {}}
        )
    )
    text = text.replace("HERE", "".join(f"\n      - {scalar}" for scalar in YAML_SCALARS))
    (tmp_path / "f.yaml").write_text(text)
    served = json.loads(namespace.apply(text, DRY_RUN, "--output=json").stdout)
    assert parse_federation(served).spec == load_federation(tmp_path / "f.yaml").spec
    assert (served["spec"]["storage"], served["spec"]["learner"]["maxAttempts"]) == (
        {"reclaimPolicy": "Retain"},
        3,
    )


@pytest.mark.parametrize(
    ("edit", "frozen_field"),
    [
        ({"seed": 1}, "spec.seed"),
        ({"workflow": {"type": "Evaluate"}}, "spec.workflow"),
        ({"workflow": {"type": "Train"}}, None),
        ({"learner": {"config": {"deep": {"a": 2}}}}, "spec.learner.config"),
        ({"learner": {"learningRate": 1}}, "spec.learner.learningRate"),
        ({"collaborators": [{"name": "a", "config": {"x": 2}}]}, "collaborators[].config"),
        ({"aggregation": {"optimizer": {"name": "Yogi"}}}, "spec.aggregation"),
        ({"aggregation": {"buffers": "Frozen"}}, "spec.aggregation"),
        ({"aggregation": {"buffers": "Combine"}}, None),
        ({"privacy": {"mode": "Local", "clipNorm": 1, "noiseMultiplier": 1}}, "spec.privacy"),
        ({"storage": {"size": "1Ti"}}, None),
        ({"learner": {"entrypoint": "other:build", "code": {"configMap": "other"}}}, "spec.learner.code"),
        ({"storage": {"existingClaim": "other"}}, "spec.storage.existingClaim"),
        ({"storage": {"reclaimPolicy": "Delete"}, "suspend": True, "ttlSecondsAfterFinished": 0}, None),
        ({"compression": {"upload": {"codec": "KC"}}}, "spec.compression"),
        ({"evaluation": {"patience": 3}}, "spec.evaluation.patience"),
        ({"initialModel": {"url": "start.safetensors"}}, "spec.initialModel"),
        ({"participation": {"deadlineSeconds": 60, "sampleFraction": 0.5}}, None),
        ({"learner": {"localTensors": ["*.norm.*"]}}, "spec.learner.localTensors"),
        ({"learner": {"stateStorage": {}}}, None),
        ({"collaborators": [{"name": "a", "config": {"x": 1}, "stateGeneration": 2}]}, None),
        ({"rounds": 9, "learner": {"image": "other"}}, None),
        ({"collaborators": [{"name": "new"}, {"name": "a", "config": {"x": 1}}]}, None),
    ],
    ids=str,
)
def test_only_frozen_fields_refuse_an_edit_and_not_with_a_new_run_id(namespace, edit, frozen_field):
    error = refusal_of(namespace, edit)
    if frozen_field is None:
        assert error == ""
    else:
        assert re.search(f"{re.escape(frozen_field)}(: Forbidden:)? cannot change during a run", error), error
        assert refusal_of(namespace, edit | {"runId": "next"}) == ""


def refusal_of(namespace, edit, name="stored"):
    patch = json.dumps({"spec": edit})
    return namespace.kubectl(
        "patch", f"federation/{name}", "--type=merge", "-p", patch, DRY_RUN, check=False
    ).stderr


def test_secure_aggregation_is_frozen_apart_from_the_round_to_give_up(namespace):
    namespace.apply(masked({"abandonRound": 1}, name="masked"))
    for section in ({"abandonRound": 2}, {"abandonRound": None}, {"maxChange": 2**20}):
        assert refusal_of(namespace, {"secureAggregation": section}, "masked") == ""
    for section in ({"minSites": 3}, {"maxChange": 2}, None):
        edit = {"secureAggregation": section}
        assert "cannot change during a run" in refusal_of(namespace, edit, "masked")
        assert refusal_of(namespace, edit | {"runId": "next"}, "masked") == ""
    namespace.apply(manifest("plain", sites="abc"))
    assert "cannot change during a run" in refusal_of(namespace, {"secureAggregation": {}}, "plain")


@pytest.mark.parametrize(("document", "message"), OPERATORS_FIELDS.values(), ids=OPERATORS_FIELDS)
def test_what_the_operator_fills_in_for_a_consortium_is_refused(namespace, document, message):
    assert message in namespace.apply(document, DRY_RUN, check=False).stderr


def test_the_consortium_is_frozen_and_its_members_can_be_chosen_later(namespace):
    namespace.apply(of_consortium("shared"))
    assert "cannot change during a run" in refusal_of(namespace, {"consortium": "other"}, "shared")
    assert refusal_of(namespace, {"rounds": 9}, "shared") == ""
    assert refusal_of(namespace, {"collaborators": [member("a")]}, "shared") == ""


def test_storage_cannot_shrink_within_a_run(namespace):
    assert "can grow but not shrink" in refusal_of(namespace, {"storage": {"size": "10G"}})
    assert refusal_of(namespace, {"storage": {"size": "10G"}, "runId": "next"}) == ""


def test_a_new_run_cannot_be_kept_in_the_claim_of_the_last(namespace):
    namespace.apply(manifest("continued", storage={"existingClaim": "mine"}))
    assert "would continue the last run" in refusal_of(namespace, {"runId": "next"}, "continued")


def test_the_longest_list_of_sites_can_be_edited(namespace):
    """The API server bounds what a rule may cost, and this one compares every entry with every other."""
    sites = [
        {"name": f"{'s' * 58}-{number:04}", "config": {"x": number}}
        for number in range(MAX_COLLABORATOR_ENTRIES)
    ]
    namespace.apply(manifest("many", sites, secureAggregation={}))
    assert refusal_of(namespace, {"rounds": 3}, "many") == ""


def test_state_storage_is_refused_where_adding_it_would_do_nothing(namespace):
    options = {"name": "claims", "suspend": True, "compression": {"upload": {"codec": "STC"}}}
    namespace.apply(manifest(**options))
    refusal = namespace.apply(manifest(learner={"stateStorage": {}}, **options), DRY_RUN, check=False)
    assert "the sites have claims already" in refusal.stderr


def test_state_storage_cannot_be_resized(namespace):
    namespace.apply(manifest("sized", learner={"stateStorage": {}}))
    assert "cannot change during a run" in refusal_of(
        namespace, {"learner": {"stateStorage": {"size": "2Gi"}}}, "sized"
    )


def test_kubectl_explains_a_field(namespace):
    explain = ("explain", "federation.spec.learner.entrypoint")
    assert "module:callable" in wait_until(lambda: namespace.kubectl(*explain, check=False).stdout)


@pytest.mark.parametrize(
    ("action", "allowed"),
    [
        ("get secrets", True),
        ("list secrets", False),
        ("update secrets", False),
        ("delete secrets", False),
        ("patch federations.fedkeel.io", False),
        ("patch consortiums.fedkeel.io", False),
        ("create invitations.fedkeel.io", False),
        ("create pods", False),
        ("patch nodes", False),
    ],
)
def test_the_operator_has_only_the_rights_it_needs(namespace, action, allowed):
    operator = f"--as=system:serviceaccount:{SYSTEM}:fedkeel-test-operator"
    answer = namespace.kubectl("auth", "can-i", *action.split(), operator, check=False).stdout
    assert answer.split()[0] == ("yes" if allowed else "no")


@pytest.mark.parametrize(("role", "may_edit"), [("viewer", False), ("editor", True)])
def test_a_viewer_may_follow_a_run_and_an_editor_may_start_one(namespace, role, may_edit):
    namespace.kubectl("create", "rolebinding", role, f"--clusterrole=fedkeel-test-{role}", f"--user={role}")
    wait_until(
        lambda: "stored" in namespace.kubectl("get", "federations", f"--as={role}", check=False).stdout
    )
    assert (namespace.apply(manifest(), DRY_RUN, f"--as={role}", check=False).returncode == 0) == may_edit
    assert namespace.kubectl("get", "secrets", f"--as={role}", check=False).returncode == 1


@pytest.mark.parametrize(("role", "may_revoke"), [("inviter", False), ("consortium-admin", True)])
def test_an_inviter_can_neither_edit_a_consortium_nor_read_a_secret(namespace, role, may_revoke):
    def may(action):
        return (
            namespace.kubectl("auth", "can-i", *action.split(), f"--as={role}", check=False).returncode == 0
        )

    namespace.kubectl("create", "rolebinding", role, f"--clusterrole=fedkeel-test-{role}", f"--user={role}")
    wait_until(lambda: may("create invitations.fedkeel.io"))
    assert may("patch consortiums.fedkeel.io") == may_revoke
    assert may("list jobs") == may_revoke
    assert not may("get secrets")


def test_a_members_credential_generation_cannot_go_down(namespace):
    def consortium(**entry):
        return KIND | {"metadata": {"name": "c"}, "spec": {"members": [{"name": "a", **entry}]}}

    namespace.apply(consortium(credentialGeneration=2))
    assert "cannot go down" in namespace.apply(consortium(), check=False).stderr
