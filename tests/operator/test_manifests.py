import copy
import re
from datetime import UTC, datetime

import pytest

from fedkeel.pki.authority import Authority
from fedkeel.spec.loader import parse_federation
from fedkeel.spec.storage import SCRATCH_LIMIT_VARIABLE
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.gathering import add_probe
from fedkeel_operator.manifests.jobs import INPUTS_ANNOTATION, workloads
from fedkeel_operator.manifests.reader import reader_pod
from fedkeel_operator.manifests.status import Images
from tests.builders import manifest

AUTHORITY = Authority.create(datetime.now(UTC))
IMAGES = Images(aggregator="small", collaborator="torch")


def build(name="test", generation=1, images=IMAGES, chart=None, **options):
    meta = {"name": name, "namespace": "ns", "uid": "uid", "generation": generation}
    federation = parse_federation(manifest(**options) | {"metadata": meta})
    return {
        workload.site: workload
        for workload in workloads(federation, AUTHORITY, Defaults(images, 5, **(chart or {})), f"{name}/uid")
    }


def inputs(**options):
    return {site: w.job["metadata"]["annotations"][INPUTS_ANNOTATION] for site, w in build(**options).items()}


@pytest.mark.parametrize("name", ["a", "9.dots", "x" * 63, "x" * 53 + "-" + "y" * 9])
def test_child_names_are_valid_and_distinct(name):
    found = build(name, sites=["aggregator", "s" * 63, "s" * 62 + "t"], learner={"stateStorage": {}})
    names = [child["metadata"]["name"] for w in found.values() for child in (w.job, *w.mounted)]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name) for name in names)


def test_two_federations_cannot_claim_one_name():
    assert (
        build("a-b", sites=["c"])["c"].job["metadata"]["name"]
        != build("a", sites=["b-c"])["b-c"].job["metadata"]["name"]
    )


def test_templates_merge_by_name_with_the_sites_own_last():
    def template(**container):
        return {"spec": {"containers": [{"name": "collaborator", **container}]}}

    shared = template(
        env=[{"name": "A", "value": "1"}, {"name": "B", "value": "1"}], resources={"limits": {"cpu": 1}}
    )
    own = template(
        env=[{"name": "B", "valueFrom": {}}], securityContext={"readOnlyRootFilesystem": {"$patch": "delete"}}
    )
    own["metadata"] = {"labels": {"team": "x", "fedkeel.io/site": "other"}}
    pod = build(learner={"podTemplate": shared}, sites=[{"name": "a", "podTemplate": own}])["a"].job["spec"][
        "template"
    ]
    (container,) = pod["spec"]["containers"]
    assert container["env"][-2:] == [{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {}}]
    assert (container["image"], sorted(container["resources"])) == ("torch", ["limits", "requests"])
    assert "readOnlyRootFilesystem" not in container["securityContext"]
    assert pod["metadata"]["labels"].items() >= {"team": "x", "fedkeel.io/site": "a"}.items()


def test_a_job_is_replaced_only_when_the_users_spec_changes_it():
    def replaced(**options):
        return [site for site, digest in inputs(**options).items() if digest != inputs()[site]]

    assert replaced(images=Images(aggregator="upgraded", collaborator="upgraded")) == []
    assert replaced(generation=2, rounds=9) == [None]
    assert replaced(generation=2, sites=["a", {"name": "b", "podTemplate": {"spec": {}}}]) == [None, "b"]


@pytest.mark.parametrize(
    "template", [{"spec": "x"}, {"spec": {"containers": 1}}, {"spec": {"containers": [1]}}], ids=str
)
def test_a_malformed_template_is_left_for_the_api_server_to_refuse(template):
    job = build(aggregator={"podTemplate": template})[None].job
    assert (
        job["spec"]["template"]["spec"] == "x"
        or job["spec"]["template"]["spec"].items() >= template["spec"].items()
    )


