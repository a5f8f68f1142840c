"""External sites. As root, the site has a network namespace that reaches only its proxy, tinyproxy."""

import sys

import yaml
from safetensors.numpy import load_file

from tests.builders import STATEFUL, assert_identical, wait_until
from tests.cluster.kube import TIMEOUT, call, restricted_namespace
from tests.cluster.walls import start_proxy, wall_in
from tests.local.conftest import Project
from tests.outside.hospital import Hospital

ZURICH = {"name": "zurich", "external": True}


def exists(namespace, kind, name):
    return namespace.kubectl("get", kind, name, check=False).returncode == 0


def test_a_site_behind_a_proxy_passes_renewals_and_ends_in_the_tensors_of_a_local_run(
    namespace, tmp_path, stack
):
    options = STATEFUL | {"rounds": 8}
    aggregator = {"service": {"type": "NodePort"}, "certificateSeconds": 6}
    namespace.federate(config={"seconds": 1.5}, sites=["a", "b", ZURICH], aggregator=aggregator, **options)
    local = Project(tmp_path / "local").write(sites=["a", "b", "zurich"], **options)
    local.play()
    wait_until(lambda: exists(namespace, "service", "test-external"))
    assert (
        "set spec.aggregator.externalAddress"
        in namespace.kubectl("fedkeel", "invite", "test", "zurich", check=False).stderr
    )
    (port,) = namespace.get("service", "test-external")["spec"]["ports"]
    node = next(
        a["address"] for a in namespace.get("nodes")[0]["status"]["addresses"] if a["type"] == "InternalIP"
    )
    patch = f'{{"spec": {{"aggregator": {{"externalAddress": "{node}:{port["nodePort"]}"}}}}}}'
    namespace.kubectl("patch", "federation/test", "--type=merge", f"--patch={patch}")

    prefix, gate = wall_in(stack)
    hospital = Hospital(tmp_path / "zurich", stack, prefix).write(entrypoint="learners:Stateful")
    (invite := hospital.folder / "invite").write_text(
        namespace.kubectl("fedkeel", "invite", "test", "zurich").stdout
    )
    if prefix:
        assert "FAILED  TCP" in hospital.join(invite, "--check", expect=1)
    hospital.write(entrypoint="learners:Stateful", proxy=start_proxy(stack, tmp_path, gate))
    shown = hospital.join(invite)

    namespace.wait_for("Complete")
    namespace.kubectl("fedkeel", "fetch", "test", f"--output={tmp_path / 'fetched'}")
    assert_identical(load_file(tmp_path / "fetched/last.safetensors"), local.model())
    for name in ("last", "best"):
        assert_identical(hospital.model(name), local.model(name))
    log = namespace.kubectl("logs", "job/test-aggregator").stdout
    for site in ("a", "b", "zurich"):
        assert log.count(f"{site} renewed its certificate") >= 4
    assert f"CONNECT {node}:{port['nodePort']}" in (tmp_path / "proxy.log").read_text()
    public = log + shown + namespace.kubectl("get", "federations,events", "--output=yaml").stdout
    assert (invite.read_text().strip()[-40:] in public, "sesame" in public) == (False, False)


def reachable(namespace):
    return {"service": {"type": "ClusterIP"}, "externalAddress": f"test-external.{namespace.name}.svc:443"}


def printed_manifest(namespace, hospital):
    invite = wait_until(lambda: namespace.kubectl("fedkeel", "invite", "test", "zurich", check=False).stdout)
    image = namespace.get("federation", "test")["spec"]["learner"]["image"]
    command = [sys.executable, "-m", "fedkeel", "join", "-", f"--site={hospital.folder}/site.yaml"]
    return call(*command, "--print-manifest", f"--image={image}", given=invite).stdout


def test_a_site_trains_from_its_printed_manifest(namespace, tmp_path, stack):
    namespace.federate(sites=[ZURICH], aggregator=reachable(namespace), config={"step": 3})
    hospital = Hospital(tmp_path / "zurich", stack).write(entrypoint="learners:Counter")
    *others, job = yaml.safe_load_all(printed_manifest(namespace, hospital))
    # A ConfigMap stands in for the working folder of the site's own image.
    pod = job["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "code", "configMap": {"name": "code"}})
    pod["containers"][0]["volumeMounts"].append({"name": "code", "mountPath": "/code"})
    pod["containers"][0]["workingDir"] = "/code"
    namespace.apply(yaml.safe_dump_all([*others, job]))
    namespace.kubectl("wait", "job/fedkeel-zurich", "--for=condition=Complete", TIMEOUT)
    namespace.wait_for("Complete")
    assert namespace.status()["metrics"]["evaluate"] == {"loss": 6}

    mounted = next(volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume)
    before = namespace.get("secret", mounted)["data"]
    refusal = namespace.apply(printed_manifest(namespace, hospital), check=False).stderr
    assert "use-another-name-or-delete-this-job" in refusal
    assert namespace.get("secret", mounted)["data"] == before


def test_a_site_runs_from_its_printed_manifest_outlives_the_federation_and_is_revoked(
    namespace, tmp_path, stack
):
    """The small image has no learner of ours, so the site's refusal is what shows that it has joined."""
    options = {"sites": [{"name": "absent", "external": True}, ZURICH], "aggregator": reachable(namespace)}
    namespace.federate(**options)
    far = stack.enter_context(restricted_namespace())
    far.apply(
        printed_manifest(namespace, Hospital(tmp_path / "zurich", stack).write(privacy={"maxEpsilon": 1}))
    )

    def shows_the_refusal():
        found = namespace.status().get("collaborators", {}).get("sites", [])
        return any(
            "SiteRefused: this site requires spec.privacy" in site.get("problem", "") for site in found
        )

    wait_until(shows_the_refusal)
    claim = namespace.status()["storage"]["claimName"]
    kept = f"fedkeel-ca-{namespace.get('pvc', claim)['metadata']['uid']}"
    wait_until(lambda: exists(namespace, "secret", kept))
    namespace.kubectl("delete", "federation/test", "--cascade=foreground", TIMEOUT)
    namespace.federate(**options, storage={"existingClaim": claim})
    wait_until(shows_the_refusal)

    assert "Revoked zurich" in namespace.kubectl("fedkeel", "revoke", "test", "zurich").stdout
    far.kubectl("wait", "job/fedkeel-zurich", "--for=condition=Failed", TIMEOUT)
    assert "the certificate of zurich has been revoked" in far.kubectl("logs", "job/fedkeel-zurich").stdout
    lowering = '--patch=[{"op": "remove", "path": "/spec/collaborators/1/credentialGeneration"}]'
    assert (
        "cannot go down"
        in namespace.kubectl("patch", "fed/test", "--type=json", lowering, check=False).stderr
    )
