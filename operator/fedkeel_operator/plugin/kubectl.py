"""Runs kubectl with the user's choice of cluster and namespace."""

import functools
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NoReturn

import click

from fedkeel.spec.schema import GROUP, PLURAL
from fedkeel_operator.manifests.names import Object

FEDERATIONS = f"{PLURAL}.{GROUP}"


@dataclass(frozen=True)
class Kubectl:
    """Runs kubectl. Each field that is set is passed as the flag of the same name."""

    kubeconfig: str | None
    context: str | None
    namespace: str | None

    def run(self, *arguments: str, given: Object | None = None, output: IO[bytes] | None = None) -> bytes:
        """Run a command with `given` as JSON on its input. Return its output, or write that to `output`."""
        try:
            done = subprocess.run(
                self._command(arguments),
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
        return list(json.loads(self.run("get", resource, selector(labels), "--output=json"))["items"])

    def federation(self, name: str) -> Object:
        if found := self.get(FEDERATIONS, name):
            return found
        raise click.ClickException(f"there is no Federation {name} in this namespace; try -n")

    def become(self, *arguments: str) -> NoReturn:
        """Replace this process with kubectl, for output that streams until Ctrl-C."""
        os.execvp("kubectl", self._command(arguments))

    def _command(self, arguments: tuple[str, ...]) -> list[str]:
        flags = [f"--{name}={value}" for name, value in vars(self).items() if value]
        return ["kubectl", *flags, *arguments]


def selector(labels: dict[str, str]) -> str:
    return f"--selector={','.join(f'{name}={value}' for name, value in labels.items())}"


def federation_names(context: click.Context, _: click.Parameter, partial: str) -> list[str]:
    """Complete a Federation's name in the shell."""
    kubectl = Kubectl(*map(context.params.get, ("kubeconfig", "context", "namespace")))
    try:
        found = kubectl.run("get", FEDERATIONS, "--request-timeout=2s", "--output=name").decode().split()
    except click.ClickException:
        return []
    names = [line.rpartition("/")[2] for line in found]
    return [name for name in names if name.startswith(partial)]


federation_argument = click.argument("federation", shell_complete=federation_names)


def with_kubectl(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command kubectl's flags, and a Kubectl as its first argument."""

    @click.option("--namespace", "-n", help="As for kubectl.")
    @click.option("--context", help="As for kubectl.")
    @click.option("--kubeconfig", help="As for kubectl.")
    @functools.wraps(command)
    def wrapped(kubeconfig: str | None, context: str | None, namespace: str | None, **rest: Any) -> None:
        command(Kubectl(kubeconfig, context, namespace), **rest)

    return wrapped