def test_the_charts_defaults_reach_every_pod_and_give_way_to_the_users():
    chart = {
        "pull_secrets": ("pull",),
        "resources": {"collaborator": {"limits": {"memory": "1Gi", "cpu": 1}}},
    }
    large = {"spec": {"containers": [{"name": "collaborator", "resources": {"requests": {"memory": "8Gi"}}}]}}
    found = build(chart=chart, sites=[{"name": "a", "podTemplate": large}])
    pods = [*(w.job["spec"]["template"] for w in found.values()), reader_pod(found[None].mounted[1], None)]
    assert [pod["spec"]["imagePullSecrets"] for pod in pods] == [[{"name": "pull"}]] * 3
    assert pods[1]["spec"]["containers"][0]["resources"] == {
        "requests": {"memory": "8Gi"},
        "limits": {"cpu": 1},
    }


def test_the_aggregator_and_the_reader_of_a_bucket_share_one_identity():
    mount = {"name": "ca", "mountPath": "/ca"}
    container = {"name": "aggregator", "volumeMounts": [mount]}
    spec = {
        "serviceAccountName": "writer",
        "containers": [container],
        "volumes": [{"name": "ca", "secret": {}}],
    }
    own = {"podTemplate": {"spec": spec}}
    workload = build(storage={"url": "s3://bucket"}, aggregator=own)[None]
    for pod in (workload.job["spec"]["template"], reader_pod(workload.mounted[1], None)):
        assert (pod["spec"]["serviceAccountName"], "envFrom" in pod["spec"]["containers"][0]) == (
            "writer",
            False,
        )
        assert mount in pod["spec"]["containers"][0]["volumeMounts"]
        assert not [volume for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume]


def test_an_older_aggregator_is_given_no_field_that_only_the_operator_knows():
    labels = {"jobLabels": {"team": "x"}}
    newer = build(
        suspend=True,
        ttlSecondsAfterFinished=1,
        storage={"reclaimPolicy": "Delete"},
        runId="second",
        learner=labels,
        sites=[{"name": "a", **labels}, "b"],
    )
    assert newer[None].mounted[0]["data"] == build()[None].mounted[0]["data"]


def test_each_pod_mounts_one_secret_of_its_own_and_no_token():
    pods = [workload.job["spec"]["template"]["spec"] for workload in build().values()]
    secrets = [
        volume["secret"]["secretName"] for pod in pods for volume in pod["volumes"] if "secret" in volume
    ]
    assert len(set(secrets)) == len(secrets) == len(pods)
    assert [pod["automountServiceAccountToken"] for pod in pods] == [False] * 3


def test_the_aggregator_is_told_whose_state_lasts_only_as_long_as_the_pod():
    def without_storage(**options):
        (container,) = build(**options)[None].job["spec"]["template"]["spec"]["containers"]
        return next(v["value"] for v in container["env"] if v["name"] == "FEDKEEL_WITHOUT_STORAGE")

    own = {"spec": {"volumes": [{"name": "fedkeel-state", "persistentVolumeClaim": {"claimName": "mine"}}]}}
    sites = [{"name": "a", "replicas": 2}, {"name": "b", "podTemplate": own}, {"name": "c", "external": True}]
    assert without_storage(sites=sites) == "a"
    assert without_storage(sites=sites, learner={"stateStorage": {}}) == ""


def every_pod(**options):
    found = build(**options)
    return [*(w.job["spec"]["template"] for w in found.values()), reader_pod(found[None].mounted[1], None)]


@pytest.mark.parametrize(("is_openshift", "ids"), [(True, 0), (False, 3)])
def test_on_openshift_no_pod_names_a_user_or_a_group(is_openshift, ids):
    for pod in every_pod(chart={"is_openshift": is_openshift}):
        assert len(re.findall("runAsUser|runAsGroup|fsGroup'", str(pod["spec"]))) == ids
        assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_the_reader_has_the_charts_limits_so_that_a_quota_admits_it():
    limits = {"cpu": 1, "memory": "2Gi"}
    reader = every_pod(chart={"resources": {"aggregator": {"limits": limits}}})[-1]
    assert reader["spec"]["containers"][0]["resources"]["limits"] == limits


def test_a_jobs_labels_are_the_sites_over_the_learners_and_never_replace_ours():
    shared, own = {"queue": "all", "team": "x"}, {"queue": "own", "fedkeel.io/site": "other"}
    found = build(learner={"jobLabels": shared}, sites=[{"name": "a", "jobLabels": own}])
    expected = {"queue": "own", "team": "x", "fedkeel.io/site": "a"}
    assert found["a"].job["metadata"]["labels"].items() >= expected.items()
    assert "team" not in found[None].job["metadata"]["labels"]


