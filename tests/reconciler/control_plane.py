"""etcd, an API server and a few controllers on loopback, with the chart's CRD and roles and no operator.

    python -m tests.reconciler.control_plane FOLDER PID

writes FOLDER/kubeconfig when they are ready, and ends them when process PID has ended.
"""

import json
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedkeel.launcher.ports import reserve_port
from tests.builders import wait_until
from tests.cluster.kube import RELEASE, SYSTEM, call

TOOLS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm")
ACCOUNTS = {
    name: f"system:serviceaccount:{SYSTEM}:{name}" for name in (f"{RELEASE}-operator", "tenant-operator")
}


def serve(folder, stack):
    def start(*command):
        log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
        stack.callback(process.kill)

    store, peers, server = (f"127.0.0.1:{reserve_port('127.0.0.1', 0, stack)}" for _ in range(3))
    tokens = {user: uuid.uuid4().hex for user in ("admin", *ACCOUNTS)}
    rows = [f"{tokens['admin']},admin,admin,system:masters"]
    (folder / "tokens").write_text(
        "\n".join(rows + [f"{tokens[name]},{user},{name}" for name, user in ACCOUNTS.items()])
    )
    form = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "sa.key").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
    cluster = {"server": f"https://{server}", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": token}} for user, token in tokens.items()],
        "contexts": [{"name": user, "context": {"cluster": "test", "user": user}} for user in tokens],
        "current-context": "admin",
    }
    (draft := folder / "draft").write_text(json.dumps(config))
    kubectl = ("kubectl", f"--kubeconfig={draft}")

    urls = {"listen-client": store, "advertise-client": store, "listen-peer": peers}
    start("etcd", "--unsafe-no-fsync", *(f"--{name}-urls=http://{address}" for name, address in urls.items()))
    start(
        "kube-apiserver",
        *(
            f"--etcd-servers=http://{store}",
            "--watch-cache=false",
            "--cert-dir=.",
            "--token-auth-file=tokens",
        ),
        *(
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={server.split(':')[1]}",
        ),
        *(
            "--permit-port-sharing",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
        ),
        *("--service-account-issuer=test", "--service-account-key-file=sa.key"),
        *("--service-account-signing-key-file=sa.key", "--authorization-mode=RBAC"),
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection",
    )
    wait_until(lambda: call(*kubectl, "get", "--raw=/readyz", check=False).returncode == 0)
    call(*kubectl, "create", "namespace", SYSTEM)
    call(*kubectl, "create", "--filename=-", given=rendered_chart(RELEASE))
    call(*kubectl, "wait", "crd", "--all", "--for=condition=Established")
    controllers = "--controllers=job-controller,garbage-collector-controller"
    unhurried = ("--kube-api-qps=500", "--kube-api-burst=500", "--leader-elect=false", "--secure-port=0")
    start("kube-controller-manager", f"--kubeconfig={draft}", controllers, *unhurried)
    (folder / "kubeconfig").symlink_to(draft)


def rendered_chart(release, *flags):
    flags = ("--kube-version=1.31.0", f"--namespace={SYSTEM}", *flags)
    return call("helm", "template", release, "charts/fedkeel", *flags).stdout


if __name__ == "__main__":
    with ExitStack() as stack:
        serve(Path(sys.argv[1]), stack)
        psutil.Process(int(sys.argv[2])).wait()
