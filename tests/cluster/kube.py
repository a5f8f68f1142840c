"""kubectl and Helm, against whatever KUBECONFIG names."""

import atexit
import functools
import json
import os
import re
import shlex
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import urllib3
from safetensors.numpy import load_file

from tests.builders import ROOT, manifest, wait_until

SYSTEM = "fedkeel-test-system"
RELEASE = "fedkeel-test"
CRDS = ("federations.fedkeel.io", "consortiums.fedkeel.io", "invitations.fedkeel.io")
TIMEOUT = "--timeout=150s"
SITES = "--selector=app.kubernetes.io/component=collaborator"
AGGREGATOR = "--selector=app.kubernetes.io/component=aggregator"
HELD = {"holdAt": 2, "gate": "/tmp"}
"""With this config a site stays in round 2 until `let_go`."""
_HELM_ARGS = shlex.split(os.environ.get("HELM_ARGS", ""))
"""They can name other images, for a cluster that pulls them from a registry."""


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

    def editors_kubeconfig(self, folder):
        """The path of one for a user who has the chart's editor role in this namespace, and nothing else."""
        self.kubectl("create", "rolebinding", "editor", f"--clusterrole={RELEASE}-editor", "--user=editor")
        config = json.loads(call("kubectl", "config", "view", "--flatten", "--minify", "-o=json").stdout)
        config["contexts"][0]["context"]["namespace"] = self.name
        config["users"][0]["user"]["as"] = "editor"
        (path := folder / "kubeconfig").write_text(json.dumps(config))
        return str(path)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--output=json").stdout)
        return found.get("items", found)

    def apply(self, document, *flags, **options):
        text = document if isinstance(document, str) else json.dumps(document)
        return self.kubectl("apply", "--filename=-", *flags, given=text, **options)

    def federate(self, *arguments, files=None, **options):
        """Apply a Federation of tests/learners.py, and the ConfigMap that has them."""
        self.apply(
            {"apiVersion": "v1", "kind": "List", "items": [code(files), in_pods(*arguments, **options)]}
        )

    def patch(self, name, changes, **options):
        return self.kubectl("patch", name, "--type=merge", f"--patch={json.dumps(changes)}", **options)

    def let_go(self, *selectors):
        for pod in self.get("pods", ",".join((SITES, *selectors)), "--field-selector=status.phase=Running"):
            call("kubectl", "exec", "-n", self.name, pod["metadata"]["name"], "--", "touch", "/tmp/go")

    def fetch(self, folder, name="test", *flags):
        """Return the last model and the history."""
        self.kubectl("fedkeel", "fetch", name, "--output", folder, *flags)
        return results_in(folder)

    def uids(self, *query):
        return {found["metadata"]["uid"] for found in self.get(*query)}

    def read(self, path, group="api/v1"):
        """For what tests ask for again and again, so it starts no kubectl."""
        found = urllib3.request("GET", f"http://{api_proxy()}/{group}/namespaces/{self.name}/{path}").json()
        return found.get("items", found)

    def status(self, name="test"):
        return self.read(f"federations/{name}", "apis/fedkeel.io/v1alpha1").get("status", {})

    def degradation(self, name="test"):
        return next(
            (c["message"] for c in self.status(name).get("conditions", ()) if c["type"] == "Degraded"), ""
        )

    def wait_for_round(self, round, name="test"):
        """Return the last that is committed, which may be a later one."""
        return wait_until(lambda: (found := self.status(name).get("round", 0)) >= round and found)

    def wait_for(self, condition, name="test"):
        self.kubectl("wait", f"federation/{name}", f"--for=condition={condition}", TIMEOUT)

    def events(self):
        found = self.read("events?fieldSelector=involvedObject.kind=Federation")
        return [(event["reason"], event["message"]) for event in found]

    def ended_pods(self):
        """Wait until no pod runs, and return them all."""

        def ended():
            pods = self.read("pods")
            return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in pods) and pods

        return wait_until(ended)


@functools.cache
def api_proxy():
    """The loopback address of a `kubectl proxy`, which lasts as long as this process."""
    process = subprocess.Popen(
        ["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    atexit.register(process.kill)
    return process.stdout.readline().split()[-1]


def code(files=None):
    content = {"data": {"learners.py": (ROOT / "tests/learners.py").read_text()}, "binaryData": files or {}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, **content}


def in_pods(entrypoint="learners:Counter", config=None, learner=None, image=None, **options):
    """These learners need only numpy, so the small image serves."""
    usual = {"entrypoint": entrypoint, "config": config or {}, "code": {"configMap": "code"}}
    return manifest(learner=usual | {"image": image or small_image()} | (learner or {}), **options)


@functools.cache
def small_image():
    flags = ("--kube-version=1.31.0", "--show-only=templates/deployment.yaml", *_HELM_ARGS)
    return re.search('image: "(.*)"', call("helm", "template", "charts/fedkeel", *flags).stdout)[1]


def results_in(folder):
    history = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
    return load_file(folder / "last.safetensors"), history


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
    usual = ("--reset-values", "--wait", TIMEOUT, "--set=lingerSeconds=5", f"--namespace={namespace}")
    call("helm", "upgrade", "--install", RELEASE, chart, *usual, *_HELM_ARGS, *flags)


@contextmanager
def installed_chart():
    with restricted_namespace(SYSTEM) as system, ExitStack() as stack:
        stack.callback(call, "helm", "uninstall", RELEASE, f"--namespace={SYSTEM}", check=False)
        helm_install()
        # Helm refuses a CRD of another release, so these are ours. If left, they block an install.
        stack.callback(call, "kubectl", "delete", "crd", *CRDS, "--ignore-not-found")
        yield system
