"""kubectl and Helm, against whatever KUBECONFIG names."""

import json
import os
import shlex
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

from tests.builders import ROOT, manifest, wait_until

SYSTEM = "fedkeel-test-system"
RELEASE = "fedkeel-test"
TIMEOUT = "--timeout=150s"


def call(*command, given=None, check=True):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True, cwd=ROOT)
    assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
    return done


class Namespace:
    def __init__(self, name, kubeconfig=None):
        self.name, self._flags = name, [f"--kubeconfig={kubeconfig}"] if kubeconfig else []

    def kubectl(self, *arguments, **options):
        # The flags come last because kubectl takes none before a plugin's name.
        return call("kubectl", *arguments, f"--namespace={self.name}", *self._flags, **options)

    def kubeconfig(self, folder):
        """The path of one in which this is the current namespace."""
        (path := folder / "kubeconfig").write_text(
            call("kubectl", "config", "view", "--flatten", "--minify").stdout
        )
        self.kubectl("config", "set-context", "--current", f"--kubeconfig={path}")
        return str(path)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--output=json").stdout)
        return found.get("items", found)

    def apply(self, document, *flags, **options):
        text = document if isinstance(document, str) else json.dumps(document)
        return self.kubectl("apply", "--filename=-", *flags, given=text, **options)

    def federate(
        self, entrypoint="learners:Counter", config=None, learner=None, files=None, image=None, **options
    ):
        """Apply a Federation of tests/learners.py. They need only numpy, so the small image serves."""
        code = {"learners.py": (ROOT / "tests/learners.py").read_text()}
        content = {"metadata": {"name": "code"}, "data": code, "binaryData": files or {}}
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", **content})
        if image is None:
            (operator,) = Namespace(SYSTEM).get("deployments")
            image = operator["spec"]["template"]["spec"]["containers"][0]["image"]
        defaults = {
            "entrypoint": entrypoint,
            "config": config or {},
            "code": {"configMap": "code"},
            "image": image,
        }
        self.apply(manifest(learner=defaults | (learner or {}), **options))

    def status(self, name="test"):
        return self.get("federation", name).get("status", {})

    def wait_for(self, condition, name="test"):
        self.kubectl("wait", f"federation/{name}", f"--for=condition={condition}", TIMEOUT)

    def events(self):
        found = self.get("events", "--field-selector=involvedObject.kind=Federation")
        return [(event["reason"], event["message"]) for event in found]

    def ended_pods(self):
        """Wait until no pod runs, and return them all."""

        def ended():
            pods = self.get("pods")
            return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in pods) and pods

        return wait_until(ended)


@contextmanager
def restricted_namespace(name=None):
    namespace = Namespace(name or f"fedkeel-test-{uuid.uuid4().hex[:8]}")
    call("kubectl", "create", "namespace", namespace.name)
    try:
        call("kubectl", "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
        yield namespace
    finally:
        call(
            "kubectl",
            "delete",
            "namespace",
            namespace.name,
            "--ignore-not-found",
            f"--wait={name is not None}",
        )


def helm_install(*flags, chart="charts/fedkeel", namespace=SYSTEM):
    """HELM_ARGS can name other images, for a cluster that pulls them from a registry."""
    extra = shlex.split(os.environ.get("HELM_ARGS", ""))
    usual = ("--reset-values", "--wait", TIMEOUT, "--set=lingerSeconds=5", f"--namespace={namespace}")
    call("helm", "upgrade", "--install", RELEASE, chart, *usual, *extra, *flags)


@contextmanager
def installed_chart():
    with restricted_namespace(SYSTEM) as system, ExitStack() as stack:
        stack.callback(call, "helm", "uninstall", RELEASE, f"--namespace={SYSTEM}", check=False)
        helm_install()
        # Helm refuses a CRD of another release, so this one is ours. If left, it blocks an install.
        stack.callback(call, "kubectl", "delete", "crd", "federations.fedkeel.io")
        yield system
