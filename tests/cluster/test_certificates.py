import json
from datetime import UTC, datetime, timedelta

from fedkeel.pki.identity import Identity
from fedkeel_operator.manifests import secrets
from tests.builders import wait_until
from tests.cluster.kube import call

ABSENT = {"name": "absent", "podTemplate": {"spec": {"nodeSelector": {"no": "node"}}}}
OF_A = "--selector=fedkeel.io/site=a"
DATED = """
from fedkeel.transport import messages
messages.FEATURES = [name for name in messages.FEATURES if name != messages.RENEW]
from fedkeel.cli import main
main()
"""
"""Joins as a release from before `fedkeel join` does, which tests/faults/test_earlier_release.py shows."""


def days_left(namespace, site="a"):
    (secret,) = namespace.get("secrets", f"--selector=fedkeel.io/site={site}")
    left = Identity.of(secrets.read_certificate(secret)).expires_at - datetime.now(UTC)
    return round(left / timedelta(days=1))


def age_certificate(namespace, site, **more):
    (own,) = namespace.get("secrets", f"--selector=fedkeel.io/site={site}")
    (authority,) = (
        secrets.read_authority(s) for s in namespace.get("secrets") if "-ca-" in s["metadata"]["name"]
    )
    aged = authority.issue_client(site, datetime.now(UTC) - timedelta(days=2))
    own["stringData"] = {name: content.decode() for name, content in aged.files().items()}
    namespace.kubectl("replace", "--filename=-", given=json.dumps(own | more))


def wait_until_joined(namespace):
    wait_until(lambda: "Joined" in namespace.kubectl("fedkeel", "logs", "test", "a", check=False).stdout)


def test_a_certificate_is_replaced_under_the_running_pod_even_while_the_spec_is_bad(namespace):
    namespace.federate(sites=["a", ABSENT])
    wait_until_joined(namespace)
    assert days_left(namespace) == 7
    # The API server's patterns know only ASCII spaces, so it lets this through.
    namespace.federate(sites=["a", ABSENT], learner={"image": "pasted:1\N{NO-BREAK SPACE}"})
    wait_until(lambda: "InvalidSpec" in json.dumps(namespace.status()))

    done = namespace.kubectl("fedkeel", "fetch", "test", "--wait", check=False)
    assert (done.returncode, "cannot end until" in done.stderr) == (1, True)

    (pod,) = namespace.get("pods", OF_A)
    age_certificate(namespace, "a")
    wait_until(lambda: days_left(namespace) == 7)
    # Any change to a pod has its kubelet look at its Secrets now, rather than within a minute or two.
    namespace.kubectl("annotate", name := f"pod/{pod['metadata']['name']}", "look=now")
    wait_until(lambda: "Read a new certificate" in namespace.kubectl("logs", name).stdout)


def test_a_secret_that_cannot_be_changed_is_reported_and_holds_up_no_other(namespace):
    namespace.federate(sites=[ABSENT, ABSENT | {"name": "later"}])
    wait_until(lambda: len(namespace.get("jobs")) == 3)
    age_certificate(namespace, "absent", immutable=True)
    age_certificate(namespace, "later")
    wait_until(lambda: days_left(namespace, "later") == 7)
    wait_until(lambda: "Cannot replace a certificate" in namespace.status()["message"])


def test_an_image_that_reads_its_certificate_once_gets_a_lasting_one_until_it_is_changed(namespace):
    container = {"name": "collaborator", "command": ["python", "-c", DATED, "collaborator"]}
    namespace.federate(sites=[{"name": "a", "podTemplate": {"spec": {"containers": [container]}}}, ABSENT])
    wait_until(lambda: namespace.get("secrets", OF_A) and days_left(namespace) == 3650)
    (secret,) = namespace.get("secrets", OF_A)
    (job,) = namespace.get("jobs", OF_A)
    first, due = job["metadata"]["uid"], datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    warning = f"restarted once, at {due + timedelta(days=5):%Y-%m-%d %H:%M}"
    wait_until(lambda: warning in str(namespace.status().get("warnings")))
    assert [job["metadata"]["uid"] for job in namespace.get("jobs", OF_A)] == [first]
    now = f"fedkeel.io/restart-at={due.isoformat()}"
    namespace.kubectl("annotate", "--overwrite", "secret", secret["metadata"]["name"], now)
    wait_until(lambda: [job for job in namespace.get("jobs", OF_A) if job["metadata"]["uid"] != first])
    wait_until_joined(namespace)
    (pod,) = namespace.get("pods", OF_A)
    words = (
        f"--namespace={namespace.name}",
        pod["metadata"]["name"],
        "--",
        "cat",
        "/etc/fedkeel/tls/tls.crt",
    )
    mounted = call("kubectl", "exec", *words)
    assert mounted.stdout.encode() == secrets.read_certificate(secret)
    assert days_left(namespace, "absent") == 7
    wait_until(lambda: not namespace.status().get("warnings"))

    newer = {"name": "collaborator", "image": "localhost/newer:1", "imagePullPolicy": "Never"}
    namespace.federate(sites=[{"name": "a", "podTemplate": {"spec": {"containers": [newer]}}}, ABSENT])
    wait_until(lambda: days_left(namespace) == 7)