def aggregator_pod(**options):
    pod = build(**options)[None].job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


def scratch_of(**options):
    """The volume at the aggregator's /tmp, and the source of the limit that it is told, if any."""
    pod, container = aggregator_pod(**options)
    (name,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/tmp"]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == name]
    sources = {variable["name"]: variable.get("valueFrom") for variable in container["env"]}
    return volume, sources.get(SCRATCH_LIMIT_VARIABLE)


def test_an_aggregator_with_scratch_files_on_its_node_is_told_when_it_would_be_evicted():
    volume, limit = scratch_of()
    assert "emptyDir" in volume
    assert limit == {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}


def test_scratch_size_gives_the_aggregator_a_claim_of_the_runs_class():
    volume, limit = scratch_of(storage={"scratchSize": "200Gi", "storageClassName": "fast"})
    claim = volume["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert claim["resources"] == {"requests": {"storage": "200Gi"}}
    assert claim["storageClassName"] == "fast"
    assert "emptyDir" not in volume
    assert limit is None


@pytest.mark.parametrize("name", ["fedkeel-tmp", "own"])
def test_the_nodes_limit_does_not_apply_to_a_users_scratch_volume(name):
    own = {"name": name, "persistentVolumeClaim": {"claimName": "large"}}
    mounts = [{"name": name, "mountPath": "/tmp"}] if name == "own" else []
    template = {"spec": {"volumes": [own], "containers": [{"name": "aggregator", "volumeMounts": mounts}]}}
    assert scratch_of(aggregator={"podTemplate": template}) == (own, None)


def test_the_aggregator_listens_on_both_ip_families():
    _, container = aggregator_pod()
    arguments = container["args"]
    assert arguments[arguments.index("--listen") + 1].startswith("[::]:")
    assert arguments[arguments.index("--metrics-listen") + 1] == "0.0.0.0"


def test_a_state_volume_of_the_users_own_stays_with_the_first_pod_and_other_volumes_reach_all():
    mounts = [{"name": "mine", "mountPath": "/var/lib/fedkeel/state"}, {"name": "data", "mountPath": "/data"}]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in ("mine", "data")]
    template = {
        "spec": {"containers": [{"name": "collaborator", "volumeMounts": mounts}], "volumes": volumes}
    }
    learner = {"command": ["torchrun", "train.py"], "podTemplate": template}
    # The other pods' workload comes last, so it is the one that `build` keeps.
    job = build(learner=learner, sites=[{"name": "a", "pods": 2}])["a"].job
    assert job["spec"]["completionMode"] == "Indexed"
    pod = job["spec"]["template"]["spec"]
    assert [volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume] == ["data"]
    assert "mine" not in [mount["name"] for mount in pod["containers"][0]["volumeMounts"]]


def ours(workload):
    return workload.job["spec"]["template"]["spec"]["containers"][0]


def test_only_the_pods_of_one_site_one_run_and_one_size_form_a_group():
    def groups(pods, **options):
        sites = [{"name": name, "pods": pods} for name in "ab"]
        built = build(learner={"command": ["torchrun"]}, sites=sites, **options)
        variables = [variable for name in "ab" for variable in ours(built[name])["env"]]
        return [variable["value"] for variable in variables if variable["name"] == "FEDKEEL_POD_GROUP"]

    assert len({*groups(2), *groups(3), *groups(2, runId="next")}) == 6


def test_giving_a_site_one_pod_replaces_its_job_and_no_other():
    def inputs(entry):
        built = build(learner={"command": ["torchrun"]}, sites=[entry, "b"])
        return [built[name].job["metadata"]["annotations"]["fedkeel.io/inputs"] for name in "ab"]

    before = inputs({"name": "a"})
    after = inputs({"name": "a", "pods": 1})
    assert after[0] != before[0]
    assert after[1] == before[1]


def test_the_users_own_readiness_probe_is_not_taken_for_ours():
    probe = {"tcpSocket": {"port": 80}}
    template = {"metadata": {}, "spec": {"containers": [{"name": "collaborator", "readinessProbe": probe}]}}
    before = copy.deepcopy(template)
    add_probe(template, 2)
    assert template == before
