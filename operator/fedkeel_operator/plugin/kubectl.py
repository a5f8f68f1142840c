"""Runs kubectl with the user's choice of cluster and namespace."""

import json
import subprocess
from dataclasses import dataclass
from typing import IO

import click

from fedkeel_operator.manifests.names import Object


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: str | None
    context: str | None
    namespace: str | None

    def run(self, *arguments: str, given: Object | None = None, output: IO[bytes] | None = None) -> bytes:
        flags = [f"--{name}={value}" for name, value in vars(self).items() if value]
        try:
            done = subprocess.run(
                ["kubectl", *flags, *arguments],
                input=json.dumps(given).encode() if given else b"",
                stdout=output or subprocess.PIPE,
                stderr=subprocess.PIPE,
                check=False,
            )
        except FileNotFoundError:
            raise click.ClickException("kubectl is not on PATH; install it") from None
        complaint = done.stderr.decode(errors="replace").strip()
        if done.returncode:
            raise click.ClickException(complaint.removeprefix("Error: ") or f"kubectl {arguments[0]} failed")
        if complaint:
            click.echo(complaint, err=True)
        return done.stdout or b""

    def get(self, resource: str, name: str) -> Object | None:
        found = self.run("get", resource, "--ignore-not-found", "--output=json", "--", name)
        return json.loads(found) if found else None

    def find(self, resource: str, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return list(json.loads(self.run("get", resource, f"--selector={selector}", "--output=json"))["items"])
