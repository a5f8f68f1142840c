import json
from datetime import UTC, datetime, timedelta

from fedkeel.pki.identity import Identity
from fedkeel_operator.manifests import secrets
from tests.builders import wait_until


def test_a_certificate_is_replaced_in_its_secret_and_read_by_the_running_pod(namespace):
    namespace.federate(
        sites=["a", {"name": "absent", "podTemplate": {"spec": {"nodeSelector": {"no": "node"}}}}]
    )
    wait_until(lambda: "Joined" in namespace.kubectl("fedkeel", "logs", "test", "a", check=False).stdout)
    (pod,) = namespace.get("pods", "--selector=fedkeel.io/site=a")
    (own,) = namespace.get("secrets", "--selector=fedkeel.io/site=a")
    (authority,) = (
        secrets.read_authority(s) for s in namespace.get("secrets") if "-ca-" in s["metadata"]["name"]
    )

    def days_left():
        certificate = secrets.read_certificate(namespace.get("secret", own["metadata"]["name"]))
        return round((Identity.of(certificate).expires_at - datetime.now(UTC)) / timedelta(days=1))

    assert days_left() == 7
    aged = authority.issue_client("a", datetime.now(UTC) - timedelta(days=2))
    own["stringData"] = {name: content.decode() for name, content in aged.files().items()}
    namespace.kubectl("replace", "--filename=-", given=json.dumps(own))
    wait_until(lambda: days_left() == 7)
    # Any change to a pod has its kubelet look at its Secrets now, rather than within a minute or two.
    namespace.kubectl("annotate", name := f"pod/{pod['metadata']['name']}", "look=now")
    wait_until(lambda: "Read a new certificate" in namespace.kubectl("logs", name).stdout)
